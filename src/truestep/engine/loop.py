"""The training loop. All that changes the weights is in this file, in the order it happens."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor
from torch.optim import Optimizer

from truestep.data.loader import Loader
from truestep.distributed.replica import Replica
from truestep.engine.averaging import Ema, ScheduleFree
from truestep.engine.checkpoint import Checkpointer, Generators, TrainingState
from truestep.engine.clipping import ClipNorm, clipping_at
from truestep.engine.evaluation import Average, Evaluator
from truestep.engine.gradient_cache import GradientCache
from truestep.engine.history import Best, ExplosionGuard, History, Outcome, Throughput
from truestep.engine.loss_terms import LossSum, Terms
from truestep.engine.optimizers import ClosureUse, NamedOptimizerState, Schedule, step_with_closure
from truestep.engine.phases import AfterUpdate, Phase, Phases
from truestep.engine.precision import Precision
from truestep.engine.running_state import NotFinite, Rewind, RunningState, VirtualRanks
from truestep.errors import Interrupted
from truestep.hooks import hooks_of
from truestep.observer import Observer
from truestep.task import Batch, Task


@dataclass
class Trainer:
    model: Replica
    task: Task
    optimizer: Optimizer
    schedule: Schedule
    loader: Loader
    total_steps: int
    clip_norm: ClipNorm = None
    precision: Precision = field(default_factory=Precision)
    ema: Ema | None = None
    schedule_free: ScheduleFree | None = None
    closure_use: ClosureUse | None = None
    validation: Evaluator | None = None
    log_every: int = 1
    eval_every: int = 1
    best: Best = field(default_factory=Best)
    guard: ExplosionGuard = field(default_factory=ExplosionGuard)
    optimizer_settings: Collection[str] = ()  # keys of its groups that no checkpoint overrules
    tokens_per_example: int | None = None

    def __post_init__(self) -> None:
        self.history = History()
        self.history.logs_limit = self.clip_norm == "auto"
        self.hooks = hooks_of(self.task)
        self.clipping = clipping_at(self.clip_norm)
        self.throughput = Throughput(self.loader, self.model.ranks.device, self.tokens_per_example)
        hook, seed = self.hooks.after_update, self.loader.sampler.seed
        self.after_update = AfterUpdate(hook, self.model, seed) if hook else None
        self.phases = Phases(self.task, self.model.module)
        self.running = RunningState(self.model, self.task)
        self.virtual_ranks = VirtualRanks(self.loader, self.model.ranks, self.running)
        self.gradient_cache = GradientCache(self.model, self.task, self.running, self.virtual_ranks)
        may_retry = self.precision.may_overflow or self.loader.may_shrink
        self.rewind = Rewind(self.model.ranks.device, self.running if may_retry else None)
        # In the order of loading: the schedule sets the rates once the optimizer is restored.
        self.state = TrainingState(
            model=self.schedule_free or self.model,
            optimizer=NamedOptimizerState(self.optimizer, self.model, self.optimizer_settings),
            scheduler=self.schedule,
            scaler=self.precision,
            loader=self.loader,
            history=self.history,
            best=self.best,
            guard=self.guard,
            clipping=self.clipping,
            generators=Generators(self.model.ranks, seed, self.history),
            ema=self.ema,
            iterate=self.schedule_free and self.schedule_free.iterate,
            after_update=self.after_update,
            task=self.task,
        )

    @property
    def average(self) -> Average | None:
        return self.ema or self.schedule_free

    def run(self, checkpointer: Checkpointer, observers: Sequence[Observer] = ()) -> None:
        """Train to the end. Raises Interrupted after saving, and Diverged without."""
        for observer in observers:
            observer.on_start(self.history.step, self.total_steps)
        self.throughput.restart()
        with self.history.timing():
            try:
                if self.history.step_is_open:  # the run was stopped during this step's evaluation
                    self.close_step(checkpointer, observers)
                while self.history.step < self.total_steps and not self.best.out_of_patience:
                    checkpointer.pause_if_due(self.history.step)
                    self.update(observers)
                    self.close_step(checkpointer, observers)
                    if checkpointer.is_due(self.history.step, self.total_steps):
                        checkpointer.save_last(self.state)
            except Interrupted:
                checkpointer.save_last(self.state)
                raise
            checkpointer.save_last(self.state)

    def update(self, observers: Sequence[Observer] = ()) -> None:
        """One global batch, with an optimizer step for each phase. Most tasks have just one."""
        phases = self.phases.at(self.history.step)
        outcome = self.phases.conclude(phases, [self.optimize(phase) for phase in phases])
        self.history.add_update(outcome, self.schedule.lr)
        self.schedule.step()
        self.loader.advance()
        step = self.history.step
        if self.after_update:
            self.after_update(step)
        if self.ema:
            self.ema.update(step)
        for observer in observers:
            observer.on_update(step)
        self.guard.check(outcome.loss, step, self.total_steps)

    def optimize(self, phase: Phase) -> Outcome:
        if self.closure_use:
            compute = partial(self.compute_gradient, phase)
            outcome = step_with_closure(self.optimizer, self.closure_use, compute)
        else:
            outcome = self.compute_gradient(phase)
            self.optimizer.step()
        self.phases.remember(phase, outcome)
        self.clipping.remember(phase.name, outcome.norm)
        return outcome

    def compute_gradient(self, phase: Phase) -> Outcome:
        """Leave the next batch's clipped gradient. A try that failed is no step, and is redone."""
        self.rewind.mark()
        while True:
            try:
                own_loss, own_terms = self.backward(phase)
            except (RuntimeError, MemoryError) as error:
                if not self.loader.shrink_after(error):  # micro_batch_size=auto, out of memory
                    raise
            else:
                self.precision.unscale(self.optimizer)
                outcome = self.model.measure(own_loss, own_terms)  # the one wait for the device
                if math.isfinite(outcome.loss) and math.isfinite(outcome.norm):
                    break
                if not (math.isfinite(outcome.loss) and self.precision.lower_scale()):  # fp16
                    raise NotFinite(self.history.step + 1, phase, outcome)
            self.rewind.restore()
        self.precision.accept_scale()
        self.model.refuse_unfrozen()
        outcome.limit = self.clipping.limit(phase.name, outcome.norm)
        outcome.clipped = self.model.clip(outcome.norm, outcome.limit)
        return outcome

    def backward(self, phase: Phase) -> tuple[Tensor, Terms]:
        """Leave the gradient of the global batch's mean loss; return this rank's estimate of it."""
        self.model.zero_grad()
        local = self.loader.take().at(self.history.step, self.total_steps, phase.name)
        if local.whole:  # the loss compares examples, and no pass holds them all
            losses = self.gradient_cache.backward(local, self.precision)
        else:
            loss_sum = LossSum()
            per_weight = self.model.inverse_weight(self.task, local.micro_batches)
            for batch in self.virtual_ranks.passes(local, self.history.step):
                with self.model.sync_gradients(batch is local.micro_batches[-1]):
                    loss = self.model.training_pass(partial(self.summed_loss, batch, loss_sum))
                    self.precision.scale(loss).backward(per_weight)  # as (loss / weight).backward()
            losses = loss_sum.times(per_weight)
        phase.drop_other_gradients()
        return losses

    def summed_loss(self, batch: Batch, loss_sum: LossSum) -> Tensor:
        with self.precision.autocast():
            loss = self.task.loss(self.task.forward(self.model.module, batch), batch)
        return loss_sum.add(loss, batch.is_dummy)

    def close_step(self, checkpointer: Checkpointer, observers: Sequence[Observer]) -> None:
        """Evaluate and log where due. It precedes every save, so that a checkpoint knows both."""
        step, is_last = self.history.step, self.history.step == self.total_steps
        scores, improved = {}, False
        if step % self.log_every == 0 or is_last:
            self.loader.refuse_drift(self.model.ranks)
        if self.validation and (step % self.eval_every == 0 or is_last):
            scores = self.validation.validate(step, self.total_steps)
            improved = self.best.consider(scores, step)
            if self.best.monitor:
                self.schedule.after_evaluation(scores[self.best.monitor])
        with_training = step % self.log_every == 0 or is_last or self.best.out_of_patience
        if record := self.history.close_step(self.loader.epoch, scores, with_training):
            record |= self.throughput.take() if with_training else {}
            for observer in observers:
                observer.on_record(record)
        if improved:
            checkpointer.save_best(self.state)
