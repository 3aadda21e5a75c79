"""What the checks look at, and what they find."""

import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from truestep.adapters.object_state import ObjectState, keep, too_large_to_copy
from truestep.data.examples import cast_floats
from truestep.data.spec import Data
from truestep.engine.loss_terms import summed
from truestep.engine.phases import SOLE_PHASE, Phase, Phases
from truestep.errors import listed
from truestep.models.batch_norm import allow_lone_examples
from truestep.task import Batch, Task
from truestep.tasks.reduced_loss import ReducedLoss
from truestep.utils import randomness
from truestep.utils.devices import allow_tf32
from truestep.utils.modules import float_type, restore_modes, set_training
from truestep.utils.tensors import is_dense

log = logging.getLogger(__name__)

PROBE_SIZE, TYPICAL_SIZE = 8, 32
FIRST_UPDATES = 1000  # whose phases are looked at before training


@dataclass(frozen=True)
class Moment:
    step: int = 0
    phase: Phase = SOLE_PHASE
    earlier: tuple[Phase, ...] = ()  # in the same update


@dataclass
class Probe:
    """A run's model, task and data, on which anything may be tried inside `sandbox`."""

    model: nn.Module
    task: Task
    data: Data
    device: torch.device
    largest_micro_batch: int  # the most examples that one training pass may hold
    splits_batches: bool = False  # among ranks or micro-batches
    uses_ddp: bool = False
    has_micro_batches: bool = False  # several passes on one rank
    has_virtual_ranks: bool = False
    moving_weights: Sequence[str] = ()
    kept_in_eval: Sequence[str] = ()
    total_steps: int = 1
    moments: Sequence[Moment] = (Moment(),)  # between which the task's training passes may differ
    moment: Moment = field(default_factory=Moment)  # what batches are told
    lost: list[str] = field(default_factory=list)  # tensors that a sandbox couldn't put back

    def find_phases(self) -> None:
        """Each phase of the first updates and of the last, where it first occurs."""
        if isinstance(self.task, ReducedLoss):  # which never sees the step
            return
        phases, found = Phases(self.task, self.model), dict[Phase, Moment]()
        last = self.total_steps - 1
        with randomness.forked(self.device):
            for step in [*range(min(last, FIRST_UPDATES)), last]:
                ordered = phases.at(step)
                moments = [Moment(step, one, tuple(ordered[:i])) for i, one in enumerate(ordered)]
                found = {moment.phase: moment for moment in moments} | found
        firsts = sorted(found.values(), key=lambda moment: (moment.step, len(moment.earlier)))
        self.moments = list(dict.fromkeys([*firsts, *moments]))

    def find_moving_weights(self) -> None:
        """Those that a pass changes as if they were buffers, as in some codebooks. A trainable one,
        such as one that is set from the first batch, matters where ranks would drift apart."""
        weights = dict(self.model.named_parameters())
        if not (self.uses_ddp or self.has_virtual_ranks):
            weights = {name: weight for name, weight in weights.items() if not weight.requires_grad}
        if not (weights and self.splits_batches):
            return
        with suppress(Exception), self.sandbox(training=True), ExitStack() as undo:
            kept = keep(list(weights.values()), undo)
            for _ in self.each_phase():
                self.summed_loss(self.batch())
            pairs = zip(weights, kept, strict=True)
            self.moving_weights = [name for name, one in pairs if not one.has_its_value()]

    def each_phase(self) -> Iterator[Phase]:
        """In the sandbox: batches are of each phase in turn."""
        firsts: dict[Phase, Moment] = {}
        for moment in self.moments:
            firsts.setdefault(moment.phase, moment)
        for phase, moment in firsts.items():
            self.moment = moment
            yield phase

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
        return self.fetch(self.spread_ids(min(size, self.largest_micro_batch)))

    def batches(self, count: int, split: str = "train") -> Iterator[Batch]:
        for ids in self.spread_ids(count, split).split(self.largest_micro_batch):
            yield self.fetch(ids, split)

    def outputs(self, batch: Batch) -> Any:
        self.run_earlier_phases(batch)
        return self.task.forward(self.model, self._in_phase(batch, self.moment.phase))

    def run_earlier_phases(self, batch: Batch) -> None:
        """A generator's phase may use the pictures that the critic's has made."""
        for phase in self.moment.earlier:
            copy = self._in_phase(batch.clone(), phase)
            self.task.loss(self.task.forward(self.model, copy), copy)

    def _in_phase(self, batch: Batch, phase: Phase) -> Batch:
        batch.step, batch.phase = self.moment.step, phase.name
        batch.progress = batch.step / self.total_steps
        return batch

    def each_loss(self, batch: Batch) -> dict[str | None, Tensor]:
        """The terms of the training loss, or under None the only one."""
        loss, terms = summed(self.task.loss(self.outputs(batch), batch))
        return {None: loss} if not terms else dict(terms.items())

    def place_of_loss(self, term: str | None = None) -> str:
        place = "the loss"
        if not isinstance(self.task, ReducedLoss):
            place = f"the task's loss ({type(self.task).__name__})"
        place = f"the term {term} of {place}" if term else place
        return f"{place} in the phase {self.moment.phase.name}" if self.moment.phase.name else place

    def mean_loss(self, batch: Batch) -> Tensor:
        """As training computes it, or, while the model is in eval(), as validation does."""
        total = self.summed_loss(batch)
        return total / (self.task.weight(batch) or 1) if self.task.divides_by_weight else total

    def summed_loss(self, batch: Batch) -> Tensor:
        method = self.task.loss if self.model.training else self.task.validation_loss
        return summed(method(self.outputs(batch), batch))[0]

    @contextmanager
    def sandbox(self, *, training: bool) -> Iterator[None]:
        """Inside, the model is in training or in validation. Afterwards all is as it was."""
        with randomness.forked(self.device), ExitStack() as undo, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # training will show those that are its own
            state = undo.enter_context(closing(self.state()))
            undo.callback(self._restore, state)
            undo.callback(setattr, self, "moment", self.moment)
            self.moment = self.moments[0] if training else Moment()
            undo.enter_context(torch.set_grad_enabled(training))
            allow_lone_examples(self.model, undo)
            if self.device.type != "cpu":
                allow_tf32(False, undo)  # its rounding would pass for a difference
            self.model.zero_grad()
            if training:
                set_training(self.model, self.kept_in_eval)
            else:
                self.model.eval()
            yield

    def _restore(self, state: ObjectState) -> None:
        state.restore()
        if lost := [name for name in state.lost() if name not in self.lost]:
            self.lost += lost
            log.warning(
                f"A trial pass has changed {listed(lost, 4)} from outside PyTorch, and no copy of "
                "so large a tensor is kept. The run begins with it changed."
            )

    def rounding(self) -> float:
        """By how much two ways to one loss may differ, relative to its size."""
        return max(3e-6, 2 * torch.finfo(float_type(self.model)).eps)

    def state(self) -> ObjectState:
        return ObjectState({"model": self.model, "task": self.task})

    def changeable_weights(self) -> list[nn.Parameter]:
        """A check leaves the large ones alone, unless they are zero and so hide all else."""
        weights = list(self.model.parameters())
        large = too_large_to_copy(weight for weight in weights if is_dense(weight))
        return [weight for weight in weights if weight not in large or not weight.count_nonzero()]

    def shake_weights(self, *, only_trainable: bool = False) -> None:
        """In the sandbox: an untrained model treats all examples nearly alike, which hides much."""
        with torch.no_grad():
            for weight in self.changeable_weights():
                is_matrix = weight.ndim > 1 and weight.is_floating_point() and weight.numel()
                if is_matrix and (weight.requires_grad or not only_trainable):
                    weight.add_(torch.randn_like(weight), alpha=weight[0].numel() ** -0.5)

    def typical_loss(self) -> float:
        """Of the model as it is, over examples from all of the training split; 0 if unknown."""
        with suppress(Exception), self.sandbox(training=False):
            losses = [self.mean_loss(batch).item() for batch in self.batches(TYPICAL_SIZE)]
            return sum(losses) / len(losses) if math.isfinite(sum(losses)) else 0.0
        return 0.0
