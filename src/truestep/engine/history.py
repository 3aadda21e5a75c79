"""What a run remembers: its metrics so far, its best score, an exploding loss, and its speed."""

import math
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from truestep.data.loader import Loader
from truestep.errors import Diverged, UsageError, did_you_mean, listed
from truestep.utils.console import log
from truestep.utils.devices import ask


@dataclass(slots=True)
class Outcome:
    """The loss and the gradient's norm of a global batch. It is the same on every rank."""

    loss: float
    norm: float  # of the gradient, before clipping
    terms: dict[str, float]
    clipped: bool = False
    limit: float | None = None  # to which that norm is clipped
    is_skipped: bool = False  # as a spike

    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.norm)


@dataclass
class _StatefulFields:
    """A dataclass whose fields are its state."""

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


@dataclass
class History(_StatefulFields):
    """Counts the updates, and makes the lines of metrics.jsonl."""

    step: int = 0
    epoch: int = 0  # of the last update
    step_is_open: bool = False  # updated, but not yet evaluated and logged
    unlogged_updates: int = 0
    loss_sum: float = 0.0
    norm_sum: float = 0.0
    clipped_updates: int = 0
    skipped_updates: int = 0  # these count in none of the sums
    term_sums: dict[str, tuple[float, int]] = field(default_factory=dict)  # sum and updates
    lr: float = 0.0  # of the last update
    norm: float = 0.0
    limit: float | None = None
    latest: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.logs_limit = False  # only an automatic limit is logged
        self.logs_skipped = False
        self.earlier_seconds = 0.0  # of training, before the clock last started
        self._clock_started: float | None = None

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Count the time inside as training time."""
        self._clock_started = time.perf_counter()
        try:
            yield
        finally:
            self.earlier_seconds, self._clock_started = self.seconds, None

    @property
    def seconds(self) -> float:
        if self._clock_started is None:
            return self.earlier_seconds
        return self.earlier_seconds + time.perf_counter() - self._clock_started

    def add_update(self, outcome: Outcome, lr: float, epoch: int) -> None:
        self.step, self.epoch = self.step + 1, epoch
        self.step_is_open = True
        self.unlogged_updates += 1
        self.lr, self.norm, self.limit = lr, outcome.norm, outcome.limit
        if outcome.is_skipped:
            self.skipped_updates += 1
            return
        self.loss_sum += outcome.loss
        self.norm_sum += outcome.norm
        if outcome.clipped:
            self.clipped_updates += 1
        for name, value in outcome.terms.items():
            total, updates = self.term_sums.get(name, (0.0, 0))
            self.term_sums[name] = total + value, updates + 1

    def close_step(
        self, epoch: int, scores: dict[str, float], with_training: bool
    ) -> dict[str, Any] | None:
        """Mark the step as done, and return its line of metrics.jsonl if it has one."""
        self.step_is_open = False
        if not (scores or with_training):
            return None
        values = (self._take_means() if with_training else {}) | scores
        self.latest |= values
        return {"step": self.step, "epoch": epoch, **values, "time/seconds": round(self.seconds, 4)}

    def _take_means(self) -> dict[str, float]:
        """Return the training metrics' means since the last line, and reset their sums."""
        means = {"lr": self.lr}
        if taken := self.unlogged_updates - self.skipped_updates:
            terms = {f"train/{name}": total / n for name, (total, n) in self.term_sums.items()}
            means = {"train/loss": self.loss_sum / taken, **terms, **means}
            means["grad_norm"] = self.norm_sum / taken
            means["clip_fraction"] = self.clipped_updates / taken
        if self.logs_limit and self.limit is not None:
            means["clip_norm"] = self.limit
        if self.logs_skipped or self.skipped_updates:
            means["skipped"] = self.skipped_updates
        self.unlogged_updates = self.clipped_updates = self.skipped_updates = 0
        self.loss_sum = self.norm_sum = 0.0
        self.term_sums = {}
        return means


