"""Trying a user's model, task and data without leaving a trace. Inference and checks use this."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from truestep.adapters.plan import Plan
from truestep.data.spec import Data
from truestep.data.windows import short_windows
from truestep.engine.evaluation import Totals
from truestep.engine.loss_terms import summed
from truestep.engine.phases import SOLE_PHASE, Phase, Phases
from truestep.errors import listed
from truestep.models.batch_norm import allow_lone_examples
from truestep.state.kept_tensors import too_large_to_copy
from truestep.state.reachable import Reachable
from truestep.state.snapshot import Snapshot
from truestep.task import Batch, Progress, Task, is_built_in, overrides
from truestep.tasks.classification import CrossEntropy
from truestep.tasks.regression import Regression
from truestep.utils import randomness
from truestep.utils.console import log
from truestep.utils.devices import allow_tf32, autocasting, is_about_the_machine
from truestep.utils.modules import float_type, set_training
from truestep.utils.tensors import is_dense

PROBE_SIZE = 8  # examples in a trial batch
TYPICAL_SIZE = 32  # examples in a sample that stands for the data
FIRST_UPDATES = 1000  # whose phases are looked at before training
# Multiply-adds of one example on a CPU, beyond which a model is tried on two examples, and on one.
CHEAP_WORK, HEAVY_WORK = 5 * 10**6, 10**10
ACCELERATOR_SPEED = 100  # roughly, against a CPU


@contextmanager
def guessing() -> Iterator[None]:
    """Take an exception as the answer no, unless it is about the machine and not the guess."""
    try:
        yield
    except Exception as error:
        if is_about_the_machine(error):
            raise


@dataclass(frozen=True)
class Setup:
    """How long the run is, and how it splits a global batch."""

    total_steps: int
    epoch_at: Callable[[int], int]  # of the update that follows so many
    mode: str  # single, ddp, zero or fsdp
    batch_size: int
    largest_micro_batch: int  # the most examples that a trial's forward pass may hold
    splits_batches: bool  # among ranks or micro-batches
    has_micro_batches: bool  # several on one rank
    has_virtual_ranks: bool
    may_retry: bool  # or take back an update that overflowed, ran out of memory or spiked
    precision: str
    most_at_once: int = PROBE_SIZE  # in a small trial; fewer if so many didn't fit

    @property
    def uses_ddp(self) -> bool:
        return self.mode in ("ddp", "zero")

    def progress_at(self, step: int) -> Progress:
        return Progress(step, self.total_steps, self.epoch_at(step))


@dataclass(frozen=True)
class Moment:
    """A step and a phase of training, on which a task's loss may depend."""

    step: int = 0
    phase: Phase = SOLE_PHASE
    earlier: tuple[Phase, ...] = ()  # in the same update


