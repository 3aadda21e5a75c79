"""Classification with one label or several: the losses, accuracy, macro F1 and AUROC."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from truestep.data.spec import Data, DataSpec
from truestep.errors import UsageError
from truestep.task import IGNORE_INDEX, SPARE, SUMMED, Batch, Task
from truestep.tasks.divisor import Divisor
from truestep.tasks.regression import aligned
from truestep.tasks.task_config import TaskConfig
from truestep.utils.options import Fraction, NonNegative
from truestep.utils.tensors import at_least_float32, main_output

MOST_LISTED, CURVE_POINTS = 200, 100
MOST_CLASSES_KEPT = 100  # for AUROC, which needs every example's logits, and the confusion matrix
# What the tasks collect
COUNTS, CONFUSION, ROWS, MISFITS = (SUMMED + n for n in ("counts", "confusion", "rows", "misfits"))
LOGITS, LABELS = SPARE + "logits", SPARE + "labels"


class CrossEntropyConfig(TaskConfig):
    label_smoothing: Fraction = 0.0
    ignore_index: int = IGNORE_INDEX


class ClassificationConfig(CrossEntropyConfig):
    class_weights: list[NonNegative] | Literal["balanced"] | None = None

    def settings(self, data: Data) -> dict[str, Any]:
        weights, classes = self.class_weights, data.spec.outputs or 0
        settings = super().settings(data)
        if weights == "balanced" and data.train_targets is not None:
            if "soft_axis" in data.spec.encoding:
                raise UsageError("task.class_weights=balanced can't count soft labels. List them.")
            weights = _balanced_weights(data.train_targets(), classes, self.ignore_index)
        elif weights is not None and (len(weights) != classes or not any(weights)):
            raise UsageError(
                f"task.class_weights needs a weight for each of the {classes} classes, "
                f"in the order {data.spec.labels}, and not all 0. It has {weights}."
            )
        return settings | {"class_weights": weights}

    def build(self, spec: DataSpec, settings: dict[str, Any]) -> Task:
        soft_axis = spec.encoding.get("soft_axis")
        return Classification(may_ignore=spec.may_ignore_targets, soft_axis=soft_axis, **settings)


def as_rows(
    logits: Tensor, labels: Tensor, *, classes_second: bool = False
) -> tuple[Tensor, Tensor]:
    """Reshape logits to a row for each label, and flatten the labels. Nothing is broadcast."""
    if logits.ndim == 2 and labels.ndim == 1 and logits.shape[0] == labels.shape[0]:
        return logits, labels.long()
    if logits.ndim > 2 and (classes_second or logits.shape[:-1] != labels.shape):
        moved = logits.movedim(1, -1)  # as convolutions give them
        logits = moved if moved.shape[:-1] == labels.shape else logits
    if logits.ndim < 2 or labels.shape not in (logits.shape[:-1], (*logits.shape[:-1], 1)):
        may_be_batches = labels.ndim == 2 and not labels.is_floating_point()
        raise UsageError(
            f"The model's outputs have shape {list(logits.shape)} and the labels "
            f"{list(labels.shape)}. Cross-entropy needs a logit per class for each label. "
            "Labels are class numbers, or float probabilities under task=classification."
            + (" An item of the data must be one example, not a batch." if may_be_batches else "")
        )
    return logits.flatten(0, -2), labels.flatten().long()


class CrossEntropy(Task):
    """The loss that classification and language modelling share."""

    def __init__(
        self,
        class_weights: Sequence[float] | None = None,
        label_smoothing: float = 0.0,
        ignore_index: int = IGNORE_INDEX,
        may_ignore: bool = True,
        soft_axis: int | None = None,  # the classes' dimension, if the targets are probabilities
        classes_second: bool = False,  # take dimension 1 for the classes, even if the last fits
    ) -> None:
        self.labels = Divisor("labels", ignore_index, class_weights)
        self.class_weights, self.label_smoothing = class_weights, label_smoothing
        self.ignore_index, self.soft_axis = ignore_index, soft_axis
        self._may_ignore, self._classes_second = may_ignore, classes_second

    def rows(self, outputs: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return a row of logits for each label, and the labels. A soft one gives its top class."""
        logits, labels = self._logits_and_targets(outputs, batch.targets)
        return logits, labels.argmax(1) if self._are_soft(batch.targets) else labels

    def _are_soft(self, targets: Tensor) -> bool:
        """Return whether these are probabilities. With mixup, only those of training are."""
        return self.soft_axis is not None and targets.is_floating_point()

    def _logits_and_targets(self, outputs: Any, targets: Tensor) -> tuple[Tensor, Tensor]:
        logits = at_least_float32(main_output(outputs))
        if self.soft_axis is None or not self._are_soft(targets):
            return as_rows(logits, targets, classes_second=self._classes_second)
        if logits.shape != targets.shape:
            raise UsageError(
                f"The model's outputs have shape {list(logits.shape)} and the soft labels "
                f"{list(targets.shape)}. They must be equal."
            )
        logits, targets = (t.movedim(self.soft_axis, -1).flatten(0, -2) for t in (logits, targets))
        return logits, targets

    def _summed_loss(self, outputs: Any, batch: Batch, smoothing: float) -> Tensor:
        logits, labels = self._logits_and_targets(outputs, batch.targets)
        return functional.cross_entropy(
            logits,
            labels,
            self.labels.weights_like(logits),
            ignore_index=self.ignore_index,
            reduction="sum",
            label_smoothing=smoothing,
        )

    def loss(self, outputs: Any, batch: Batch) -> Tensor:
        return self._summed_loss(outputs, batch, self.label_smoothing)

    def validation_loss(self, outputs: Any, batch: Batch) -> Tensor:
        return self._summed_loss(outputs, batch, 0.0)

    def weight(self, batch: Batch) -> float | Tensor:
        if self.soft_axis is not None and self._are_soft(batch.targets):
            return batch.targets.numel() // batch.targets.shape[self.soft_axis]
        if self.class_weights is None and not self._may_ignore:
            return batch.targets.numel()
        return self.labels.of(batch)


