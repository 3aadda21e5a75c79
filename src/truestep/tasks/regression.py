"""Squared or absolute error, with metrics in the target's own units."""

import math
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from truestep.data.spec import DataSpec
from truestep.errors import UsageError
from truestep.task import Batch, Scores, Task
from truestep.tasks.task_config import TaskConfig
from truestep.utils.tensors import at_least_float32, main_output, widened

LOSSES = {"mse": functional.mse_loss, "l1": functional.l1_loss}
MOST_PLOTTED = 2000


def aligned(outputs: Any, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Both in one shape. Only a last dimension of 1 may differ; nothing is broadcast."""
    predictions = at_least_float32(main_output(outputs))
    shorter, longer = sorted([predictions.shape, targets.shape], key=len)
    if longer not in (shorter, (*shorter, 1)):
        raise UsageError(
            f"The model's outputs have shape {list(predictions.shape)} and the targets "
            f"{list(targets.shape)}. They must be equal: broadcasting would pair the wrong values."
        )
    return predictions, targets.reshape(predictions.shape)


class RegressionConfig(TaskConfig):
    loss: Literal["mse", "l1"] = "mse"

    def build(self, spec: DataSpec, settings: dict[str, Any]) -> Task:
        return regression_on(spec, **settings)


def regression_on(spec: DataSpec, loss: str = "mse") -> "Regression":
    mean: Any = spec.target_mean
    std: Any = spec.target_std
    if not isinstance(mean, list):
        return Regression(loss, mean, std)
    scales = zip(spec.encoding["target"], mean, std, strict=True)
    return SeveralTargets(loss, {name: Regression(loss, *scale) for name, *scale in scales})


class Regression(Task):
    """The model learns (target - mean) / std."""

    def __init__(self, loss: str = "mse", mean: float = 0.0, std: float = 1.0) -> None:
        self._loss = LOSSES[loss]
        self.mean, self.std = mean, std

    def loss(self, outputs: Any, batch: Batch) -> Tensor:
        predictions, targets = aligned(outputs, batch.targets)
        return self._loss(predictions, targets.to(predictions.dtype), reduction="sum")

    def weight(self, batch: Batch) -> float:
        return batch.targets.numel()

    def _collect(self, outputs: Any, batch: Batch) -> dict[str, Tensor]:
        pair = torch.stack([t.flatten() for t in aligned(outputs, batch.targets)], dim=1)
        predicted, target = widened(pair).T
        error, count = predicted - target, target.new_full((), len(target))
        sums = [count, error.square().sum(), error.abs().sum(), target.mean()]
        sums.append((target - target.mean()).square().sum())  # a large mean can't swamp this
        return {"sums": torch.stack(sums)[None], "plotted": pair[:MOST_PLOTTED].clone()}

    def _score(self, rows: dict[str, Tensor], loss: float) -> Scores:
        counts, squared, absolute, means, within = rows["sums"].double().T
        between = counts * (means - (counts * means).sum() / counts.sum()).square()
        variation = float((within + between).sum())
        metrics = {
            "rmse": self.std * math.sqrt(squared.sum() / counts.sum()),
            "mae": self.std * float(absolute.sum() / counts.sum()),
            "r2": 1 - float(squared.sum()) / variation if variation > 0 else math.nan,
        }
        predicted, actual = (rows["plotted"][:MOST_PLOTTED].T * self.std + self.mean).tolist()
        return Scores(metrics, {"predicted": predicted, "actual": actual})


class SeveralTargets(Regression):
    """Each is scored by itself, in its own units. Only R² can be averaged over them."""

    def __init__(self, loss: str, columns: dict[str, Regression]) -> None:
        super().__init__(loss)
        self._columns = columns

    def _collect(self, outputs: Any, batch: Batch) -> dict[str, Tensor]:
        predictions, targets = aligned(outputs, batch.targets)
        rows: dict[str, Tensor] = {}
        for index, column in enumerate(self._columns.values()):
            own = column._collect(predictions[:, index], replace(batch, targets=targets[:, index]))
            rows |= {f"{key} {index}": values for key, values in own.items()}
        return rows

    def _score(self, rows: dict[str, Tensor], loss: float) -> Scores:
        metrics: dict[str, float] = {}
        details = {}
        for index, (name, column) in enumerate(self._columns.items()):
            own = column._score({key: rows[f"{key} {index}"] for key in ("sums", "plotted")}, loss)
            metrics |= {f"{key}_{name}": value for key, value in own.metrics.items()}
            details[name] = own.details
        mean_r2 = sum(metrics[f"r2_{name}"] for name in self._columns) / len(self._columns)
        return Scores({"r2": mean_r2} | metrics, {"targets": details})