@dataclass
class Best(_StatefulFields):
    """The best evaluation so far, and early stopping."""

    step: int | None = None
    scores: dict[str, float] = field(default_factory=dict)
    evaluations_since: int = 0

    def __init__(
        self, monitor: str | None = "val/loss", mode: str = "min", patience: int | None = None
    ) -> None:
        self.monitor, self.mode, self.patience = monitor, mode, patience
        self.scores = {}
        self._has_warned = False

    @property
    def out_of_patience(self) -> bool:
        return self.patience is not None and self.evaluations_since >= self.patience

    def consider(self, scores: dict[str, float], step: int) -> bool:
        """Record an evaluation, and return whether it is the new best. A tie keeps the old."""
        if self.monitor is None:
            return False
        refuse_unmeasured(self.monitor, list(scores))
        new, old = scores[self.monitor], self.scores.get(self.monitor, math.nan)
        if math.isnan(new) and not self._has_warned:
            log.warning(f"At step {step} {self.monitor} is NaN, which is never the best.")
            self._has_warned = True
        is_better = new < old if self.mode == "min" else new > old
        improved = is_better or (math.isnan(old) and not math.isnan(new))
        self.evaluations_since = 0 if improved else self.evaluations_since + 1
        if improved:
            self.step, self.scores = step, dict(scores)
        return improved


def refuse_unmeasured(monitor: str, names: list[str]) -> None:
    """Raise if the monitored metric is not among those that the run logs."""
    if monitor not in names:
        raise UsageError(
            f"trainer.monitor={monitor} is not measured in this run.{did_you_mean(monitor, names)} "
            f"There are {listed(names)}."
        )


@dataclass
class ExplosionGuard(_StatefulFields):
    """Ends a run whose loss is finite, but far above where it began and not coming back."""

    first_loss: float | None = None
    typical_loss: float = 0.0  # of the untrained model; a small first batch may be an easy one
    updates_above: int = 0

    def __init__(
        self, factor: float | None = None, patience: int = 1, typical_loss: float = 0.0
    ) -> None:
        self.factor, self.patience, self.typical_loss = factor, patience, typical_loss

    def check(self, loss: float, step: int, total_steps: int) -> None:
        if self.first_loss is None:
            self.first_loss = loss
        # At least 1, since a model that starts well trained has a first loss near zero.
        start = max(abs(self.first_loss), abs(self.typical_loss), 1.0)
        above = self.factor is not None and loss > self.factor * start
        self.updates_above = self.updates_above + 1 if above else 0
        # At the end there is no time to recover, so only one hard batch is forgiven.
        if self.updates_above >= (self.patience if step < total_steps else min(2, self.patience)):
            raise Diverged(
                f"At step {step} the loss has exploded: it is {loss:.3g}, and has been over "
                f"{self.factor:g} times its first level ({start:.3g}) for "
                f"{self.updates_above} updates. The likely cause is too high a learning rate: "
                "lower optimizer.lr or trainer.clip_norm."
            )


class Throughput:
    """Measures how fast a run goes. No decision and no checkpoint depends on it."""

    def __init__(
        self, loader: Loader, device: torch.device, tokens_per_example: int | None
    ) -> None:
        self._loader, self._device, self._tokens_per_example = loader, device, tokens_per_example
        self.restart()

    def restart(self) -> None:
        self._since = time.perf_counter(), self._loader.examples_done, self._loader.seconds_waited

    def take(self) -> dict[str, float]:
        """Return the speed and the peak memory since the last call."""
        began, examples, waited = self._since
        self.restart()
        seconds = max(self._since[0] - began, 1e-9)
        rate = (self._loader.examples_done - examples) / seconds
        speeds = {
            "time/examples_per_second": rate,
            "time/data_wait_share": (self._loader.seconds_waited - waited) / seconds,
            "time/peak_memory_mib": peak_bytes(self._device) / 2**20,
        }
        if self._tokens_per_example:
            speeds["time/tokens_per_second"] = rate * self._tokens_per_example
        return {key: float(f"{value:.5g}") for key, value in speeds.items()}


def peak_bytes(device: torch.device) -> int:
    """Return the device's peak memory if PyTorch tracks it, and else that of this process."""
    if count := ask(device, "max_memory_allocated"):
        return count
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
