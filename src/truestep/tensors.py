"""Helpers for tensors inside nested containers."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from truestep.errors import UsageError


def map_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """A copy of `value` with `change` applied to each tensor. Mappings become dicts."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Mapping):
        return {key: map_tensors(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_tensors(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def all_finite(value: Any) -> bool:
    return all(bool(t.isfinite().all()) for t in tensors_in(value) if t.is_floating_point())


def precise_sum(values: Tensor) -> Tensor:
    """A sum in the widest float that the device has."""
    return values.sum(dtype=torch.float32 if values.is_mps else torch.float64)


def main_output(outputs: Any) -> Tensor:
    """The logits or predictions in what a model returned."""
    if isinstance(outputs, Tensor):
        return outputs
    logits = outputs.get("logits") if isinstance(outputs, Mapping) else None
    logits = getattr(outputs, "logits", logits)
    if isinstance(logits, Tensor):
        return logits
    found = list(tensors_in(outputs))
    if len(found) == 1 or (found and isinstance(outputs, list | tuple)):
        return found[0]
    what = f"the keys {list(outputs)}" if isinstance(outputs, Mapping) else type(outputs).__name__
    raise UsageError(
        f"The model returned {what}, and it isn't clear which part is the prediction. Return a "
        "tensor, a tuple that starts with it or a dict with 'logits', or use task=custom."
    )


def magnitude(value: Any) -> float:
    """The largest root mean square of the float tensors in it."""
    floats = [t for t in tensors_in(value) if t.is_floating_point() and t.numel()]
    return max((float(t.float().square().mean().sqrt()) for t in floats), default=0.0)
