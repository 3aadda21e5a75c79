"""The training loop. All that changes the weights is in this file, in the order it happens."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch

from truestep.contracts import Batch, Observer, Task
from truestep.engine.checkpoint import Checkpointer, Generators, TrainingState
from truestep.engine.ema import Ema
from truestep.engine.evaluation import Evaluator
from truestep.engine.history import Best, ExplosionGuard, History
from truestep.engine.loader import Loader
from truestep.engine.optimizer_state import NamedOptimizerState
from truestep.engine.precision import Precision
from truestep.engine.replica import Replica
from truestep.engine.rewind import NotFinite, Rewind
from truestep.engine.schedule import Schedule
from truestep.errors import Interrupted


@dataclass
class Trainer:
    model: Replica
    task: Task
    optimizer: torch.optim.Optimizer
    schedule: Schedule
    loader: Loader
    total_steps: int
    clip_norm: float | None = None
    precision: Precision = field(default_factory=Precision)
    ema: Ema | None = None
    validation: Evaluator | None = None
    log_every: int = 1
    eval_every: int = 1
    best: Best = field(default_factory=Best)
    guard: ExplosionGuard = field(default_factory=ExplosionGuard)
    optimizer_settings: Collection[str] = ()  # keys of its groups that no checkpoint overrules

    def __post_init__(self) -> None:
        self.history = History()
        may_retry = self.precision.may_overflow or self.loader.may_shrink
        self.rewind = Rewind(self.model.bare, self.model.ranks.device, with_buffers=may_retry)
        # In the order of loading: the schedule sets the rates once the optimizer is restored.
        self.state = TrainingState(
            model=self.model,
            optimizer=NamedOptimizerState(self.optimizer, self.model, self.optimizer_settings),
            scheduler=self.schedule,
            scaler=self.precision,
            loader=self.loader,
            history=self.history,
            best=self.best,
            guard=self.guard,
            generators=Generators(self.model.ranks, self.loader.stream.seed, self.history),
            ema=self.ema,
            task=self.task,
        )

    def run(self, checkpointer: Checkpointer, observers: Sequence[Observer] = ()) -> None:
        """Train to the end. Raises Interrupted after saving, and Diverged without."""
        for observer in observers:
            observer.on_start(self.history.step, self.total_steps)
        with self.history.timing():
            try:
                if self.history.step_is_open:  # the run was stopped during this step's evaluation
                    self.close_step(checkpointer, observers)
                while self.history.step < self.total_steps and not self.best.out_of_patience:
                    self.update(observers)
                    self.close_step(checkpointer, observers)
                    if checkpointer.is_due(self.history.step, self.total_steps):
                        checkpointer.save_last(self.state)
            except Interrupted:
                checkpointer.save_last(self.state)
                raise
            checkpointer.save_last(self.state)

    def update(self, observers: Sequence[Observer] = ()) -> None:
        """One optimizer update on one global batch."""
        loss, norm = self.compute_gradient()
        self.model.refuse_unfrozen()
        clipped = self.model.clip(norm, self.clip_norm)
        self.optimizer.step()
        self.precision.after_step()
        self.history.add_update(loss, norm, clipped, self.schedule.lr)
        self.schedule.step()
        self.loader.advance()
        if self.ema:
            self.ema.update(self.history.step)
        for observer in observers:
            observer.on_update(self.history.step)
        self.guard.check(loss, self.history.step, self.total_steps)

    def compute_gradient(self) -> tuple[float, float]:
        """The next batch's loss and gradient norm. A try that failed is no step, and is redone."""
        self.rewind.mark()
        micro_batches = self.loader.take()
        while True:
            try:
                own_loss = self.backward(micro_batches)
            except (RuntimeError, MemoryError) as error:
                if not self.loader.shrink_after(error):  # micro_batch_size=auto, out of memory
                    raise
                micro_batches = self.loader.take()
            else:
                self.precision.unscale(self.optimizer)
                loss, norm = self.model.measure(own_loss)  # the one wait for the device
                if math.isfinite(loss) and math.isfinite(norm):
                    return loss, norm
                if not (math.isfinite(loss) and self.precision.lower_scale()):  # fp16 overflow
                    raise NotFinite(self.history.step + 1, loss, micro_batches)
            self.rewind.restore()

    def backward(self, micro_batches: list[Batch]) -> torch.Tensor:
        """Leave the gradient of the global batch's mean loss; return this rank's estimate of it."""
        self.model.zero_grad()
        per_weight = self.model.inverse_weight(self.task, micro_batches)
        sums = []
        for batch in micro_batches:
            with self.model.sync_gradients(batch is micro_batches[-1]):
                loss = self.model.training_pass(partial(self.summed_loss, batch))
                self.precision.scale(loss).backward(per_weight)  # as (loss / weight).backward()
            sums.append(loss.detach())
        return per_weight * sum(sums[1:], sums[0])

    def summed_loss(self, batch: Batch) -> torch.Tensor:
        with self.precision.autocast():
            loss = self.task.loss(self.task.forward(self.model.bare, batch), batch)
        if loss.ndim:
            loss = loss.sum()
        return 0 * loss if batch.filler else loss

    def close_step(self, checkpointer: Checkpointer, observers: Sequence[Observer]) -> None:
        """Evaluate and log where due. It precedes every save, so that a checkpoint knows both."""
        step, is_last = self.history.step, self.history.step == self.total_steps
        scores, improved = {}, False
        if self.validation and (step % self.eval_every == 0 or is_last):
            scores = self.validation.validate(step)
            improved = self.best.consider(scores, step)
            self.schedule.after_evaluation(scores[self.best.monitor])
        with_training = step % self.log_every == 0 or is_last or self.best.out_of_patience
        if record := self.history.close_step(self.loader.epoch, scores, with_training):
            for observer in observers:
                observer.on_record(record)
        if improved:
            checkpointer.save_best(self.state)
