"""PyTorch's cycling schedulers, sized from the run."""

import math
from typing import Annotated, Literal

from pydantic import Field
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR

from truestep.engine.schedule import Schedule
from truestep.errors import UsageError
from truestep.optim.scheduler_config import SchedulerConfig, TrainingPlan
from truestep.options import Count, Positive

Divisor = Annotated[float, Field(ge=1)]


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
