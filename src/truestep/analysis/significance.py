"""Whether a lead is more than the noise between seeds."""

import math
import statistics
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from truestep.storage.runs import SEED_KEYS, Trial
from truestep.utils.console import counted, number

Scores = Mapping[Any, float]  # of one setting, by seed and split
FALSE_WINNERS = 0.05  # among equal settings, at most
POWER = 0.8  # with which the suggested seeds would show a lead of the size that was seen
MOST_SEEDS = 200


def interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Of their mean, at 95%."""
    from scipy import stats  # it takes a second to import

    if len(values) < 2:
        return None
    mean = statistics.fmean(values)
    half = float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))
    return mean - half, mean + half


@dataclass
class Lead:
    """Of one setting over another."""

    size: float
    p: float  # one-sided; NaN if there are too few seeds to tell
    is_paired: bool = False
    spread: float = math.nan  # of a difference between two runs
    seeds: int = 1


def lead_of(low: Scores, high: Scores) -> Lead:
    """A paired t-test where most runs share their seed and split, and else Welch's."""
    from scipy import stats

    first, second = list(low.values()), list(high.values())
    size, seeds = statistics.fmean(second) - statistics.fmean(first), min(len(first), len(second))
    if seeds < 2:
        return Lead(size, math.nan)
    shared = [key for key in low if key in high]
    pairs = [low[key] for key in shared], [high[key] for key in shared]
    rounding = 1e-9 * max(map(abs, first + second))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about nearly equal values
        if len(shared) >= max(2, len(first) / 2, len(second) / 2):
            # Scores that move in steps, as accuracy does, may differ equally by chance.
            spread = statistics.stdev(a - b for a, b in zip(*pairs, strict=True))
            if spread > rounding:
                p = stats.ttest_rel(*pairs, alternative="less").pvalue
                return Lead(size, float(p), True, spread, len(shared))
        spread = math.hypot(statistics.stdev(first), statistics.stdev(second))
        if spread <= rounding:
            return Lead(size, 0.0 if size > rounding and seeds > 2 else 1.0, False, 0.0, seeds)
        p = stats.ttest_ind(first, second, equal_var=False, alternative="less").pvalue
    return Lead(size, float(p), False, spread, seeds)


@dataclass
class Verdict:
    """The leader wins if it beats each other setting, at a level that is shared among them all.

    Any of them might have come to lead by chance, so the level is divided by their number.
    """

    leads: dict[str, Lead]  # over each other setting, by its name

    @classmethod
    def of(cls, settings: Mapping[str, Scores]) -> "Verdict":
        """Lower is better, and the leader comes first."""
        leader, *others = settings
        return cls({name: lead_of(settings[leader], settings[name]) for name in others})

    @property
    def level(self) -> float:
        return FALSE_WINNERS / (len(self.leads) + 1)

    @property
    def open_questions(self) -> dict[str, Lead]:
        return {name: lead for name, lead in self.leads.items() if not lead.p < self.level}

    @property
    def has_winner(self) -> bool:
        return bool(self.leads) and not self.open_questions

    def more_seeds(self, lead: Lead) -> int | None:
        """For each of the two settings; None if no number within reach would do."""
        from scipy import stats

        for seeds in range(lead.seeds + 1, MOST_SEEDS + 1):
            freedom = seeds - 1 if lead.is_paired else 2 * seeds - 2
            needed = stats.t.ppf([1 - self.level, POWER], freedom).sum()
            if lead.size * math.sqrt(seeds) > needed * lead.spread:
                return seeds - lead.seeds
        return None

    def __str__(self) -> str:
        name, lead = next(iter(self.leads.items()))
        opening = f"The lead over the runner-up ({name}) is {number(lead.size)}"
        if self.has_winner:
            return f"{opening}, more than the noise between seeds ({self._test(lead)})."
        if name not in self.open_questions:
            name, lead = next(iter(self.open_questions.items()))
            opening = f"{opening}, which is clear. That over {name} is {number(lead.size)}"
        if math.isnan(lead.p):
            return (
                f"{opening}, but with only one seed its noise is unknown. Run more seeds of each."
            )
        advice = f"Even {MOST_SEEDS} seeds would hardly tell them apart."
        if more := self.more_seeds(lead):
            advice = f"If it is real, about {counted(more, 'more seed')} of each would show it."
        return f"{opening}, within the noise between seeds ({self._test(lead)}). {advice}"

    def _test(self, lead: Lead) -> str:
        test = "paired t-test" if lead.is_paired else "Welch's t-test"
        count = len(self.leads) + 1
        return f"{test}, p = {min(1.0, count * lead.p):.2g} allowing for {count} settings"


Score = Callable[[Trial], float | None]


class FoldMeans:
    """Means are over the same folds for all settings: those that any of the runs has."""

    def __init__(self, all_runs: Sequence[Trial] = ()) -> None:
        self._wanted: dict[Any, set[Any]] = {}
        for run in (run for run in all_runs if run.has_folds):
            self._wanted.setdefault(run.value("data.folds"), set()).add(run.value("data.fold"))

    def __bool__(self) -> bool:
        return bool(self._wanted)

    def of(self, runs: Sequence[Trial], score: Score) -> dict[tuple[Any, ...], float]:
        """By seed and split, for those that lack no fold."""
        by_seed: dict[tuple[Any, ...], dict[Any, float]] = {}
        for run in runs:
            if (value := score(run)) is not None:
                fold = run.value("data.fold") if run.has_folds else None
                by_seed.setdefault(run.replicate[: len(SEED_KEYS)], {})[fold] = value
        wanted = self._wanted.get(runs[0].value("data.folds"), set()) if runs else set()
        complete = {seed: own for seed, own in by_seed.items() if own.keys() >= wanted}
        return {seed: statistics.fmean(own.values()) for seed, own in complete.items()}

    def count(self, runs: Sequence[Trial]) -> int:
        return len({run.value("data.fold") for run in runs if run.has_folds})

    def explanation(self) -> str:
        counts = [
            str(folds) if len(own) == folds else f"{len(own)} of the {folds}"
            for folds, own in self._wanted.items()
        ]
        return (
            f"A score is the mean over {' or '.join(counts)} folds. They share training rows, "
            "so they count as one run, and a seed that lacks a fold is left out."
        )


def folds_won(leader: Sequence[Trial], other: Sequence[Trial], score: Score) -> str:
    """A sentence, led by a space, if they have folds in common. Lower is better."""
    first, second = (
        {run.replicate: score(run) for run in runs if run.has_folds} for runs in (leader, other)
    )
    pairs = [(first[key], second[key]) for key in first if key in second]
    won = [a < b for a, b in pairs if a is not None and b is not None]
    return (
        f" The leader is ahead of the runner-up in {sum(won)} of {len(won)} folds." if won else ""
    )
