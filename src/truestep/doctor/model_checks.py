"""Checks of a model's structure, and of what flows through it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from truestep.adapters.additivity import ODD_SIZE
from truestep.adapters.probe import Probe
from truestep.adapters.trace import Call, tracing
from truestep.doctor.findings import Finding
from truestep.models.batch_norm import BatchNorm, batch_norms
from truestep.task import Batch
from truestep.utils import randomness
from truestep.utils.intercepting import CallsOf
from truestep.utils.tensors import (
    graph_nodes,
    map_tensors,
    tensors_in,
    widened,
)

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
LAYERS_WITH_UNITS = (nn.Linear, *CONVOLUTIONS, *TRANSPOSED_CONVOLUTIONS)
Part = Callable[[Tensor], Tensor | None]  # picks what to compare of a tensor, or None to skip it
DROPOUTS = (functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d)


def one_device(probe: Probe) -> Iterator[Finding]:
    """Find a tensor attribute on another device. Only parameters and buffers are moved."""
    for name, module in probe.model.named_modules():
        for attribute, value in vars(module).items():
            strays = [t for t in tensors_in(value) if t.ndim and t.device.type != probe.device.type]
            if strays and not attribute.startswith("_"):
                yield Finding(
                    "fault",
                    f"{name}.{attribute}".lstrip("."),
                    f"This tensor is on the device {strays[0].device}, "
                    f"and the model on {probe.device}.",
                    "Make it a buffer with register_buffer, so that it moves with the model.",
                )


def no_hidden_layers(probe: Probe) -> Iterator[Finding]:
    """Find layers in a plain list that get gradients. Those that get none may be teachers."""
    known, hidden = set(probe.model.parameters()), {}
    for name, module in probe.model.named_modules():
        for attribute, value in vars(module).items():
            unknown = [p for p in _parameters_in(value) if p.requires_grad and p not in known]
            if unknown and attribute not in ("_modules", "_parameters"):
                hidden[f"{name}.{attribute}".lstrip(".")] = value, unknown
    if not hidden:
        return
    with probe.sandbox(training=True):
        nodes = graph_nodes(probe.mean_loss(probe.batch()))
    reached = {getattr(node, "variable", None) for node in nodes}
    for place, (value, unknown) in hidden.items():
        if reached.intersection(unknown):
            count = sum(parameter.numel() for parameter in unknown)
            yield Finding(
                "fatal",
                place,
                f"This plain Python {type(value).__name__} hides {count:,} parameters, "
                "which would be neither trained nor saved.",
                "Use nn.ModuleList, nn.ModuleDict or nn.ParameterList.",
            )


def _parameters_in(value: Any) -> Iterator[nn.Parameter]:
    if isinstance(value, nn.Parameter):
        yield value
    elif isinstance(value, nn.Module):
        yield from value.parameters()
    elif isinstance(value, Mapping | list | tuple | set):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _parameters_in(item)


def batch_norm_has_a_batch(probe: Probe) -> Iterator[Finding]:
    """Find a BatchNorm that only ever gets one value per channel."""
    if probe.setup.largest_micro_batch > 1 or not batch_norms(probe.model):
        return
    with probe.sandbox(training=True), tracing(probe.model, Tensor.size) as trace:
        probe.outputs(probe.batch())
        norms = [c for c in trace.calls if isinstance(c.module, BatchNorm) and c.module.training]
    if alone := [call for call in norms if call.inputs[0].numel() == call.inputs[0][1]]:
        yield Finding(
            "fault",
            alone[0].place,
            "Every forward pass holds one example, so BatchNorm has no batch to normalise by.",
            "Raise trainer.micro_batch_size or trainer.batch_size, or use LayerNorm.",
        )


def units_are_alive(probe: Probe) -> Iterator[Finding]:
    """Find a layer most of whose units give zero for every example."""
    alive: dict[str, Tensor] = {}
    feeders: dict[str, str | None] = {}
    with probe.sandbox(training=True):
        for batch in probe.batches(256):
            with tracing(probe.model, lambda tensor: tensor != 0) as trace:
                probe.outputs(batch)
            layers = [call for call in trace.calls if isinstance(call.module, LAYERS_WITH_UNITS)]
            for before, call in zip([None, *layers], layers, strict=False):
                if not call.inputs:
                    continue
                axis = -1 if isinstance(call.module, nn.Linear) else 1
                fired = call.inputs[0].movedim(axis, 0)
                units = fired.reshape(len(fired), -1).any(1)
                alive[call.place] = alive.get(call.place, units) | units
                # Blame no layer that starts at zero, since it will learn, and never the data.
                feeder = before.place if before and before.outputs[0].any() else None
                feeders.setdefault(call.place, feeder)
    for place, units in alive.items():
        if (feeder := feeders[place]) and (dead := 1 - float(units.float().mean())) > 0.7:
            yield Finding(
                "fault" if dead > 0.9 else "warning",
                feeder,
                f"{dead:.0%} of the units between it and {place} are dead: zero for every example.",
                "Check its bias and initial weights, or use leaky_relu or gelu.",
            )
            return  # the layers after it only follow suit


def _traced_calls(probe: Probe, batch: Batch, seed: int = 0) -> list[Call]:
    randomness.seed_all(seed, probe.device)
    with tracing(probe.model) as trace:
        probe.outputs(batch.clone())
    return trace.calls


def _differ(a: Any, b: Any, part: Part) -> bool:
    """Return whether the chosen part of any two corresponding tensors differs beyond rounding."""
    for first, second in zip(tensors_in(a), tensors_in(b), strict=False):
        ours, theirs = part(first), part(second)
        if ours is not None and theirs is not None and ours.numel() and ours.shape == theirs.shape:
            ours, theirs = widened(ours), widened(theirs)
            if (ours - theirs).abs().max() > 1e-5 * ours.abs().max() + 1e-9:
                return True
    return False


def _source_of_difference(first: list[Call], second: list[Call], part: Part) -> str | None:
    """Name the innermost module that made different outputs of equal inputs."""
    if not first or not _differ(first[-1].outputs, second[-1].outputs, part):
        return None
    for a, b in zip(first, second, strict=False):
        if _differ(a.outputs, b.outputs, part) and not _differ(a.inputs, b.inputs, part):
            return a.place
    return first[-1].place


def evaluation_is_evaluation(probe: Probe) -> Iterator[Finding]:
    """Find a model that draws dropout or keeps a graph in evaluation."""
    batch, by_seed = probe.batch(), []
    for seed in range(2):
        with probe.sandbox(training=False), CallsOf(*DROPOUTS) as dropouts:
            by_seed.append(_traced_calls(probe, batch, seed))
    with probe.sandbox(training=False), tracing(probe.model, _has_graph) as graphs:
        probe.outputs(batch)
    drops_out = any(kwargs["training"] and kwargs["p"] for _, kwargs in dropouts.calls)
    place = _source_of_difference(by_seed[0], by_seed[1], lambda tensor: tensor)
    # With a loss of the user's own, a model may well sample, or take derivatives, in evaluation.
    if place and (probe.has_standard_loss or drops_out):
        evidence = "Two evaluations of one batch differ, and here first: it is random under eval()."
        yield Finding("fault", place, evidence, "Use nn.Dropout, or pass training=self.training.")
    if probe.has_standard_loss and graphs.calls and any(graphs.calls[-1].outputs):
        evidence = "Under no_grad the outputs still keep a graph, which takes memory and time."
        fix = "Remove torch.enable_grad from forward."
        yield Finding("fault", graphs.calls[-1].place, evidence, fix)


def _has_graph(tensor: Tensor) -> bool:
    return tensor.grad_fn is not None


def examples_are_independent(probe: Probe) -> Iterator[Finding]:
    """Find a module in which one example's output depends on the others in its batch."""
    batch = probe.batch(ODD_SIZE)
    size = len(batch)
    if size < 2 or any(tensor.shape[:1] != (size,) for tensor in tensors_in(batch.inputs)):
        return
    # Every second example becomes a copy of the next, and the others must not notice.
    order = torch.arange(size)
    order[::2] = (order[::2] + 1).clamp(max=size - 1)
    other = replace(batch, inputs=map_tensors(batch.inputs, lambda t: t[order.to(t.device)]))

    def unchanged(tensor: Tensor) -> Tensor | None:
        return tensor[1::2] if tensor.shape[:1] == (size,) else None

    if place := source_of_dependence(probe, batch, other, unchanged):
        yield Finding(
            "fault",
            place,
            "An example's output depends on the other examples in its batch, and here first.",
            "Look for a view, a mean or a softmax over dimension 0, or a missing batch_first=True.",
        )


def source_of_dependence(probe: Probe, batch: Batch, other: Batch, part: Part) -> str | None:
    """Name the first module where a part of the outputs differs between these two batches."""
    by_batch = []
    for one in (batch, other):  # each from the same state, as evaluation has it
        with probe.sandbox(training=False):
            for weight in probe.changeable_weights():
                if not weight.any():  # it would hide all that comes before it
                    weight.normal_(0, 0.1)
            by_batch.append(_traced_calls(probe, one))
    return _source_of_difference(by_batch[0], by_batch[1], part)
