"""A loss that the user's code has already reduced to one number, as a task."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from truestep.data.spec import DataSpec
from truestep.errors import UsageError
from truestep.task import Batch, Task
from truestep.tasks.classification import Classification
from truestep.tasks.divisor import Divisor
from truestep.tasks.language_model import LanguageModel
from truestep.tasks.regression import regression_on
from truestep.utils.tensors import at_least_float32, main_output

Metrics = Literal["classification", "classes_second", "soft_labels", "language_model", "regression"]


@dataclass(frozen=True)
class LossUsage:
    """How a user's loss is called and averaged. `adapters/loss_usage.py` infers it."""

    divisor: Divisor = field(default_factory=Divisor)
    metrics: Metrics | None = None  # which built-in metrics suit the model's outputs
    takes_main_output: bool = False  # the loss gets the logits, not all that the model returns
    aligns_targets: bool = False  # reshapes them, or (n,) would broadcast with (n, 1)
    takes_rows: bool = False  # a row of logits for each label, wherever the classes were
    divides_a_sum: bool = False  # a loss with reduction="sum" is divided by the examples


class ReducedLoss(Task):
    """Multiplies a mean by what it is a mean over, which gives the sum that the loop needs."""

    def __init__(self, spec: DataSpec, usage: LossUsage) -> None:
        self._spec = spec
        self._set_usage(usage)

    def _set_usage(self, usage: LossUsage) -> None:
        self.usage = usage
        self.divides_by_weight = usage.divisor.kind != "nothing"
        self.natural = _task_for_metrics(usage, self._spec)  # the built-in task that scores it

    def with_usage(self, usage: LossUsage) -> Any:
        """Return a copy of this task with another usage."""
        task = copy.copy(self)
        task._set_usage(usage)
        return task

    def reduced(self, outputs: Any, batch: Batch) -> Tensor:
        """Return the number that plain PyTorch would call backward on."""
        raise NotImplementedError

    def loss(self, outputs: Any, batch: Batch) -> Tensor:
        value = self.reduced(outputs, batch)
        if self.usage.divides_a_sum or not self.divides_by_weight:
            return value
        weight = self.weight(batch)
        if self.usage.divisor.kind == "mask":  # the mean of nothing is NaN
            value = value.where(torch.as_tensor(weight != 0), 0)
        return at_least_float32(value) * weight

    def weight(self, batch: Batch) -> float | Tensor:
        return self.usage.divisor.of(batch)

    def collect(self, model: nn.Module, outputs: Any, batch: Batch) -> Any:
        if self.natural is not None:
            with suppress(UsageError):  # the outputs are not what that task takes them for
                return self.natural.collect(model, main_output(outputs), batch)
        return {"misfit": torch.ones(1)}

    def score(self, items: dict[str, Tensor]) -> Mapping[str, float]:
        return self.natural.score(items) if self.natural and self._can_score(items) else {}

    def derived_metrics(self, means: Mapping[str, float]) -> Mapping[str, float]:
        return self.natural.derived_metrics(means) if self.natural else {}

    def report_details(self, items: dict[str, Tensor]) -> Mapping[str, Any]:
        return self.natural.report_details(items) if self.natural and self._can_score(items) else {}

    def _can_score(self, items: dict[str, Tensor]) -> bool:
        """Return whether the built-in metrics mean something on all of a split."""
        if "misfit" in items:
            return False
        if "labels" in items:
            labels = items["labels"][items["labels"] != self.usage.divisor.ignore_index]
            classes = items["logits"].shape[1] if "logits" in items else torch.inf
            return classes != 1 and not ((labels < 0) | (labels >= classes)).any()
        return True


def _task_for_metrics(usage: LossUsage, spec: DataSpec) -> Task | None:
    """Return the built-in task whose metrics are logged beside the user's loss."""
    ignored = usage.divisor.ignore_index
    if usage.metrics == "regression":
        return regression_on(spec)
    if usage.metrics == "language_model":
        return LanguageModel(ignore_index=ignored)
    if usage.metrics == "soft_labels":
        return Classification(soft_axis=1)
    if usage.metrics in ("classification", "classes_second"):
        is_second = usage.metrics == "classes_second"
        return Classification(ignore_index=ignored, classes_second=is_second)
    return None