class Classification(CrossEntropy):
    def collect(self, model: nn.Module, outputs: Any, batch: Batch) -> dict[str, Tensor]:
        logits, labels = self.rows(outputs, batch)
        classes, guesses = logits.shape[1], logits.argmax(1)
        counted, known = labels != self.ignore_index, labels.clamp(0, classes - 1)
        # A user's own loss may take labels that are no classes of these logits.
        items = {MISFITS: ((counted & (known != labels)).sum() + (classes == 1))[None]}
        if classes <= MOST_CLASSES_KEPT:
            cells = _tally(known * classes + guesses, counted, classes**2).view(1, classes, classes)
            return items | {CONFUSION: cells, LOGITS: logits, LABELS: labels}
        kinds = [(known, counted), (guesses, counted), (known, counted & (guesses == labels))]
        return items | {COUNTS: torch.stack([_tally(*kind, classes) for kind in kinds])[None]}

    def score(self, items: dict[str, Tensor]) -> dict[str, float]:
        actual, guessed, right = _counts(items)
        occurs = actual + guessed > 0  # as scikit-learn does, F1 averages over these
        metrics = {
            "accuracy": float(right.sum() / actual.sum()) if actual.any() else math.nan,
            "f1": _mean(2 * right[occurs] / (actual + guessed)[occurs]),
        }
        if LOGITS in items:
            labels, by_class = self._chances(items)
            metrics["auroc"] = _macro_auroc(by_class, (labels == n for n in range(len(by_class))))
        return metrics

    def report_details(self, items: dict[str, Tensor]) -> dict[str, Any]:
        counts = _counts(items)
        details = {"examples": int(counts[0].sum()), **_class_details(*counts)}
        if CONFUSION in items:
            details["confusion"] = items[CONFUSION].sum(0).tolist()
        if LOGITS in items:
            labels, by_class = self._chances(items)
            for entry in details["classes"]:
                entry |= _precision_and_recall(by_class[entry["class"]], labels == entry["class"])
        return details

    def _chances(self, items: dict[str, Tensor]) -> tuple[np.ndarray, np.ndarray]:
        """Return the labels that count, and each class's probabilities for them."""
        counted = items[LABELS] != self.ignore_index
        # In float64, where confident probabilities don't all round to 1.
        by_class = items[LOGITS][counted].double().softmax(1).T.contiguous()
        return items[LABELS][counted].numpy(), by_class.numpy()


def _tally(numbers: Tensor, counted: Tensor, size: int) -> Tensor:
    """Count each number below `size` where it is counted. `bincount` would wait for the device."""
    return numbers.new_zeros(size).index_add_(0, numbers, counted.long())


def _counts(items: dict[str, Tensor]) -> list[np.ndarray]:
    """Return, for each class, its examples, the guesses of it, and the right ones."""
    if COUNTS in items:
        return list(items[COUNTS].sum(0).numpy())
    confusion = items[CONFUSION].sum(0).numpy()
    return [confusion.sum(1), confusion.sum(0), confusion.diagonal()]


