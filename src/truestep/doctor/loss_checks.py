"""Checks of a loss: that it suits the outputs, starts plausibly, and is a sum."""

import math
from collections.abc import Iterator
from contextlib import suppress

import torch
from torch.nn import functional

from truestep.adapters.additivity import Sample, fetch_sample
from truestep.adapters.probe import Probe
from truestep.adapters.trace import root_mean_square, tracing
from truestep.doctor.findings import Finding, place_of_loss, tolerantly
from truestep.engine.loss_terms import summed
from truestep.errors import UsageError
from truestep.task import Batch, is_built_in
from truestep.tasks.classification import CrossEntropy
from truestep.tasks.regression import Regression
from truestep.utils.intercepting import CallsOf
from truestep.utils.modules import has_children
from truestep.utils.tensors import all_finite, magnitude, main_output, tensors_in

MARGIN = 30  # over the usual rounding, before a difference counts
DRAWS = 3  # tries, since a loss may be random


def labels_fit_outputs(probe: Probe) -> Iterator[Finding]:
    """Find labels or class weights that don't fit the number of logits."""
    if not isinstance(task := probe.task, CrossEntropy):
        return
    data, batch = probe.data, probe.batch()
    with probe.sandbox(training=False):
        logits, sampled = task.rows(probe.outputs(batch), batch)
    width, classes, labels = logits.shape[1], data.spec.outputs or 0, sampled.cpu().numpy()
    if data.train_targets and data.targets_are_in_memory and task.soft_axis is None:
        labels = data.train_targets()
    wrong = ((labels < 0) | (labels >= width)) & (labels != task.ignore_index)
    if wrong.any() or width < classes:
        one_each = wrong.any() and labels.size == len(data.splits["train"])
        label = labels[wrong][0] if wrong.any() else classes - 1
        yield Finding(
            "fatal",
            data.locate("train", int(wrong.argmax())) if one_each else "the model's output",
            f"The label {label} is out of range: "
            f"the model gives {width} logits, for the labels 0 to {width - 1}.",
            "Fix the label, or give the last layer an output for each class (out_features).",
        )
    elif task.class_weights is not None and (count := len(task.class_weights)) != width:
        evidence = f"There are {count} weights, but the model gives {width} logits."
        yield Finding("fatal", "task.class_weights", evidence, "Give a weight for each.")


def outputs_are_logits(probe: Probe) -> Iterator[Finding]:
    """Find a softmax, sigmoid or ReLU before a cross-entropy."""
    # With a graph, as in training: without one, MPS refuses dropout in attention.
    with probe.sandbox(training=True):
        batch = probe.batch()
        if not _goes_into_cross_entropy(probe, batch):
            return

        def logits() -> torch.Tensor:
            return main_output(probe.outputs(batch)).detach()

        def copy_if_like_logits(tensor: torch.Tensor) -> torch.Tensor | None:
            return tensor.detach().clone() if tensor.shape == shape else None

        # Small untrained outputs can look like anything. Those of large weights show the bounds.
        weights = [weight.detach() for weight in probe.changeable_weights()]
        for weight in weights:
            weight.normal_(0, 4 / math.sqrt(weight[0].numel()) if weight.ndim > 1 else 2)
        shape = logits().shape
        with tracing(probe.model, copy_if_like_logits) as trace:
            outputs = logits()
        if not outputs.min() >= 0:
            return
        draws = [outputs]
        for _ in range(16):
            for weight in weights:
                weight.mul_(torch.randn_like(weight).sign())
            draws.append(logits())
    values = torch.stack(draws)
    if not (values.min() >= 0 and values.max() > 0):
        return
    sources = (c for c in trace.calls if any(map(outputs.equal, tensors_in(c.outputs))))
    place = next((call.place for call in sources), "the model's output")
    fix = "Return the last linear layer's logits as they are."
    if any(torch.allclose(values.sum(axis), values.new_ones(()), atol=1e-3) for axis in (2, -1)):
        what = "are probabilities, from a softmax, and cross-entropy applies another"
        yield Finding("fatal", place, f"The outputs {what}.", fix)
        return
    if values.max() <= 1:
        what = "lie between 0 and 1, as after a sigmoid"
    else:
        what = "are never negative, as after a ReLU"
    yield Finding("fault", place, f"The outputs {what}, but cross-entropy needs logits.", fix)


def _goes_into_cross_entropy(probe: Probe, batch: Batch) -> bool:
    if isinstance(probe.task, CrossEntropy):
        return True
    with suppress(UsageError), CallsOf(functional.cross_entropy) as entropies:
        outputs = probe.outputs(batch)
        probe.task.loss(outputs, batch)
        values = main_output(outputs).float().flatten()
        return any(values.equal(args[0].float().flatten()) for args, _ in entropies.calls)
    return False


