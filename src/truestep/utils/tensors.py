"""Helpers for tensors inside nested containers."""

import copy
import zlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from truestep.errors import UsageError
from truestep.utils.devices import has_streams, widest_float

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their size


def _attributes(value: Any) -> dict[str, Any]:
    """Return the attributes of a dataclass, a namespace, or any object with `.to()`."""
    if isinstance(value, type | nn.Module):
        return {}
    if is_dataclass(value):
        return {f.name: getattr(value, f.name) for f in fields(value) if hasattr(value, f.name)}
    if isinstance(value, SimpleNamespace) or hasattr(value, "to"):
        return getattr(value, "__dict__", {})
    return {}


def map_tensors(
    value: Any, change: Callable[[Any], Any], is_leaf: Callable[[Any], bool] = torch.is_tensor
) -> Any:
    """Copy `value` with `change` applied to each tensor. Containers keep their types."""
    if is_leaf(value):
        return change(value)
    if isinstance(value, Mapping):
        mapped = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            mapped[key] = map_tensors(item, change, is_leaf)
        return mapped
    if isinstance(value, list | tuple):
        items = [map_tensors(item, change, is_leaf) for item in value]
        return getattr(value, "_make", type(value))(items)
    if attributes := _attributes(value):
        value = copy.copy(value)
        for name, item in attributes.items():
            object.__setattr__(value, name, map_tensors(item, change, is_leaf))  # frozen ones too
    return value


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
        return
    if not isinstance(value, Mapping | list | tuple):
        value = _attributes(value)
    for item in value.values() if isinstance(value, Mapping) else value:
        yield from tensors_in(item)


def to_device(value: Any, device: torch.device) -> Any:
    """Move all tensors in `value`. An object that has its own `.to()` moves itself."""

    def move(item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item.to(device)
        if item.dtype is torch.float64:  # as NumPy's and Python's floats are collated
            item = item.to(widest_float(device))
        return item.to(device, non_blocking=has_streams(device))

    return map_tensors(value, move, is_leaf=lambda item: hasattr(item, "to"))


def pinned(tensor: Tensor) -> Tensor:
    """Pin a tensor in main memory. One that is expanded would keep its strides, and not fit."""
    if not (tensor.is_cpu and is_dense(tensor)):
        return tensor
    return (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()


def at_least_float32(tensor: Tensor) -> Tensor:
    if tensor.dtype is torch.float32:  # the usual case, on every update's path
        return tensor
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def is_dense(tensor: Tensor) -> bool:
    """Return whether it is neither sparse nor nested. Those lack most operations."""
    return tensor.layout == torch.strided and not tensor.is_nested


def is_plain(value: Any) -> bool:
    """Return whether it is a dense, unquantized tensor of no subclass: just bytes."""
    return type(value) is Tensor and is_dense(value) and not value.is_quantized


def all_finite(value: Any) -> bool:
    return all(bool(t.isfinite().all()) for t in tensors_in(value) if is_dense(t))


def widened(values: Tensor) -> Tensor:
    """Cast to the widest float type of the device."""
    return values.to(widest_float(values.device))


def precise_sum(values: Tensor) -> Tensor:
    return values.sum(dtype=widest_float(values.device))


def main_output(outputs: Any) -> Tensor:
    """Return the logits or predictions in what a model returned."""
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
    """Return the largest root mean square of the float tensors in `value`."""
    floats = [t for t in tensors_in(value) if is_dense(t) and t.is_floating_point() and t.numel()]
    return max((t.float().square().mean().sqrt().item() for t in floats), default=0.0)


def graph_nodes(tensor: Tensor) -> set[Any]:
    """Return the autograd nodes that backward would visit from this tensor."""
    found, waiting = set(), [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return found


def are_equal(a: Tensor, b: Tensor) -> bool:
    """Compare shapes, types and values exactly, with NaN equal to NaN."""
    if a.layout != torch.strided:
        a, b = a.to_dense(), b.to_dense()
    return a.shape == b.shape and a.dtype == b.dtype and a.allclose(b, 0, 0, equal_nan=True)


def bytes_of(tensor: Tensor) -> np.ndarray:
    """Return a tensor's values as bytes, for a digest."""
    if tensor.is_nested:
        tensor = torch.cat([part.flatten() for part in tensor.unbind()])
    elif tensor.layout != torch.strided:
        tensor = tensor.to_sparse().coalesce().values()
    dense = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
    return dense.view(torch.uint8).numpy()


def checksum(tensor: Tensor) -> str:
    """Return a short text that changes with a tensor's type, shape or values."""
    return f"{tensor.dtype} {list(tensor.shape)} {zlib.crc32(bytes_of(tensor).data)}"


def as_integers(tensor: Tensor) -> Tensor:
    """View a tensor's bits as integers, so that a NaN equals itself and a sum is exact."""
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.view(INTEGERS[tensor.itemsize])


def sums_of_bits(tensors: Sequence[Tensor]) -> list[int]:
    """Return a checksum of each tensor, in one pass on its device and with one wait."""
    sums = [(bits := as_integers(tensor)).sum(dtype=bits.dtype).long() for tensor in tensors]
    return torch.stack(sums).tolist() if sums else []
