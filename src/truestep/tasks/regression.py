"""Squared or absolute error, with metrics in the target's own units."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from truestep.data.spec import DataSpec
from truestep.errors import UsageError
from truestep.task import Batch, Task
from truestep.tasks.task_config import TaskConfig
from truestep.utils.tensors import at_least_float32, main_output, widened

LOSSES = {"mse": functional.mse_loss, "l1": functional.l1_loss}
MOST_PLOTTED, PLOTTED_PER_EXAMPLE = 2000, 16


def aligned(outputs: Any, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Give predictions and targets one shape. Only a last dimension of 1 may differ."""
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
    """Build the regression task that reports in the units of this data's targets."""
    mean: Any = spec.target_mean
    std: Any = spec.target_std
    if not isinstance(mean, list):
        return Regression(loss, mean, std)
    scales = zip(spec.encoding["target"], mean, std, strict=True)
    return SeveralTargets(loss, {name: Regression(loss, *scale) for name, *scale in scales})


class Regression(Task):
    """Regression on one target. The model learns (target - mean) / std."""

    def __init__(self, loss: str = "mse", mean: float = 0.0, std: float = 1.0) -> None:
        self._loss = LOSSES[loss]
        self.mean, self.std = mean, std

    def loss(self, outputs: Any, batch: Batch) -> Tensor:
        predictions, targets = aligned(outputs, batch.targets)
        return self._loss(predictions, targets.to(predictions.dtype), reduction="sum")

    def weight(self, batch: Batch) -> float:
        return batch.targets.numel()

    def collect(self, model: nn.Module, outputs: Any, batch: Batch) -> dict[str, Tensor]:
        pair = torch.stack([t.flatten() for t in aligned(outputs, batch.targets)], dim=1)
        predicted, target = widened(pair).T
        error, count = predicted - target, target.new_full((), len(target))
        sums = [count, error.square().sum(), error.abs().sum(), target.mean()]
        sums.append((target - target.mean()).square().sum())  # a large mean can't swamp this
        plotted = pair[: min(MOST_PLOTTED, PLOTTED_PER_EXAMPLE * len(batch))]
        return {"sums": torch.stack(sums)[None], "plotted": plotted.clone()}

    def score(self, items: dict[str, Tensor]) -> dict[str, float]:
        counts, squared, absolute, means, within = items["sums"].double().T
        between = counts * (means - (counts * means).sum() / counts.sum()).square()
        variation = float((within + between).sum())
        return {
            "rmse": self.std * math.sqrt(squared.sum() / counts.sum()),
            "mae": self.std * float(absolute.sum() / counts.sum()),
            "r2": 1 - float(squared.sum()) / variation if variation > 0 else math.nan,
        }

    def report_details(self, items: dict[str, Tensor]) -> dict[str, Any]:
        predicted, actual = (items["plotted"][:MOST_PLOTTED].T * self.std + self.mean).tolist()
        return {"predicted": predicted, "actual": actual}


class SeveralTargets(Regression):
    """Regression on several targets, each scored in its own units. Only R² is averaged."""

    def __init__(self, loss: str, columns: dict[str, Regression]) -> None:
        super().__init__(loss)
        self._columns = columns

    def collect(self, model: nn.Module, outputs: Any, batch: Batch) -> dict[str, Tensor]:
        predictions, targets = aligned(outputs, batch.targets)
        rows: dict[str, Tensor] = {}
        for index, column in enumerate(self._columns.values()):
            own_batch = replace(batch, targets=targets[:, index])
            own = column.collect(model, predictions[:, index], own_batch)
            rows |= {f"{key} {index}": values for key, values in own.items()}
        return rows

    def score(self, items: dict[str, Tensor]) -> dict[str, float]:
        metrics = {
            f"{metric}_{name}": value
            for name, column, own in self._by_column(items)
            for metric, value in column.score(own).items()
        }
        mean_r2 = sum(metrics[f"r2_{name}"] for name in self._columns) / len(self._columns)
        return {"r2": mean_r2} | metrics

    def report_details(self, items: dict[str, Tensor]) -> dict[str, Any]:
        columns = self._by_column(items)
        return {"targets": {name: column.report_details(own) for name, column, own in columns}}

    def _by_column(self, items: dict[str, Tensor]) -> Iterator[tuple[str, Regression, Any]]:
        """Yield each target's name and task, with what was collected of it."""
        for index, (name, column) in enumerate(self._columns.items()):
            yield name, column, {key: items[f"{key} {index}"] for key in ("sums", "plotted")}
