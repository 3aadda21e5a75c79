"""What the checks look at, and what they find."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from truestep import randomness
from truestep.contracts import Batch, Task
from truestep.data.examples import cast_floats
from truestep.data.spec import Data
from truestep.diagnose.object_state import ObjectState
from truestep.diagnose.trace import tracing
from truestep.engine.hardware import allow_tf32
from truestep.errors import UsageError, reason_for
from truestep.models.batch_norm import allow_lone_examples
from truestep.modules import float_type, restore_modes, set_training

PROBE_SIZE, TYPICAL_SIZE = 8, 32
# The doctor fails on a fault too, but only a fatal finding stops `train`.
Severity = Literal["untested", "warning", "fault", "fatal"]


@dataclass(frozen=True)
class Finding:
    severity: Severity
    place: str
    evidence: str
    mend: str

    def __str__(self) -> str:
        return f"{self.place}: {self.evidence} {self.mend}"


def tolerantly(check: Iterable[Finding]) -> Iterator[Finding]:
    """A check tries what training never does, so code that trains may well fail in it."""
    try:
        yield from check
    except UsageError:
        raise
    except Exception as error:
        problem = reason_for(error).partition("\n")[0]
        yield Finding("untested", "this check", f"It can't be run on this code ({problem}).", "")


@dataclass
class Probe:
    """A run's model, task and data, on which anything may be tried inside `sandbox`."""

    model: nn.Module
    task: Task
    data: Data
    device: torch.device
    largest_pass: int  # the most examples that one training pass may hold
    splits_batches: bool = False  # among ranks or micro-batches
    uses_ddp: bool = False
    kept_in_eval: Sequence[str] = ()

    def materialise_lazy_layers(self) -> None:
        """They learn their sizes from a first batch."""
        if any(map(nn.parameter.is_lazy, [*self.model.parameters(), *self.model.buffers()])):
            modes = {module: module.training for module in self.model.modules()}
            self.model.eval()
            batch = self.batch()
            batch.inputs = cast_floats(batch.inputs, float_type(self.model))
            with torch.no_grad():
                self.outputs(batch)
            restore_modes(self.model, modes)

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
        """As training computes it, or, while the model is in eval(), as validation does."""
        summed = self.summed_loss(batch)
        return summed / (self.task.weight(batch) or 1) if self.task._divides_by_weight else summed

    def summed_loss(self, batch: Batch) -> Tensor:
        method = self.task.loss if self.model.training else self.task.validation_loss
        loss = method(self.outputs(batch), batch)
        if not isinstance(loss, Tensor):
            kind = type(loss).__name__
            raise UsageError(f"The task's {method.__name__} returned a {kind}, not a tensor.")
        return loss.sum()

    @contextmanager
    def sandbox(self, *, training: bool) -> Iterator[None]:
        """Inside, the model is in training or in validation. Afterwards all is as it was."""
        with randomness.forked(self.device), ExitStack() as undo, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # training will show those that are its own
            undo.callback(self.state().restore)
            undo.enter_context(torch.set_grad_enabled(training))
            allow_lone_examples(self.model, undo)
            if self.device.type == "cuda":  # its rounding would pass for a difference
                allow_tf32(False, undo)
            self.model.zero_grad()
            if training:
                set_training(self.model, self.kept_in_eval)
            else:
                self.model.eval()
            yield

    def rounding(self) -> float:
        """By how much two ways to one loss may differ, relative to its size."""
        return max(3e-6, 2 * torch.finfo(float_type(self.model)).eps)

    def state(self) -> ObjectState:
        return ObjectState({"model": self.model, "task": self.task})

    def shake_weights(self) -> None:
        """In the sandbox: an untrained model treats all examples nearly alike, which hides much."""
        with torch.no_grad():
            for weight in self.model.parameters():
                if weight.ndim > 1 and weight.is_floating_point() and weight.numel():
                    weight.add_(torch.randn_like(weight), alpha=weight[0].numel() ** -0.5)

    def typical_loss(self) -> float:
        """Of the model as it is, over examples from all of the training split; 0 if unknown."""
        with suppress(Exception), self.sandbox(training=False):
            losses = [self.mean_loss(batch).item() for batch in self.batches(TYPICAL_SIZE)]
            return sum(losses) / len(losses) if math.isfinite(sum(losses)) else 0.0
        return 0.0

    def work(self) -> int | None:
        """Roughly, the multiply-adds of one forward pass; None if it isn't on the CPU."""
        if self.device.type != "cpu":
            return None
        calls = []
        with suppress(Exception), self.sandbox(training=False):
            with tracing(self.model, Tensor.numel) as trace:
                self.outputs(self.batch(1))
            calls = trace.calls
        per_example = sum(parameter.numel() for parameter in self.model.parameters())
        for call in calls:
            weight: Any = dict(call.module.named_parameters(recurse=False)).get("weight")
            if weight is not None and weight.ndim > 1 and not isinstance(call.module, nn.Embedding):
                per_example += max(0, sum(call.outputs) * weight[0].numel() - weight.numel())
        return per_example * self.largest_pass
