"""Checks of a model's structure, and of what flows through it."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from truestep.adapters.probe import Probe
from truestep.adapters.trace import size_only, tracing
from truestep.doctor.findings import Finding
from truestep.errors import listed
from truestep.models.batch_norm import BatchNorm, batch_norms
from truestep.tasks.regression import Regression
from truestep.utils.tensors import graph_nodes, is_dense, magnitude, tensors_in

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
LAYERS_WITH_UNITS = (nn.Linear, *CONVOLUTIONS, *TRANSPOSED_CONVOLUTIONS)


def one_device(probe: Probe) -> Iterator[Finding]:
    """Parameters, buffers and batches are moved for the user. Plain attributes are not."""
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
    """A list is also the usual way to keep a teacher out of a model, so only a gradient tells."""
    known, hidden = set(probe.model.parameters()), {}
    for name, module in probe.model.named_modules():
        for attribute, value in vars(module).items():
            unknown = [p for p in _parameters_in(value) if p.requires_grad and p not in known]
            if unknown and attribute not in ("_modules", "_parameters"):
                hidden[f"{name}.{attribute}".lstrip(".")] = value, unknown
    if not hidden:
        return
    with probe.sandbox(training=True):
        reached = {
            getattr(n, "variable", None) for n in graph_nodes(probe.mean_loss(probe.batch()))
        }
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
    if probe.largest_micro_batch > 1 or not batch_norms(probe.model):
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


def inputs_are_scaled(probe: Probe) -> Iterator[Finding]:
    """Judged at the first layer with weights, since a model may standardise for itself."""
    with probe.sandbox(training=True), tracing(probe.model, size_only) as trace:
        batch = probe.batch()
        probe.outputs(batch)
    weighted = (c for c in trace.calls if any(p.ndim > 1 for p in c.module.parameters(False)))
    first = next(weighted, None)
    inputs = [t for t in tensors_in(batch.inputs) if t.ndim > 1 and is_dense(t)]
    if first and inputs and (size := magnitude(first.inputs[:1])) and not 1e-3 < size < 30:
        place = "the inputs"
        if inputs[0].ndim == 2 and size > 1:
            column = int(inputs[0].float().abs().mean(0).argmax())
            names = probe.data.feature_names
            place = f"the inputs, most of all column {names[column] if names else column}"
        evidence = f"They reach {first.place} on a scale of {size:.3g}, where about 1 is expected."
        fix = "Standardise them: subtract the mean, divide by the spread."
        yield Finding("fault", place, evidence, fix)
    if isinstance(probe.task, Regression) and (size := magnitude(batch.targets)) > 100:
        evidence = f"Their scale is {size:.3g}, which an untrained model takes long to reach."
        yield Finding("warning", "the targets", evidence, "Standardise them, as data=csv does.")


def units_are_alive(probe: Probe) -> Iterator[Finding]:
    """A unit is dead if it hands the next layer zero for every example."""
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
                # A layer that starts at zero wakes up. The first layer is fed by the data.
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


def modules_of(names: list[str]) -> str:
    """The modules that hold the named parameters, listed for a message."""
    return listed(list(dict.fromkeys(name.rpartition(".")[0] or name for name in names)), 6)
