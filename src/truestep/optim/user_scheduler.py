"""`scheduler=custom`: a user's scheduler, what builds one, or a function of the step."""

import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from numbers import Real
from typing import Any, get_args

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from truestep.engine.optimizers import optimizers_in
from truestep.engine.schedule import (
    Interval,
    ScaledSchedule,
    Schedule,
    UsersSchedule,
    arguments_of_step,
)
from truestep.errors import UsageError
from truestep.optim.schedulers import ScheduleInputs, SchedulerConfig
from truestep.state.snapshot import keeping_apart_from_models
from truestep.storage.code.meaning import digest
from truestep.utils import randomness, user_code
from truestep.utils.calling import accepts
from truestep.utils.options import CustomOption, OnResume

FORMS = (
    "a function shape(step, total_steps) that gives a multiple of the rate, "
    "or a class or function whose first argument is `optimizer`"
)


class CustomSchedulerConfig(SchedulerConfig, CustomOption):
    interval: Any = None  # for a shape, it is one more argument

    def _source(self) -> Any:
        return self._given if self.is_given else self.locate("scheduler")

    def has_own_scheduler(self) -> bool:
        if not callable(source := self._source()):
            return self.is_given
        names = user_code.argument_names(source)
        is_lambda = self.is_given and (len(names) == 1 or "".join(names).startswith("opt"))
        return "optimizer" in names or is_lambda

    def on_resume(self, key: str) -> OnResume:
        # A scheduler that has counted epochs can't go on in updates, nor as another scheduler.
        has_counted = key in ("interval", "_target_") and self.interval in get_args(Interval)
        return OnResume.REFUSED if has_counted else super().on_resume(key)

    def kept(self) -> AbstractContextManager[Any]:
        return keeping_apart_from_models({"scheduler": self._source()})

    def build(self, optimizer: Optimizer, run: ScheduleInputs) -> Schedule:
        if not self.has_own_scheduler():
            return ScaledSchedule(optimizer, self._checked_shape(run.total_steps))
        if self.interval not in get_args(Interval):
            raise UsageError(
                f"scheduler.interval must say when {self.label} steps: after each update (step), "
                "after each epoch (epoch), or after each evaluation, with its score (evaluation)."
            )
        rates = [group.get("lr") for group in optimizer.param_groups]
        if callable(self._source()):
            schedulers = [self._call(one, run) for one in optimizers_in(optimizer)]
            built_from = repr([self.model_dump(), rates, self._lengths(run)])
        else:
            schedulers, built_from = self._given, "ready"
        schedulers = _flattened(schedulers)
        for scheduler in schedulers:
            self._check(scheduler, optimizer, run)
        return UsersSchedule(optimizer, schedulers, self.interval, digest(built_from))

    def _lengths(self, run: ScheduleInputs) -> dict[str, int]:
        """Return those of the run's lengths that the user's code has an argument for."""
        lengths = dict.fromkeys(["total_steps", "num_training_steps"], run.total_steps)
        lengths["steps_per_epoch"] = run.steps_per_epoch
        names = user_code.argument_names(self._source())
        return {name: length for name, length in lengths.items() if name in names}

    def _call(self, optimizer: Optimizer, run: ScheduleInputs) -> Any:
        make, arguments, offered = self._source(), self.arguments("scheduler"), self._lengths(run)
        positional = self.positional("scheduler")
        if "optimizer" in user_code.argument_names(make)[1:]:  # as in transformers.get_scheduler
            arguments["optimizer"] = optimizer
        else:
            positional = [optimizer, *positional]
        fitted = user_code.fitted_arguments(make, arguments, "scheduler", offered, positional)
        with randomness.forked():
            return make(*positional, **fitted)

    def _check(self, scheduler: Any, optimizer: Optimizer, run: ScheduleInputs) -> None:
        name = type(scheduler).__name__
        if not callable(getattr(scheduler, "step", None)) or isinstance(scheduler, Optimizer):
            raise UsageError(f"{self.label} gives a {name}, which is no scheduler.")
        own = optimizers_in(optimizer)
        if getattr(scheduler, "optimizer", own[0]) not in own:
            raise UsageError(
                f"The {name} belongs to another optimizer than the one that trains. Give that one "
                "as optimizer=, or give a function: scheduler=lambda optimizer: …"
            )
        takes_score = "score" in arguments_of_step(scheduler, self.interval).values()
        if takes_score and self.interval != "evaluation":
            raise UsageError(f"{name} goes by a score, so it needs scheduler.interval=evaluation.")
        if isinstance(scheduler, ReduceLROnPlateau) and scheduler.mode != run.monitor_mode:
            raise UsageError(
                f"The {name} has mode={scheduler.mode!r}, but trainer.monitor, whose score it "
                f"gets, is best at its {run.monitor_mode}. Change one of the two."
            )

    def _checked_shape(self, total: int) -> Callable[[int], float]:
        shape = self._shape()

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
        return factor

    def check_is_stateless(self, total_steps: int) -> None:
        if self.has_own_scheduler():
            return
        shape, steps = self._shape(), sorted({0, total_steps // 2, total_steps - 1})

        def factors(order: list[int]) -> dict[int, str]:
            with randomness.forked():
                return {step: repr(shape(step, total_steps)) for step in order}

        if factors(steps) != factors(steps[::-1]):
            raise UsageError(
                f"scheduler._target_={self.code} gives another rate when it is asked again for the "
                "same step, so a resume would differ. Make it depend on its arguments alone."
            )

    def _shape(self) -> Callable[[int, int], Any]:
        target, shape = self._source(), None
        if callable(target):
            arguments, positional = self.arguments("scheduler"), self.positional("scheduler")
            if self.interval is not None:
                arguments["interval"] = self.interval
            if inspect.isclass(target):
                fitted = user_code.fitted_arguments(target, arguments, "scheduler", {}, positional)
                shape = target(*positional, **fitted)
            else:  # this raises for arguments that the function doesn't take
                user_code.missing_arguments(target, arguments, "scheduler", positional)
                shape = partial(target, *positional, **arguments)
        if not (callable(shape) and accepts(inspect.signature(shape), 0, 1)):
            raise UsageError(
                f"scheduler._target_={self.code} must be {FORMS}. "
                "Give any further argument as +scheduler.NAME=…"
            )
        return shape


def _flattened(made: Any) -> list[Any]:
    """Return the schedulers in a list or in a mapping by phase, each once."""
    if not isinstance(made, Mapping | list | tuple):
        return [made]
    parts = made.values() if isinstance(made, Mapping) else made
    return list({id(one): one for part in parts for one in _flattened(part)}.values())
