"""What the engine asks of data, tasks and observers. A user's code may depend on these."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from truestep.errors import add_note
from truestep.utils.calling import arguments_for, explain_call
from truestep.utils.tensors import map_tensors, to_device

IGNORE_INDEX = -100  # the label that counts for nothing, as in PyTorch's losses
Loss = Tensor | Mapping[str, Tensor]


@dataclass(slots=True)
class Batch:
    """The examples of one forward pass."""

    inputs: Any  # a tensor, a tuple of positional arguments or a dict of keyword arguments
    targets: Any
    ids: Tensor  # each example's position in its split
    is_dummy: bool = (
        False  # only keeps an idle rank in step with the others, and counts for nothing
    )
    step: int = 0  # the updates done
    progress: float = 0.0  # that, over the run's length
    phase: str | None = None  # None in evaluation, and for a task without phases

    def __len__(self) -> int:
        return self.ids.shape[0]

    def to(self, device: torch.device) -> "Batch":
        inputs, targets = to_device((self.inputs, self.targets), device)
        return replace(self, inputs=inputs, targets=targets)

    def pin_memory(self) -> "Batch":
        inputs, targets = map_tensors((self.inputs, self.targets), Tensor.pin_memory)
        return replace(self, inputs=inputs, targets=targets)

    def rows(self, rows: slice) -> "Batch":
        """Some of its examples, as they were collated. Each tensor must have a row for each."""

        def has_rows(value: Any) -> bool:
            is_plain_list = type(value) is list and all(type(v) in (int, float, str) for v in value)
            return isinstance(value, Tensor) or (is_plain_list and len(value) == len(self))

        inputs, targets = map_tensors((self.inputs, self.targets), itemgetter(rows), has_rows)
        return replace(self, inputs=inputs, targets=targets, ids=self.ids[rows])

    def clone(self) -> "Batch":
        """For a second pass over it, since a model may write to its inputs."""
        inputs, targets = map_tensors((self.inputs, self.targets), Tensor.clone)
        return replace(self, inputs=inputs, targets=targets)


class Task:
    """How a model is called and scored. Subclass it and write `loss`; the rest is optional.

    A subclass may also define `phases(step)`, `after_update(model, step)`, `samples(model)`, and
    `collect(model, outputs, batch)` with `score(items)`. `hooks.py` finds them.
    """

    compares_examples = False  # if true, `loss` gets the whole global batch at once
    divides_by_weight = True  # not for a loss whose reduction is the sum

    def forward(self, model: nn.Module, batch: Batch) -> Any:
        """Call the model. A dict of inputs gives it the keyword arguments that it takes."""
        if isinstance(batch.inputs, Tensor):
            return model(batch.inputs)
        args, kwargs = arguments_for(model, batch.inputs)
        try:
            return model(*args, **kwargs)
        except Exception as error:
            add_note(error, explain_call(args, kwargs))
            raise

    def loss(self, outputs: Any, batch: Batch) -> Loss:
        """The batch's summed loss, or values to be summed, or a dict of such. Never a mean."""
        raise NotImplementedError(f"{type(self).__name__} must define loss(outputs, batch)")

    def weight(self, batch: Batch) -> float | Tensor:
        """What the summed loss is divided by: this batch's examples, tokens or class weights."""
        return len(batch)

    def validation_loss(self, outputs: Any, batch: Batch) -> Loss:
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

    def _details(self, rows: dict[str, Tensor]) -> dict[str, Any]:
        """For the report alone, and too costly for every evaluation."""
        return {}


@dataclass
class Scores:
    metrics: dict[str, float] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)  # for pictures: a confusion matrix, ...


@runtime_checkable
class Stateful(Protocol):
    """A part of a run that a checkpoint saves and restores."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> Any: ...
