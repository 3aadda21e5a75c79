"""`Task`, which says how a model is called, trained and scored, and the `Batch` that it gets."""

import inspect
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from truestep.errors import UsageError, add_note
from truestep.utils.calling import PerExample, accepts, arguments_for, explain_call
from truestep.utils.tensors import map_tensors, pinned, tensors_in, to_device

# The built-in tasks start keys in `collect` with these, so that memory doesn't follow the split.
SUMMED = "_summed_"  # the rows of a rank's batches are added up
SPARE = "_spare_"  # it is left out if the split has too many values of it
IGNORE_INDEX = -100  # the label that counts for nothing, as in PyTorch's losses
# The methods of Task that do nothing until a subclass overrides them.
HOOKS = (
    "phases",
    "before_step",
    "after_update",
    "collect",
    "score",
    "derived_metrics",
    "report_details",
    "samples",
)
Loss = Tensor | Mapping[str, Tensor]


class Progress(NamedTuple):
    """How far a run has come."""

    step: int = 0
    total_steps: int = 1
    epoch: int = 0


@dataclass(slots=True)
class Batch:
    """The examples of one forward pass, as a task gets them. `len(batch)` is their number.

    Attributes:
        inputs: A tensor, a tuple of positional arguments or a dict of keyword arguments.
        targets: What the outputs are compared with.
        ids: Each example's position in its split.
        is_dummy: Whether it only keeps an idle rank in step with the others. It counts for nothing.
        step: The number of updates done.
        progress: The step, divided by the run's length.
        phase: The name of the phase. It is None in evaluation, and for a task without phases.
        epoch: The epoch, counted from 0. In evaluation it is that of the last update.
    """

    inputs: Any
    targets: Any
    ids: Tensor
    is_dummy: bool = False
    step: int = 0
    progress: float = 0.0
    phase: str | None = None
    epoch: int = 0

    def __len__(self) -> int:
        return self.ids.shape[0]

    def at(self, progress: Progress, phase: str | None = None) -> "Batch":
        """Set the step, the progress, the epoch and the phase, and return self."""
        self.step, total_steps, self.epoch = progress
        self.progress, self.phase = self.step / total_steps, phase
        return self

    def has_rows(self) -> bool:
        """Return whether every tensor has a row for each example."""
        tensors = list(tensors_in((self.inputs, self.targets)))
        is_stacked = bool(tensors) and not isinstance(self.inputs, PerExample)
        return is_stacked and all(tensor.shape[:1] == (len(self),) for tensor in tensors)

    def to(self, device: torch.device) -> "Batch":
        inputs, targets = to_device((self.inputs, self.targets), device)
        return replace(self, inputs=inputs, targets=targets)

    def pin_memory(self) -> "Batch":
        inputs, targets = map_tensors((self.inputs, self.targets), pinned)
        return replace(self, inputs=inputs, targets=targets)

    def rows(self, rows: slice | list[int]) -> "Batch":
        """Return some of the examples, as they were collated. Each tensor needs a row for each."""

        def has_rows(value: Any) -> bool:
            is_plain_list = type(value) is list and all(type(v) in (int, float, str) for v in value)
            return isinstance(value, Tensor) or (is_plain_list and len(value) == len(self))

        def take(value: Any) -> Any:
            is_direct = isinstance(rows, slice) or isinstance(value, Tensor)
            return value[rows] if is_direct else [value[row] for row in rows]  # type: ignore[union-attr]

        inputs, targets = map_tensors((self.inputs, self.targets), take, has_rows)
        return replace(self, inputs=inputs, targets=targets, ids=self.ids[rows])

    def clone(self) -> "Batch":
        """Copy the tensors for a second forward pass, since a model may write to its inputs."""
        inputs, targets = map_tensors((self.inputs, self.targets), Tensor.clone)
        return replace(self, inputs=inputs, targets=targets)


class WatchedProgress(property):
    """`Batch.progress`, counting its reads. Only runs that never read it can share updates."""

    reads = 0

    def __init__(self, slot: Any) -> None:
        def read(batch: Batch) -> float:
            caller = sys._getframe(1)
            is_copied = caller.f_code.co_name in ("replace", "_replace")  # by dataclasses.replace
            if not (is_copied and caller.f_globals is replace.__globals__):
                WatchedProgress.reads += 1
            return slot.__get__(batch)

        super().__init__(read, slot.__set__)


Batch.progress = WatchedProgress(Batch.progress)  # type: ignore[assignment, misc]


