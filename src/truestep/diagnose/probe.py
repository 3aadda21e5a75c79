"""What the checks look at, and what they find."""

import copy
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from truestep import randomness
from truestep.contracts import Batch, Task
from truestep.data.spec import Data
from truestep.diagnose.trace import tracing
from truestep.models.batch_norm import allow_lone_examples
from truestep.tensors import tensors_in

PROBE_SIZE, TYPICAL_SIZE = 8, 32
# The doctor fails on all but a warning. Only a fatal finding stops `train`.
Severity = Literal["warning", "fault", "fatal"]


@dataclass(frozen=True)
class Finding:
    severity: Severity
    place: str
    evidence: str
    mend: str

    def __str__(self) -> str:
        return f"{self.place}: {self.evidence} {self.mend}"


@dataclass
class Probe:
    model: nn.Module
    task: Task
    data: Data
    device: torch.device
    largest_pass: int  # the most examples that one forward pass may hold

    def spread_ids(self, count: int, split: str = "train") -> Tensor:
        size = len(self.data.splits[split])
        return torch.linspace(0, size - 1, min(count, size), dtype=torch.float64).long()

    def fetch(self, ids: Tensor, split: str = "train") -> Batch:
        return self.data.splits[split].fetch(ids, 0).to(self.device)

    def batch(self, size: int = PROBE_SIZE) -> Batch:
        """Examples from all over the training split, which may be sorted by class."""
        return self.fetch(self.spread_ids(min(size, self.largest_pass)))

    def batches(self, count: int, split: str = "train") -> Iterator[Batch]:
        for ids in self.spread_ids(count, split).split(self.largest_pass):
            yield self.fetch(ids, split)

    def outputs(self, batch: Batch) -> Any:
        return self.task.forward(self.model, batch)

    def mean_loss(self, batch: Batch) -> Tensor:
        weight = self.task.weight(batch) or 1
        return self.task.loss(self.outputs(batch), batch).sum() / weight

    @contextmanager
    def copied(self, *, training: bool) -> Iterator["Probe"]:
        """A probe on which anything may be tried without changing a bit of the run."""
        with randomness.forked(self.device), ExitStack() as undo:
            try:
                model, task = copy.deepcopy((self.model, self.task))
                backup = None
            except Exception:  # it holds a lock, a file or a tensor with a graph
                model, task = self.model, self.task
                backup = copy.deepcopy(self.model.state_dict())
            allow_lone_examples(model, undo)
            try:
                yield replace(self, model=model.train(training), task=task)
            finally:
                if backup is not None:
                    model.load_state_dict(backup)
                    model.zero_grad()

    def typical_loss(self) -> float:
        """Of the model as it is, over examples from all of the training split; 0 if not finite."""
        with self.copied(training=False) as clone, torch.no_grad():
            losses = [float(clone.mean_loss(batch)) for batch in clone.batches(TYPICAL_SIZE)]
        return sum(losses) / len(losses) if math.isfinite(sum(losses)) else 0.0

    def work(self) -> int | None:
        """Roughly, the multiply-adds of one forward pass; None if it isn't on the CPU."""
        if self.device.type != "cpu":
            return None
        with (
            self.copied(training=False) as clone,
            torch.no_grad(),
            tracing(clone.model, lambda tensor: tensor.to("meta")) as trace,
        ):
            clone.outputs(clone.batch(1))
        per_example = sum(parameter.numel() for parameter in self.model.parameters())
        for call in trace.calls:
            weight: Any = getattr(call.module, "weight", None)
            is_matrix = isinstance(weight, Tensor) and weight.ndim > 1
            if is_matrix and not isinstance(call.module, nn.Embedding):
                produced = sum(output.numel() for output in tensors_in(call.outputs))
                per_example += max(0, produced * math.prod(weight.shape[1:]) - weight.numel())
        return per_example * self.largest_pass
