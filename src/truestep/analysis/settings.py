"""A setting: the runs that differ only in seed, split or fold, and their scores."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from truestep.analysis.differences import comparable
from truestep.analysis.scores import Scorer
from truestep.storage.runs import Trial, is_number
from truestep.utils.keys import show

Folds = dict[Any, set[Any]]  # the folds that a score must cover, by the value of `data.folds`
BySeed = dict[tuple[Any, ...], float]  # and split


class Setting:
    """Runs that differ only in seed, split or fold, and their scores."""

    def __init__(
        self, values: dict[str, Any], trials: list[Trial], scorer: Scorer, folds: Folds
    ) -> None:
        self.name = self.label = as_overrides(values) or "this setting"  # in full, and for people
        self.values = values  # of the keys that tell it from the other settings
        self.trials, self.scorer, self.folds = trials, scorer, folds
        self.wanted: frozenset[tuple[Any, ...]] = frozenset()  # the replicates that a rank requires
        self.diverged = sum(trial.status == "diverged" for trial in trials)
        self.stopped = [trial for trial in trials if trial.status == "stopped"]
        self.finished = [trial for trial in trials if trial.status == "finished"]
        self.ruined = {trial: how for trial in self.finished if (how := scorer.ruin_of(trial))}
        self._sound = [trial for trial in self.finished if trial not in self.ruined]
        self._spans = {
            trial: scorer.span_of(trial, [other for other in self._sound if other is not trial])
            for trial in self.finished
        }
        by_trial = {trial: self.score_of(trial) for trial in self.finished}
        self.scored = [trial for trial in self.finished if by_trial[trial] is not None]
        self.fold_count = len({trial.fold for trial in self.finished if trial.has_folds})
        self.progress = max(trial.progress for trial in trials)
        self.results = self._by_seed(by_trial.get)
        # While no seed has all folds, the mean is that of the folds so far.
        self.mean = mean_of(self.results.values() or by_trial.values())
        self.spread = statistics.stdev(self.results.values()) if len(self.results) > 1 else math.nan

    def score_of(self, trial: Trial, metric: str | None = None) -> float | None:
        """Return a finished run's score, or another metric at the same steps."""
        if trial not in self._spans:
            return None
        metric, is_alone = metric or self.scorer.monitor, len(self._sound) < 2
        return self.scorer.read(trial, metric, self._spans[trial], is_alone=is_alone)

    def scores(self, metric: str) -> BySeed:
        return self._by_seed(lambda trial: self.score_of(trial, metric))

    def _by_seed(self, read: Callable[[Trial], float | None]) -> BySeed:
        """Return each seed and split's mean over the folds, leaving out those that lack a fold."""
        by_seed: dict[tuple[Any, ...], dict[Any, float]] = defaultdict(dict)
        wanted: set[Any] = set()
        for trial in self.finished:
            if (score := read(trial)) is not None:
                by_seed[trial.seeds][trial.fold] = score
                wanted = self.folds.get(trial.value("data.folds"), set())
        complete = {seed: own for seed, own in by_seed.items() if own.keys() >= wanted}
        return {seed: statistics.fmean(own.values()) for seed, own in complete.items()}

    @cached_property
    def last(self) -> float:
        """The mean of the runs' last evaluations."""
        return mean_of(self._by_seed(lambda trial: trial.last(self.scorer.monitor)).values())

    @property
    def is_scored_early(self) -> bool:
        """Whether a run's score comes from before its last evaluation."""
        monitor = self.scorer.monitor
        return any(
            (span[1] if span else trial.best.get("step", 0)) < max(trial.steps_of(monitor) or [0])
            for trial, span in self._spans.items()
        )

    @cached_property
    def outcomes(self) -> BySeed:
        """Each seed's score, signed so that lower is better. It is infinite if a run broke."""
        broken = [t for t in self.trials if t.status == "diverged" or t in self.ruined]
        signed = {seed: self.scorer.sign * score for seed, score in self.results.items()}
        return signed | {trial.seeds: math.inf for trial in broken}

    def budget(self, measure: str) -> float:
        """Return the finished runs' mean number of examples, tokens or parameters, or NaN."""
        return mean_of(trial.budget.get(measure) for trial in self.finished)

    @property
    def is_broken(self) -> bool:
        return bool(self.diverged or self.ruined)

    @property
    def lacks_seeds(self) -> bool:
        return not self.wanted <= {trial.replicate for trial in self.scored}

    @property
    def is_ranked(self) -> bool:
        can_decide = self.scorer.mode is not None
        return can_decide and bool(self.results) and not (self.is_broken or self.lacks_seeds)

    @cached_property
    def clipped_share(self) -> float:
        """The share of the finished trials' updates that were clipped."""
        clipped = total = 0.0
        for trial in self.scored:
            before = 0
            for step, share in trial.logged("clip_fraction").items():
                clipped += share * (step - before)  # a line has the mean since the line before
                before = step
            total += before
        return clipped / total if total else math.nan


