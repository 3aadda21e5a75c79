"""`scheduler=custom`: the rate is a user's function of the step."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from truestep import user_code
from truestep.calling import accepts
from truestep.engine.schedule import Schedule
from truestep.errors import UsageError
from truestep.optim.scheduler_config import SchedulerConfig, TrainingPlan
from truestep.options import CustomOption

CONTRACT = "a function shape(step, total_steps) that gives a multiple of optimizer.lr"


class CustomSchedulerConfig(SchedulerConfig, CustomOption):
    def build(self, optimizer: Optimizer, plan: TrainingPlan) -> Schedule:
        shape, total = self._shape(), plan.total_steps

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

    def _shape(self) -> Callable[[int, int], Any]:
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
            user_code.missing_arguments(target, arguments, "scheduler", positional)  # unknown ones
            shape = partial(target, *positional, **arguments)
        if not (callable(shape) and accepts(inspect.signature(shape), 0, 1)):
            raise UsageError(
                f"scheduler._target_={self.code} must be {CONTRACT}. "
                "Give any further argument as +scheduler.NAME=…"
            )
        return shape
