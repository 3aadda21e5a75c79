"""Hydra's sweep overrides as a space for Optuna."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hydra.core.override_parser.types import Override

from truestep.errors import UsageError

if TYPE_CHECKING:
    from optuna import Trial

DIGITS = 3


@dataclass
class Choices:
    key: str  # with its + or its package
    values: list[str]
    is_ordered: bool  # a range, in which neighbours are alike
    is_log: bool = False

    def suggest(self, trial: "Trial") -> str:
        if self.is_ordered:
            place = trial.suggest_int(self.key, 1, len(self.values), log=self.is_log)
            return self.values[place - 1]
        return str(trial.suggest_categorical(self.key, self.values))

    def samples(self) -> list[str]:
        return [self.values[0], self.values[-1]] if self.is_ordered else self.values


@dataclass
class Interval:
    """As Hydra means it: without its end."""

    key: str
    start: float
    end: float
    is_log: bool

    def suggest(self, trial: "Trial") -> str:
        if isinstance(self.start, int) and isinstance(self.end, int):
            return str(trial.suggest_int(self.key, self.start, self.end - 1, log=self.is_log))
        return self._rounded(trial.suggest_float(self.key, self.start, self.end, log=self.is_log))

    def samples(self) -> list[str]:
        if isinstance(self.start, int):
            return [str(self.start), str(self.end - 1)]
        margin = 0.0 if self.is_log else (self.end - self.start) / 1000
        return [self._rounded(self.start + margin), self._rounded(self.end - margin)]

    def edges(self) -> list[float]:
        """Beyond these a value is in the outer twentieth of the interval."""
        if self.is_log:
            margin = (self.end / self.start) ** 0.05
            return [self.start * margin, self.end / margin]
        margin = (self.end - self.start) / 20
        return [self.start + margin if self.start else 0.0, self.end - margin]

    def _rounded(self, value: float) -> str:
        """The trial runs with the value that people read. A narrow interval needs more digits."""
        narrowness = abs(value) / (self.end - self.start)
        digits = DIGITS + max(0, math.floor(math.log10(narrowness or 1)))
        spelled = (float(f"{value:.{count}g}") for count in range(digits, 18))
        inside = (one for one in spelled if self.start < one < self.end or one == value)
        return repr(next(inside))


Dimension = Choices | Interval


def dimension_of(override: Override) -> Dimension:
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
