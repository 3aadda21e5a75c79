"""The folds of a cross-validation share most of their training rows, so they count as one run."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

from truestep.storage.runs import SEED_KEYS, Trial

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
