"""The built-in options of `scheduler`, and the warm-up that most of them share."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from truestep.engine.optimizers import optimizers_in
from truestep.engine.schedule import ScaledSchedule, Schedule, StepSchedule
from truestep.errors import UsageError
from truestep.utils.options import (
    Auto,
    Count,
    NonNegative,
    OnResume,
    Option,
    Positive,
    Refused,
    Whole,
)

LONGEST_DERIVED_WARMUP = 100
AtLeastOne = Annotated[float, Field(ge=1)]


@dataclass(frozen=True)
class ScheduleInputs:
    """The run that a schedule must fit."""

    total_steps: int
    steps_per_epoch: int  # of the first epoch, where they differ
    epoch_at: Callable[[int], int]  # of the update that follows so many
    monitor_mode: Literal["min", "max"] = "min"
    peak_lr: float = 0.0  # known once the optimizer is built

    def share_of_peak(self, lr: float) -> float:
        return lr / self.peak_lr if self.peak_lr else 0.0


class SchedulerConfig(Option):
    unmarked_keys: ClassVar[OnResume] = OnResume.APPLIED
    name: Refused[str]

    def build(self, optimizer: Optimizer, run: ScheduleInputs) -> Schedule:
        raise NotImplementedError

    def check_fits(self, peak_lr: float | None, total_steps: int | None) -> None:
        """Raise if the keys don't fit the run. What isn't known yet is None."""

    def check_is_stateless(self, total_steps: int) -> None:
        """Raise if a rate depends on more than the step, since no checkpoint would hold that."""

    def has_own_scheduler(self) -> bool:
        """Return whether the schedule is a user's object, whose state must be saved."""
        return False

    def kept(self) -> AbstractContextManager[Any]:
        """Return a context that undoes what a trial does to a scheduler that the user holds."""
        return nullcontext()


class ConstantConfig(SchedulerConfig):
    """A linear warm-up, then the peak. Subclasses bend it with `shape`."""

    warmup_steps: Whole | Auto = 0

    def shape(self, step: int, warmup: int, run: ScheduleInputs) -> float:
        """Return the rate of the update after `step` updates, as a multiple of the peak."""
        return 1.0

    def build(self, optimizer: Optimizer, run: ScheduleInputs) -> Schedule:
        is_flat = type(self) is ConstantConfig and not self.warmup_steps
        return Schedule(optimizer) if is_flat else WarmupSchedule(optimizer, self, run)

    def check_fits(self, peak_lr: float | None, total_steps: int | None) -> None:
        if total_steps and self.warmup_steps != "auto" and self.warmup_steps > total_steps:
            raise UsageError(
                f"scheduler.warmup_steps={self.warmup_steps} is longer than the run, "
                f"which has {total_steps} updates. Choose 0 to {total_steps}, or auto."
            )


class WarmupSchedule(ScaledSchedule):
    def __init__(self, optimizer: Optimizer, config: ConstantConfig, run: ScheduleInputs) -> None:
        self._config, self._run = config, run
        derived = min(LONGEST_DERIVED_WARMUP, run.total_steps // 10)
        self.warmup = derived if config.warmup_steps == "auto" else config.warmup_steps
        super().__init__(optimizer, self._multiple)

    def _multiple(self, step: int) -> float:
        rise = min(1.0, (step + 1) / max(1, self.warmup))
        return rise * self._config.shape(step, self.warmup, self._run)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"warmup_steps": self.warmup}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._config.warmup_steps == "auto":  # a run made longer must not warm up again
            self.warmup = state.get("warmup_steps", 0)
        super().load_state_dict(state)


class DecayConfig(ConstantConfig):
    warmup_steps: Whole | Auto = "auto"
    min_lr: NonNegative = 0.0

    def check_fits(self, peak_lr: float | None, total_steps: int | None) -> None:
        super().check_fits(peak_lr, total_steps)
        if peak_lr is not None and self.min_lr > peak_lr:
            raise UsageError(
                f"scheduler.min_lr={self.min_lr:g} is above the peak rate. "
                f"Choose 0 to {peak_lr:g} (optimizer.lr)."
            )


class CosineConfig(DecayConfig):
    interval: Literal["step", "epoch"] = "step"

    def shape(self, step: int, warmup: int, run: ScheduleInputs) -> float:
        if self.interval == "epoch":
            done = run.epoch_at(step) / (run.epoch_at(run.total_steps - 1) + 1)
        else:
            done = max(0, step - warmup) / max(1, run.total_steps - warmup)
        floor = run.share_of_peak(self.min_lr)
        return floor + (1 - floor) * (1 + math.cos(math.pi * done)) / 2


