"""The schedules that change the rate: decays to a floor, and PyTorch's cycles."""

import math
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR, ReduceLROnPlateau

from truestep.engine.schedule import Schedule
from truestep.errors import UsageError
from truestep.optim.scheduler_config import (
    ConstantConfig,
    SchedulerConfig,
    TrainingPlan,
    WarmupSchedule,
)
from truestep.options import Auto, Count, NonNegative, Positive, Whole

Divisor = Annotated[float, Field(ge=1)]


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

    def shape(self, step: int, warmup: int, plan: TrainingPlan) -> float:
        if self.interval == "epoch":
            epochs = math.ceil(plan.total_steps / plan.steps_per_epoch)
            done = (step // plan.steps_per_epoch) / epochs
        else:
            done = max(0, step - warmup) / max(1, plan.total_steps - warmup)
        floor = plan.share_of_peak(self.min_lr)
        return floor + (1 - floor) * (1 + math.cos(math.pi * done)) / 2


class WarmupStableDecayConfig(DecayConfig):
    decay_share: Annotated[float, Field(gt=0, le=1)] = 0.2

    def shape(self, step: int, warmup: int, plan: TrainingPlan) -> float:
        total, floor = plan.total_steps, plan.share_of_peak(self.min_lr)
        length = max(1, min(round(self.decay_share * total), total - warmup))
        return floor + (1 - floor) * min(1.0, (total - step) / length)


class PlateauConfig(DecayConfig):
    warmup_steps: Whole | Auto = 0
    factor: Annotated[float, Field(gt=0, lt=1)] = 0.1
    patience: Whole = 10
    threshold: NonNegative = 1e-4
    cooldown: Whole = 0

    def build(self, optimizer: Optimizer, plan: TrainingPlan) -> Schedule:
        return PlateauSchedule(optimizer, self, plan)


class PlateauSchedule(WarmupSchedule):
    """ReduceLROnPlateau lowers a stand-in's rate from 1, and all groups follow that multiple."""

    def __init__(self, optimizer: Optimizer, config: PlateauConfig, plan: TrainingPlan) -> None:
        stand_in = torch.optim.SGD([torch.zeros(1)], lr=1.0)
        self._group = stand_in.param_groups[0]
        self._rule = ReduceLROnPlateau(
            stand_in,
            mode=plan.monitor_mode,
            min_lr=plan.share_of_peak(config.min_lr),
            eps=plan.share_of_peak(1e-8),
            **config.model_dump(include={"factor", "patience", "threshold", "cooldown"}),
        )
        super().__init__(optimizer, config, plan)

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
    div_factor: Divisor = 25.0
    cycle_momentum: bool = False
    pct_start: Annotated[float, Field(gt=0, lt=1)] = 0.3
    final_div_factor: Positive = 1e4
    anneal_strategy: Literal["cos", "linear"] = "cos"

    def build(self, optimizer: Optimizer, plan: TrainingPlan) -> Schedule:
        peaks = _peak_rates(optimizer, self.cycle_momentum)
        settings = self.model_dump(exclude={"name"})
        # With a rise of exactly one update PyTorch divides by zero; a hair less starts at the peak.
        if math.isclose(self.pct_start * plan.total_steps, 1.0, rel_tol=1e-12):
            settings["pct_start"] *= 1 - 1e-9
        return Schedule(OneCycleLR(optimizer, peaks, plan.total_steps, **settings))


class CyclicConfig(SchedulerConfig):
    div_factor: Divisor = 10.0
    cycle_momentum: bool = False
    cycles: Count = 4
    mode: Literal["triangular", "triangular2"] = "triangular"

    def build(self, optimizer: Optimizer, plan: TrainingPlan) -> Schedule:
        peaks = _peak_rates(optimizer, self.cycle_momentum)
        scheduler = CyclicLR(
            optimizer,
            base_lr=[peak / self.div_factor for peak in peaks],
            max_lr=peaks,
            step_size_up=max(1, plan.total_steps // (2 * self.cycles)),
            mode=self.mode,
            cycle_momentum=self.cycle_momentum,
        )
        return Schedule(scheduler)


def _peak_rates(optimizer: Optimizer, cycle_momentum: bool) -> list[float]:
    if cycle_momentum and not optimizer.defaults.keys() & {"momentum", "betas"}:
        raise UsageError("scheduler.cycle_momentum=true needs an optimizer that has momentum.")
    return [group["lr"] for group in optimizer.param_groups]
