"""The options of `scheduler`, and the warm-up that most of them share."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LambdaLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from truestep.engine.optimizers import Schedule
from truestep.errors import UsageError
from truestep.utils import randomness, user_code
from truestep.utils.calling import accepts
from truestep.utils.options import (
    Auto,
    Count,
    CustomOption,
    NonNegative,
    OnResume,
    Option,
    Positive,
    Refused,
    Whole,
)

LONGEST_DERIVED_WARMUP = 100
CONTRACT = "a function shape(step, total_steps) that gives a multiple of optimizer.lr"
AtLeastOne = Annotated[float, Field(ge=1)]


@dataclass(frozen=True)
class ScheduleInputs:
    """The run that a schedule must fit."""

    peak_lr: float
    total_steps: int
    steps_per_epoch: int
    monitor_mode: Literal["min", "max"]

    def share_of_peak(self, lr: float) -> float:
        return lr / self.peak_lr if self.peak_lr else 0.0


class SchedulerConfig(Option):
    unmarked_keys: ClassVar[OnResume] = OnResume.APPLIED
    name: Refused[str]

    def build(self, optimizer: Optimizer, run: ScheduleInputs) -> Schedule:
        raise NotImplementedError

    def check_fits(self, peak_lr: float, total_steps: int | None) -> None:
        """Raise if the keys don't fit the run. Its length is None until its data is read."""

    def check_is_stateless(self, total_steps: int) -> None:
        """Raise if a rate depends on more than the step, since no checkpoint would hold that."""


class ConstantConfig(SchedulerConfig):
    """A linear warm-up, then the peak. Subclasses bend it with `shape`."""

    warmup_steps: Whole | Auto = 0

    def shape(self, step: int, warmup: int, run: ScheduleInputs) -> float:
        """Return the rate of the update after `step` updates, as a multiple of the peak."""
        return 1.0

    def build(self, optimizer: Optimizer, run: ScheduleInputs) -> Schedule:
        return WarmupSchedule(optimizer, self, run)

    def check_fits(self, peak_lr: float, total_steps: int | None) -> None:
        if total_steps and self.warmup_steps != "auto" and self.warmup_steps > total_steps:
            raise UsageError(
                f"scheduler.warmup_steps={self.warmup_steps} is longer than the run, "
                f"which has {total_steps} updates. Choose 0 to {total_steps}, or auto."
            )


class WarmupSchedule(Schedule):
    def __init__(self, optimizer: Optimizer, config: ConstantConfig, run: ScheduleInputs) -> None:
        self._config, self._run = config, run
        derived = min(LONGEST_DERIVED_WARMUP, run.total_steps // 10)
        self.warmup = derived if config.warmup_steps == "auto" else config.warmup_steps
        super().__init__(LambdaLR(optimizer, self._factor))

    def _factor(self, step: int) -> float:
        rise = min(1.0, (step + 1) / max(1, self.warmup))
        return rise * self._config.shape(step, self.warmup, self._run)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"warmup_steps": self.warmup}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._config.warmup_steps == "auto":  # a run made longer must not warm up again
            self.warmup = state["warmup_steps"]
        super().load_state_dict(state)


class DecayConfig(ConstantConfig):
    warmup_steps: Whole | Auto = "auto"
    min_lr: NonNegative = 0.0

    def check_fits(self, peak_lr: float, total_steps: int | None) -> None:
        super().check_fits(peak_lr, total_steps)
        if self.min_lr > peak_lr:
            raise UsageError(
                f"scheduler.min_lr={self.min_lr:g} is above the peak rate. "
                f"Choose 0 to {peak_lr:g} (optimizer.lr)."
            )


