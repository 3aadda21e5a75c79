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
from truestep.modules import has_children
from truestep.tasks.classification import CrossEntropy
from truestep.tasks.regression import Regression
from truestep.tensors import magnitude, main_output, tensors_in


def labels_fit_outputs(probe: Probe) -> Iterator[Finding]:
    if not isinstance(task := probe.task, CrossEntropy):
        return
    data = probe.data
    with probe.copied(training=False) as clone, torch.no_grad():
        batch = clone.batch()
        width = task.rows(clone.outputs(batch), batch)[0].shape[1]
    classes = data.spec.outputs or 0
    labels = data.train_targets() if data.train_targets else np.array([max(0, classes - 1)])
    wrong = ((labels < 0) | (labels >= width)) & (labels != task.ignore_index)
    if wrong.any() or width < classes:
        one_each = wrong.any() and labels.size == len(data.splits["train"])
        label = labels[wrong][0] if wrong.any() else classes - 1
        yield Finding(
            "fatal",
            data.locate("train", int(wrong.argmax())) if one_each else "the model's output",
            f"The label {label} is out of range: "
            f"the model gives {width} logits, for the labels 0 to {width - 1}.",
            "Mend the label, or give the last layer an output for each class (out_features).",
        )
    elif task.class_weights is not None and (count := len(task.class_weights)) != width:
        evidence = f"There are {count} weights, but the model gives {width} logits."
        yield Finding("fatal", "task.class_weights", evidence, "Give a weight for each.")


def outputs_are_logits(probe: Probe) -> Iterator[Finding]:
    with probe.copied(training=True) as clone, torch.no_grad():
        batch = clone.batch()
        if not _goes_into_cross_entropy(clone, batch):
            return
        # Small untrained outputs can look like anything. Those of large weights show the bounds.
        for parameter in clone.model.parameters():
            parameter.normal_(0, 4 / math.sqrt(parameter[0].numel()) if parameter.ndim > 1 else 2)
        shape = main_output(clone.outputs(batch)).shape
        with tracing(clone.model, lambda t: t.clone() if t.shape == shape else None) as trace:
            outputs = main_output(clone.outputs(batch))
        if not outputs.min() >= 0:
            return
        draws = [outputs]
        for _ in range(16):
            for parameter in clone.model.parameters():
                parameter.mul_(torch.randn_like(parameter).sign())
            draws.append(main_output(clone.outputs(batch)))
    values = torch.stack(draws)
    if not (values.min() >= 0 and values.max() > 0):
        return
    sources = (c for c in trace.calls if any(map(outputs.equal, tensors_in(c.outputs))))
    place = next((call.place for call in sources), "the model's output")
    mend = "Return the last linear layer's logits as they are."
    if any(torch.allclose(values.sum(axis), values.new_ones(()), atol=1e-3) for axis in (2, -1)):
        what = "are probabilities, from a softmax, and cross-entropy applies another"
        yield Finding("fatal", place, f"The outputs {what}.", mend)
        return
    if values.max() <= 1:
        what = "lie between 0 and 1, as after a sigmoid"
    else:
        what = "are never negative, as after a ReLU"
    yield Finding("fault", place, f"The outputs {what}, but cross-entropy needs logits.", mend)


def _goes_into_cross_entropy(clone: Probe, batch: Batch) -> bool:
    if isinstance(clone.task, CrossEntropy):
        return True
    outputs, labels = clone.outputs(batch), batch.targets
    if not (isinstance(outputs, Tensor) and isinstance(labels, Tensor)):
        return False
    if labels.dtype != torch.int64 or outputs.shape[:-1] != labels.shape:
        return False
    if labels.min() < 0 or labels.max() >= outputs.shape[-1]:
        return False
    plain = functional.cross_entropy(outputs.flatten(0, -2), labels.flatten(), reduction="sum")
    return math.isclose(clone.task.loss(outputs, batch).sum(), plain, rel_tol=1e-5)


def loss_adds_up(probe: Probe) -> Iterator[Finding]:
    """A batch's loss must be the sum of its parts', or micro-batches and ranks change it."""
    ids = probe.batch().ids
    ids = ids[: len(ids) // 2 * 2]
    if isinstance(probe.task, CrossEntropy | Regression) or not len(ids):
        return
    with probe.copied(training=False) as clone, torch.no_grad():
        batches = [clone.fetch(part) for part in (ids, *ids.chunk(2))]
        whole, *halves = (float(clone.task.loss(clone.outputs(b), b).sum()) for b in batches)
    if not math.isfinite(whole) or math.isclose(whole, sum(halves), rel_tol=1e-3, abs_tol=1e-5):
        return
    place = f"the task's loss ({type(probe.task).__name__})"
    evidence = (
        f"It gives {whole:.4g} for {len(ids)} examples, "
        f"but {halves[0]:.4g} and {halves[1]:.4g} for their halves"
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


def _is_finite(outputs: object) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors_in(outputs))  # complex ones too


def first_loss_is_plausible(probe: Probe) -> Iterator[Finding]:
    with (
        probe.copied(training=True) as clone,
        torch.no_grad(),
        tracing(clone.model, size_only) as trace,
    ):
        batch = clone.batch(64)
        outputs = clone.outputs(batch)
        summed = clone.task.validation_loss(outputs, batch).sum()
        loss = float(summed / max(1e-12, clone.task.weight(batch)))
    if not math.isfinite(loss):
        broken = (call.place for call in trace.calls if not _is_finite(call.outputs))
        evidence = f"The first loss is {loss}, and this is the first output that is not finite."
        mend = "Look for a log, a root or a division of zero or less."
        yield Finding("fault", next(broken, "the task's loss"), evidence, mend)
        return
    if isinstance(clone.task, CrossEntropy):
        expected, why = math.log(clone.task.rows(outputs, batch)[0].shape[1]), "an even guess"
    elif isinstance(clone.task, Regression):
        zeros = torch.zeros_like(main_output(outputs))
        expected = max(1.0, float(clone.task.loss(zeros, batch) / clone.task.weight(batch)))
        why = "predicting zero"
    else:
        return
    if loss > 3 * expected:
        leaves = [call for call in trace.calls if call.name and not has_children(call.module)]
        growth = {c.place: magnitude(c.outputs) / (magnitude(c.inputs) or 1.0) for c in leaves}
        place = max(growth, key=growth.__getitem__, default="the model's output")
        largest = main_output(outputs).abs().max()
        yield Finding(
            "fault" if loss > 25 * expected else "warning",
            place,
            f"The first loss is {loss:.3g}, where {why} gives {expected:.3g}; "
            f"the outputs reach {largest:.3g}, and of the layers this one magnifies most.",
            "Start from smaller weights (model.init), and standardise the inputs.",
        )
