"""The learning-rate range test: raise the rate update by update, and watch the loss."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from torch.optim.lr_scheduler import LambdaLR

from truestep.engine.loop import Trainer
from truestep.engine.optimizers import Schedule
from truestep.errors import Diverged, UsageError

LOWEST, HIGHEST, UPDATES = 1e-6, 100.0, 400
SMOOTHING = 21  # updates in a centred mean, which unlike a running one doesn't lag


@dataclass
class RangeTest:
    rates: list[float]
    losses: list[float]  # smoothed
    suggestion: float | None  # None if the loss never fell


def range_test(trainer: Trainer) -> RangeTest:
    """`trainer` must have a constant schedule at a rate of 1."""
    rates = np.geomspace(LOWEST, HIGHEST, UPDATES + 1).tolist()
    trainer = replace(trainer, schedule=Schedule(LambdaLR(trainer.optimizer, rates.__getitem__)))
    losses: list[float] = []
    with suppress(Diverged):
        while len(losses) < UPDATES:
            trainer.update()
            losses.append(trainer.history.close_step(0, {}, with_training=True)["train/loss"])  # type: ignore[index]
            start = np.mean(losses[:SMOOTHING])
            if len(losses) > SMOOTHING and np.median(losses[-5:]) > start + 2 * abs(start):
                break
    if len(losses) <= SMOOTHING:
        problem = "The loss is not finite even at tiny rates."
        raise UsageError(f"{problem} `truestep doctor` looks for why.")
    half = SMOOTHING // 2
    smooth = [float(np.mean(losses[max(0, i - half) : i + half + 1])) for i in range(len(losses))]
    lowest, first = int(np.argmin(smooth)), losses[: 2 * SMOOTHING]
    noise = np.std(first) / SMOOTHING**0.5
    fell = smooth[lowest] < np.mean(first) - 4 * noise - 1e-3 * abs(np.mean(first))
    # At the lowest loss the rate is already about to break training; a tenth of it is safe.
    suggestion = float(f"{rates[lowest] / 10:.2g}") if fell else None
    return RangeTest(rates[: len(smooth)], smooth, suggestion)
