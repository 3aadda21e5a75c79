"""What a model does when it runs: its frozen parts, moving weights, size and shapes."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from truestep.adapters.probe import TYPICAL_SIZE, Probe, guessing
from truestep.adapters.trace import tracing
from truestep.models.batch_norm import BatchNorm
from truestep.state.attributes import Attributes
from truestep.state.kept_tensors import keep
from truestep.utils.modules import is_frozen, parts_in_eval
from truestep.utils.tensors import tensors_in


def find_kept_in_eval(model: nn.Module, frozen: Mapping[str, bool]) -> tuple[str, ...]:
    """Name the parts that arrived frozen and in eval(), and the BatchNorms in model.freeze."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    named = {parameters[name] for name in frozen}
    newly_frozen = {parameters[name] for name, was_trainable in frozen.items() if was_trainable}
    parts = [
        name
        for name, part in parts_in_eval(model).items()
        if is_frozen(part) and newly_frozen.isdisjoint(part.parameters())
    ]
    norms = [
        name
        for name, norm in model.named_modules()
        if isinstance(norm, BatchNorm) and norm.affine and named.issuperset(norm.parameters())
    ]
    return (*parts, *norms)


def find_moving_weights(probe: Probe) -> tuple[str, ...]:
    """Name the weights that a forward pass changes as if they were buffers, as in some codebooks.

    A trainable one, as when it is set from the first batch, matters only where ranks would drift.
    """
    weights = dict(probe.model.named_parameters())
    if not (probe.setup.uses_ddp or probe.setup.has_virtual_ranks):
        weights = {name: weight for name, weight in weights.items() if not weight.requires_grad}
    if not (weights and probe.setup.splits_batches):
        return ()
    with guessing(), probe.sandbox(training=True), ExitStack() as undo:
        kept = keep(list(weights.values()), undo)
        for in_phase in probe.each_phase():
            in_phase.summed_loss(probe.batch(2 if probe.setup.mode == "fsdp" else None))
        pairs = zip(weights, kept, strict=True)
        return tuple(name for name, one in pairs if not one.has_its_value())
    return ()


def has_running_attributes(probe: Probe) -> bool:
    """Return whether a forward pass that may be redone changes more than weights and buffers."""
    setup, model = probe.setup, probe.model
    if not (setup.may_retry or (setup.splits_batches and probe.compares_examples)):
        return False
    with guessing(), probe.sandbox(training=True):
        attributes = Attributes({"model": model, "task": probe.task}, probe.device)
        for in_phase in probe.each_phase():
            in_phase.summed_loss(probe.batch(2))
        return bool(attributes.changes())
    return False


def measure_forward(probe: Probe) -> dict[str, Any]:
    """Evaluate one example, and return the plan's fields that this shows."""
    calls, written = [], []
    with guessing(), probe.sandbox(training=False) as snapshot:
        with tracing(probe.model, Tensor.numel) as trace:
            probe.outputs(probe.batch(1))
        calls = trace.calls
        written = [name for name, t in snapshot.tensors.items() if t.is_large and t.is_copied]
    per_example = sum(parameter.numel() for parameter in probe.model.parameters())
    for call in calls:
        weight: Any = dict(call.module.named_parameters(recurse=False)).get("weight")
        if weight is not None and weight.ndim > 1 and not isinstance(call.module, nn.Embedding):
            per_example += max(0, sum(call.outputs) * weight[0].numel() - weight.numel())
    return {
        "work": per_example * probe.setup.largest_micro_batch,
        "widest_output": max((sum(call.outputs) for call in calls), default=0),
        "written_in_evaluation": tuple(written),
    }


def examples_vary_in_shape(probe: Probe) -> bool:
    """Return whether batches are padded to their longest example, and so have many shapes."""
    batches = (probe.fetch(ids) for ids in probe.spread_ids(TYPICAL_SIZE).split(1))
    with guessing(), probe.data.own_state.kept(), probe.sandbox(training=False):
        shapes = {tuple(t.shape for t in tensors_in(batch.inputs)) for batch in batches}
        return len(shapes) > 1
    return False
