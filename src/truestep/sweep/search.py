"""hydra/sweeper=search: Optuna proposes settings from Hydra's overrides, and halving races them."""

import logging
import math
import warnings
from dataclasses import dataclass
from typing import Any

import optuna
from hydra.core.override_parser.types import Override

from truestep.analysis.settings import as_overrides
from truestep.config.compose import unresolved
from truestep.errors import UsageError
from truestep.run.job import Job
from truestep.storage.runs import replicate_keys
from truestep.sweep.axes import key_in
from truestep.sweep.coordinator import Sweep
from truestep.sweep.halving import END, Candidate, Halving, HalvingSettings, sweeper_settings
from truestep.sweep.trial import say_once
from truestep.utils.console import log
from truestep.utils.keys import key_of
from truestep.utils.options import Count, Seed

OLDEST_OPTUNA = 4
ZIPPED = "sweep.zip"  # the dimension whose choices are the places in the zipped keys' values
DIGITS = 3  # to which proposals are rounded


class SearchSettings(HalvingSettings):
    trials: Count
    batch: Count
    seed: Seed


@dataclass
class Choices:
    key: str  # with its + or its package
    values: list[str]
    is_ordered: bool  # a range, in which neighbours are alike
    is_log: bool = False

    def suggest(self, trial: optuna.Trial) -> str:
        if self.is_ordered:
            place = trial.suggest_int(self.key, 1, len(self.values), log=self.is_log)
            return self.values[place - 1]
        return str(trial.suggest_categorical(self.key, self.values))

    def samples(self) -> list[str]:
        return [self.values[0], self.values[-1]] if self.is_ordered else self.values


@dataclass
class Interval:
    """The numbers from `start` up to `end`, which Hydra leaves out."""

    key: str
    start: float
    end: float
    is_log: bool

    def suggest(self, trial: optuna.Trial) -> str:
        if isinstance(self.start, int) and isinstance(self.end, int):
            return str(trial.suggest_int(self.key, self.start, self.end - 1, log=self.is_log))
        return self._rounded(trial.suggest_float(self.key, self.start, self.end, log=self.is_log))

    def samples(self) -> list[str]:
        if isinstance(self.start, int):
            return [str(self.start), str(self.end - 1)]
        margin = 0.0 if self.is_log else (self.end - self.start) / 1000
        return [self._rounded(self.start + margin), self._rounded(self.end - margin)]

    def looks_whole(self) -> bool:
        """Return whether it gives floats, although it was typed like a range of whole numbers."""
        is_float = isinstance(self.start, float)
        return is_float and self.start % 1 == self.end % 1 == 0 and self.end - self.start > 1

    def edges(self) -> list[float]:
        """Return where the interval's lowest twentieth ends, and where its highest begins."""
        if self.is_log:
            margin = (self.end / self.start) ** 0.05
            return [self.start * margin, self.end / margin]
        margin = (self.end - self.start) / 20
        return [self.start + margin if self.start else 0.0, self.end - margin]

    def _rounded(self, value: float) -> str:
        """Round a proposal to a value that people can read. A narrow interval needs more digits."""
        narrowness = abs(value) / (self.end - self.start)
        digits = DIGITS + max(0, math.floor(math.log10(narrowness or 1)))
        rounded = (float(f"{value:.{count}g}") for count in range(digits, 18))
        inside = (one for one in rounded if self.start < one < self.end or one == value)
        return repr(next(inside))


def dimension_of(override: Override) -> Choices | Interval:
    """Turn a sweep override into one dimension of the search space."""
    key, line = override.get_key_element(), override.input_line
    sweep: Any = override.value()
    tags: set[str] = getattr(sweep, "tags", set())
    if unknown := sorted(tags - {"log"}):
        raise UsageError(f"{line}: the search knows the tag log, but not {unknown[0]}.")
    if override.is_interval_sweep():
        if not -math.inf < sweep.start < sweep.end < math.inf:
            raise UsageError(f"{line}: an interval goes from a lower number to a higher one.")
        if tags and sweep.start <= 0:
            raise UsageError(f"{line}: a log interval must begin above 0.")
        return Interval(key, sweep.start, sweep.end, bool(tags))
    if not (values := list(override.sweep_string_iterator())):
        raise UsageError(f"{line} gives no values. A range leaves out its end.")
    if override.is_range_sweep():  # Hydra adds up its steps, with their rounding
        values = [repr(float(f"{float(v):.12g}")) if "." in v else v for v in values]
    return Choices(key, values, override.is_range_sweep(), bool(tags))


