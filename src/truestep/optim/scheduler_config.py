"""What every option of `scheduler` does, and the warm-up that most of them share."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from truestep.engine.schedule import Schedule
from truestep.errors import UsageError
from truestep.options import Auto, OnResume, Option, Refused, Whole

LONGEST_DERIVED_WARMUP = 100


@dataclass(frozen=True)
class TrainingPlan:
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

    def build(self, optimizer: Optimizer, plan: TrainingPlan) -> Schedule:
        raise NotImplementedError

    def check_fits(self, peak_lr: float, total_steps: int | None) -> None:
        """The run's length may be unknown until its data is read."""


class ConstantConfig(SchedulerConfig):
    """A linear warm-up, then the peak. Subclasses bend it with `shape`."""

    warmup_steps: Whole | Auto = 0

    def shape(self, step: int, warmup: int, plan: TrainingPlan) -> float:
        """The rate of the update after `step` updates, as a multiple of the peak."""
        return 1.0

    def build(self, optimizer: Optimizer, plan: TrainingPlan) -> Schedule:
        return WarmupSchedule(optimizer, self, plan)

    def check_fits(self, peak_lr: float, total_steps: int | None) -> None:
        if total_steps and self.warmup_steps != "auto" and self.warmup_steps > total_steps:
            raise UsageError(
                f"scheduler.warmup_steps={self.warmup_steps} is longer than the run, "
                f"which has {total_steps} updates. Choose 0 to {total_steps}, or auto."
            )


class WarmupSchedule(Schedule):
    def __init__(self, optimizer: Optimizer, config: ConstantConfig, plan: TrainingPlan) -> None:
        self._config, self._plan = config, plan
        derived = min(LONGEST_DERIVED_WARMUP, plan.total_steps // 10)
        self.warmup = derived if config.warmup_steps == "auto" else config.warmup_steps
        super().__init__(LambdaLR(optimizer, self._factor))

    def _factor(self, step: int) -> float:
        rise = min(1.0, (step + 1) / max(1, self.warmup))
        return rise * self._config.shape(step, self.warmup, self._plan)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"warmup_steps": self.warmup}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._config.warmup_steps == "auto":  # a run made longer must not warm up again
            self.warmup = state["warmup_steps"]
        super().load_state_dict(state)
