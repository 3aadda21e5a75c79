"""Telling a spike from noise, by the loss and the gradient's norm of the global batch.

A mean and a standard deviation won't do. A falling loss widens the deviation, which hides a spike,
and one hard example among easy ones is dozens of deviations up. So a rise counts against the
largest recent rises, and against the size that the value has had.
"""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from truestep.engine.history import Outcome
from truestep.utils.console import log

MARGIN = 5.0  # times the largest recent rise
LEAST_RISE_OF_LOSS, LEAST_RISE_OF_NORM = 0.25, 3.0  # times the highest recent level
FOLLOWING, FADING = 0.1, 0.999  # per update: how the level follows, and how the extremes fade
FIRST_UPDATES = 16  # know little of the noise, so their bar is higher
LONGEST_STREAK = 20  # beyond so many spikes in a row, that is the run's new level


@dataclass(slots=True)
class Level:
    """Where a value has been lately, without its spikes."""

    count: int = 0
    mean: float = 0.0
    highest_mean: float = 0.0
    largest_rise: float = 0.0

    def bar(self, least_rise: float) -> float:
        """Return the rise above the mean that makes a spike."""
        bar = max(MARGIN * self.largest_rise, least_rise * self.highest_mean) or math.inf
        return bar * max(1.0, FIRST_UPDATES / (self.count or 1))

    def add(self, value: float) -> None:
        rise, self.count = value - self.mean, self.count + 1
        if self.count > 1:
            self.largest_rise = max(rise, FADING * self.largest_rise)
        self.mean += rise * max(FOLLOWING, 1 / self.count)
        self.highest_mean = max(abs(self.mean), FADING * self.highest_mean)


@dataclass(slots=True)
class Levels:
    """Those of one phase."""

    loss: Level = field(default_factory=Level)
    norm: Level = field(default_factory=Level)
    streak: int = 0

    def are_far_below(self, outcome: Outcome, fullness: float) -> bool:
        if not outcome.is_finite():
            return self.loss.count > 0
        weight = math.sqrt(min(1.0, fullness))  # a short batch is noisier
        if weight * (outcome.loss - self.loss.mean) > self.loss.bar(LEAST_RISE_OF_LOSS):
            return True
        return weight * (outcome.norm - self.norm.mean) > self.norm.bar(LEAST_RISE_OF_NORM)


class Spike(NamedTuple):
    step: int  # of the update itself, counted from 1
    phase: str | None
    loss: float
    norm: float
    usual_loss: float
    usual_norm: float
    is_skipped: bool


class Skipped(Exception):
    """This optimizer step is left out."""

    def __init__(self, spike: Spike, outcome: Outcome) -> None:
        self.spike, self.outcome = spike, outcome


class Spikes:
    """Judges the first gradient of each optimizer step. All ranks come to the same result."""

    def __init__(self, skips: bool = False) -> None:
        self.skips = skips
        self.steps: list[int] = []
        self.on_spike: Callable[[Spike], None] = lambda _: None  # the weights haven't moved yet
        self._levels: dict[str, Levels] = {}
        self._awaited: tuple[int, str | None] | None = None

    def expect(self, step: int, phase: str | None) -> None:
        """Begin an optimizer step. A closure's further gradients belong to a step under way."""
        self._awaited = step, phase

    def judge(self, outcome: Outcome, fullness: float) -> None:
        """Note a batch, which has this share of the usual size. Raise if it is to be skipped."""
        if self._awaited is None or not (self.skips or outcome.is_finite()):
            return
        (step, phase), self._awaited = self._awaited, None
        levels = self._levels.get(phase or "") or self._start_over(phase)
        if levels.are_far_below(outcome, fullness):
            if levels.streak < LONGEST_STREAK:
                self._note_spike(step, phase, outcome, levels)
                return
            if self.skips:
                log.warning(f"After {LONGEST_STREAK} spikes in a row, step {step:,} isn't skipped.")
            levels = self._start_over(phase)
        levels.streak = 0
        levels.loss.add(outcome.loss)
        levels.norm.add(outcome.norm)

    def _start_over(self, phase: str | None) -> Levels:
        self._levels[phase or ""] = levels = Levels()
        return levels

    def _note_spike(self, step: int, phase: str | None, outcome: Outcome, levels: Levels) -> None:
        levels.streak += 1
        if step not in self.steps[-1:]:
            self.steps.append(step)
        usual = levels.loss.mean, levels.norm.mean
        spike = Spike(step, phase, outcome.loss, outcome.norm, *usual, self.skips)
        if self.skips:
            outcome.is_skipped = True
            raise Skipped(spike, outcome)
        self.on_spike(spike)

    def state_dict(self) -> dict[str, Any]:
        levels = {phase: asdict(levels) for phase, levels in self._levels.items()}
        return {"steps": list(self.steps), "levels": levels}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = list(state["steps"])
        self._levels = {
            phase: Levels(Level(**one["loss"]), Level(**one["norm"]), one["streak"])
            for phase, one in state["levels"].items()
        }