class CosineConfig(DecayConfig):
    interval: Literal["step", "epoch"] = "step"

    def shape(self, step: int, warmup: int, run: ScheduleInputs) -> float:
        if self.interval == "epoch":
            epochs = math.ceil(run.total_steps / run.steps_per_epoch)
            done = (step // run.steps_per_epoch) / epochs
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

    def _factor(self, step: int) -> float:
        return super()._factor(step) * self._group["lr"]

    def after_evaluation(self, score: float) -> None:
        self._rule.step(score)
        self.seek(self.scheduler.last_epoch)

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
        peaks = _peak_rates(optimizer, self.cycle_momentum)
        settings = self.model_dump(exclude={"name"})
        # With a rise of exactly one update PyTorch divides by zero; a hair less starts at the peak.
        if math.isclose(self.pct_start * run.total_steps, 1.0, rel_tol=1e-12):
            settings["pct_start"] *= 1 - 1e-9
        return Schedule(OneCycleLR(optimizer, peaks, run.total_steps, **settings))


class CyclicConfig(SchedulerConfig):
    div_factor: AtLeastOne = 10.0
    cycle_momentum: bool = False
    cycles: Count = 4
    mode: Literal["triangular", "triangular2"] = "triangular"

    def build(self, optimizer: Optimizer, run: ScheduleInputs) -> Schedule:
        peaks = _peak_rates(optimizer, self.cycle_momentum)
        scheduler = CyclicLR(
            optimizer,
            base_lr=[peak / self.div_factor for peak in peaks],
            max_lr=peaks,
            step_size_up=max(1, run.total_steps // (2 * self.cycles)),
            mode=self.mode,
            cycle_momentum=self.cycle_momentum,
        )
        return Schedule(scheduler)


def _peak_rates(optimizer: Optimizer, cycle_momentum: bool) -> list[float]:
    if cycle_momentum and not optimizer.defaults.keys() & {"momentum", "betas"}:
        raise UsageError("scheduler.cycle_momentum=true needs an optimizer that has momentum.")
    return [group["lr"] for group in optimizer.param_groups]


class CustomSchedulerConfig(SchedulerConfig, CustomOption):
    def build(self, optimizer: Optimizer, run: ScheduleInputs) -> Schedule:
        shape, total = self._user_shape(), run.total_steps

        def factor(step: int) -> float:
            step = min(step, total - 1)  # PyTorch also asks for the rate after the last update
            value = shape(step, total)
            value = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
            if not (isinstance(value, Real) and 0 <= float(value) < math.inf):
                raise UsageError(
                    f"{self.code}({step}, {total}) gave {value!r}. "
                    "A multiple of the rate is a finite number, and not negative."
                )
            return float(value)

        factor(total)  # a mistake at the end of the run should show now
        return Schedule(LambdaLR(optimizer, factor))

    def check_is_stateless(self, total_steps: int) -> None:
        shape, steps = self._user_shape(), sorted({0, total_steps // 2, total_steps - 1})

        def factors(order: list[int]) -> dict[int, str]:
            with randomness.forked():
                return {step: repr(shape(step, total_steps)) for step in order}

        if factors(steps) != factors(steps[::-1]):
            raise UsageError(
                f"scheduler._target_={self.code} gives another rate when it is asked again for the "
                "same step, so a resume would differ. Make it depend on its arguments alone."
            )

    def _user_shape(self) -> Callable[[int, int], Any]:
        target = self.locate("scheduler")
        if not callable(target) or (inspect.isclass(target) and issubclass(target, LRScheduler)):
            raise UsageError(
                f"scheduler._target_={self.code} must be {CONTRACT}. "
                "A scheduler that keeps state couldn't follow a change of length or rate on resume."
            )
        if inspect.isclass(target):
            shape = self.instantiate("scheduler", {})
        else:
            arguments, positional = self.arguments("scheduler"), self.positional("scheduler")
            # This raises for arguments that the function doesn't take.
            user_code.missing_arguments(target, arguments, "scheduler", positional)
            shape = partial(target, *positional, **arguments)
        if not (callable(shape) and accepts(inspect.signature(shape), 0, 1)):
            raise UsageError(
                f"scheduler._target_={self.code} must be {CONTRACT}. "
                "Give any further argument as +scheduler.NAME=…"
            )
        return shape
