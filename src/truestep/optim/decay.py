"""Schedules that fall from the peak to a floor."""

import math
from typing import Annotated, Literal

from pydantic import Field

from truestep.errors import UsageError
from truestep.optim.scheduler_config import ConstantConfig, TrainingPlan
from truestep.options import Auto, NonNegative, Whole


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
