"""Lowering the rate when the monitored score stops improving."""

from typing import Annotated, Any

import torch
from pydantic import Field
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from truestep.engine.schedule import Schedule
from truestep.optim.decay import DecayConfig
from truestep.optim.scheduler_config import TrainingPlan, WarmupSchedule
from truestep.options import Auto, NonNegative, Whole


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
        super().__init__(optimizer, config.warmup_steps, plan, lambda *_: self._group["lr"])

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
