"""Checks that need a few real updates."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress

import torch
from torch import Tensor

from truestep.contracts import Batch
from truestep.diagnose.model_checks import summarised
from truestep.diagnose.probe import Finding, Probe
from truestep.engine.loop import Trainer
from truestep.errors import Diverged
from truestep.tasks.classification import CrossEntropy
from truestep.tasks.regression import Regression
from truestep.tensors import tensors_in

# The run as configured, built anew from its seed, at its peak rate from the first update on.
NewTrainer = Callable[[], AbstractContextManager[Trainer]]

UPDATES = 4  # enough for the gradient to get past layers that start at zero
OVERFIT_UPDATES = 200


def gradients_are_healthy(new_trainer: NewTrainer) -> Iterator[Finding]:
    with new_trainer() as trainer:
        history: list[dict[str, float]] = []
        with suppress(Diverged):
            for _ in range(UPDATES):
                trainer.update()
                unclipping = max(1.0, trainer.history.norm / (trainer.clip_norm or math.inf))
                history.append(_gradient_norms(trainer, unclipping))
        if not history:
            broken = [
                n for n, norm in _gradient_norms(trainer, 1.0).items() if not math.isfinite(norm)
            ]
            evidence = (
                "Its gradient is not finite at the first update: it explodes, or has no slope."
            )
            yield Finding(
                "fault",
                summarised(broken[::-1]) or "the loss",
                evidence,
                "Look after it for a root or a log of 0, or for huge weights.",
            )
            return
        weights = {name: p for name, p in trainer.model.trainable.items() if name in history[0]}
        loss = abs(trainer.guard.first_loss or 0.0)

    matrices = {name: norm for name, norm in history[0].items() if weights[name].ndim > 1}
    if silent := [name for name in matrices if not any(norms.get(name) for norms in history)]:
        evidence = f"Its gradient is exactly zero in each of {len(history)} updates."
        mend = (
            "Look after it for round, sign or argmax, for dead units, or for layers that are all "
            "zero."
        )
        yield Finding("fault", summarised(silent), evidence, mend)
    if not (felt := {name: norm for name, norm in matrices.items() if norm}):
        return
    least, most = min(felt, key=felt.__getitem__), max(felt, key=felt.__getitem__)
    if felt[most] > 1e3 * max(1.0, loss):
        evidence = f"Its gradient explodes: the norm is {felt[most]:.3g} at a loss of {loss:.3g}."
        yield Finding(
            "fault",
            summarised([most]),
            evidence,
            "Use smaller weights (model.init) or normalisation.",
        )
    elif felt[least] < 1e-4 * felt[most]:
        yield Finding(
            "fault" if felt[least] < 1e-6 * felt[most] else "warning",
            summarised([least]),
            f"Its gradient vanishes: the norm is {felt[least]:.2g}, against {felt[most]:.2g} at "
            f"{summarised([most])}.",
            "Use ReLU-like activations, model.init=kaiming, normalisation or residual connections.",
        )
    twins = [
        name
        for name in felt
        if len(weights[name]) > 2 and torch.allclose(weights[name], weights[name][:1])
    ]
    if twins:
        evidence = "All its units are identical, and stay so, since they get the same gradient."
        yield Finding(
            "fault", summarised(twins), evidence, "Start it from random weights, not a constant."
        )


def _gradient_norms(trainer: Trainer, factor: float) -> dict[str, float]:
    gradients = {name: p.grad for name, p in trainer.model.trainable.items()}
    return {
        name: factor * float(g.double().norm()) for name, g in gradients.items() if g is not None
    }


def steps_are_sensible(new_trainer: NewTrainer) -> Iterator[Finding]:
    with new_trainer() as trainer, suppress(Diverged):
        before, rate = _flat_weights(trainer), trainer.schedule.lr
        trainer.update()
        if not before.any():
            return
        share = float((_flat_weights(trainer) - before).norm() / before.norm())
        evidence = (
            f"At a rate of {rate:g}, one update changes the weights by {share:.2g} of their size"
        )
        # A handful of weights, as in a linear model, may rightly double in one update.
        if not share <= (1 if len(before) > 100 else 10):
            yield Finding(
                "fault",
                "optimizer.lr",
                f"{evidence}: the rate is too high.",
                "`truestep lr-find` suggests one.",
            )
        elif share < 3e-5:
            severity = "fault" if share < 3e-6 else "warning"
            mend = "Raise it, or trainer.clip_norm; `truestep lr-find` suggests a rate."
            yield Finding(severity, "optimizer.lr", f"{evidence}: the rate is too low.", mend)  # type: ignore[arg-type]


def _flat_weights(trainer: Trainer) -> Tensor:
    return torch.cat([p.detach().flatten().cpu() for p in trainer.model.trainable.values()])


def runs_agree(new_trainer: NewTrainer) -> Iterator[Finding]:
    stages = {
        "the data": "examples",
        "the model's constructor": "first weights",
        "training": "trained weights",
    }
    runs = []
    for _ in range(2):
        with new_trainer() as trainer, suppress(Diverged):
            micro_batches = trainer.loader.take()
            trainer.loader.close()
            runs.append(
                [
                    list(tensors_in([(b.inputs, b.targets) for b in micro_batches])),
                    [_flat_weights(trainer)],
                ]
            )
            for _ in range(UPDATES):
                trainer.update()
            runs[-1].append([_flat_weights(trainer)])
    for (place, what), first, second in zip(stages.items(), *runs, strict=False):
        if not all(map(torch.equal, first, second)):
            on_gpu = place == "training" and trainer.model.ranks.device.type != "cpu"
            if on_gpu and not torch.are_deterministic_algorithms_enabled():
                yield Finding(
                    "warning",
                    place,
                    "Two identical short runs differ, as is usual on a GPU.",
                    "trainer.deterministic=true ends that.",
                )
            else:
                mend = (
                    "Draw from the global generators of torch, NumPy or Python, which truestep "
                    "seeds, and not from default_rng(), the clock or a set's order."
                )
                yield Finding(
                    "fault", place, f"Two identical short runs differ, first in their {what}.", mend
                )
            return


def can_overfit(probe: Probe) -> Iterator[Finding]:
    """Two examples, which even a linear model or a head on a frozen backbone can fit."""
    ids = _unlike_pair(probe)
    reached = math.inf
    for rate in (3e-3, 5e-2):
        with probe.copied(training=False) as trial:
            batches = [trial.fetch(part) for part in ids.split(trial.largest_pass)]
            optimizer = torch.optim.Adam(
                [p for p in trial.model.parameters() if p.requires_grad], rate
            )
            for module in trial.model.modules():  # cuDNN refuses their backward under eval()
                module.training = isinstance(module, torch.nn.RNNBase)
            goal = None
            for _ in range(OVERFIT_UPDATES):
                outputs = [trial.outputs(batch) for batch in batches]
                summed = sum(
                    trial.task.validation_loss(o, b).sum()
                    for o, b in zip(outputs, batches, strict=True)
                )
                loss = summed / max(
                    1e-12, float(sum(trial.task.weight(batch) for batch in batches))
                )
                assert isinstance(loss, Tensor)
                goal = _goal(trial, trial.fetch(ids), loss.item()) if goal is None else goal
                if (reached := min(reached, loss.item())) <= goal:
                    return
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
    yield Finding(
        "fault" if isinstance(probe.task, CrossEntropy | Regression) else "warning",
        "the model",
        f"It can't overfit one batch of two examples: the loss stops at {reached:.3g}, not below "
        f"{goal:.3g}.",
        "Check that the output depends on the input, and that no last activation bounds it.",
    )


def _unlike_pair(probe: Probe) -> Tensor:
    ids = probe.spread_ids(64)
    batch = probe.data.splits["train"].fetch(ids, 0)
    inputs, targets = (
        next(tensors_in(part), ids).reshape(len(ids), -1).double()
        for part in (batch.inputs, batch.targets)
    )
    gap = torch.cdist(targets, targets)
    apart = torch.cdist(inputs, inputs) * (gap if isinstance(probe.task, Regression) else gap > 0)
    return ids[list(divmod(int(apart.argmax()), len(ids)))]


def _goal(trial: Probe, batch: Batch, first_loss: float) -> float:
    """Half of what the best answer gives that ignores the input, where that is known."""
    if isinstance(trial.task, CrossEntropy) and batch.targets.numel() == 2:
        weights = torch.tensor(
            [float(trial.task.weight(trial.fetch(i))) for i in batch.ids.split(1)]
        )
        return (
            float(torch.special.entr(weights / weights.sum().clamp(min=1e-12)).sum()) / 2
            or first_loss
        )
    if isinstance(trial.task, Regression):
        middle = batch.targets.float().mean(0).expand_as(batch.targets)
        return float(trial.task.loss(middle, batch) / trial.task.weight(batch)) / 2 or first_loss
    return first_loss - abs(first_loss) / 2
