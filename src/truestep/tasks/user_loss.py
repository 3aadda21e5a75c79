"""A plain loss function, or one of PyTorch's loss modules, as a task."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from truestep.contracts import Batch, Scores, Task
from truestep.data.spec import Data, DataSpec
from truestep.errors import UsageError
from truestep.options import CustomOption
from truestep.tasks.auto import natural_task
from truestep.tasks.classification import Classification
from truestep.tasks.regression import aligned
from truestep.tasks.task_config import TaskConfig
from truestep.tensors import main_output


class CustomTaskConfig(TaskConfig, CustomOption):
    def settings(self, data: Data) -> dict[str, Any]:
        return {}

    def build(self, spec: DataSpec, settings: dict[str, Any]) -> Task:
        if self._given is None and not self.model_extra and _is_loss_function(self.locate("task")):
            made = self.locate("task")
        else:
            made = self.instantiate("task", spec.sizes())
        return as_task(made, natural_task(spec, {}) if spec.outputs else None, spec.outputs)


def _is_loss_function(target: Any) -> bool:
    """A function of outputs and targets, as opposed to one that makes a task."""
    if not inspect.isfunction(target):
        return False
    parameters = inspect.signature(target).parameters.values()
    return len([p for p in parameters if p.default is p.empty]) == 2


class LossTask(Task):
    """`loss(outputs, targets)` gives a value per example, or their mean as PyTorch's losses do."""

    def __init__(
        self, loss: Callable[[Any, Any], Tensor], natural: Task | None, outputs: int | None
    ) -> None:
        self._loss = loss
        self._natural = natural  # the task that the data would have had; its metrics still apply
        self._outputs = outputs

    def loss(self, outputs: Any, batch: Batch) -> Tensor:
        targets = batch.targets
        if isinstance(self._loss, nn.Module):
            outputs = main_output(outputs)
            self._loss.to(outputs.device)
        if isinstance(outputs, Tensor) and isinstance(targets, Tensor):
            outputs = outputs.float()
            if targets.is_floating_point() and outputs.numel() == targets.numel():
                outputs, targets = aligned(outputs, targets)  # or (n, 1) would broadcast with (n,)
        values = self._loss(outputs, targets)
        if not isinstance(values, Tensor) or (values.ndim and len(values) != len(batch)):
            shape = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
            raise UsageError(
                f"The loss returned {shape} for {len(batch)} examples. "
                "Return a tensor with a value for each example, or subclass truestep.Task."
            )
        is_sum = values.ndim == 0 and getattr(self._loss, "reduction", None) == "sum"
        return values if is_sum else values.mean() * len(batch)

    def _collect(self, outputs: Any, batch: Batch) -> dict[str, Tensor]:
        """The natural task's rows, unless the outputs are not what that takes them for."""
        with suppress(UsageError):
            first = main_output(outputs)[0]
            if self._natural and self._outputs in (*first.shape, first.numel()):
                return self._natural._collect(outputs, batch)
        return {"misfit": torch.ones(1)}

    def _score(self, rows: dict[str, Tensor], loss: float) -> Scores:
        return (
            Scores() if not self._natural or "misfit" in rows else self._natural._score(rows, loss)
        )


def as_task(made: Any, natural: Task | None, outputs: int | None) -> Task:
    parts: nn.Module
    if isinstance(made, Task):
        parts = made if isinstance(made, nn.Module) else nn.ModuleList(_modules_of(made))
    elif callable(made):
        parts = made if isinstance(made, nn.Module) else nn.Module()
    else:
        raise UsageError(f"A task must be a truestep.Task or a loss function, not {type(made)}.")
    if any(parameter.requires_grad for parameter in parts.parameters()):
        raise UsageError(
            "The task has trainable parameters, which would never be trained or saved. "
            "Move them into the model, or freeze them with requires_grad_(False)."
        )
    if isinstance(made, nn.CrossEntropyLoss):  # its mean divides by class weights, not examples
        weights = None if made.weight is None else made.weight.tolist()
        return Classification(weights, made.label_smoothing, made.ignore_index)
    return made if isinstance(made, Task) else LossTask(made, natural, outputs)


def _modules_of(task: Task) -> list[nn.Module]:
    return [value for value in vars(task).values() if isinstance(value, nn.Module)]
