"""Cross-entropy, with accuracy, macro F1 and AUROC."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from truestep.contracts import IGNORE_INDEX, Batch, Scores, Task
from truestep.data.spec import Data, DataSpec
from truestep.errors import UsageError
from truestep.options import Fraction, NonNegative
from truestep.tasks.task_config import TaskConfig
from truestep.tensors import main_output

MOST_CLASSES_KEPT = 100  # for AUROC, which needs every example's logits, and the confusion matrix


class CrossEntropyConfig(TaskConfig):
    label_smoothing: Fraction = 0.0
    ignore_index: int = IGNORE_INDEX


class ClassificationConfig(CrossEntropyConfig):
    class_weights: list[NonNegative] | Literal["balanced"] | None = None

    def settings(self, data: Data) -> dict[str, Any]:
        weights, classes = self.class_weights, data.spec.outputs or 0
        settings = super().settings(data)
        if weights == "balanced" and data.train_targets is not None:
            weights = balanced_weights(data.train_targets(), classes, self.ignore_index)
        elif weights is not None and (len(weights) != classes or not any(weights)):
            raise UsageError(
                f"task.class_weights needs a weight for each of the {classes} classes, "
                f"in the order {data.spec.labels}, and not all 0. It has {weights}."
            )
        return settings | {"class_weights": weights}

    def build(self, spec: DataSpec, settings: dict[str, Any]) -> Task:
        return Classification(may_ignore=spec.may_ignore_targets, **settings)


class CrossEntropy(Task):
    def __init__(
        self,
        class_weights: Sequence[float] | None = None,
        label_smoothing: float = 0.0,
        ignore_index: int = IGNORE_INDEX,
        may_ignore: bool = True,
    ) -> None:
        self.class_weights = None if class_weights is None else torch.tensor(class_weights).float()
        self.label_smoothing = label_smoothing
        self.ignore_index = ignore_index
        self._may_ignore = may_ignore

    def rows(self, outputs: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """Logits with a row for each label, and the labels. Nothing is broadcast."""
        logits, labels = main_output(outputs).float(), batch.targets
        if logits.ndim == 2 and labels.ndim == 1 and logits.shape[0] == labels.shape[0]:
            return logits, labels.long()
        if logits.ndim > 2 and logits.shape[:-1] != labels.shape:
            moved = logits.movedim(1, -1)  # classes second, as convolutions give them
            logits = moved if moved.shape[:-1] == labels.shape else logits
        if logits.ndim < 2 or labels.shape not in (logits.shape[:-1], (*logits.shape[:-1], 1)):
            raise UsageError(
                f"The model's outputs have shape {list(logits.shape)} and the labels "
                f"{list(labels.shape)}. Cross-entropy needs a logit per class for each label, "
                "and labels that are class numbers, not one-hot rows."
            )
        return logits.flatten(0, -2), labels.flatten().long()

    def _weights_on(self, device: torch.device) -> Tensor | None:
        if self.class_weights is not None and self.class_weights.device != device:
            self.class_weights = self.class_weights.to(device)
        return self.class_weights

    def _summed(self, outputs: Any, batch: Batch, smoothing: float) -> Tensor:
        logits, labels = self.rows(outputs, batch)
        return functional.cross_entropy(
            logits,
            labels,
            self._weights_on(logits.device),
            ignore_index=self.ignore_index,
            reduction="sum",
            label_smoothing=smoothing,
        )

    def loss(self, outputs: Any, batch: Batch) -> Tensor:
        return self._summed(outputs, batch, self.label_smoothing)

    def validation_loss(self, outputs: Any, batch: Batch) -> Tensor:
        return self._summed(outputs, batch, 0.0)

    def weight(self, batch: Batch) -> float | Tensor:
        labels = batch.targets
        if self.class_weights is None and not self._may_ignore:
            return labels.numel()
        counted = labels != self.ignore_index
        if (weights := self._weights_on(labels.device)) is None:
            return counted.sum()
        return weights[labels.long().where(counted, 0)].where(counted, 0).sum()


class Classification(CrossEntropy):
    def _collect(self, outputs: Any, batch: Batch) -> dict[str, Tensor]:
        logits, labels = self.rows(outputs, batch)
        rows = {"labels": labels, "guesses": logits.argmax(1)}
        return rows | {"logits": logits} if logits.shape[1] <= MOST_CLASSES_KEPT else rows

    def _score(self, rows: dict[str, Tensor], loss: float) -> Scores:
        counted = rows["labels"] != self.ignore_index
        labels, guesses = rows["labels"][counted].numpy(), rows["guesses"][counted].numpy()
        classes = int(max(labels.max(initial=0), guesses.max(initial=0))) + 1
        actual, guessed, right = (
            np.bincount(numbers, minlength=classes)
            for numbers in (labels, guesses, labels[labels == guesses])
        )
        occurs = actual + guessed > 0  # as scikit-learn does, F1 averages over these
        metrics = {
            "accuracy": _mean(labels == guesses),
            "f1": _mean(2 * right[occurs] / (actual + guessed)[occurs]),
        }
        details: dict[str, Any] = {"examples": len(labels)}
        if "logits" in rows:
            # In float64, where confident probabilities don't all round to 1.
            by_class = rows["logits"][counted].double().softmax(1).T.contiguous().numpy()
            metrics["auroc"] = macro_auroc(by_class, labels)
            cells = np.bincount(labels * len(by_class) + guesses, minlength=len(by_class) ** 2)
            details["confusion"] = cells.reshape(len(by_class), -1).tolist()
        return Scores(metrics, details)


def _mean(values: Any) -> float:
    return float(np.mean(values)) if len(values) else math.nan


def macro_auroc(scores_by_class: np.ndarray, labels: np.ndarray) -> float:
    """Each class against the rest: the chance that its example outscores another, ties as half."""
    areas = []
    for number, scores in enumerate(scores_by_class):
        own, others = scores[labels == number], np.sort(scores[labels != number])
        if len(own) and len(others):
            beaten = np.searchsorted(others, own, "left") + np.searchsorted(others, own, "right")
            areas.append(beaten.sum() / (2 * len(own) * len(others)))
    return _mean(areas)


def balanced_weights(labels: np.ndarray, classes: int, ignore_index: int) -> list[float]:
    """Weights that give every class the same total, and the examples a mean of 1."""
    counts = np.bincount(labels[labels != ignore_index].ravel(), minlength=classes)
    return [float(counts.sum() / (np.count_nonzero(counts) * n)) if n else 1.0 for n in counts]
