"""Checks of how a model's outputs meet its loss."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from truestep.contracts import Batch
from truestep.diagnose.probe import Finding, Probe
from truestep.diagnose.trace import size_only, tracing
from truestep.tasks.classification import CrossEntropy
from truestep.tasks.regression import Regression
from truestep.tensors import magnitude, main_output, tensors_in


def labels_fit_outputs(probe: Probe) -> Iterator[Finding]:
    if not isinstance(task := probe.task, CrossEntropy):
        return
    data = probe.data
    with probe.copied(training=False) as trial, torch.no_grad():
        batch = trial.batch()
        width = task.rows(trial.outputs(batch), batch)[0].shape[1]
    labels = (
        data.train_targets() if data.train_targets else np.array([(data.spec.outputs or 1) - 1])
    )
    wrong = ((labels < 0) | (labels >= width)) & (labels != task.ignore_index)
    if wrong.any() or width < (data.spec.outputs or 0):
        one_each = wrong.any() and labels.size == len(data.splits["train"])
        label = labels[wrong][0] if wrong.any() else (data.spec.outputs or 0) - 1
        yield Finding(
            "fatal",
            data.locate("train", int(wrong.argmax())) if one_each else "the model's output",
            f"The label {label} is out of range: the model gives {width} logits, for the labels "
            f"0 to {width - 1}.",
            "Mend the label, or give the last layer an output for each class (out_features).",
        )
    elif task.class_weights is not None and len(task.class_weights) != width:
        evidence = (
            f"There are {len(task.class_weights)} weights, but the model gives {width} logits."
        )
        yield Finding("fatal", "task.class_weights", evidence, "Give a weight for each.")


def outputs_are_logits(probe: Probe) -> Iterator[Finding]:
    with probe.copied(training=True) as trial, torch.no_grad():
        batch = trial.batch()
        if not _goes_into_cross_entropy(trial, batch):
            return
        # Small untrained outputs can look like anything. Those of large weights show the bounds.
        for parameter in trial.model.parameters():
            parameter.normal_(0, 4 / math.sqrt(parameter[0].numel()) if parameter.ndim > 1 else 2)
        shape = main_output(trial.outputs(batch)).shape
        with tracing(trial.model, lambda t: t.clone() if t.shape == shape else None) as trace:
            outputs = main_output(trial.outputs(batch))
        others = [outputs]
        for _ in range(16 if outputs.min() >= 0 else 0):
            for parameter in trial.model.parameters():
                parameter.mul_(torch.randn_like(parameter).sign())
            others.append(main_output(trial.outputs(batch)))
    every = torch.stack(others)
    if not (every.min() >= 0 and every.max() > 0):
        return
    sources = [
        c for c in trace.calls if any(torch.equal(t, outputs) for t in tensors_in(c.outputs))
    ]
    place = sources[0].place if sources else "the model's output"
    mend = "Return the last linear layer's logits as they are."
    if any(torch.allclose(every.sum(axis), every.new_ones(()), atol=1e-3) for axis in (2, -1)):
        evidence = (
            "The outputs are probabilities, from a softmax, and cross-entropy applies another."
        )
        yield Finding("fatal", place, evidence, mend)
    else:
        kind = (
            "lie between 0 and 1, as after a sigmoid"
            if every.max() <= 1
            else "are never negative, as after a ReLU"
        )
        yield Finding("fault", place, f"The outputs {kind}, but cross-entropy needs logits.", mend)


def _goes_into_cross_entropy(trial: Probe, batch: Batch) -> bool:
    if isinstance(trial.task, CrossEntropy):
        return True
    outputs, labels = trial.outputs(batch), batch.targets
    if not (
        isinstance(outputs, Tensor) and isinstance(labels, Tensor) and labels.dtype == torch.int64
    ):
        return False
    if outputs.shape[:-1] != labels.shape or labels.min() < 0 or labels.max() >= outputs.shape[-1]:
        return False
    plain = functional.cross_entropy(outputs.flatten(0, -2), labels.flatten(), reduction="sum")
    return math.isclose(trial.task.loss(outputs, batch).sum(), plain, rel_tol=1e-5)


def loss_adds_up(probe: Probe) -> Iterator[Finding]:
    """A batch's loss must be the sum of its parts', or micro-batches and ranks change it."""
    ids = probe.batch().ids
    ids = ids[: len(ids) // 2 * 2]
    if isinstance(probe.task, CrossEntropy | Regression) or not len(ids):
        return
    with probe.copied(training=False) as trial, torch.no_grad():
        batches = [trial.fetch(part) for part in (ids, *ids.chunk(2))]
        whole, *halves = (float(trial.task.loss(trial.outputs(b), b).sum()) for b in batches)
    if not math.isfinite(whole) or math.isclose(whole, sum(halves), rel_tol=1e-3, abs_tol=1e-5):
        return
    place = f"the task's loss ({type(probe.task).__name__})"
    evidence = (
        f"It gives {whole:.4g} for {len(ids)} examples, but {halves[0]:.4g} and {halves[1]:.4g} "
        "for their halves"
    )
    slack = 1e-4 * abs(whole)
    if min(halves) - slack <= whole <= max(halves) + slack:
        mend = 'Return the sum (reduction="sum"), and what to divide it by from weight().'
        yield Finding("fatal", place, f"{evidence}: it is a mean.", mend)
    elif math.isclose(whole, 2 * sum(halves), rel_tol=1e-3):
        mend = "A plain loss function must return a value per example, or their mean."
        yield Finding("fatal", place, f"{evidence}: the function returns a sum.", mend)
    else:
        mend = "If it compares examples, keep the number of ranks and the micro-batch size fixed."
        yield Finding("warning", place, f"{evidence}, so it depends on the layout.", mend)


def first_loss_is_plausible(probe: Probe) -> Iterator[Finding]:
    with (
        probe.copied(training=True) as trial,
        torch.no_grad(),
        tracing(trial.model, size_only) as trace,
    ):
        batch = trial.batch(64)
        outputs = trial.outputs(batch)
        loss = float(
            trial.task.validation_loss(outputs, batch).sum() / max(1e-12, trial.task.weight(batch))
        )
    if not math.isfinite(loss):
        broken = [
            c for c in trace.calls if not all(t.isfinite().all() for t in tensors_in(c.outputs))
        ]
        place = broken[0].place if broken else "the task's loss"
        evidence = f"The first loss is {loss}, and this is the first output that is not finite."
        yield Finding(
            "fault", place, evidence, "Look for a log, a root or a division of zero or less."
        )
        return
    if isinstance(trial.task, CrossEntropy):
        expected, why = math.log(trial.task.rows(outputs, batch)[0].shape[1]), "an even guess"
    elif isinstance(trial.task, Regression):
        zeros = torch.zeros_like(main_output(outputs))
        expected = max(1.0, float(trial.task.loss(zeros, batch) / trial.task.weight(batch)))
        why = "predicting zero"
    else:
        return
    if loss > 3 * expected:
        growth = {
            c.place: magnitude(c.outputs) / (magnitude(c.inputs) or 1.0)
            for c in trace.calls
            if c.name
        }
        leaves = {c.place for c in trace.calls if not any(True for _ in c.module.children())}
        place = max(leaves & growth.keys(), key=growth.__getitem__, default="the model's output")
        yield Finding(
            "fault" if loss > 25 * expected else "warning",
            place,
            f"The first loss is {loss:.3g}, where {why} gives {expected:.3g}; the outputs reach "
            f"{main_output(outputs).abs().max():.3g}, and of the layers this one magnifies most.",
            "Start from smaller weights (model.init), and standardise the inputs.",
        )
