"""The plan: all that truestep has inferred about a user's objects. `make_plan.py` finds it."""

from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, Literal

import torch

from truestep.data.examples import AdaptedExamples, cast_floats, unwrapped
from truestep.data.own_state import OwnState
from truestep.data.samplers import Examples
from truestep.data.spec import Data, DataSpec, describe_inputs
from truestep.data.windows import JoinedWindows, Windows
from truestep.distributed.replica import Replica
from truestep.engine.optimizers import ClosureUse
from truestep.engine.running_state import undoing_evaluation
from truestep.task import Batch, Task
from truestep.tasks.divisor import Divisor
from truestep.tasks.reduced_loss import LossUsage, ReducedLoss
from truestep.utils.calling import as_arguments

STORED_AS_THEY_ARE = (
    *("casts", "collates_whole", "widest_output", "compares_examples", "undoes_each_batch"),
    *("pads_text", "clips_searches", "needed_autocast"),
)


@dataclass(frozen=True)
class Plan:
    """How a model, a task, their data and an optimizer fit together."""

    # Checkpoints store these, so that a resume or a prediction treats batches as training did.
    casts: dict[str, str] = field(default_factory=dict)  # a float type for "inputs" or "targets"
    inputs_as: Literal["one", "several"] | None = None  # arguments; None follows the signature
    collates_whole: bool = False  # a global batch is split after it is collated, not before
    loss_usage: LossUsage | None = None  # of a loss that the user's code has reduced
    widest_output: int = 0  # the most values that a module gives for one example
    compares_examples: bool = False  # the loss does, although its task doesn't say so
    undoes_each_batch: bool = False  # of evaluation, since it would affect the next
    pads_text: bool = True  # or else a text's last, shorter window is a batch by itself
    clips_searches: bool = False  # the gradients of LBFGS too, which that misleads
    needed_autocast: str | None = None  # the precision without which weights of two types can't run

    # These are inferred again at every start.
    is_built_in: bool = False  # model, task, optimizer and scheduler all are truestep's
    kept_in_eval: tuple[str, ...] = ()  # frozen modules
    moving_weights: tuple[str, ...] = ()  # a forward pass changes them, as if they were buffers
    has_running_attributes: bool = False  # it changes more than those and buffers, and is redone
    written_in_evaluation: tuple[str, ...] = ()  # large tensors
    work: int = 0  # roughly, the multiply-adds of a micro-batch's forward pass
    fsdp_units: tuple[str, ...] = ()  # the modules that are gathered one at a time
    closure_use: ClosureUse | None = None
    unshardable_state: tuple[str, ...] = ()  # of the optimizer, under zero or fsdp

    def takes_whole_batches(self, task: Task) -> bool:
        """Return whether the loss gets the whole global batch at once."""
        return task.compares_examples or self.compares_examples

    @property
    def is_clipped(self) -> bool:
        return self.clips_searches or self.closure_use is not ClosureUse.SEARCHING

    def adapt_batch(self, batch: Batch) -> Batch:
        for role, name in self.casts.items():
            cast = cast_floats(getattr(batch, role), getattr(torch, name))
            batch = replace(batch, **{role: cast})
        return replace(batch, inputs=as_arguments(batch.inputs, self.inputs_as))

    def adapt_examples(self, examples: Examples) -> Examples:
        examples = unwrapped(examples)
        if isinstance(examples, Windows | JoinedWindows):
            ignored = self.loss_usage.divisor.ignore_index if self.loss_usage else None
            examples = examples.padded_with(ignored) if self.pads_text else examples.unpadded()
        return (
            AdaptedExamples(examples, self.adapt_batch)
            if self.casts or self.inputs_as
            else examples
        )

    def adapt_data(self, data: Data) -> Data:
        """Return the data with batches as the model takes them. This replaces an earlier plan."""
        splits = {name: self.adapt_examples(examples) for name, examples in data.splits.items()}
        if splits["train"] is data.splits["train"]:
            return data
        spec = replace(data.spec, inputs=describe_inputs(splits["train"]))
        return replace(data, splits=splits, spec=spec)

    def adapt_task(self, task: Task) -> Task:
        if self.loss_usage and isinstance(task, ReducedLoss):
            return task.with_usage(self.loss_usage)
        return task

    def adapt_replica(self, model: Replica, task: Task, data: OwnState | None = None) -> None:
        """Tell a replica what its forward passes change, in training and in evaluation."""
        model.moving_weights = [model.module.get_parameter(name) for name in self.moving_weights]
        model.has_running_attributes = self.has_running_attributes
        model.undoes_each_batch = self.undoes_each_batch
        model.needed_autocast = self.needed_autocast
        if data or not self.is_built_in:
            large = self.written_in_evaluation
            model.undoing = partial(undoing_evaluation, model, task, large, data)

    def to_checkpoint(self, spec: DataSpec) -> dict[str, Any]:
        """Return a checkpoint's entries for the data spec and for the stored part of this plan."""
        stored = spec.to_checkpoint()
        preprocessing = stored["preprocessing"]
        preprocessing |= {name: getattr(self, name) for name in STORED_AS_THEY_ARE}
        preprocessing["loss_usage"] = asdict(self.loss_usage) if self.loss_usage else {}
        if spec.kind == "custom":
            preprocessing["encoding"]["inputs_as"] = self.inputs_as
        return stored

    @classmethod
    def from_checkpoint(cls, checkpoint: dict[str, Any]) -> "Plan":
        stored = checkpoint["preprocessing"]
        usage = None
        if plain := stored["loss_usage"]:
            usage = LossUsage(**plain | {"divisor": Divisor(**plain["divisor"])})
        own = {name: stored[name] for name in STORED_AS_THEY_ARE}
        return cls(**own, inputs_as=stored["encoding"].get("inputs_as"), loss_usage=usage)
