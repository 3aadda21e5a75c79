"""Checks that compare two forward passes, and find the module in which they first differ."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from truestep.adapters.probe import Probe
from truestep.adapters.trace import Call, CallsOf, tracing
from truestep.doctor.findings import Finding
from truestep.doctor.leak_checks import label_shift, tokens_of
from truestep.task import Batch
from truestep.tasks.classification import CrossEntropy
from truestep.tasks.language_model import LanguageModel
from truestep.tasks.model_loss import ModelLoss
from truestep.tasks.regression import Regression
from truestep.utils import randomness
from truestep.utils.tensors import are_equal, map_tensors, tensors_in, widened

Part = Callable[[Tensor], Tensor | None]  # of a tensor, what must be equal; None if nothing
ODD_SIZE = 7  # of a batch, so that no other dimension is likely to be taken for it
DROPOUTS = (functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d)


def _traced_calls(probe: Probe, batch: Batch, seed: int = 0) -> list[Call]:
    randomness.seed_all(seed, probe.device)
    with tracing(probe.model) as trace:
        probe.outputs(batch.clone())
    return trace.calls


def _differ(a: Any, b: Any, part: Part) -> bool:
    for first, second in zip(tensors_in(a), tensors_in(b), strict=False):
        ours, theirs = part(first), part(second)
        if ours is not None and theirs is not None and ours.numel() and ours.shape == theirs.shape:
            ours, theirs = widened(ours), widened(theirs)
            if (ours - theirs).abs().max() > 1e-5 * ours.abs().max() + 1e-9:
                return True
    return False


def _source_of_difference(first: list[Call], second: list[Call], part: Part) -> str | None:
    """The innermost module that made different outputs of equal inputs, if the model's differ."""
    if not first or not _differ(first[-1].outputs, second[-1].outputs, part):
        return None
    for a, b in zip(first, second, strict=False):
        if _differ(a.outputs, b.outputs, part) and not _differ(a.inputs, b.inputs, part):
            return a.place
    return first[-1].place


def evaluation_is_evaluation(probe: Probe) -> Iterator[Finding]:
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
    is_built_in = isinstance(probe.task, CrossEntropy | Regression)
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
    elif place and (is_built_in or drops_out):
        evidence = "Two evaluations of one batch differ, and here first: it is random under eval()."
        yield Finding("fault", place, evidence, "Use nn.Dropout, or pass training=self.training.")
    if is_built_in and graphs.calls and any(tensors_in(graphs.calls[-1].outputs)):
        evidence = "Under no_grad the outputs still keep a graph, which takes memory and time."
        fix = "Remove torch.enable_grad from forward."
        yield Finding("fault", graphs.calls[-1].place, evidence, fix)


def _has_graph(tensor: Tensor) -> Tensor:
    return torch.tensor(tensor.grad_fn is not None)


def examples_are_independent(probe: Probe) -> Iterator[Finding]:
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
    """A layer that starts at zero would hide all that comes before it."""
    with torch.no_grad():
        for parameter in probe.changeable_weights():
            if not parameter.any():
                parameter.normal_(0, 0.1)


def no_look_ahead(probe: Probe) -> Iterator[Finding]:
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
