"""What the engine asks of data, tasks and observers. A user's code may depend on these."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from truestep.tensors import map_tensors

IGNORE_INDEX = -100  # the label that counts for nothing, as in PyTorch's losses


@dataclass(slots=True)
class Batch:
    """The examples of one forward pass."""

    inputs: Any  # a tensor, a tuple of positional arguments or a dict of keyword arguments
    targets: Any
    ids: Tensor  # each example's position in its split
    filler: bool = False  # only keeps an idle rank in step with the others, and counts for nothing

    def __len__(self) -> int:
        return self.ids.shape[0]

    def to(self, device: torch.device) -> "Batch":
        return self._map(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"))

    def pin_memory(self) -> "Batch":
        return self._map(Tensor.pin_memory)

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        inputs, targets = map_tensors((self.inputs, self.targets), change)
        return Batch(inputs, targets, self.ids, self.filler)


class Task:
    """How a model is called and scored. Subclass it and write `loss`; the rest is optional."""

    def forward(self, model: nn.Module, batch: Batch) -> Any:
        """Call the model. A dict of inputs gives it the keyword arguments that it takes."""
        inputs = batch.inputs
        if isinstance(inputs, tuple):
            return model(*inputs)
        if not isinstance(inputs, dict):
            return model(inputs)
        names = _argument_names(type(_unwrapped(model)).forward)
        taken = {key: value for key, value in inputs.items() if names is None or key in names}
        if len(inputs) == 1 and not taken:
            return model(*inputs.values())
        return model(**(taken or inputs))

    def loss(self, outputs: Any, batch: Batch) -> Tensor:
        """The batch's summed loss, or terms to be summed. Never a mean."""
        raise NotImplementedError(f"{type(self).__name__} must define loss(outputs, batch)")

    def weight(self, batch: Batch) -> float | Tensor:
        """What the summed loss is divided by: this batch's examples, tokens or class weights."""
        return len(batch)

    def validation_loss(self, outputs: Any, batch: Batch) -> Tensor:
        """Like `loss`, without terms that only serve training."""
        return self.loss(outputs, batch)

    def metrics(self, outputs: Any, batch: Batch) -> Mapping[str, Tensor]:
        """Per name, one value for each example (or token). Their exact mean is reported."""
        return {}

    def _collect(self, outputs: Any, batch: Batch) -> dict[str, Tensor]:
        """Rows to keep for the built-in metrics that aren't means."""
        return {}

    def _score(self, rows: dict[str, Tensor], loss: float) -> "Scores":
        """Those metrics, from the rows of all batches and ranks."""
        return Scores()


@dataclass
class Scores:
    metrics: dict[str, float] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)  # for pictures: a confusion matrix, ...


class Examples(Protocol):
    """One split of the data. `fetch` is a pure function of its arguments."""

    @property
    def in_memory(self) -> bool:
        """Cheap enough to fetch in the training process, without loader workers."""

    def __len__(self) -> int: ...

    def fetch(self, ids: Tensor, seed: int) -> Batch:
        """`seed` stands for the run's seed and the epoch; augmentation draws from it alone."""

    def near(self, device: torch.device) -> "Examples":
        """These examples, kept on `device` if they fit there."""


@runtime_checkable
class Stateful(Protocol):
    """A part of a run that a checkpoint saves and restores."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> Any: ...


class Observer:
    """Watches a run. It must not change weights or draw random numbers."""

    def on_start(self, step: int, total_steps: int) -> None:
        """Training begins, or resumes, with `step` updates done."""

    def on_update(self, step: int) -> None:
        """An update is done. The model still holds its gradients."""

    def on_record(self, record: Mapping[str, Any]) -> None:
        """A line of metrics.jsonl is complete."""

    def on_end(self, summary: Mapping[str, Any]) -> None:
        """The run has ended, in whatever way; `summary` is what summary.json holds."""


def _unwrapped(model: nn.Module) -> nn.Module:
    model = getattr(model, "_orig_mod", model)
    return model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model


@lru_cache(maxsize=8)
def _argument_names(forward: Callable[..., Any]) -> frozenset[str] | None:
    """The names that `forward` takes; None if it takes any."""
    parameters = inspect.signature(forward).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return None
    return frozenset(parameters)
