"""What a model does when it runs: its frozen parts, moving weights, size and shardable layers."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

from torch import Tensor, nn

from truestep.adapters.object_state import keep
from truestep.adapters.probe import Probe
from truestep.adapters.trace import AfterEachCall, tracing
from truestep.models.batch_norm import BatchNorm
from truestep.utils.modules import has_children, is_frozen, parts_in_eval, repeated_blocks
from truestep.utils.tensors import tensors_in

LARGE_LAYER = 2**19  # parameters; smaller layers aren't worth a collective of their own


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
    with suppress(Exception), probe.sandbox(training=True), ExitStack() as undo:
        kept = keep(list(weights.values()), undo)
        for in_phase in probe.each_phase():
            in_phase.summed_loss(probe.batch())
        pairs = zip(weights, kept, strict=True)
        return tuple(name for name, one in pairs if not one.has_its_value())
    return ()


def measure_forward(probe: Probe) -> tuple[int, int]:
    """Return about how many multiply-adds a micro-batch takes, and the widest module output."""
    calls = []
    with suppress(Exception), probe.sandbox(training=False):
        with tracing(probe.model, Tensor.numel) as trace:
            probe.outputs(probe.batch(1))
        calls = trace.calls
    per_example = sum(parameter.numel() for parameter in probe.model.parameters())
    for call in calls:
        weight: Any = dict(call.module.named_parameters(recurse=False)).get("weight")
        if weight is not None and weight.ndim > 1 and not isinstance(call.module, nn.Embedding):
            per_example += max(0, sum(call.outputs) * weight[0].numel() - weight.numel())
    widest = max((sum(call.outputs) for call in calls), default=0)
    return per_example * probe.setup.largest_micro_batch, widest


def find_fsdp_layers(probe: Probe) -> tuple[str, ...]:
    """Name large layers outside the repeated blocks, whose weights only their own forward uses."""
    in_blocks = {one for block in repeated_blocks(probe.model).values() for one in block.modules()}
    layers = {
        name: module
        for name, module in probe.model.named_modules()
        if name
        and module not in in_blocks
        and sum(weight.numel() for weight in module.parameters(recurse=False)) >= LARGE_LAYER
        and not has_children(module)
    }
    if not layers:
        return ()
    owners = {id(weight): name for name, layer in layers.items() for weight in layer.parameters()}
    called, used_outside = set(), set()

    def record_use(function: Any, args: Any, kwargs: Any, result: Any) -> None:
        if next(tensors_in(result), None) is not None:  # a shape or a device is known anywhere
            used = {owners.get(id(tensor)) for tensor in tensors_in((args, kwargs))}
            used_outside.update(used - {call.name for call in trace.running})

    try:
        for training in (True, False):
            with (
                probe.sandbox(training=training),
                tracing(probe.model, lambda tensor: None) as trace,
                AfterEachCall(record_use),
            ):
                probe.train_or_validate(probe.batch(2))
                if not training:
                    probe.task.samples(probe.model)
            called |= {call.name for call in trace.calls}
    except Exception:  # sharding them with the rest of the model is always safe
        return ()
    return tuple(name for name in layers if name in called - used_outside)
