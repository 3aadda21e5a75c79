"""Learning-rate schedules: PyTorch's schedulers, sized from the run and stepped when each
expects."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LambdaLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from truestep.errors import UsageError


@dataclass(frozen=True)
class Course:
    """The run that a schedule must fit."""

    peak_lr: float
    total_steps: int
    steps_per_epoch: int
    monitor_mode: Literal["min", "max"] = "min"

    def share_of_peak(self, lr: float) -> float:
        return lr / self.peak_lr if self.peak_lr else 0.0


def check_warmup(warmup: int, total_steps: int) -> None:
    if warmup > total_steps:
        raise UsageError(
            f"scheduler.warmup_steps={warmup} is longer than the run, which has "
            f"{total_steps} updates. Choose 0 to {total_steps}, or auto."
        )


class Schedule:
    """The rate is a function of the step, so a resumed run may change its length or peak."""

    scheduler: LRScheduler

    def __init__(self, optimizer: Optimizer, course: Course) -> None:
        self.optimizer = optimizer
        self.course = course
        self.peaks = [group["lr"] for group in optimizer.param_groups]

    @property
    def lr(self) -> float:
        """The rate of the next update, for parameters whose multiple of it is 1."""
        group = self.optimizer.param_groups[0]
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


class Constant(Schedule):
    """A linear warm-up, then the peak. Subclasses bend what follows the warm-up."""

    def __init__(
        self, optimizer: Optimizer, course: Course, warmup_steps: int | Literal["auto"] = 0
    ) -> None:
        super().__init__(optimizer, course)
        self._warmup_is_derived = warmup_steps == "auto"
        self.warmup = min(100, course.total_steps // 10) if warmup_steps == "auto" else warmup_steps
        check_warmup(self.warmup, course.total_steps)
        self.scheduler = LambdaLR(optimizer, self._factor)

    def _factor(self, step: int) -> float:
        return min(1.0, (step + 1) / max(1, self.warmup)) * self.shape(step)

    def shape(self, step: int) -> float:
        return 1.0

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"warmup_steps": self.warmup}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._warmup_is_derived:  # a run that was made longer must not warm up again
            self.warmup = state["warmup_steps"]
        super().load_state_dict(state)


class Cosine(Constant):
    def __init__(
        self, optimizer: Optimizer, course: Course, min_lr: float, interval: str, **warmup: Any
    ) -> None:
        self._floor = course.share_of_peak(min_lr)
        self._per_epoch = interval == "epoch"
        super().__init__(optimizer, course, **warmup)

    def shape(self, step: int) -> float:
        total, epoch_length = self.course.total_steps, self.course.steps_per_epoch
        if self._per_epoch:
            done = (step // epoch_length) / math.ceil(total / epoch_length)
        else:
            done = max(0, step - self.warmup) / max(1, total - self.warmup)
        return self._floor + (1 - self._floor) * (1 + math.cos(math.pi * done)) / 2


class WarmupSteadyDecay(Constant):
    def __init__(
        self, optimizer: Optimizer, course: Course, min_lr: float, decay_share: float, **warmup: Any
    ) -> None:
        self._floor = course.share_of_peak(min_lr)
        self._decay_steps = round(decay_share * course.total_steps)
        super().__init__(optimizer, course, **warmup)

    def shape(self, step: int) -> float:
        total = self.course.total_steps
        length = max(1, min(self._decay_steps, total - self.warmup))
        return self._floor + (1 - self._floor) * min(1.0, (total - step) / length)


class Plateau(Constant):
    """ReduceLROnPlateau lowers a stand-in's rate from 1, and all groups follow that multiple."""

    def __init__(
        self, optimizer: Optimizer, course: Course, warmup_steps: Any, min_lr: float, **rule: Any
    ) -> None:
        self._stand_in = torch.optim.SGD([torch.zeros(1)], lr=1.0)
        self._rule = ReduceLROnPlateau(
            self._stand_in,
            mode=course.monitor_mode,
            min_lr=course.share_of_peak(min_lr),
            eps=course.share_of_peak(1e-8),
            **rule,
        )
        super().__init__(optimizer, course, warmup_steps)

    def shape(self, step: int) -> float:
        return self._stand_in.param_groups[0]["lr"]

    def after_evaluation(self, score: float) -> None:
        self._rule.step(score)
        self.seek(self.scheduler.last_epoch)

    def state_dict(self) -> dict[str, Any]:
        seen = ("best", "num_bad_epochs", "cooldown_counter")
        rule = {name: getattr(self._rule, name) for name in seen}
        return super().state_dict() | {"multiple": self.shape(0), "plateau": rule}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stand_in.param_groups[0]["lr"] = state["multiple"]
        vars(self._rule).update(state["plateau"])
        super().load_state_dict(state)


class OneCycle(Schedule):
    def __init__(self, optimizer: Optimizer, course: Course, pct_start: float, **rest: Any) -> None:
        super().__init__(optimizer, course)
        # With a rise of exactly one update PyTorch divides by zero; a hair less starts at the peak.
        if math.isclose(pct_start * course.total_steps, 1.0, rel_tol=1e-12):
            pct_start *= 1 - 1e-9
        self.scheduler = OneCycleLR(
            optimizer, self.peaks, course.total_steps, pct_start=pct_start, **rest
        )


class Cyclic(Schedule):
    def __init__(
        self, optimizer: Optimizer, course: Course, cycles: int, div_factor: float, **rest: Any
    ) -> None:
        super().__init__(optimizer, course)
        self.scheduler = CyclicLR(
            optimizer,
            base_lr=[peak / div_factor for peak in self.peaks],
            max_lr=self.peaks,
            step_size_up=max(1, course.total_steps // (2 * cycles)),
            **rest,
        )


SCHEDULES: dict[str, Callable[..., Schedule]] = {
    "cosine": Cosine,
    "onecycle": OneCycle,
    "plateau": Plateau,
    "cyclic": Cyclic,
    "wsd": WarmupSteadyDecay,
    "constant": Constant,
}
