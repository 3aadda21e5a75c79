"""Checks of a model's structure, and of what flows through it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from truestep.adapters.probe import Probe
from truestep.adapters.trace import Call, CallsOf, size_only, tracing
from truestep.doctor.findings import Finding
from truestep.doctor.leak_checks import label_shift, tokens_of
from truestep.errors import listed
from truestep.models.batch_norm import BatchNorm, batch_norms
from truestep.task import Batch
from truestep.tasks.classification import CrossEntropy
from truestep.tasks.language_model import LanguageModel
from truestep.tasks.model_loss import ModelLoss
from truestep.tasks.regression import Regression
from truestep.utils import randomness
from truestep.utils.tensors import (
    are_equal,
    graph_nodes,
    is_dense,
    magnitude,
    map_tensors,
    tensors_in,
    widened,
)

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
LAYERS_WITH_UNITS = (nn.Linear, *CONVOLUTIONS, *TRANSPOSED_CONVOLUTIONS)
Part = Callable[[Tensor], Tensor | None]  # of a tensor, what must be equal; None if nothing
ODD_SIZE = 7  # of a batch, so that no other dimension is likely to be taken for it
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
    """Find layers in a plain list that get gradients. One without may well be a teacher."""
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


def inputs_are_scaled(probe: Probe) -> Iterator[Finding]:
    """Find inputs far from unit scale at the first layer with weights, or huge targets."""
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
    """List the modules that hold the named parameters, for a message."""
    return listed(list(dict.fromkeys(name.rpartition(".")[0] or name for name in names)), 6)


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
    """Find a model that changes its state, draws dropout or keeps a graph in evaluation."""
    with probe.sandbox(training=False), closing(probe.state()) as state:
        own = probe.model.state_dict()
        batch, before = probe.batch(), state.copy_of(own)
        with CallsOf(*DROPOUTS) as dropouts:
            passes = [_traced_calls(probe, batch, seed) for seed in range(2)]
        after = state.copy_of(probe.model.state_dict())
        altered = {change.name for change in state.changes()}
        with tracing(probe.model, _has_graph) as graphs:
            probe.outputs(batch)
    # With a loss of the user's own, a model may well sample, or take derivatives, in evaluation.
    is_standard = isinstance(probe.task, CrossEntropy | Regression)
    drops_out = any(kwargs["training"] and kwargs["p"] for _, kwargs in dropouts.calls)
    place = _source_of_difference(passes[0], passes[1], lambda tensor: tensor)
    tensors = {name: value for name, value in before.items() if isinstance(value, Tensor)}
    for name, module in probe.model.named_modules():
        if getattr(module, "max_norm", None):  # an embedding that shortens the rows it looks up
            tensors.pop(f"{name}.weight", None)

    def differs(name: str, value: Tensor) -> bool:
        is_shared = before[name] is own[name]  # a large one, of which no copy was made
        return f"model.{name}" in altered if is_shared else not are_equal(value, after[name])

    changed = [name for name, value in tensors.items() if differs(name, value)]
    if changed:
        evidence = "Evaluation changes this state, so validation data leaks into the model."
        fix = "Update it only if self.training, and let eval() reach every module."
        yield Finding("fault", changed[0], evidence, fix)
    elif place and (is_standard or drops_out):
        evidence = "Two evaluations of one batch differ, and here first: it is random under eval()."
        yield Finding("fault", place, evidence, "Use nn.Dropout, or pass training=self.training.")
    if is_standard and graphs.calls and any(tensors_in(graphs.calls[-1].outputs)):
        evidence = "Under no_grad the outputs still keep a graph, which takes memory and time."
        fix = "Remove torch.enable_grad from forward."
        yield Finding("fault", graphs.calls[-1].place, evidence, fix)


def _has_graph(tensor: Tensor) -> Tensor:
    return torch.tensor(tensor.grad_fn is not None)


def examples_are_independent(probe: Probe) -> Iterator[Finding]:
    """Find a module in which one example's output depends on the others in its batch."""
    with probe.sandbox(training=False):
        batch = probe.batch(ODD_SIZE)
        size = len(batch)
        if size < 2 or any(tensor.shape[:1] != (size,) for tensor in tensors_in(batch.inputs)):
            return
        # Every second example becomes a copy of the next, and the others must not notice.
        order = torch.arange(size)
        order[::2] = (order[::2] + 1).clamp(max=size - 1)

        def kept(tensor: Tensor) -> Tensor | None:
            return tensor[1::2] if tensor.shape[:1] == (size,) else None

        def reordered(tensor: Tensor) -> Tensor:
            return tensor if kept(tensor) is None else tensor[order.to(tensor.device)]

        other = replace(batch, inputs=map_tensors(batch.inputs, reordered))
        _randomise_zero_weights(probe)
        passes = [_traced_calls(probe, b) for b in (batch, other)]
    if place := _source_of_difference(passes[0], passes[1], kept):
        yield Finding(
            "fault",
            place,
            "An example's output depends on the other examples in its batch, and here first.",
            "Look for a view, a mean or a softmax over dimension 0, or a missing batch_first=True.",
        )


def _randomise_zero_weights(probe: Probe) -> None:
    """Fill weights that are all zero with noise, since they would hide all that comes before."""
    with torch.no_grad():
        for parameter in probe.changeable_weights():
            if not parameter.any():
                parameter.normal_(0, 0.1)


def no_look_ahead(probe: Probe) -> Iterator[Finding]:
    """Find a module in which a language model's output depends on later tokens."""
    batch = probe.batch(2)  # all its activations are kept, twice
    tokens, task = tokens_of(batch), probe.task
    if tokens is None or tokens.shape[1] < 2:
        return
    is_shifted = isinstance(task, ModelLoss) and task.usage.divisor.is_shifted
    is_on_text = isinstance(task, LanguageModel) and probe.data.spec.kind == "text"
    if not (is_on_text or is_shifted or label_shift(batch) == 1):
        return
    half = tokens.shape[1] // 2
    changed = tokens.clone()
    changed[:, half:] = torch.where(tokens[:, half:] == tokens.max(), tokens.min(), tokens.max())
    inputs = map_tensors(batch.inputs, lambda tensor: changed if tensor is tokens else tensor)
    other = replace(batch, inputs=inputs)
    with probe.sandbox(training=False):
        _randomise_zero_weights(probe)
        passes = [_traced_calls(probe, b) for b in (batch, other)]

    def earlier(tensor: Tensor) -> Tensor | None:
        is_per_token = tensor.shape[:2] == tokens.shape and tensor.ndim < 4  # unlike cached keys
        return tensor[:, :half] if is_per_token else None

    if place := _source_of_difference(passes[0], passes[1], earlier):
        yield Finding(
            "fault",
            place,
            "Outputs depend on later tokens, and here first, so the model can read its target.",
            "Give attention a causal mask (is_causal=True).",
        )
