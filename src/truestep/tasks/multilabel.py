"""Independent yes-or-no targets: binary cross-entropy, with accuracy, macro F1 and AUROC."""

import math
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional

from truestep.data.spec import DataSpec
from truestep.task import Batch, Scores, Task
from truestep.tasks.classification import area_under_roc, class_details, precision_and_recall
from truestep.tasks.regression import aligned
from truestep.tasks.task_config import TaskConfig


class MultilabelConfig(TaskConfig):
    def build(self, spec: DataSpec, settings: dict[str, Any]) -> Task:
        return Multilabel()


class Multilabel(Task):
    """The model gives a logit for each label, and says yes where that is above 0."""

    def loss(self, outputs: Any, batch: Batch) -> Tensor:
        logits, targets = aligned(outputs, batch.targets)
        targets = targets.to(logits.dtype)
        return functional.binary_cross_entropy_with_logits(logits, targets, reduction="sum")

    def weight(self, batch: Batch) -> float:
        return batch.targets.numel()

    def _collect(self, outputs: Any, batch: Batch) -> dict[str, Tensor]:
        logits, targets = (t.reshape(len(t), -1) for t in aligned(outputs, batch.targets))
        return {"logits": logits, "answers": targets > 0.5}

    def _score(self, rows: dict[str, Tensor], loss: float) -> Scores:
        logits, answers = rows["logits"].T.numpy(), rows["answers"].T.numpy()
        actual, guessed, right = _counts(logits, answers)
        areas = [area for area in map(area_under_roc, logits, answers) if area is not None]
        metrics = {
            "accuracy": float(np.mean((logits > 0) == answers)),
            "f1": float(np.mean(2 * right / np.maximum(1, actual + guessed))),
            "auroc": float(np.mean(areas)) if areas else math.nan,
        }
        return Scores(metrics, {"examples": answers.shape[1]})

    def _details(self, rows: dict[str, Tensor]) -> dict[str, Any]:
        logits, answers = rows["logits"].T.numpy(), rows["answers"].T.numpy()
        details = class_details(*_counts(logits, answers))
        for entry in details["classes"]:
            entry |= precision_and_recall(logits[entry["class"]], answers[entry["class"]])
        return details


def _counts(logits: np.ndarray, answers: np.ndarray) -> list[np.ndarray]:
    return [answers.sum(1), (logits > 0).sum(1), (answers & (logits > 0)).sum(1)]
