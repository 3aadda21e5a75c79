"""Simulated sweeps with a known truth, through the scores and the verdict of a real one.

A run has 100 evaluations, which fall to its setting's level. Its seed moves the whole curve, and
each evaluation has noise of its own.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from truestep.analysis.ranking import Ranking
from truestep.analysis.scores import Scorer
from truestep.analysis.settings import Setting
from truestep.storage.run_folder import RunFolder
from truestep.storage.runs import Curve, Trial

SEEDS, STEPS = 5, np.arange(1.0, 101)
UNIT = 0.01  # the standard deviation between seeds, in which all else is given


class Truth(NamedTuple):
    level: float = 0.0
    seed_noise: float = 1.0
    evaluation_noise: float = 0.5


def has_winner(ranking: Ranking) -> bool:
    return ranking.winner is not None


def first_wins(ranking: Ranking) -> bool:
    return ranking.winner is not None and ranking.winner.values["number"] == 0


def first_leads(ranking: Ranking) -> bool:
    return ranking.settings[0].values["number"] == 0


def first_contends(ranking: Ranking) -> bool:
    return any(setting.values["number"] == 0 for setting in ranking.contenders)


PLAIN, WORSE = Truth(), [Truth(20)] * 8
CASES: dict[str, tuple[Sequence[Truth], Callable[[Ranking], bool]]] = {
    "2 equal": ([PLAIN] * 2, has_winner),
    "2 equal, with noise only between evaluations": ([Truth(0, 0, 1)] * 2, has_winner),
    "2 equal, one five times as noisy": ([Truth(0, 5, 2.5), PLAIN], has_winner),
    "10 equal": ([PLAIN] * 10, has_winner),
    "10 equal, with 1 to 10 times the noise": (
        [Truth(0, n, n / 2) for n in range(1, 11)],
        has_winner,
    ),
    "2 equal, among 8 worse": ([PLAIN, PLAIN, *WORSE], has_winner),
    "2 equal and noisy, among 8 quiet worse": ([*[Truth(0, 3, 1.5)] * 2, *WORSE], has_winner),
    "1 of 10 ahead by 3 standard deviations": ([Truth(-3), *[PLAIN] * 9], first_wins),
    "2 equal, one with five times the noise between evaluations": (
        [Truth(0, 0.2, 5), Truth(0, 0.2, 1)],
        first_leads,
    ),
    "1 of 10 ahead by 1 standard deviation": ([Truth(-1), *[PLAIN] * 9], first_contends),
}
MEASURES = {
    has_winner: "a winner is named",
    first_wins: "it wins",
    first_leads: "the first leads",
    first_contends: "it is a contender",
}


def simulated_setting(number: int, truth: Truth, draw: np.random.Generator) -> Setting:
    runs = []
    for seed in range(SEEDS):
        noise = truth.seed_noise * draw.normal() + truth.evaluation_noise * draw.normal(size=100)
        run = Trial("", RunFolder(Path()), [], {"status": "finished"}, {"seed": seed}, {})
        values = 1 + np.exp(-STEPS / 10) + UNIT * (truth.level + noise)
        run.curves = {"val/loss": Curve(STEPS, values)}
        runs.append(run)
    return Setting({"number": number}, runs, Scorer(), {})


def share_of(case: str, sweeps: int) -> float:
    (truths, measure), draw = CASES[case], np.random.default_rng(list(CASES).index(case))
    count = 0
    for _ in range(sweeps):
        settings = [simulated_setting(number, one, draw) for number, one in enumerate(truths)]
        count += measure(Ranking({}, settings, Scorer()))
    return count / sweeps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweeps", type=int, default=1000)
    sweeps = parser.parse_args().sweeps
    print("| Truth | How often | Share of sweeps |\n| --- | --- | --- |")
    for case, (_, measure) in CASES.items():
        print(f"| {case} | {MEASURES[measure]} | {share_of(case, sweeps):.1%} |", flush=True)


if __name__ == "__main__":
    main()
