"""The training loop. `run` repeats `update`, and `optimize` is forward, backward, clip and step.

Three kinds of work happen elsewhere, and are called from here: the forward and backward passes of a
loss that compares examples (gradient_cache.py), the step of an optimizer that needs a closure
(optimizers.py), and a task's `before_step` and `after_update` (phases.py).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor
from torch.optim import Optimizer

from truestep.data.loader import Loader
from truestep.distributed.replica import Losses, Replica
from truestep.engine.attributes import SavedAttributes
from truestep.engine.averaging import Ema, ScheduleFree
from truestep.engine.checkpoint import Checkpointer, Generators, ProgressUse, TrainingState
from truestep.engine.clipping import ClipNorm, Clipping
from truestep.engine.evaluation import Average, Evaluator
from truestep.engine.gradient_cache import GradientCache
from truestep.engine.history import Best, ExplosionGuard, History, Outcome, Throughput
from truestep.engine.loss_terms import add_loss
from truestep.engine.optimizer_state import saver_for
from truestep.engine.optimizers import ClosureUse, optimizer_of_phase, step_with_closure
from truestep.engine.phases import AfterUpdate, BeforeStep, NotFinite, Phase, Phases
from truestep.engine.precision import Precision
from truestep.engine.running_state import Rewind, RunningState, VirtualRanks
from truestep.engine.schedule import Schedule
from truestep.engine.spikes import Skipped, Spikes
from truestep.errors import Interrupted
from truestep.observer import Observer
from truestep.task import Batch, Progress, Task, overrides


class Retry(Exception):
    """The micro-batches were made smaller, so the same batch is tried again."""


@dataclass
class Trainer:
    """Trains a model. It takes ready objects, and never reads the config."""

    model: Replica
    task: Task
    optimizer: Optimizer
    schedule: Schedule
    loader: Loader
    total_steps: int
    clip_norm: ClipNorm = None
    skip_spikes: bool = False
    precision: Precision = field(default_factory=Precision)
    ema: Ema | None = None
    schedule_free: ScheduleFree | None = None
    closure_use: ClosureUse | None = None
    validation: Evaluator | None = None
    log_every: int = 1
    eval_every: int | None = 1  # None: at the end of each epoch
    best: Best = field(default_factory=Best)
    guard: ExplosionGuard = field(default_factory=ExplosionGuard)
    optimizer_is_configured: bool = True  # so a resume may change its settings
    tokens_per_example: int | None = None
    saves_attributes: bool = True  # truestep's own objects keep nothing outside state_dict()

    def __post_init__(self) -> None:
        self.history = History()
        self.history.logs_limit = self.clip_norm == "auto"
        self.history.logs_skipped = self.skip_spikes
        self.clipping, self.spikes = Clipping(self.clip_norm), Spikes(self.skip_spikes)
        self.progress_use = ProgressUse(self.model.ranks)
        self.throughput = Throughput(self.loader, self.model.ranks.device, self.tokens_per_example)
        task, model, seed = self.task, self.model, self.loader.sampler.seed
        self.before_step = BeforeStep(task, model, seed) if overrides(task, "before_step") else None
        self.after_update = (
            AfterUpdate(task, model, seed) if overrides(task, "after_update") else None
        )
        self.phases = Phases(task, model.module, self.optimizer)
        self.running = RunningState(self.model, self.task)
        self.virtual_ranks = VirtualRanks(self.loader, self.model.ranks, self.running)
        self.gradient_cache = GradientCache(self.model, self.task, self.running, self.virtual_ranks)
        may_undo = self.precision.may_overflow or self.loader.may_shrink or self.skip_spikes
        self.rewind = Rewind(self.model.ranks.device, self.running if may_undo else None)
        self.optimizer_state = optimizer = saver_for(
            self.optimizer, model, self.optimizer_is_configured
        )
        self.attributes = None
        if self.saves_attributes:
            self.attributes = SavedAttributes(model.module, task, model.ranks, optimizer)
        # In the order of loading: the schedule sets the rates once the optimizer is restored.
        self.state = TrainingState(
            self.model,
            model=self.schedule_free or self.model,
            optimizer=optimizer,
            scheduler=self.schedule,
            scaler=self.precision,
            loader=self.loader,
            history=self.history,
            best=self.best,
            guard=self.guard,
            spikes=self.spikes,
            progress_use=self.progress_use,
            clipping=self.clipping if self.clip_norm == "auto" else None,
            generators=Generators(self.model.ranks, seed, self.history),
            ema=self.ema,
            iterate=self.schedule_free and self.schedule_free.iterate,
            after_update=self.after_update,
            task=self.task,
            attributes=self.attributes,  # after the task, which is saved from rank 0 alone
        )

    @property
    def average(self) -> Average | None:
        """Return the EMA or the schedule-free weights, which are evaluated if there are any."""
        return self.ema or self.schedule_free

    @property
    def epoch(self) -> int:
        """Return the epoch of the next update."""
        return self.loader.sampler.epoch

    @property
    def progress(self) -> Progress:
        """Return how far the weights have come, which evaluation is told."""
        return Progress(self.history.step, self.total_steps, self.history.epoch)

    def run(self, checkpointer: Checkpointer, observers: Sequence[Observer] = ()) -> None:
        """Train to the end. Save before raising Interrupted, or an exception of the data."""
        for observer in observers:
            observer.on_start(self.history.step, self.total_steps)
        self.loader.last_position = self.total_steps
        self.throughput.restart()
        self.progress_use.watch()
        with self.history.timing():
            try:
                if self.history.step_is_open:  # the run was stopped during this step's evaluation
                    self.close_step(checkpointer, observers)
                while self.history.step < self.total_steps and not self.best.out_of_patience:
                    checkpointer.pause_if_due(self.history.step)
                    checkpointer.read_or_save(self.loader, self.state)
                    self.update(observers)
                    self.close_step(checkpointer, observers)
            except Interrupted:
                checkpointer.save_last(self.state)
                raise
            checkpointer.save_last(self.state)

    def update(self, observers: Sequence[Observer] = ()) -> None:
        """Do one update: an optimizer step for each phase. Most tasks have just one phase."""
        phases = self.phases.at(self.history.step)
        outcome = self.phases.conclude(phases, [self.run_phase(phase) for phase in phases])
        self.history.add_update(outcome, self.schedule.lr, self.epoch)
        self.schedule.step(ends_epoch=self.loader.advance())
        step = self.history.step
        if self.after_update:
            self.after_update(step)
        if self.ema and not outcome.is_skipped:
            self.ema.update(step)
        for observer in observers:
            observer.on_update(step)
        if not outcome.is_skipped:
            self.guard.check(outcome.loss, step, self.total_steps)

    def optimize(self, phase: Phase, *, step: bool = True) -> Outcome:
        """Do forward, backward, clip and step on the next batch. A closure does no `step`."""
        model, task, precision = self.model, self.task, self.precision
        optimizer = optimizer_of_phase(self.optimizer, phase.name)
        progress = Progress(self.history.step, self.total_steps, self.epoch)

        def forward(batch: Batch, losses: Losses) -> Tensor:
            with precision.autocast():
                outputs = task.forward(model.module, batch)
                loss = task.loss(outputs, batch)
            return add_loss(losses, loss, batch.is_dummy)

        try:
            local = self.loader.take().at(progress, phase.name)
            model.begin_batch(local.parts)  # which drops the last gradient
            losses = Losses(model.inverse_weight(task, local.micro_batches, local.whole))
            if local.whole:  # the loss compares examples, and no micro-batch holds them all
                self.gradient_cache.backward(local, precision, losses)
            else:
                for batch in self.virtual_ranks.micro_batches(local, progress.step):
                    with model.sync_gradients(batch is local.micro_batches[-1]):
                        loss = model.run_training(forward, batch, losses)  # inside DDP or FSDP
                        precision.scale(loss).backward(losses.factor)  # (loss / weight).backward()
        except (RuntimeError, MemoryError) as error:
            if self.loader.shrink_after(error):  # out of memory, with micro_batch_size=auto
                raise Retry from error
            raise
        phase.drop_other_gradients()

        precision.unscale(optimizer)
        if self.before_step:
            if precision.may_overflow:  # such an attempt is redone, and the hook must not see it
                self.measure(phase, losses)
            self.before_step(optimizer, progress.step, phase.name)
        outcome = self.measure(phase, losses)  # the one wait for the device
        precision.accept_scale()
        model.refuse_unfrozen()
        self.spikes.judge(outcome, self.loader.fullness())  # this raises to skip the step

        outcome.limit = self.clipping.limit(phase.name, outcome.norm)
        outcome.clipped = model.clip(outcome.norm, outcome.limit)
        if step:
            optimizer.step()
        return outcome

    def measure(self, phase: Phase, losses: Losses) -> Outcome:
        """Return the loss and the gradient's norm, or raise if one of them is not finite."""
        outcome = Outcome(*self.model.measure(losses))
        if not outcome.is_finite():
            raise NotFinite(self.history.step + 1, phase, outcome)
        return outcome

    def run_phase(self, phase: Phase) -> Outcome:
        """Take one optimizer step, and remember its gradient's norm. Or skip it, as a spike."""
        self.spikes.expect(self.history.step + 1, phase.name)
        scale = self.precision.state_dict() if self.skip_spikes else {}
        try:
            if self.closure_use:
                compute_gradient = partial(self.optimize_with_retries, phase, step=False)
                outcome = step_with_closure(self.optimizer, self.closure_use, compute_gradient)
            else:
                outcome = self.optimize_with_retries(phase)
        except Skipped as skipped:
            self.model.zero_grad()
            self.rewind.restore_running_state()
            self.precision.go_back_to(scale)
            self.spikes.on_spike(skipped.spike)
            return skipped.outcome
        self.phases.remember(phase, outcome)
        self.clipping.remember(phase.name, outcome.norm)
        return outcome

    def optimize_with_retries(self, phase: Phase, *, step: bool = True) -> Outcome:
        """Redo `optimize` after it ran out of memory or overflowed fp16. That loses no batch."""
        self.rewind.mark()
        while True:
            try:
                return self.optimize(phase, step=step)
            except Retry:
                pass
            except NotFinite as failure:
                if not (math.isfinite(failure.outcome.loss) and self.precision.lower_scale()):
                    self.spikes.judge(failure.outcome, self.loader.fullness())
                    raise
            self.rewind.restore()

    def evaluation_is_due(self) -> bool:
        if self.history.step == self.total_steps:
            return True
        if self.eval_every is None:
            return self.epoch != self.history.epoch
        return self.history.step % self.eval_every == 0

    def close_step(self, checkpointer: Checkpointer, observers: Sequence[Observer]) -> None:
        """Evaluate, log and save, each if it is due. A checkpoint thus knows of the first two."""
        step, is_last = self.history.step, self.history.step == self.total_steps
        scores, improved = {}, False
        if step == 1:  # the first save would too, but it may be hours away
            self.optimizer_state.refuse_state_of_other_ranks()
        if step % self.log_every == 0 or is_last:
            self.loader.refuse_drift(self.model.ranks)
        if self.validation and self.evaluation_is_due():
            self.model.refuse_drift()
            with checkpointer.saving_on_failure(self.state):
                scores = self.validation.validate(self.progress)
            improved = self.best.consider(scores, step)
            self.schedule.after_evaluation(scores.get(self.best.monitor or "", math.nan))
        with_training = step % self.log_every == 0 or is_last or self.best.out_of_patience
        if record := self.history.close_step(self.epoch, scores, with_training):
            record |= self.throughput.take() if with_training else {}
            for observer in observers:
                observer.on_record(record)
        if improved:
            checkpointer.save_best(self.state)
        checkpointer.save_if_due(self.state, step, self.total_steps)
