"""The learning rate over a run."""

import warnings
from typing import Any

from torch.optim.lr_scheduler import LRScheduler


class Schedule:
    """A PyTorch scheduler whose state is its step, so a resumed run may change length or peak."""

    def __init__(self, scheduler: LRScheduler) -> None:
        self.scheduler = scheduler

    @property
    def lr(self) -> float:
        """The rate of the next update, for parameters whose multiple of it is 1."""
        group = self.scheduler.optimizer.param_groups[0]
        return group["lr"] / group.get("lr_scale", 1.0)

    def step(self) -> None:
        self.scheduler.step()

    def after_evaluation(self, score: float) -> None:
        """Only the plateau schedule listens."""

    def seek(self, step: int) -> None:
        self.scheduler.last_epoch = step - 1
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*lr_scheduler\.step\(\)")  # about the call order
            self.scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.scheduler.last_epoch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seek(state["last_epoch"])