def first_loss_is_plausible(probe: Probe) -> Iterator[Finding]:
    """Find a first loss that is not finite, or far above that of a blind guess."""
    with probe.sandbox(training=True), tracing(probe.model, root_mean_square) as trace:
        batch = probe.batch(64)
        outputs = probe.outputs(batch)
        method = probe.task.validation_loss if probe.has_standard_loss else probe.task.loss
        loss = (summed(method(outputs, batch))[0] / max(1e-12, probe.task.weight(batch))).item()
    if not math.isfinite(loss):
        broken = (call.place for call in trace.calls if not all_finite(call.outputs))
        evidence = f"The first loss is {loss}, and this is the first output that is not finite."
        fix = "Look for a log, a root or a division of zero or less."
        yield Finding("fault", next(broken, "the task's loss"), evidence, fix)
        return
    if isinstance(probe.task, CrossEntropy):
        expected, why = math.log(probe.task.rows(outputs, batch)[0].shape[1]), "an even guess"
    elif isinstance(probe.task, Regression):
        total, _ = summed(probe.task.loss(torch.zeros_like(main_output(outputs)), batch))
        expected, why = max(1.0, float(total / probe.task.weight(batch))), "predicting zero"
    else:
        return
    if loss > 3 * expected:
        leaves = [call for call in trace.calls if call.name and not has_children(call.module)]
        growth = {c.place: magnitude(c.outputs) / (magnitude(c.inputs) or 1.0) for c in leaves}
        place = max(growth, key=growth.__getitem__, default="the model's output")
        largest = main_output(outputs).abs().max().item()
        yield Finding(
            "fault" if loss > 25 * expected else "warning",
            place,
            f"The first loss is {loss:.3g}, where {why} gives {expected:.3g}; "
            f"the outputs reach {largest:.3g}, and of the layers this one magnifies most.",
            "Start from smaller weights (model.init), and standardise the inputs.",
        )


def refuse_mean_loss(probe: Probe) -> None:
    """Raise if a task's loss, or a term of it, is a mean. That explains a failed rehearsal."""
    for finding in tolerantly(loss_is_a_sum(probe)):
        if finding.severity == "fatal":
            raise UsageError(str(finding))


def loss_is_a_sum(probe: Probe) -> Iterator[Finding]:
    """Find a user's task whose loss, or a term of it, is a mean over the examples."""
    if is_built_in(probe.task) or probe.task.compares_examples:
        return
    with probe.sandbox(training=False):
        probe.perturb_weights()
        sample = fetch_sample(probe, same_padding=True)
        findings: dict[str, Finding] = {}
        for at_moment in map(probe.at, probe.moments):
            for term in at_moment.loss_terms(sample.whole.clone()):
                findings |= {f.place: f for f in _term_is_a_sum(at_moment, sample, term)}
    yield from findings.values()


def _term_is_a_sum(probe: Probe, sample: Sample, term: str | None) -> Iterator[Finding]:
    """Compare one term of a batch's loss with the sum over its examples."""

    def value_of(batch: Batch) -> float:
        return float(probe.loss_terms(batch).get(term, 0.0))

    is_random = sample.is_random(value_of, probe.rounding())
    draws = [sample.measure(value_of) for _ in range(DRAWS if is_random else 1)]
    count = len(sample.singles)
    whole = sum(whole for whole, _ in draws) / len(draws)
    parts = sum(sum(parts) for _, parts in draws) / len(draws)
    if count < 2 or not math.isfinite(whole + parts):
        return
    values = [value for _, parts in draws for value in parts]
    size = sum(map(abs, values)) / len(draws)
    adds_up = abs(whole - parts) <= min(MARGIN * probe.rounding(), 0.05) * size + 1e-7
    if not adds_up and _is_a_mean(whole, values, parts, is_random):
        evidence = f"It gives {whole:.5g} for {count} examples, but {parts:.5g} for them one by one"
        fix = 'Return the sum (reduction="sum"), and what to divide it by from weight().'
        if term:
            fix = f"{fix} Multiply a penalty on the weights by that too."
        yield Finding("fatal", place_of_loss(probe, term), f"{evidence}: it is a mean.", fix)


def _is_a_mean(whole: float, values: list[float], total: float, is_random: bool) -> bool:
    """Return whether a batch's loss looks like a mean of its examples' losses."""
    slack = 1e-4 * abs(whole)
    is_among_them = min(values) - slack <= whole <= max(values) + slack
    if is_random:  # then only a clear difference tells
        return is_among_them and min(values) > 0 and whole < 0.3 * total
    return is_among_them
