"""Inferring what a user's loss takes, what its mean is over, and which metrics suit it."""

import copy
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from truestep.adapters.additivity import Sample, fetch_sample
from truestep.adapters.probe import Probe, guessing
from truestep.errors import UsageError
from truestep.task import IGNORE_INDEX, Batch
from truestep.tasks.classification import as_rows
from truestep.tasks.divisor import Divisor
from truestep.tasks.reduced_loss import LossUsage, Metrics, ModelLoss, ReducedLoss
from truestep.tasks.user_loss import LossFunction
from truestep.utils.intercepting import CallsOf
from truestep.utils.tensors import is_dense, main_output, tensors_in

LAST_BITS = 1e-6  # in which two passes may differ on a GPU
USUAL_PADDING = (IGNORE_INDEX, 0, -1, 255)


def find_loss_usage(probe: Probe, task: ReducedLoss) -> LossUsage:
    """Infer the loss's divisor and metrics. If it can't be run at all, training will say why."""
    usage = replace(task.usage, metrics=None)
    is_stated = isinstance(task, ModelLoss) and task.mean_over != "auto"
    if isinstance(task, ModelLoss) and task.mean_over != "auto":
        if task.mean_over != "examples" and not isinstance(probe.batch().targets, Tensor):
            raise UsageError(f"task.mean_over={task.mean_over}, but the data has no labels.")
        usage = replace(usage, divisor=Divisor(task.mean_over, task.ignore_index))
    with guessing(), probe.sandbox(training=False):
        probe.perturb_weights()
        # Where a key states the divisor, only the metrics are left to guess.
        sample = fetch_sample(probe.with_at_most(2) if is_stated else probe)
        with CallsOf(functional.cross_entropy, functional.nll_loss) as entropies:
            outputs = probe.outputs(whole := sample.whole.clone())
            task.reduced(outputs, whole)
        if not is_stated:
            candidates = list(_candidates(probe, task, sample.whole, entropies))
            usage = replace(usage, divisor=candidates[0])  # in case the next line raises
            usage = replace(usage, divisor=_first_fit(probe, task, sample, candidates))
        task = task.with_usage(usage)
        probe = replace(probe, task=task)
        if not is_stated:  # with the divisor that was found, the model may get other labels
            outputs = probe.outputs(sample.whole.clone())
        return replace(usage, metrics=_find_metrics(probe, task, outputs, sample.whole, entropies))
    return usage


def find_loss_arguments(probe: Probe, task: LossFunction) -> LossUsage:
    """Find how to call the loss: as plain PyTorch would, or else with the least reshaping."""
    as_written = LossUsage()
    helped = [replace(as_written, aligns_targets=True), replace(as_written, takes_rows=True)]
    usages = [as_written, *helped]
    usages += [replace(usage, takes_main_output=True) for usage in usages]
    for usage in usages:
        task = task.with_usage(usage)
        with guessing():
            for training in (True, False):
                with probe.sandbox(training=training):
                    batch = probe.batch()
                    outputs = probe.outputs(batch)
                    task.values(outputs, batch.targets)
            with probe.sandbox(training=False):
                if not _broadcasts(task, outputs, batch.targets):
                    return usage
    return as_written


