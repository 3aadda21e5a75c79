"""Checks that need real updates, and the learning-rate range test."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from truestep.adapters.probe import Probe
from truestep.doctor.findings import Finding, Severity, modules_of
from truestep.doctor.leak_checks import label_shift, loss_is_not_too_good
from truestep.engine.loop import Trainer
from truestep.engine.loss_terms import summed
from truestep.engine.schedule import ScaledSchedule
from truestep.errors import Diverged, UsageError
from truestep.observers.debug import unclipping_factor
from truestep.task import Batch, overrides
from truestep.tasks.classification import CrossEntropy
from truestep.tasks.regression import Regression
from truestep.utils.tensors import are_equal, tensors_in, widened

# The run as configured, built anew from its seed, at its peak rate from the first update on.
NewTrainer = Callable[[], AbstractContextManager[Trainer]]

UPDATES = 4  # enough for the gradient to get past layers that start at zero
OVERFIT_UPDATES = 200
LONGEST_TRAINING = 10  # seconds
LOWEST, HIGHEST, RANGE_TEST_UPDATES = 1e-6, 100.0, 400
SMOOTHING = 21  # updates in a centred mean, which unlike a running one doesn't lag


def gradients_are_healthy(new_trainer: NewTrainer) -> Iterator[Finding]:
    """Find gradients that are zero, vanish, explode or keep a layer's units identical."""
    with new_trainer() as trainer:
        history: list[dict[str, float]] = []
        with suppress(Diverged):
            for _ in range(UPDATES):
                trainer.update()
                history.append(_gradient_norms(trainer, were_clipped=True))
        if not history:
            norms = _gradient_norms(trainer, were_clipped=False)
            broken = [name for name in reversed(norms) if not math.isfinite(norms[name])]
            yield Finding(
                "fault",
                modules_of(broken) or "the loss",
                "Its gradient is not finite at the first update: it explodes, or has no slope.",
                "Look after it for a root or a log of 0, or for huge weights.",
            )
            return
        weights = trainer.model.trainable
        loss = abs(trainer.guard.first_loss or 0.0)

    matrices = {name: norm for name, norm in history[0].items() if weights[name].ndim > 1}
    if silent := [name for name in matrices if not any(norms.get(name) for norms in history)]:
        yield Finding(
            "fault",
            modules_of(silent),
            f"Its gradient is exactly zero in each of {len(history)} updates.",
            "Look after it for round, sign or argmax, for dead units, "
            "or for layers that are all zero.",
        )
    if not (norms := {name: norm for name, norm in matrices.items() if norm}):
        return
    least, most = min(norms, key=norms.__getitem__), max(norms, key=norms.__getitem__)
    # A gradient vanishes on its way back, so in all earlier layers too. That of an untrained
    # attention's keys is tiny by itself.
    earlier = list(norms.values())[: list(norms).index(least) + 1]
    if norms[most] > 1e3 * max(1.0, loss):
        evidence = f"Its gradient explodes: the norm is {norms[most]:.3g} at a loss of {loss:.3g}."
        fix = "Use smaller weights (model.init) or normalisation."
        yield Finding("fault", modules_of([most]), evidence, fix)
    elif max(earlier) < 1e-4 * norms[most]:
        yield Finding(
            "fault" if norms[least] < 1e-6 * norms[most] else "warning",
            modules_of([least]),
            f"Its gradient vanishes: the norm is {norms[least]:.2g}, "
            f"against {norms[most]:.2g} at {modules_of([most])}.",
            "Use ReLU-like activations, model.init=kaiming, normalisation or residual connections.",
        )
    wide = {name: weights[name] for name in norms if len(weights[name]) > 2}
    if symmetric := [name for name, weight in wide.items() if weight.allclose(weight[:1])]:
        evidence = "All its units are identical, and stay so, since they get the same gradient."
        fix = "Start it from random weights, not a constant."
        yield Finding("fault", modules_of(symmetric), evidence, fix)


def _gradient_norms(trainer: Trainer, *, were_clipped: bool) -> dict[str, float]:
    norms = {}
    for name, weight in trainer.model.trainable.items():
        if weight.grad is not None:
            factor = unclipping_factor(trainer, weight) if were_clipped else 1.0
            norms[name] = factor * float(widened(weight.grad.abs()).norm())
    return norms


def steps_are_sensible(new_trainer: NewTrainer) -> Iterator[Finding]:
    """Find a rate at which one update changes the weights far too much or too little."""
    with new_trainer() as trainer, suppress(Diverged):
        before, rate = _flat_weights(trainer), trainer.schedule.lr
        trainer.update()
        if not before.any():
            return
        share = float((_flat_weights(trainer) - before).norm() / before.norm())
        change = f"At a rate of {rate:g}, one update changes the weights by {share:.3g} times"
        # A handful of weights, as in a linear model, may rightly double in one update.
        if not share <= (1 if len(before) > 100 else 10):
            evidence = f"{change} their size. The rate is too high."
            yield Finding("fault", "optimizer.lr", evidence, "`truestep lr-find` suggests one.")
        elif share < 3e-5:
            severity: Severity = "fault" if share < 3e-6 else "warning"
            evidence = f"{change} their size. The rate is too low."
            fix = "Raise it, or trainer.clip_norm; `truestep lr-find` suggests a rate."
            yield Finding(severity, "optimizer.lr", evidence, fix)