class Search:
    """Asks Optuna for settings in batches, and races each batch by halving."""

    def __init__(self, sweep: Sweep) -> None:
        if int(optuna.__version__.partition(".")[0]) < OLDEST_OPTUNA:
            raise UsageError(
                f"hydra/sweeper=search needs Optuna {OLDEST_OPTUNA} or later, not "
                f"{optuna.__version__}, which Hydra's own plugin installs. Upgrade it."
            )
        self._sweep = sweep
        self.settings = sweeper_settings(SearchSettings, sweep.master.hydra.sweeper)
        # Seeds, splits and folds are averaged over. To search them would only find a lucky one.
        averaged = replicate_keys(unresolved(sweep.master).get("data.folds") is not None)
        overrides = sweep.overrides
        swept = [one for one in overrides if one.is_sweep_override()]
        axes = sweep.axes
        conditions = [one for one in swept if axes.is_condition(key_in(one))]
        searched = [one for one in swept if key_in(one) not in averaged and one not in conditions]
        zipped = [one for one in searched if key_in(one) in axes.zip]
        if zipped and len(zipped) < len(axes.zip):
            raise UsageError("sweep.zip pairs a seed with a key that hydra/sweeper=search chooses.")
        if not searched:
            raise UsageError(
                "hydra/sweeper=search has nothing to search over. Give it a space, such as "
                "'optimizer.lr=tag(log,interval(1e-4,1e-1))'."
            )
        for one in swept:
            if one.is_interval_sweep() and one not in (*searched, *conditions):
                raise UsageError(f"{one.input_line}: seeds are averaged over, so list them: 0,1,2.")
        self._space = [dimension_of(one) for one in searched if one not in zipped]
        if zipped:
            self._space.append(Choices(ZIPPED, list(map(str, range(len(axes.zipped)))), False))
        self._order = [override.get_key_element() for override in overrides]
        self._conditions = sweep.grid_of(conditions)
        self._seeds = sweep.grid_of([o for o in overrides if o not in (*searched, *conditions)])
        self._known: dict[tuple[str, ...], Candidate] = {}

    def sample_jobs(self) -> list[Job]:
        """Return a job for each choice and each end of an interval, to check before any runs."""
        usual = {dimension.key: dimension.samples()[0] for dimension in self._space}
        points = [usual | {one.key: value} for one in self._space for value in one.samples()]
        trials = dict.fromkeys(
            tuple(self._trials_at(point, condition)[0])
            for condition in self._conditions
            for point in points
        )
        try:
            return self._sweep.jobs_for(list(map(list, trials)))
        except UsageError as mistake:
            for one in self._space:
                if isinstance(one, Interval) and one.looks_whole():
                    whole = f"int(interval({one.start:g},{one.end:g}))"
                    raise UsageError(f"{mistake}\nFor whole numbers, write {whole}.") from None
            raise

    def _trials_at(self, point: dict[str, str], condition: list[str]) -> list[list[str]]:
        """Return a setting's overrides for each seed, in the order in which they were typed."""
        chosen = [*condition, *(f"{key}={value}" for key, value in point.items() if key != ZIPPED)]
        chosen += self._sweep.axes.zipped[int(point[ZIPPED])] if ZIPPED in point else []
        return [
            sorted([*fixed, *chosen], key=lambda one: self._order.index(one.partition("=")[0]))
            for fixed in self._seeds
        ]

    def run(self) -> None:
        edges = {key_of(one.key): one.edges() for one in self._space if isinstance(one, Interval)}
        rule = self._sweep.racing_rule
        self._sweep.early_stopping = {"sweeper": "search", "edges": edges, "score": rule}
        optuna.logging.set_verbosity(logging.ERROR)
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        for condition in self._conditions:
            if condition:
                say_once(f"At {' '.join(condition)}:")
            self._search(condition)

    def _search(self, condition: list[str]) -> None:
        halving = Halving(self._sweep, self.settings)
        trials, batch, seed = self.settings.trials, self.settings.batch, self.settings.seed
        # Settings are asked for in batches, and `constant_liar` keeps those of one batch apart.
        sampler = optuna.samplers.TPESampler(seed=seed, multivariate=True, constant_liar=True)
        study = optuna.create_study(sampler=sampler)
        for first in range(0, trials, batch):
            last = min(first + batch, trials)
            say_once(f"Proposals {first + 1} to {last} of {trials}")
            asked = [study.ask() for _ in range(first, last)]
            candidates = [self._candidate(trial, condition) for trial in asked]
            new = [one for one in candidates if one and one not in halving.candidates]
            halving.race(list(dict.fromkeys(new)))
            for trial, candidate in zip(asked, candidates, strict=True):
                _tell(study, trial, candidate)
        halving.run_finals()
        halving.run_challengers()

    def _candidate(self, trial: optuna.Trial, condition: list[str]) -> Candidate | None:
        """Return the proposed setting, or None if its values don't go together."""
        point = {dimension.key: dimension.suggest(trial) for dimension in self._space}
        if known := self._known.get(name := (*condition, *point.values())):
            return known
        number = self._conditions.index(condition) * self.settings.trials + trial.number
        trials = enumerate(self._trials_at(point, condition), start=number * len(self._seeds))
        try:
            jobs = [self._sweep.job_for(*numbered) for numbered in trials]
        except UsageError as mistake:
            log.warning(f"{as_overrides(point)} is left out: {mistake}")
            return None
        return self._known.setdefault(name, Candidate(jobs))


def _tell(study: optuna.Study, trial: optuna.Trial, candidate: Candidate | None) -> None:
    """Tell Optuna the outcome. It ranks pruned trials by how far they came, the unscored last."""
    standings = candidate.standings if candidate and not candidate.is_broken else {}
    if END in standings:
        study.tell(trial, standings[END][0])
        return
    for round_number, standing in enumerate(standings.values()):
        trial.report(standing[0], round_number)
    study.tell(trial, state=optuna.trial.TrialState.PRUNED)
