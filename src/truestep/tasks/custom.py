"""A plain loss function, or one of PyTorch's loss modules, as a task."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from truestep.contracts import Batch, Metric, Task
from truestep.errors import UsageError
from truestep.tasks.classification import Classification
from truestep.tasks.regression import aligned
from truestep.tensors import main_output, tensors_in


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
        predictions = next(tensors_in(outputs), None)
        if predictions is None or self._outputs not in (
            *predictions.shape[1:],
            predictions[0].numel(),
        ):
            self._natural = None  # these outputs aren't what its metrics would take them for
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
                f"The loss returned {shape} for {len(batch)} examples. Return a tensor with a "
                "value "
                "for each example, or subclass truestep.Task."
            )
        is_sum = values.ndim == 0 and getattr(self._loss, "reduction", None) == "sum"
        return values if is_sum else values.mean() * len(batch)

    def _new_metric(self) -> Metric | None:
        return self._natural._new_metric() if self._natural else None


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
