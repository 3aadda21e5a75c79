"""Scoring a split so that every example, or token, counts once."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from truestep.contracts import Batch, Scores, Task
from truestep.engine.ema import Ema
from truestep.engine.loader import Loader
from truestep.engine.replica import Replica
from truestep.errors import Diverged
from truestep.signals import StopRequest
from truestep.tensors import map_tensors, precise_sum


class Accumulator:
    """One rank's running totals over a split."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._rows: list[dict[str, Tensor]] = []
        self._sums: dict[str, list[Any]] = {}  # per name, a total and what it is divided by

    def add(self, outputs: Any, batch: Batch) -> None:
        self._add("loss", self._task.validation_loss(outputs, batch), self._task.weight(batch))
        for name, values in self._task.metrics(outputs, batch).items():
            values = torch.as_tensor(values)
            # A single number is taken as the mean over the batch's examples.
            values = values if values.ndim else values.expand(len(batch))
            self._add(name, values, values.numel())
        self._rows.append(map_tensors(self._task._collect(outputs, batch), Tensor.detach))

    def _add(self, name: str, values: Tensor, weight: float | Tensor) -> None:
        pair = self._sums.setdefault(name, [0.0, 0.0])
        pair[0] += precise_sum(values.detach())
        pair[1] += precise_sum(weight) if isinstance(weight, Tensor) else weight

    def state(self) -> dict[str, Any]:
        return map_tensors({"sums": self._sums, "rows": _joined(self._rows)}, Tensor.cpu)

    def finalise(self, states: list[dict[str, Any]], split: str) -> Scores:
        means = {}
        for name in dict.fromkeys(name for state in states for name in state["sums"]):
            pairs = [state["sums"][name] for state in states if name in state["sums"]]
            total, weight = (math.fsum(map(float, column)) for column in zip(*pairs, strict=True))
            if name == "loss" and not self._task._divides_by_weight:
                weight = 1
            means[name] = total / weight if weight else math.nan
        scores = self._task._score(_joined([state["rows"] for state in states]), means["loss"])
        named = {f"{split}/{name}": value for name, value in (means | scores.metrics).items()}
        return Scores(named, scores.details)


def _joined(parts: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: torch.cat([part[name] for part in parts if name in part]) for name in names}


@contextmanager
def scoring(model: Replica, ema: Ema | None) -> Iterator[None]:
    """Inside, `model.bare` is the model that is scored and shipped: the EMA, if there is one."""
    with ema.applied() if ema else nullcontext(), model.evaluating():
        yield


@dataclass
class Evaluator:
    """Scores one split, in fp32 whatever the precision of training."""

    split: str
    model: Replica
    task: Task
    loader: Loader
    ema: Ema | None = None
    stop: StopRequest = field(default_factory=StopRequest)

    def validate(self, step: int) -> dict[str, float]:
        """The metrics of a run in training, which a loss that is not finite ends."""
        scores = self.score().metrics
        if not math.isfinite(loss := scores[f"{self.split}/loss"]):
            raise Diverged(f"At step {step} {self.split}/loss is not finite ({loss}).")
        return scores

    def score(self) -> Scores:
        while True:
            try:
                with scoring(self.model, self.ema):
                    accumulator = self._accumulate()
                return accumulator.finalise(
                    self.model.ranks.gather(accumulator.state()), self.split
                )
            except (RuntimeError, MemoryError) as error:
                if not self.loader.shrink_after(error):
                    raise

    def _accumulate(self) -> Accumulator:
        accumulator = Accumulator(self.task)
        for index, micro_batches in enumerate(self.loader):
            # A cluster won't wait for a long evaluation. The resumed run does it again.
            if index and self.model.ranks.any(bool(self.stop))[0]:
                raise self.stop.interruption()
            for batch in micro_batches:
                self.model.evaluation_pass(partial(self._add, batch, accumulator))
        return accumulator

    def _add(self, batch: Batch, accumulator: Accumulator) -> None:
        outputs = self.task.forward(self.model.bare, batch)
        if not batch.filler:
            accumulator.add(outputs, batch)
