"""Choosing by their size the modules that FSDP gathers one at a time, however they are nested."""

from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn

from truestep.adapters.probe import Probe, guessing
from truestep.adapters.trace import tracing
from truestep.utils.intercepting import AfterEachCall
from truestep.utils.modules import repeated_blocks
from truestep.utils.tensors import tensors_in

# In parameters. A smaller module isn't worth a collective, unless it is one of a list of blocks.
SMALLEST_UNIT = 2**17
LARGEST_SHARE = 1 / 8  # of the model; a larger module is split if it can be


def find_fsdp_units(probe: Probe) -> tuple[str, ...]:
    """Name the units. What lies in none is gathered for the whole forward pass."""
    model, blocks = probe.model, repeated_blocks(probe.model)
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    limit = max(2 * SMALLEST_UNIT, LARGEST_SHARE * _size(model))
    self_contained = cache(lambda: _self_contained_modules(probe))

    def can_be_a_unit(name: str, module: nn.Module) -> bool:
        inside = Counter(weight for _, weight in module.named_parameters(remove_duplicate=False))
        if any(uses[weight] != count for weight, count in inside.items()):  # tied to one outside
            return False
        return name in blocks or (_size(module) >= SMALLEST_UNIT and name in self_contained())

    return tuple(_units_in(model, "", limit, can_be_a_unit))


def _units_in(
    outer: nn.Module, prefix: str, limit: float, can_be_a_unit: Callable[[str, nn.Module], bool]
) -> dict[str, int]:
    """Return the units inside a module, with their sizes."""
    units: dict[str, int] = {}
    for name, module in outer.named_children():
        name, size = prefix + name, _size(module)
        is_unit = can_be_a_unit(name, module)
        inner = (
            {} if is_unit and size <= limit else _units_in(module, f"{name}.", limit, can_be_a_unit)
        )
        units |= {name: size} if is_unit and sum(inner.values()) < size / 2 else inner
    return units


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _self_contained_modules(probe: Probe) -> set[str]:
    """Name the modules that are called, and whose weights are used only during that call."""
    weights = set(probe.model.parameters())
    called: set[str] = set()
    always_running: dict[Any, set[str]] = {}  # whenever a weight was used

    def record_use(function: Any, args: Any, kwargs: Any, result: Any) -> None:
        if next(tensors_in(result), None) is not None:  # a shape or a device is known anywhere
            running = {call.name for call in trace.running}
            for weight in weights.intersection(tensors_in((args, kwargs))):
                always_running[weight] = always_running.get(weight, running) & running

    with guessing():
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
        own_weights = {name: probe.model.get_submodule(name).parameters() for name in called}
        return {
            name
            for name, own in own_weights.items()
            if all(name in always_running.get(weight, [name]) for weight in own)
        }
    return set()  # sharding them with the rest of the model is always safe
