"""The training loop. All that changes the weights is in this file, in the order it happens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from truestep.contracts import Batch, Observer, Task
from truestep.engine.checkpoint import Checkpoints
from truestep.engine.ema import Ema
from truestep.engine.evaluation import Evaluator
from truestep.engine.history import Best, ExplosionGuard, History
from truestep.engine.loading import Loader
from truestep.engine.pace import Pace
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
    precision: Precision
    clip_norm: float | None
    ema: Ema | None
    loader: Loader
    validation: Evaluator | None
    history: History
    best: Best
    guard: ExplosionGuard
    rewind: Rewind
    pace: Pace
    checkpoints: Checkpoints
    observers: Sequence[Observer] = ()

    def run(self) -> None:
        """Train to the end. Raises Interrupted after saving, and Diverged without."""
        try:
            if self.history.step_is_open:  # the run was stopped during this step's evaluation
                self.close_step()
            while self.history.step < self.pace.total_steps and not self.best.out_of_patience:
                self.update()
                self.close_step()
                if self.pace.agree_on_save_or_stop(self.history.step):
                    self.checkpoints.save_last()
        except Interrupted:
            self.checkpoints.save_last()
            raise
        self.checkpoints.save_last()

    def update(self) -> None:
        """One optimizer update on one global batch."""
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
                    break
                if not (math.isfinite(loss) and self.precision.lower_scale()):  # fp16 overflow
                    raise NotFinite(self.history.step + 1, loss, micro_batches)
            self.rewind.restore()  # that try was no step: the same examples again

        clipped = self.clip_norm is not None and self.model.clip(norm, self.clip_norm)
        self.optimizer.step()
        self.precision.after_step()
        self.history.add_update(loss, norm, clipped, self.schedule.lr)
        self.schedule.step()
        self.loader.advance()
        if self.ema:
            self.ema.update(self.history.step)
        for observer in self.observers:
            observer.on_update(self.history.step)
        self.guard.check(loss, self.history.step, self.pace.total_steps)

    def backward(self, micro_batches: list[Batch]) -> torch.Tensor:
        """Leave the gradient of the global batch's mean loss; return this rank's estimate of it."""
        self.model.clear_gradients()
        per_weight = self.model.inverse_weight(self.task, micro_batches)
        sums = []
        for batch in micro_batches:
            with self.model.reducing(batch is micro_batches[-1]):
                with self.precision.autocast():
                    loss = self.task.loss(self.task.forward(self.model.wrapped, batch), batch)
                loss = (0 * loss).sum() if batch.filler else loss.sum() if loss.ndim else loss
                self.precision.scale(loss).backward(per_weight)  # as (loss / weight).backward()
            sums.append(loss.detach())
        return per_weight * sum(sums[1:], sums[0])

    def close_step(self) -> None:
        """Evaluate and log where due. It precedes every save, so that a checkpoint knows both."""
        step = self.history.step
        scores, improved = {}, False
        if self.validation and self.pace.evaluates_at(step):
            scores = self.validation.run(step).metrics
            improved = self.best.consider(scores, step)
            self.schedule.after_evaluation(scores[self.best.monitor])
        with_training = self.pace.logs_at(step) or self.best.out_of_patience
        if record := self.history.close_step(self.loader.epoch, scores, with_training):
            for observer in self.observers:
                observer.on_record(record)
        if improved:
            self.checkpoints.save_best()