class Task:
    """How a model is called, trained and scored. Subclass it and write `loss`.

    Example:
        class Squared(truestep.Task):
            def loss(self, outputs, batch):
                return (outputs - batch.targets).square().sum()

    All other methods are optional. `model` is always the user's own module, never a wrapper.
    A task with `state_dict` and `load_state_dict` is saved with the run.

    Attributes:
        compares_examples: If true, `loss` gets the whole global batch at once. If you don't set
            it, truestep detects a loss that needs this.
        divides_by_weight: If false, the loss stays a sum. True by default.
    """

    compares_examples = False
    divides_by_weight = True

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
        """Return the batch's summed loss, or values to sum, or a dict of those. Never a mean."""
        raise NotImplementedError(f"{type(self).__name__} must define loss(outputs, batch)")

    def weight(self, batch: Batch) -> float | Tensor:
        """Return what the summed loss is divided by, such as the number of examples or tokens."""
        return len(batch)

    def validation_loss(self, outputs: Any, batch: Batch) -> Loss:
        """Return the loss without the terms that only serve training."""
        return self.loss(outputs, batch)

    def metrics(self, outputs: Any, batch: Batch) -> Mapping[str, Tensor]:
        """Return, by name, a value for each example or token. Their exact mean is logged."""
        return {}

    def phases(self, step: int) -> Mapping[str, str | Sequence[str]]:
        """Map the name of each optimizer step of this update to patterns of its parameters.

        Unless this is overridden, an update is one step on all parameters.
        """
        return {}

    def before_step(self, model: nn.Module, optimizer: Optimizer, step: int) -> None:
        """Change the gradients or the groups' settings, after backward and before clipping.

        It runs on every rank, on the global batch's gradient. `step` is the number of updates that
        came before this one.
        """

    def after_update(self, model: nn.Module, step: int) -> None:
        """Change the weights after an update, without gradients. `step` counts that update too."""

    def collect(
        self, model: nn.Module, outputs: Any, batch: Batch
    ) -> Sequence[Any] | Mapping[str, Tensor]:
        """Return what `score` needs of a batch: an item for each example, or a dict of tensors."""
        return {}

    def score(self, items: Any) -> Mapping[str, float]:
        """Return metrics of a whole split, from what `collect` returned, in the split's order.

        `items` is one list of all items, or one dict of the concatenated tensors, on the CPU.
        """
        return {}

    def derived_metrics(self, means: Mapping[str, float]) -> Mapping[str, float]:
        """Return metrics that follow from a split's `loss` and `metrics`, as perplexity does."""
        return {}

    def report_details(self, items: Any) -> Mapping[str, Any]:
        """Return JSON values for the report's figures. It gets `score`'s items, once in a run."""
        return {}

    def samples(self, model: nn.Module) -> Mapping[str, Any]:
        """Return, by name, text or images (N, C, H, W, from 0 to 1) for the report."""
        return {}


@runtime_checkable
class Stateful(Protocol):
    """A part of a run that a checkpoint saves and restores."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> Any: ...


def overrides(task: Task, hook: str) -> bool:
    return getattr(type(task), hook) is not getattr(Task, hook)


def is_built_in(task: Task) -> bool:
    """Return whether the class is truestep's. It may still wrap a user's loss."""
    return type(task).__module__.startswith("truestep.")


def user_hooks(task: Task) -> list[str]:
    """Return the hooks that a user's subclass overrides."""
    return [] if is_built_in(task) else [hook for hook in HOOKS if overrides(task, hook)]


def hook_arguments(hook: str) -> list[str]:
    return list(inspect.signature(getattr(Task, hook)).parameters)[1:]


def misused_hook(task: Task, hook: str, problem: str) -> UsageError:
    return UsageError(
        f"{type(task).__name__}.{hook} {problem}. truestep calls the method "
        f"{hook}({', '.join(hook_arguments(hook))}) of a Task. Rename yours if it is another thing."
    )


def refuse_misused_hooks(task: Task, hooks: Iterable[str] = HOOKS) -> None:
    """Raise if a hook's name stands for something that can't be called as that hook."""
    attributes = set(vars(task))
    if isinstance(task, nn.Module):  # which keeps these apart
        members = (task.named_children(), task.named_parameters(), task.named_buffers())
        attributes |= {name for named in members for name, _ in named}
    for hook in hooks:
        owners = [base for base in type(task).__mro__ if hook in vars(base)]
        is_method = inspect.isroutine(getattr(type(task), hook)) and callable(getattr(task, hook))
        if hook in attributes or not is_method:
            raise misused_hook(task, hook, "is not a method")
        if owners[0] is Task and owners[1:]:
            problem = f"is hidden by Task's own, since {owners[1].__name__} is a later base class"
            raise misused_hook(task, hook, problem)
        if not accepts(inspect.signature(getattr(task, hook)), *hook_arguments(hook)):
            raise misused_hook(task, hook, "takes other arguments")
    if overrides(task, "collect") != overrides(task, "score"):
        has, lacks = ("collect", "score") if overrides(task, "collect") else ("score", "collect")
        raise misused_hook(task, has, f"needs {lacks}({', '.join(hook_arguments(lacks))}) too")


def modules_of_task(task: Any) -> list[nn.Module]:
    """Return the modules that a task, or a loss, is or holds."""
    if isinstance(task, nn.Module):
        return [task]
    held = vars(task).values() if isinstance(task, Task) else ()
    return [value for value in held if isinstance(value, nn.Module)]