class WarmupStableDecayConfig(DecayConfig):
    decay_share: Annotated[float, Field(gt=0, le=1)] = 0.2

    def shape(self, step: int, warmup: int, run: ScheduleInputs) -> float:
        total, floor = run.total_steps, run.share_of_peak(self.min_lr)
        length = max(1, min(round(self.decay_share * total), total - warmup))
        return floor + (1 - floor) * min(1.0, (total - step) / length)


class PlateauConfig(DecayConfig):
    warmup_steps: Whole | Auto = 0
    factor: Annotated[float, Field(gt=0, lt=1)] = 0.1
    patience: Whole = 10
    threshold: NonNegative = 1e-4
    cooldown: Whole = 0

    def build(self, optimizer: Optimizer, run: ScheduleInputs) -> Schedule:
        return PlateauSchedule(optimizer, self, run)


class PlateauSchedule(WarmupSchedule):
    """Lets ReduceLROnPlateau lower a dummy's rate from 1, and scales all groups by that."""

    interval = "evaluation"
    needs_score = True

    def __init__(self, optimizer: Optimizer, config: PlateauConfig, run: ScheduleInputs) -> None:
        dummy = torch.optim.SGD([torch.zeros(1)], lr=1.0)
        self._group = dummy.param_groups[0]
        self._rule = ReduceLROnPlateau(
            dummy,
            mode=run.monitor_mode,
            min_lr=run.share_of_peak(config.min_lr),
            eps=run.share_of_peak(1e-8),
            **config.model_dump(include={"factor", "patience", "threshold", "cooldown"}),
        )
        super().__init__(optimizer, config, run)

    def _multiple(self, step: int) -> float:
        return super()._multiple(step) * self._group["lr"]

    def after_evaluation(self, score: float) -> None:
        self._rule.step(score)
        self.seek(self.steps)

    def state_dict(self) -> dict[str, Any]:
        seen = ("best", "num_bad_epochs", "cooldown_counter")
        rule = {name: getattr(self._rule, name) for name in seen}
        return super().state_dict() | {"multiple": self._group["lr"], "plateau": rule}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._group["lr"] = state["multiple"]
        vars(self._rule).update(state["plateau"])
        super().load_state_dict(state)


class OneCycleConfig(SchedulerConfig):
    div_factor: AtLeastOne = 25.0
    cycle_momentum: bool = False
    pct_start: Annotated[float, Field(gt=0, lt=1)] = 0.3
    final_div_factor: Positive = 1e4
    anneal_strategy: Literal["cos", "linear"] = "cos"

    def build(self, optimizer: Optimizer, run: ScheduleInputs) -> Schedule:
        settings = self.model_dump(exclude={"name"})
        # With a rise of exactly one update PyTorch divides by zero; a hair less starts at the peak.
        if math.isclose(self.pct_start * run.total_steps, 1.0, rel_tol=1e-12):
            settings["pct_start"] *= 1 - 1e-9

        def make(one: Optimizer) -> LRScheduler:
            return OneCycleLR(
                one, _peak_rates(one, self.cycle_momentum), run.total_steps, **settings
            )

        return StepSchedule(optimizer, list(map(make, optimizers_in(optimizer))))


class CyclicConfig(SchedulerConfig):
    div_factor: AtLeastOne = 10.0
    cycle_momentum: bool = False
    cycles: Count = 4
    mode: Literal["triangular", "triangular2"] = "triangular"

    def build(self, optimizer: Optimizer, run: ScheduleInputs) -> Schedule:
        return StepSchedule(optimizer, [self._make(run, one) for one in optimizers_in(optimizer)])

    def _make(self, run: ScheduleInputs, optimizer: Optimizer) -> LRScheduler:
        peaks = _peak_rates(optimizer, self.cycle_momentum)
        return CyclicLR(
            optimizer,
            base_lr=[peak / self.div_factor for peak in peaks],
            max_lr=peaks,
            step_size_up=max(1, run.total_steps // (2 * self.cycles)),
            mode=self.mode,
            cycle_momentum=self.cycle_momentum,
        )


def _peak_rates(optimizer: Optimizer, cycle_momentum: bool) -> list[float]:
    if cycle_momentum and not optimizer.defaults.keys() & {"momentum", "betas"}:
        raise UsageError("scheduler.cycle_momentum=true needs an optimizer that has momentum.")
    return [group["lr"] for group in optimizer.param_groups]
