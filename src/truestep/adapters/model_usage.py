"""How large a pass is, and which layers can be sharded by themselves, each from a trial."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from truestep.adapters.probe import Probe
from truestep.adapters.trace import Trace, tracing
from truestep.engine.evaluation import Accumulator
from truestep.hooks import hooks_of
from truestep.utils.modules import has_children, repeated_blocks
from truestep.utils.tensors import tensors_in

LARGE_LAYER = 2**19  # parameters; smaller layers aren't worth an exchange of their own


@dataclass(frozen=True)
class PassSize:
    work: int = 0  # roughly, the multiply-adds of a training pass's forward
    widest_output: int = 0  # the most values that a module gives for one example


def measure_pass(probe: Probe) -> PassSize:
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
    return PassSize(per_example * probe.largest_micro_batch, widest)


def self_contained_layers(probe: Probe) -> list[str]:
    """Large layers outside the repeated blocks, whose weights only their own forward uses."""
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
        return []
    called, from_outside = set(), set()
    try:
        for training in (True, False):
            with (
                probe.sandbox(training=training),
                tracing(probe.model, lambda tensor: None) as trace,
                _Uses(layers, trace) as uses,
            ):
                _try_passes(probe)
            called |= {call.name for call in trace.calls}
            from_outside |= uses.from_outside
    except Exception:  # they stay with the rest of the model, which is always right
        return []
    return [name for name in layers if name in called - from_outside]


def _try_passes(probe: Probe) -> None:
    if probe.model.training:
        for moment in probe.moments:
            probe.moment = moment
            probe.mean_loss(probe.batch(2))
        return
    batch = probe.batch(2)
    Accumulator(probe.task, probe.model).add(probe.outputs(batch), batch)
    if samples := hooks_of(probe.task).samples:
        samples(probe.model)


class _Uses(TorchFunctionMode):
    def __init__(self, layers: dict[str, nn.Module], trace: Trace) -> None:
        super().__init__()
        self._owners = {id(w): name for name, one in layers.items() for w in one.parameters()}
        self._trace = trace
        self.from_outside: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if next(tensors_in(result), None) is not None:  # a shape or a device is known anywhere
            owners = {self._owners.get(id(tensor)) for tensor in tensors_in((args, kwargs))}
            running = {call.name for call in self._trace.running}
            self.from_outside |= {name for name in owners if name and name not in running}
        return result