def mean_of(values: Iterable[float | None]) -> float:
    """Return the mean of the values that are known, or NaN."""
    return statistics.fmean([value for value in values if value is not None] or [math.nan])


def grouped(
    items: Iterable[Any], values_of: Callable[[Any], dict[str, Any]]
) -> list[tuple[dict[str, Any], list[Any]]]:
    """Group runs or settings whose values are equal, in the order in which they come."""
    groups: dict[str, tuple[dict[str, Any], list[Any]]] = {}
    spellings: dict[tuple[str, str], Any] = {}  # 1 and 1.0 get the same one
    for item in items:
        values = {
            k: spellings.setdefault((k, comparable(v)), v) for k, v in values_of(item).items()
        }
        groups.setdefault(as_overrides(values), (values, []))[1].append(item)
    return list(groups.values())


def by_keys(
    settings: Iterable[Setting], keys: Sequence[str]
) -> list[tuple[dict[str, Any], list[Setting]]]:
    """Group settings by their values of some keys."""
    return grouped(settings, lambda setting: {key: setting.values[key] for key in keys})


def follows(settings: Sequence[Setting], key: str, other: str) -> bool:
    """Tell whether a key has one value for each of the other's, as a zipped key has."""
    return len(by_keys(settings, [other, key])) == len(by_keys(settings, [other]))


def in_order(value: Any) -> tuple[int, float]:
    """Sort a key's values: numbers rising, and null last, since no limit is the largest."""
    return (0, value) if is_number(value) else (1 + (value is None), 0)


def in_their_order(
    settings: Iterable[Setting], keys: Sequence[str]
) -> list[tuple[dict[str, Any], list[Setting]]]:
    """Group settings by some keys, and sort the groups by their values."""
    groups = by_keys(settings, keys)
    return sorted(groups, key=lambda group: [(in_order(v), show(v)) for v in group[0].values()])


def values_of(settings: Iterable[Setting], key: str) -> list[Any]:
    return sorted((values[key] for values, _ in by_keys(settings, [key])), key=in_order)


def folds_in(runs: Sequence[Trial]) -> Folds:
    """Return the folds that any of the runs has."""
    folds: Folds = {}
    for run in runs:
        if run.has_folds:
            folds.setdefault(run.value("data.folds"), set()).add(run.fold)
    return folds


def explain_folds(folds: Folds) -> str:
    counts = [
        str(total) if len(own) == total else f"{len(own)} of the {total}"
        for total, own in folds.items()
    ]
    return (
        f"A score is the mean over {' or '.join(counts)} folds. They share training rows, "
        "so they count as one run, and a seed that lacks a fold is left out."
    )


def as_overrides(values: Mapping[str, Any], separator: str = " ") -> str:
    return separator.join(f"{key}={show(value)}" for key, value in values.items())