def _flat_weights(trainer: Trainer) -> Tensor:
    return torch.cat([p.detach().flatten().cpu() for p in trainer.model.trainable.values()])


def data_is_built_alike(new_trainer: NewTrainer) -> Iterator[Finding]:
    """Find data that differs when it is built again. The rehearsal has only one copy of it."""
    batches = []
    for _ in range(2):
        with new_trainer() as trainer:
            batches.append([(b.inputs, b.targets) for b in trainer.loader.take().micro_batches])
    if not all(map(are_equal, *map(tensors_in, batches))):
        yield Finding(
            "fault",
            "the data",
            "Two identical short runs differ, first in their examples.",
            "Draw from the global generators of torch, NumPy or Python, which truestep seeds, "
            "and not from default_rng(), the clock or a set's order.",
        )


def can_overfit(probe: Probe) -> Iterator[Finding]:
    """Find a model that can't fit two examples, which even a linear model can."""
    if overrides(probe.task, "phases"):
        yield Finding("untested", "the model", "Its phases have no one loss to bring down.", "")
        return
    ids = _distant_pair(probe)
    reached = math.inf
    for rate in (3e-3, 5e-2):
        with probe.sandbox(training=False), torch.enable_grad():
            batches = [probe.fetch(part) for part in ids.split(probe.setup.largest_micro_batch)]
            trainable = [p for p in probe.model.parameters() if p.requires_grad]
            optimizer = torch.optim.Adam(trainable, rate)
            for module in probe.model.modules():  # cuDNN refuses their backward under eval()
                module.training = isinstance(module, torch.nn.RNNBase)
            for update in range(OVERFIT_UPDATES):
                sums = [probe.summed_loss(batch) for batch in batches]
                weight = float(sum(probe.task.weight(batch) for batch in batches))
                loss = torch.stack(sums).sum() / max(1e-12, weight)
                if update == 0:
                    goal = _goal(probe, probe.fetch(ids), loss.item())
                if (reached := min(reached, loss.item())) <= goal:
                    return
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
    yield Finding(
        "fault" if probe.has_standard_loss else "warning",
        "the model",
        "It can't overfit one batch of two examples: "
        f"the loss stops at {reached:.3g}, not below {goal:.3g}.",
        "Check that the output depends on the input, and that no last activation bounds it.",
    )


def _goal(probe: Probe, batch: Batch, first_loss: float) -> float:
    """Return a loss that shows overfitting: half of the best for a model that ignores its input."""
    task = probe.task
    if isinstance(task, Regression):
        middle = batch.targets.float().mean(0).expand_as(batch.targets)
        return float(summed(task.loss(middle, batch))[0] / task.weight(batch)) / 2 or first_loss
    if not isinstance(task, CrossEntropy) or task.soft_axis is not None:
        return first_loss - abs(first_loss) / 100  # its floor is unknown, and may be near
    if batch.targets.numel() != 2:
        return first_loss / 2
    weights = torch.tensor([float(task.weight(probe.fetch(one))) for one in batch.ids.split(1)])
    entropy = float(torch.special.entr(weights / weights.sum().clamp(min=1e-12)).sum())
    return entropy / 2 or first_loss


def _distant_pair(probe: Probe) -> Tensor:
    """Return the ids of two examples that are far apart in their inputs and targets."""
    ids = probe.spread_ids(64)
    batch = probe.data.splits["train"].fetch(ids, 0)
    inputs, targets = _as_rows(batch.inputs, ids), _as_rows(batch.targets, ids)
    distance = torch.cdist(targets, targets)
    differ = distance if isinstance(probe.task, Regression) else distance > 0
    apart = torch.cdist(inputs, inputs) * differ
    return ids[list(divmod(int(apart.argmax()), len(ids)))]


def _as_rows(part: object, ids: Tensor) -> Tensor:
    """Return the first tensor with a row for each example, or else the examples' ids."""
    rows = (t for t in tensors_in(part) if t.shape[:1] == ids.shape and not t.is_complex())
    return next(rows, ids).reshape(len(ids), -1).cpu().double().nan_to_num()


def loss_stays_plausible(new_trainer: NewTrainer, probe: Probe) -> Iterator[Finding]:
    """Train a language model briefly. One that can read its targets soon learns to."""
    if label_shift(probe.batch()) is None:
        return
    with new_trainer() as trainer, suppress(Diverged):
        deadline = time.monotonic() + LONGEST_TRAINING
        while trainer.history.step < OVERFIT_UPDATES and time.monotonic() < deadline:
            trainer.update()
        trained = replace(probe, model=trainer.model.module, task=trainer.task)
        yield from loss_is_not_too_good(trained)


@dataclass
class RangeTest:
    rates: list[float]
    losses: list[float]  # smoothed
    suggestion: float | None  # None if the loss never fell


def range_test(trainer: Trainer) -> RangeTest:
    """Raise the rate with each update, and watch the loss. The trainer's own rate must be 1."""
    rates = np.geomspace(LOWEST, HIGHEST, RANGE_TEST_UPDATES + 1).tolist()
    trainer = replace(trainer, schedule=ScaledSchedule(trainer.optimizer, rates.__getitem__))
    losses: list[float] = []
    with suppress(Diverged):
        while len(losses) < RANGE_TEST_UPDATES:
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