def _broadcasts(task: LossFunction, outputs: Any, targets: Any) -> bool:
    """Return whether outputs (n, 1) and targets (n,) pair each output with every target."""
    outputs = main_output(outputs) if task.usage.takes_main_output else outputs
    if not (isinstance(outputs, Tensor) and isinstance(targets, Tensor)):
        return False
    if task.usage.aligns_targets or outputs.ndim == targets.ndim:
        return False
    if outputs.numel() != targets.numel():
        return False
    # A loss that broadcasts can't tell the labels from the same labels in reverse order.
    steps = torch.arange(4, device=outputs.device)
    rising = (0.1 + steps / 4).view(-1, *[1] * (outputs.ndim - 1)).expand(-1, *outputs.shape[1:])
    labels = (steps // 2).view(-1, *[1] * (targets.ndim - 1)).expand(-1, *targets.shape[1:])
    rising, labels = rising.to(outputs.dtype), labels.to(targets.dtype)
    paired, crossed = (task.values(rising, order).mean() for order in (labels, labels.flip(0)))
    return bool(torch.isclose(paired, crossed, rtol=1e-6))


def _candidates(
    probe: Probe, task: ReducedLoss, batch: Batch, entropies: CallsOf
) -> Iterator[Divisor]:
    """Yield possible divisors, the likeliest first. That one wins if no trial tells them apart."""
    targets, function = batch.targets, getattr(task, "function", None)
    arguments = entropies.calls[0][1] if entropies.calls else {}
    reduction = getattr(function, "reduction", None)
    if reduction == "sum":
        yield Divisor("nothing", getattr(function, "ignore_index", IGNORE_INDEX))
    if isinstance(targets, Tensor) and not targets.is_floating_point():
        labels = _label_divisor(probe, task, batch, arguments)
        inner = {kwargs["reduction"] for _, kwargs in entropies.calls}
        if inner & {"mean", "sum"} or labels.is_shifted:
            yield labels
        yield replace(labels, kind="elements", class_weights=None)
        yield labels
        yield replace(labels, class_weights=None)
    elif isinstance(targets, Tensor) and reduction != "batchmean":
        yield Divisor("labels" if targets.isnan().any() else "elements")
    yield Divisor("examples")
    if isinstance(targets, Tensor):
        paddings = [*USUAL_PADDING, *([] if targets.is_floating_point() else [int(targets.max())])]
        yield from (Divisor("labels", padding) for padding in paddings)
    for index, tensor in enumerate(tensors_in((batch.inputs, targets))):
        if is_dense(tensor) and not tensor.is_complex():
            yield Divisor("mask", mask=index)
            yield Divisor("mask", mask=index, mask_counts="zeros")
            yield Divisor("mask", mask=index, mask_counts="positive values")
    yield Divisor("nothing", arguments.get("ignore_index", IGNORE_INDEX))


def _label_divisor(probe: Probe, task: ReducedLoss, batch: Batch, arguments: Any) -> Divisor:
    """Return a divisor of labels, with the arguments that the user's code gave cross-entropy."""
    ignored = arguments.get("ignore_index", IGNORE_INDEX)
    if isinstance(task, ModelLoss) and ignored == IGNORE_INDEX:
        ignored = task.ignore_index
    weights = None if arguments.get("weight") is None else arguments["weight"].tolist()
    is_shifted = _skips_first_label(probe, task, batch, ignored)
    return Divisor("shifted_labels" if is_shifted else "labels", ignored, weights)


def _skips_first_label(probe: Probe, task: ReducedLoss, batch: Batch, ignored: int) -> bool:
    """Return whether the loss ignores each row's first label, as one that shifts them does."""
    if batch.targets.ndim != 2 or batch.targets.shape[1] < 2:
        return False
    losses = []
    for label in [label for label in (0, 1, 2) if label != ignored][:2]:
        changed = batch.clone()
        changed.targets[:, 0] = label
        with guessing(), torch.random.fork_rng([]):  # the label may be out of range
            losses.append(task.reduced(probe.outputs(changed), changed).item())
    return len(losses) == 2 and math.isclose(*losses, rel_tol=LAST_BITS)


def _first_fit(probe: Probe, task: ReducedLoss, sample: Sample, tried: list[Divisor]) -> Divisor:
    """Return the first divisor that combines the single examples' losses into the batch's."""

    def value_of(batch: Batch) -> float:
        return task.reduced(probe.outputs(batch), batch).item()

    if len(sample.singles) < 2 or sample.is_random(value_of, probe.rounding()):
        return tried[0]
    whole, parts = sample.measure(value_of)
    size = max(abs(value) for value in [whole, *parts] if math.isfinite(value))
    for divisor in tried:
        with suppress(IndexError, ZeroDivisionError):
            weights = [float(divisor.of(part)) for part in sample.singles]
            total = sum(w * value for w, value in zip(weights, parts, strict=True) if w)
            joined = total if divisor.kind == "nothing" else total / sum(weights)
            if abs(joined - whole) <= probe.rounding() * size:
                return divisor
    return tried[0]


def _find_metrics(
    probe: Probe, task: ReducedLoss, outputs: Any, batch: Batch, entropies: CallsOf
) -> Metrics | None:
    """Choose the built-in metrics that mean something for these outputs and targets."""
    if not isinstance(batch.targets, Tensor):
        return None
    if isinstance(task, ModelLoss):
        return _metrics_of_model_loss(task, outputs, batch)
    assert isinstance(task, LossFunction)
    if task.usage.divisor.is_shifted:
        return None
    predictions, spec = main_output(outputs), probe.data.spec
    # If the function gave PyTorch the outputs as they are, their classes are second.
    is_passed_on = any(args[0].shape == predictions.shape for args, _ in entropies.calls)
    if spec.task == "classification" and "soft_axis" not in spec.encoding:
        has_all_classes = spec.outputs is not None and spec.outputs <= max(predictions.shape[1:])
        if not has_all_classes or predictions.shape == batch.targets.shape:
            return None
        return "classes_second" if is_passed_on else "classification"
    if is_passed_on and predictions.shape == batch.targets.shape:
        return "soft_labels"
    if predictions.numel() != batch.targets.numel():
        return None
    if _may_be_labels(batch.targets) and not _is_least_at_targets(task, predictions, batch.targets):
        return None  # the outputs are logits or rates, whose distance from them means nothing
    return "regression"


def _may_be_labels(targets: Tensor) -> bool:
    """Return whether float targets look like labels, probabilities or counts."""
    return bool(((targets >= 0) & (targets <= 1)).all() or (targets == targets.round()).all())


def _is_least_at_targets(task: LossFunction, predictions: Tensor, targets: Tensor) -> bool:
    """Return whether the loss is lowest where the predictions equal the targets."""
    # On the CPU: a GPU answers a value outside a loss's domain by ending all further work.
    if isinstance(task.function, nn.Module) and not targets.is_cpu:
        function, task = copy.deepcopy(task.function).cpu(), copy.copy(task)
        task.function = function
    targets = targets.cpu()
    exact = targets.reshape(predictions.shape).to(predictions.dtype)
    spread = exact.std().nan_to_num() / 2
    losses = []
    for guess in (exact, exact / 2, exact * 2, exact - spread, exact + spread):
        with guessing():  # outside the loss's domain, or it takes more than predictions
            losses.append(task.values(guess, targets).mean().item())
    return not any(loss < losses[0] - 1e-6 for loss in losses)


def _metrics_of_model_loss(task: ModelLoss, outputs: Any, batch: Batch) -> Metrics | None:
    """Choose metrics only if the model's loss is the plain one of its outputs and labels."""
    predictions, scored = task.predictions(outputs, batch)
    if scored.targets.is_floating_point():
        plain = functional.mse_loss(predictions.flatten(), scored.targets.flatten())
        metrics: Metrics = "regression"
    else:
        rows = as_rows(predictions.float(), scored.targets)
        plain = functional.cross_entropy(*rows, ignore_index=task.usage.divisor.ignore_index)
        metrics = "classification" if scored.targets.numel() == len(batch) else "language_model"
    is_plain = math.isclose(plain.item(), task.reduced(outputs, batch).item(), rel_tol=1e-4)
    return metrics if is_plain else None
