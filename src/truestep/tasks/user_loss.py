"""`task=custom`: a user's Task, loss function or loss module."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from torch import Tensor, nn

from truestep.data.spec import Data, DataRequest, DataSpec
from truestep.errors import UsageError, listed
from truestep.storage.state_dicts import load_weights
from truestep.task import IGNORE_INDEX, Batch, Task, modules_of_task
from truestep.tasks.classification import Classification, as_rows
from truestep.tasks.reduced_loss import LossUsage, Metrics, ReducedLoss
from truestep.tasks.regression import aligned
from truestep.tasks.task_config import TaskConfig
from truestep.utils import user_code
from truestep.utils.modules import is_frozen
from truestep.utils.options import CustomOption
from truestep.utils.tensors import at_least_float32, main_output


class CustomTaskConfig(TaskConfig, CustomOption):
    def data_request(self, stored: DataSpec | None = None) -> DataRequest:
        request = super().data_request(stored)
        ignored = getattr(self._given, "ignore_index", request.ignore_index)
        return DataRequest(self.name, ignored if type(ignored) is int else IGNORE_INDEX, stored)

    def settings(self, data: Data) -> dict[str, Any]:
        return {}

    def build(self, spec: DataSpec, settings: dict[str, Any]) -> Task:
        made = self._loss_function(spec) or self.instantiate("task", spec.sizes())
        if not (isinstance(made, Task) or callable(made)) or isinstance(made, type):
            raise UsageError(f"A task must be a truestep.Task or a loss function, not {made!r}.")
        held = modules_of_task(made)
        if learning := [type(module).__name__ for module in held if not is_frozen(module)]:
            raise UsageError(
                f"The task has trainable parameters, in a {listed(learning)}, "
                "which would never be trained or saved. "
                "Move them into the model, or freeze them with requires_grad_(False)."
            )
        if isinstance(made, Task):
            return made
        if not spec.rules.calls_loss_as_written:
            return _adapted_to_the_data(made, spec)
        has_buffers = isinstance(made, nn.Module) and next(made.buffers(), None) is not None
        return (LossWithBuffers if has_buffers else LossFunction)(made, spec, LossUsage())

    def _loss_function(self, spec: DataSpec) -> Callable[..., Tensor] | None:
        """Bind a loss function's settings. Return None if `_target_` builds a task instead."""
        if self._given is not None or not inspect.isfunction(target := self.locate("task")):
            return None
        positional = self.positional("task")
        known = {*(self.model_extra or ()), *spec.sizes()}
        unknown = [name for name in _required(target)[len(positional) :] if name not in known]
        if len(unknown) < 2:
            return None
        settings = self.arguments("task")
        user_code.missing_arguments(target, settings, "task", positional)  # refuses unknown ones
        return partial(target, *positional, **settings)


def _adapted_to_the_data(loss: Callable[..., Any], spec: DataSpec) -> Task:
    """Wrap a loss by what the data's task suggests, for a run whose reading rules say so."""
    if type(loss) is nn.CrossEntropyLoss:
        weights = None if loss.weight is None else loss.weight.tolist()
        return Classification(weights, loss.label_smoothing, loss.ignore_index)
    usage = LossUsage(
        metrics=cast(Metrics, spec.task),
        takes_main_output=isinstance(loss, nn.Module),
        aligns_targets=spec.task == "regression",
        divides_a_sum=getattr(loss, "reduction", None) == "sum",
    )
    return LossFunction(loss, spec, usage)


def _required(function: Callable[..., Any]) -> list[str]:
    """Name a function's positional arguments that have no default."""
    try:
        signature = inspect.signature(getattr(function, "forward", function))
    except ValueError:  # a built-in
        return []
    positional = [p for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return [parameter.name for parameter in positional if parameter.default is parameter.empty]


class LossFunction(ReducedLoss):
    """Calls `function(outputs, targets)`. If that gives several values, the loss is their mean."""

    def __init__(self, function: Callable[..., Any], spec: DataSpec, usage: LossUsage) -> None:
        self.function = function
        self._names = _required(function)
        super().__init__(spec, usage)

    def values(self, outputs: Any, targets: Any) -> Tensor:
        """Call the function, and return its values before any mean."""
        if len(self._names) > 2:
            values = self.function(*self._spread(outputs, targets))
        else:
            values = self.function(*self._adapted(outputs, targets))
        if not isinstance(values, Tensor):
            raise UsageError(
                f"The loss returned a {type(values).__name__}. Return one tensor: "
                "the batch's loss, or a value for each example. A Task's loss may be a dict."
            )
        return values

    def reduced(self, outputs: Any, batch: Batch) -> Tensor:
        return self.values(outputs, self.usage.divisor.with_a_label(batch).targets).mean()

    def _adapted(self, outputs: Any, targets: Any) -> tuple[Any, Any]:
        """Reshape the outputs and targets as the inferred usage says."""
        if self.usage.takes_main_output:
            outputs = main_output(outputs)
        if not (isinstance(outputs, Tensor) and isinstance(targets, Tensor)):
            return outputs, targets
        if outputs.is_floating_point():
            outputs = at_least_float32(outputs)
        if self.usage.takes_rows:
            return as_rows(outputs, targets)
        if self.usage.aligns_targets and outputs.numel() == targets.numel():
            return aligned(outputs, targets)
        return outputs, targets

    def _spread(self, outputs: Any, targets: Any) -> list[Any]:
        """Build the arguments of a loss that takes three or more, as the triplet loss does."""
        arguments = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
        if len(arguments) < len(self._names):
            first, *others = targets if isinstance(targets, list | tuple) else [targets]
            named = [i for i, name in enumerate(self._names) if name in ("target", "targets")]
            arguments.insert(named[0] if named else len(arguments), first)
            arguments += others
        if len(arguments) != len(self._names):
            raise UsageError(
                f"The loss takes {listed(self._names)}, but the model's outputs and the targets "
                f"make {len(arguments)} arguments. Return a tuple from the model, "
                "give a setting as +task.NAME=…, or subclass truestep.Task."
            )
        return arguments


class LossWithBuffers(LossFunction):
    """A loss module whose buffers may move, as a running centre does. Its weights are frozen."""

    function: nn.Module

    def state_dict(self) -> dict[str, Any]:
        buffers = dict(self.function.named_buffers())
        return {name: buffers[name].cpu() for name in self.function.state_dict() if name in buffers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        load_weights(self.function, state, strict=False)
