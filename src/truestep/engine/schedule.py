"""What moves the optimizer's rates: nothing, a function of the step, or a user's scheduler."""

import copy
import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data import Dataset

from truestep.errors import UsageError
from truestep.state.attributes import Attributes
from truestep.state.reachable import held_by
from truestep.utils import randomness
from truestep.utils.randomness import CPU

Interval = Literal["step", "epoch", "evaluation"]
SCORE_WORDS, COUNT_WORDS = ("metric", "score", "loss", "acc"), ("epoch", "step", "iter")


class Schedule:
    """Counts the updates, and leaves the rates to the optimizer and the task's `before_step`."""

    interval: Interval = "step"
    needs_score = False

    def __init__(self, optimizer: Optimizer, schedulers: Sequence[Any] = ()) -> None:
        self.optimizer, self.schedulers = optimizer, schedulers
        self.steps = 0
        self.first_scale = 1.0  # of the first group's rate, against the one that is logged

    @property
    def lr(self) -> float:
        """Return the rate that is logged. Some optimizers have none."""
        return float(self.optimizer.param_groups[0].get("lr") or 0.0) / self.first_scale

    def step(self, ends_epoch: bool = False) -> None:
        """Take note of an update."""
        self.steps += 1

    def after_evaluation(self, score: float) -> None:
        """Take note of an evaluation, and of its monitored score."""

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state["last_epoch"]


class ScaledSchedule(Schedule):
    """Multiplies each group's own rate by a function of the step, as LambdaLR does more slowly."""

    def __init__(self, optimizer: Optimizer, factor: Callable[[int], float]) -> None:
        super().__init__(optimizer)
        self._factor = factor
        for group in optimizer.param_groups:
            if group.get("lr") is None:
                raise UsageError("The optimizer has no rate to schedule. Use scheduler=constant.")
            group.setdefault("initial_lr", copy.deepcopy(group["lr"]))
        self.seek(0)

    def step(self, ends_epoch: bool = False) -> None:
        self.seek(self.steps + 1)

    def seek(self, step: int) -> None:
        self.steps, factor = step, self._factor(step)
        for group in self.optimizer.param_groups:
            group["lr"] = group["initial_lr"] * factor

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seek(state["last_epoch"])


class StepSchedule(Schedule):
    """PyTorch's schedulers whose rates follow from the step, which is all that is saved."""

    schedulers: Sequence[LRScheduler]

    def step(self, ends_epoch: bool = False) -> None:
        self._seek(self.steps + 1, is_first=not self.steps)

    def _seek(self, step: int, is_first: bool = True) -> None:
        self.steps = step
        with _in_any_order(is_first):
            for scheduler in self.schedulers:
                scheduler.last_epoch = step - 1
                scheduler.step()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seek(state["last_epoch"])


class UsersSchedule(Schedule):
    """Steps a user's schedulers at their interval, and saves all that changes in them.

    If a resumed run has built them otherwise, they are stepped again from the start instead.
    """

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[Any], interval: Interval, built_from: str
    ) -> None:
        """`built_from` stands for all that decides how the schedulers are built."""
        super().__init__(optimizer, schedulers)
        self.interval, self._built_from = interval, built_from
        self._first_rates = [group.get("lr") for group in optimizer.param_groups]
        self._arguments = [arguments_of_step(one, interval) for one in schedulers]
        self.needs_score = any("score" in one.values() for one in self._arguments)
        self._count = 0  # of their steps
        self._scores: list[float] = []
        roots = {f"scheduler {number}": one for number, one in enumerate(schedulers)}
        others = held_by(roots, nn.Module | Optimizer | Dataset)
        self._attributes = Attributes(roots, CPU, [*others, *optimizer.param_groups])

    def step(self, ends_epoch: bool = False) -> None:
        self.steps += 1
        if self.interval == "step" or (self.interval == "epoch" and ends_epoch):
            self._step_schedulers()

    def after_evaluation(self, score: float) -> None:
        if self.interval == "evaluation":
            self._scores += [score] * self.needs_score
            self._step_schedulers()

    def _step_schedulers(self) -> None:
        self._count += 1
        score = self._scores[self._count - 1] if self.needs_score else None
        values = {"count": self._count, "score": score}
        # A random rate must be the same on all ranks.
        with randomness.forked(seed=self._count), _in_any_order(self._count == 1):
            for scheduler, arguments in zip(self.schedulers, self._arguments, strict=True):
                given = {key: values[kind] for key, kind in arguments.items()}
                required = [given.pop(key) for key in arguments if key.isdigit()]
                scheduler.step(*required, **given)

    def state_dict(self) -> dict[str, Any]:
        own = {"count": self._count, "scores": list(self._scores), "built_from": self._built_from}
        return super().state_dict() | own | {"attributes": self._attributes.state_dict()[0]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._scores = list(state["scores"])
        if state["built_from"] == self._built_from and not state["attributes"]["unsaved"]:
            self._count = state["count"]
            self._attributes.load_state_dict(state["attributes"])
            return
        for group, rate in zip(self.optimizer.param_groups, self._first_rates, strict=True):
            group["lr"] = rate
        while self._count < state["count"]:
            self._step_schedulers()


def arguments_of_step(scheduler: Any, interval: Interval) -> dict[str, Literal["count", "score"]]:
    """Say what a scheduler's `step` takes: a score as for a plateau, or a count as in timm.

    The keys are keywords, or digits for the arguments that are required.
    """
    wanted: dict[str, Literal["count", "score"]] = {}
    for number, one in enumerate(inspect.signature(scheduler.step).parameters.values()):
        is_score = any(word in one.name for word in SCORE_WORDS)
        if one.kind < one.VAR_POSITIONAL and one.default is one.empty:
            is_count = not is_score and any(word in one.name for word in COUNT_WORDS)
            wanted[str(number)] = "count" if is_count else "score"
        elif is_score and one.default is not one.empty and interval == "evaluation":
            wanted[one.name] = "score"
    return wanted or ({"0": "score"} if isinstance(scheduler, ReduceLROnPlateau) else {})


@contextmanager
def _in_any_order(is_first: bool = True) -> Iterator[None]:
    """Hide PyTorch's warning about an optimizer that hasn't stepped, as on a resume."""
    if not is_first:
        yield
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*lr_scheduler\.step\(\)")
        yield
