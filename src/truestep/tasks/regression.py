"""Squared or absolute error, with metrics in the target's own units."""

import math
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from truestep.contracts import Batch, Metric, Task
from truestep.data.spec import DataSpec
from truestep.errors import UsageError
from truestep.tasks.task_config import TaskConfig
from truestep.tensors import main_output

LOSSES = {"mse": functional.mse_loss, "l1": functional.l1_loss}
MOST_PLOTTED = 2000


def aligned(outputs: Any, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Both in one shape. Only a last dimension of 1 may differ; nothing is broadcast."""
    predictions = main_output(outputs).float()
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
        return Regression(mean=spec.target_mean, std=spec.target_std, **settings)


class Regression(Task):
    """The model learns (target - mean) / std."""

    def __init__(self, loss: str = "mse", mean: float = 0.0, std: float = 1.0) -> None:
        self._loss = LOSSES[loss]
        self.mean, self.std = mean, std

    def loss(self, outputs: Any, batch: Batch) -> Tensor:
        predictions, targets = aligned(outputs, batch.targets.float())
        return self._loss(predictions, targets, reduction="sum")

    def weight(self, batch: Batch) -> float:
        return batch.targets.numel()

    def _new_metric(self) -> Metric:
        return RegressionScores(self.mean, self.std)


class RegressionScores:
    def __init__(self, mean: float, std: float) -> None:
        self._mean, self._std = mean, std
        self._sums: list[Tensor] = []
        self._origin: Tensor | None = None
        self._count = 0
        self._plotted: list[Tensor] = []

    def update(self, outputs: Any, batch: Batch) -> None:
        pair = torch.stack([t.flatten().float() for t in aligned(outputs, batch.targets)])
        pair = pair if pair.is_mps else pair.double()
        if self._count < MOST_PLOTTED:
            self._plotted.append(pair[:, :MOST_PLOTTED])
        error, target = pair[0] - pair[1], pair[1]
        # Measured from a first target, so that a large mean doesn't swamp a small variance.
        self._origin = target[0] if self._origin is None else self._origin
        offset = target - self._origin
        sums = torch.stack([error.square(), error.abs(), offset, offset.square()]).sum(1)
        self._sums = [sum(self._sums, sums)]
        self._count += len(target)

    def state(self) -> dict[str, Any]:
        parts = {"sums": self._sums, "origin": self._origin, "plotted": self._plotted}
        return parts | {"count": self._count}

    def finalise(self, states: list[Any], loss: float) -> tuple[dict[str, float], dict[str, Any]]:
        states = [state for state in states if state["count"]]
        counts = torch.tensor([state["count"] for state in states], dtype=torch.float64)
        squared, absolute, offsets, offset_squares = torch.stack([s["sums"][0] for s in states]).T
        means = torch.stack([state["origin"] for state in states]) + offsets / counts
        between_ranks = counts * (means - (counts * means).sum() / counts.sum()).square()
        variation = float((offset_squares - offsets.square() / counts + between_ranks).sum())
        metrics = {
            "rmse": self._std * math.sqrt(squared.sum() / counts.sum()),
            "mae": self._std * float(absolute.sum() / counts.sum()),
            "r2": 1 - float(squared.sum()) / variation if variation > 0 else math.nan,
        }
        plotted = torch.cat([part for state in states for part in state["plotted"]], dim=1)
        predicted, actual = (plotted[:, :MOST_PLOTTED] * self._std + self._mean).tolist()
        return metrics, {"predicted": predicted, "actual": actual}