def _mean(values: Any) -> float:
    return float(np.mean(values)) if len(values) else math.nan


def _macro_auroc(scores_by_class: np.ndarray, members_by_class: Iterable[np.ndarray]) -> float:
    """Return the mean AUROC of each class against the rest, where it is defined. Ties count 1/2."""
    areas = []
    for scores, is_own in zip(scores_by_class, members_by_class, strict=False):
        own, others = scores[is_own], np.sort(scores[~is_own])
        if len(own) and len(others):
            beaten = np.searchsorted(others, own, "left") + np.searchsorted(others, own, "right")
            areas.append(beaten.sum() / (2 * len(own) * len(others)))
    return _mean(areas)


def _balanced_weights(labels: np.ndarray, classes: int, ignore_index: int) -> list[float]:
    """Return weights that give every class the same total, and the examples a mean of 1."""
    counts = np.bincount(labels[labels != ignore_index].ravel(), minlength=classes)
    return [float(counts.sum() / (np.count_nonzero(counts) * n)) if n else 1.0 for n in counts]


def _class_details(actual: np.ndarray, guessed: np.ndarray, right: np.ndarray) -> dict[str, Any]:
    """List the counts of each class. Of very many, keep those with the most mistakes."""
    numbers = np.arange(len(actual))
    if len(numbers) > MOST_LISTED:
        numbers = np.sort(np.argsort(2 * right - actual - guessed, kind="stable")[:MOST_LISTED])
    counts = {"actual": actual, "guessed": guessed, "right": right}
    classes = [{"class": int(n)} | {key: int(c[n]) for key, c in counts.items()} for n in numbers]
    return {"classes": classes, "class_count": len(actual)}


def _precision_and_recall(scores: np.ndarray, is_own: np.ndarray) -> dict[str, Any]:
    """Return a class's average precision and its curve at even steps of recall, if it occurs."""
    if not is_own.any():
        return {}
    order = np.argsort(-scores, kind="stable")
    cuts = np.append(np.flatnonzero(np.diff(scores[order])), len(order) - 1)  # ties stay together
    found = np.cumsum(is_own[order])[cuts]
    precision, recall = found / (cuts + 1), found / found[-1]
    shown = np.unique(np.searchsorted(recall, np.linspace(0, 1, CURVE_POINTS + 1)[1:]))
    return {
        "average_precision": float(np.diff(recall, prepend=0) @ precision),
        "recall": recall[shown].round(4).tolist(),
        "precision": precision[shown].round(4).tolist(),
    }


class MultilabelConfig(TaskConfig):
    def build(self, spec: DataSpec, settings: dict[str, Any]) -> Task:
        return Multilabel()


class Multilabel(Task):
    """Independent yes-or-no targets. The model gives a logit for each, and above 0 means yes."""

    def loss(self, outputs: Any, batch: Batch) -> Tensor:
        logits, targets = aligned(outputs, batch.targets)
        targets = targets.to(logits.dtype)
        return functional.binary_cross_entropy_with_logits(logits, targets, reduction="sum")

    def weight(self, batch: Batch) -> float:
        return batch.targets.numel()

    def collect(self, model: nn.Module, outputs: Any, batch: Batch) -> dict[str, Tensor]:
        logits, targets = (t.reshape(len(t), -1) for t in aligned(outputs, batch.targets))
        answers, guesses = targets > 0.5, logits > 0
        counts = torch.stack([one.sum(0) for one in (answers, guesses, answers & guesses)])
        rows = counts.new_full([1], len(logits))
        return {COUNTS: counts[None], ROWS: rows, LOGITS: logits, LABELS: answers}

    def score(self, items: dict[str, Tensor]) -> dict[str, float]:
        actual, guessed, right = _counts(items)
        answers = len(actual) * int(items[ROWS].sum())
        metrics = {
            "accuracy": float(answers - (actual + guessed - 2 * right).sum()) / answers,
            "f1": _mean(2 * right / np.maximum(1, actual + guessed)),
        }
        if LOGITS in items:
            metrics["auroc"] = _macro_auroc(items[LOGITS].T.numpy(), items[LABELS].T.numpy())
        return metrics

    def report_details(self, items: dict[str, Tensor]) -> dict[str, Any]:
        details = {"examples": int(items[ROWS].sum()), **_class_details(*_counts(items))}
        for entry in details["classes"] if LOGITS in items else ():
            pair = (items[name][:, entry["class"]].numpy() for name in (LOGITS, LABELS))
            entry |= _precision_and_recall(*pair)
        return details
