"""A loss that the user's code has already reduced to one number, as in `task=model_loss`."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from truestep.data.dataset_examples import TARGET_KEYS
from truestep.data.spec import Data, DataSpec
from truestep.errors import UsageError, listed
from truestep.task import IGNORE_INDEX, Batch, Task
from truestep.tasks.classification import MISFITS, Classification
from truestep.tasks.divisor import Divisor
from truestep.tasks.language_model import LanguageModel
from truestep.tasks.regression import regression_on
from truestep.tasks.task_config import TaskConfig
from truestep.utils.calling import accepts, arguments_for, forward_signature, takes_any_keyword
from truestep.utils.tensors import at_least_float32, main_output, tensors_in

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
        return {MISFITS: torch.ones(1, dtype=torch.long)}

    def score(self, items: dict[str, Tensor]) -> Mapping[str, float]:
        return self.natural.score(items) if self.natural and self._can_score(items) else {}

    def derived_metrics(self, means: Mapping[str, float]) -> Mapping[str, float]:
        return self.natural.derived_metrics(means) if self.natural else {}

    def report_details(self, items: dict[str, Tensor]) -> Mapping[str, Any]:
        return self.natural.report_details(items) if self.natural and self._can_score(items) else {}

    def _can_score(self, items: dict[str, Tensor]) -> bool:
        """Return whether the built-in metrics mean something on all of a split."""
        return MISFITS not in items or not items[MISFITS].any()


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


MeanOver = Literal["auto", "examples", "labels", "shifted_labels"]


class ModelLossConfig(TaskConfig):
    mean_over: MeanOver = "auto"
    ignore_index: int = IGNORE_INDEX

    def settings(self, data: Data) -> dict[str, Any]:
        return self.model_dump(exclude={"name"})

    def build(self, spec: DataSpec, settings: dict[str, Any]) -> Task:
        return ModelLoss(spec, **settings)


class ModelLoss(ReducedLoss):
    """Trains on the mean loss that the model returns."""

    def __init__(self, spec: DataSpec, mean_over: MeanOver, ignore_index: int) -> None:
        self.mean_over, self.ignore_index = mean_over, ignore_index
        self._key = spec.encoding.get("target_key")
        super().__init__(spec, LossUsage(Divisor("examples", ignore_index)))

    def forward(self, model: nn.Module, batch: Batch) -> Any:
        """Call the model with its labels: by their name if `forward` has one, else by position."""
        inputs = batch.inputs
        if batch.targets is None or (self._key and not isinstance(inputs, dict)):
            return super().forward(model, batch)  # an object holds its own labels
        labels = self.usage.divisor.with_a_label(batch).targets
        signature = forward_signature(model)
        args, kwargs = _without_labels(model, inputs)
        unfilled = list(signature.parameters)[len(args) :]
        name = next((n for n in (self._key, *TARGET_KEYS) if n in unfilled), None)
        if name is None and isinstance(inputs, dict) and self._key:
            whole, _ = arguments_for(model, inputs | {self._key: labels})
            if whole and isinstance(whole[0], dict):
                return model(*whole)
        if name is None and accepts(signature, *args, labels, **kwargs) and not kwargs:
            return model(*args, labels)
        if name is None and not takes_any_keyword(signature):
            raise UsageError(
                "task=model_loss gives the model its labels, but its forward has no argument "
                "for them. Name one `labels`, or use a task that computes the loss."
            )
        return model(*args, **kwargs, **{name or "labels": labels})

    def reduced(self, outputs: Any, batch: Batch) -> Tensor:
        named = outputs.get("loss") if isinstance(outputs, Mapping) else None
        loss = getattr(outputs, "loss", named)
        scalars = [tensor for tensor in tensors_in(outputs) if tensor.ndim == 0]
        if loss is None and len(scalars) == 1:
            loss = scalars[0]
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            cause = "In eval() it must return one too, for validation."
            if batch.targets is None:
                cause = f"It got no labels: the data has none of {listed(TARGET_KEYS)}."
            raise UsageError(
                "task=model_loss needs the model's mean loss: one number, alone, in a tuple, or "
                f"under the name `loss`. It returned a {type(outputs).__name__} "
                f"with {len(scalars)} such numbers. {cause}"
            )
        return loss.reshape(())

    def predictions(self, outputs: Any, batch: Batch) -> tuple[Tensor, Batch]:
        """Return the model's predictions, and the batch with its labels aligned to them."""
        if isinstance(outputs, list | tuple):
            outputs = [tensor for tensor in tensors_in(outputs) if tensor.ndim]
        logits = main_output(outputs)
        if not self.usage.divisor.is_shifted:
            return logits, batch
        return logits[:, :-1], replace(batch, targets=batch.targets[:, 1:])

    def collect(self, model: nn.Module, outputs: Any, batch: Batch) -> dict[str, Tensor]:
        return super().collect(model, *self.predictions(outputs, batch)) if self.natural else {}


def _without_labels(model: nn.Module, inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Do what `arguments_for` does, for a forward that may require its labels too."""
    signature = forward_signature(model)
    if isinstance(inputs, Mapping):
        named = {key: value for key, value in inputs.items() if key in signature.parameters}
        if takes_any_keyword(signature):
            return (), dict(inputs)
        return ((), named) if named else (tuple(inputs.values()), {})
    if type(inputs) is tuple and accepts(signature, *inputs, None):
        return inputs, {}
    return arguments_for(model, inputs) if isinstance(inputs, tuple) else ((inputs,), {})
