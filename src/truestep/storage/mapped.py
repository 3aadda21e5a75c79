"""Tensors that stay in their file until they are copied out, a piece at a time.

A mapped page that was read counts as this process's memory until it is handed back.
"""

import ctypes
import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from truestep.storage.module_versions import versions_for, with_versions
from truestep.tensors import is_dense, is_plain, map_tensors, tensors_in

PIECE_BYTES = 2**24

_storages: WeakSet[torch.UntypedStorage] = WeakSet()  # those whose pages a file can give again
_libc = ctypes.CDLL(None)


def load_mapped(path: Path) -> Any:
    content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    storages = (tensor.untyped_storage() for tensor in tensors_in(content) if is_plain(tensor))
    _storages.update(storage for storage in storages if not storage.resizable())
    return content


def in_memory(value: Any) -> Any:
    """A copy that doesn't depend on the file, which a later save will replace."""

    def copied(tensor: Tensor) -> Tensor:
        if is_plain(tensor):
            return _copy(torch.empty_like(tensor), tensor)
        return tensor.detach().clone()

    return map_tensors(value, copied)


def load_weights(model: nn.Module, state: Mapping[str, Any], *, strict: bool = True) -> None:
    """`model.load_state_dict`, without ever holding the weights twice."""
    kept = {key: in_memory(value) for key, value in state.items() if key.endswith("_extra_state")}
    with _CopyingInPieces():
        whole = with_versions({**state, **kept}, versions_for(model, state))
        model.load_state_dict(whole, strict=strict)
    _copy_what_was_adopted(model)


def _copy_what_was_adopted(model: nn.Module) -> None:
    """A module's own loading may keep a given tensor, which would change with the file."""
    attributes = (value for module in model.modules() for value in vars(module).values())
    for held in (*model.parameters(), *model.buffers(), *attributes):
        is_ordinary = type(held) in (Tensor, nn.Parameter) and is_dense(held)
        if is_ordinary and held.untyped_storage() in _storages:
            held.data = in_memory(held.data)


class _CopyingInPieces(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.copy_ and len(args) == 2 and is_plain(args[1]):
            return _copy(*args)
        return func(*args, **(kwargs or {}))


def _copy(target: Tensor, source: Tensor) -> Tensor:
    is_mapped = source.untyped_storage() in _storages and source.is_contiguous()
    has_rows = source.nbytes > mmap.PAGESIZE and source.shape == target.shape
    if not (is_mapped and has_rows):
        return target.copy_(source)
    if type(target) not in (Tensor, nn.Parameter):  # which may not bear slicing
        target.copy_(source)
        _hand_back(source)
        return target
    rows = max(1, PIECE_BYTES * len(source) // source.nbytes)
    for start in range(0, len(source), rows):
        piece = source[start : start + rows]
        target[start : start + rows].copy_(piece)
        _hand_back(piece)
    return target


def hand_back_free_heap() -> None:
    """Loading leaves holes, which glibc keeps although no aligned tensor of their size fits in."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(ctypes.c_size_t(0))


def _hand_back(piece: Tensor) -> None:
    """PyTorch doesn't give out its mapping, so Python's `mmap.madvise` is out of reach."""
    start = piece.data_ptr() + -piece.data_ptr() % mmap.PAGESIZE
    length = (piece.data_ptr() + piece.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0:
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