@dataclass(frozen=True)
class Probe:
    """A run's model, task and data, on which anything may be tried inside `sandbox`."""

    model: nn.Module
    task: Task
    data: Data
    device: torch.device
    setup: Setup
    plan: Plan = field(default_factory=Plan)  # which the task and the data follow
    moments: Sequence[Moment] = (Moment(),)  # the steps and phases that are worth trying
    chosen_moment: Moment | None = None  # see `at`
    lost: list[str] = field(default_factory=list)  # tensors that a sandbox couldn't put back

    @property
    def has_standard_loss(self) -> bool:
        """Return whether the loss is truestep's own cross-entropy or regression loss."""
        return isinstance(self.task, CrossEntropy | Regression)

    @property
    def compares_examples(self) -> bool:
        return self.plan.takes_whole_batches(self.task)

    @property
    def work_on_a_cpu(self) -> float:
        """Return the multiply-adds of one example, or what takes a CPU as long as those do here."""
        work = self.plan.work / self.setup.largest_micro_batch
        return work if self.device.type == "cpu" else work / ACCELERATOR_SPEED

    @property
    def is_costly(self) -> bool:
        return self.work_on_a_cpu > CHEAP_WORK

    @property
    def affordable_examples(self) -> int:
        """Return how many examples a trial takes if any number will do."""
        if self.work_on_a_cpu > HEAVY_WORK and not self.compares_examples:
            return 1
        return 2 if self.is_costly else PROBE_SIZE

    def with_at_most(self, examples: int) -> "Probe":
        """Return a probe whose small trials hold at most so many examples."""
        return replace(self, setup=replace(self.setup, most_at_once=examples))

    def with_plan(self, **found: Any) -> "Probe":
        """Return a probe whose plan has these fields, and whose task and data follow that plan."""
        plan = replace(self.plan, **found)
        data, task = plan.adapt_data(self.data), plan.adapt_task(self.task)
        return replace(self, plan=plan, data=data, task=task)

    def with_moments(self) -> "Probe":
        """Return a probe that knows where each phase first occurs, and the last update's phases."""
        if is_built_in(self.task):  # which never looks at the step
            return self
        last = self.setup.total_steps - 1
        if not overrides(self.task, "phases"):
            return replace(self, moments=list(dict.fromkeys([Moment(), Moment(last)])))
        phases, firsts = Phases(self.task, self.model), dict[Phase, Moment]()
        with self.sandbox(training=False):
            for step in [*range(min(last, FIRST_UPDATES)), last]:
                ordered = phases.at(step)
                moments = [Moment(step, one, tuple(ordered[:i])) for i, one in enumerate(ordered)]
                for moment in moments:
                    firsts.setdefault(moment.phase, moment)
        return replace(self, moments=list(dict.fromkeys([*firsts.values(), *moments])))

    @property
    def moment(self) -> Moment:
        """Return the step and the phase to set on batches. Evaluation has no phase."""
        return self.chosen_moment or (self.moments[0] if self.model.training else Moment())

    def at(self, moment: Moment) -> "Probe":
        return replace(self, chosen_moment=moment)

    def each_phase(self) -> list["Probe"]:
        """Return a probe for each phase, at the moment where it first occurs."""
        firsts: dict[Phase, Moment] = {}
        for moment in self.moments:
            firsts.setdefault(moment.phase, moment)
        return [self.at(moment) for moment in firsts.values()]

    def spread_ids(self, count: int, split: str = "train") -> Tensor:
        """Return evenly spaced ids, since a split may be sorted by class."""
        size = len(examples := self.data.splits[split])
        ids = torch.linspace(0, size - 1, min(count, size), dtype=torch.float64).long()
        is_short = torch.isin(ids, torch.tensor(short_windows(examples), dtype=torch.long))
        return ids[:1] if is_short.all() else ids[~is_short]  # those can't share a batch

    def fetch(self, ids: Tensor, split: str = "train") -> Batch:
        return self.data.splits[split].fetch(ids, 0).to(self.device)

    def batch(self, size: int | None = None, split: str = "train") -> Batch:
        """Return one micro-batch of a few examples, or at most `size`, from all over a split."""
        size = size or self.setup.most_at_once
        return self.fetch(self.spread_ids(min(size, self.setup.largest_micro_batch), split), split)

    def batches(self, count: int, split: str = "train") -> Iterator[Batch]:
        """Yield `count` examples from all over a split, in micro-batches."""
        for ids in self.spread_ids(count, split).split(self.setup.largest_micro_batch):
            yield self.fetch(ids, split)

    def outputs(self, batch: Batch) -> Any:
        self.run_earlier_phases(batch)
        return self.task.forward(self.model, self._in_phase(batch, self.moment.phase))

    def run_earlier_phases(self, batch: Batch) -> None:
        """Run the update's phases before this one: a generator may reuse the critic's images."""
        for phase in self.moment.earlier:
            copy = self._in_phase(batch.clone(), phase)
            self.task.loss(self.task.forward(self.model, copy), copy)

    def _in_phase(self, batch: Batch, phase: Phase) -> Batch:
        return batch.at(self.setup.progress_at(self.moment.step), phase.name)

    def loss_terms(self, batch: Batch) -> dict[str | None, Tensor]:
        """Return the summed terms of the training loss. A loss without terms stands under None."""
        loss, terms = summed(self.task.loss(self.outputs(batch), batch))
        return dict(terms.items()) if terms else {None: loss}

    def summed_loss(self, batch: Batch) -> Tensor:
        """Return the loss of training or, while the model is in eval(), of validation."""
        method = self.task.loss if self.model.training else self.task.validation_loss
        return summed(method(self.outputs(batch), batch))[0]

    def mean_loss(self, batch: Batch) -> Tensor:
        total = self.summed_loss(batch)
        return total / (self.task.weight(batch) or 1) if self.task.divides_by_weight else total

    def evaluate(self, batches: Iterable[Batch]) -> Totals:
        """Add up the task's metrics over these batches, as validation does."""
        totals = Totals()
        for batch in batches:
            totals.add(self.task, self.model, self.outputs(batch), batch)
        return totals

    def train_or_validate(self, batch: Batch) -> None:
        """Compute the loss at every moment or, while the model is in eval(), validate the batch."""
        if self.model.training:
            for moment in self.moments:
                self.at(moment).mean_loss(batch.clone())
        else:
            self.evaluate([batch.clone()])

    def succeeds(self, action: Callable[["Probe"], object], *, training: bool) -> bool:
        """Return whether the action runs in a sandbox without an exception."""
        with guessing():
            with self.sandbox(training=training):
                action(self)
            return True
        return False

    @contextmanager
    def sandbox(self, *, training: bool) -> Iterator[Snapshot]:
        """Put the model in training or evaluation mode, and afterwards undo all that happened."""
        with randomness.forked(self.device), ExitStack() as undo, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # training will show those that are its own
            state = undo.enter_context(Snapshot(self.reachable()))
            undo.callback(self._restore, state)
            undo.enter_context(torch.set_grad_enabled(training))
            undo.enter_context(autocasting(self.device, self.plan.needed_autocast))
            allow_lone_examples(self.model, undo)
            if self.device.type != "cpu":
                allow_tf32(False, undo)  # its rounding would pass for a difference
            self.model.zero_grad()
            if training:
                set_training(self.model, self.plan.kept_in_eval)
            else:
                self.model.eval()
            yield state

    def reachable(self) -> Reachable:
        return Reachable({"model": self.model, "task": self.task})

    def _restore(self, state: Snapshot) -> None:
        state.restore()
        if lost := [name for name in state.lost() if name not in self.lost]:
            self.lost.extend(lost)
            log.warning(
                f"A trial forward pass has changed {listed(lost, 4)} from outside PyTorch, and no "
                "copy of so large a tensor is kept. The run begins with it changed."
            )

    def rounding(self) -> float:
        """Return by how much two ways to compute one loss may differ, relative to its size."""
        return max(3e-6, 2 * torch.finfo(float_type(self.model)).eps)

    def changeable_weights(self) -> list[nn.Parameter]:
        """Return the weights that a sandbox may change: small ones, and any that are all zero."""
        weights = list(self.model.parameters())
        large = too_large_to_copy(weight for weight in weights if is_dense(weight))
        return [weight for weight in weights if weight not in large or not weight.count_nonzero()]

    def perturb_weights(self, *, only_trainable: bool = False) -> None:
        """Add noise to the weights, since an untrained model treats all examples nearly alike."""
        with torch.no_grad():
            for weight in self.changeable_weights():
                is_matrix = weight.ndim > 1 and weight.is_floating_point() and weight.numel()
                if is_matrix and (weight.requires_grad or not only_trainable):
                    weight.add_(torch.randn_like(weight), alpha=weight[0].numel() ** -0.5)
