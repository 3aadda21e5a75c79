"""Loading state dicts from mapped files, with their module versions, and checking them."""

import ctypes
import hashlib
import io
import mmap
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from truestep.errors import UsageError
from truestep.utils.tensors import is_dense, is_plain, map_tensors, tensors_in

Versions = Mapping[str, Any]  # a state dict's `_metadata`, by module name
PLAIN_TYPES = (Tensor, nn.Parameter, int, float, bool, str, type(None))
PIECE_BYTES = 2**24

_mapped: WeakSet[torch.UntypedStorage] = WeakSet()  # those that map a file
_libc = ctypes.CDLL(None)


def versions_in(state: Mapping[str, Any]) -> Versions | None:
    return getattr(state, "_metadata", None)


def with_versions(state: Mapping[str, Any], versions: Versions | None) -> dict[str, Any]:
    """Copy a state dict with this `_metadata`, without which modules assume an old layout."""
    copied = OrderedDict(state)
    if versions is not None:
        vars(copied)["_metadata"] = versions
    return copied


def versions_for(model: nn.Module, saved: Mapping[str, Any]) -> Versions | None:
    """Return a saved state's module versions, or the model's own if it has none."""
    versions = versions_in(saved)
    return versions_in(model.state_dict()) if versions is None else versions


def load_mapped(path: Path) -> Any:
    content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    storages = (tensor.untyped_storage() for tensor in tensors_in(content) if is_plain(tensor))
    _mapped.update(storage for storage in storages if not storage.resizable())
    return content


def in_memory(value: Any) -> Any:
    """Copy tensors out of their mapped file, which a later save will replace."""

    def copied(tensor: Tensor) -> Tensor:
        if is_plain(tensor):
            return _copy_in_pieces(torch.empty_like(tensor), tensor)
        return tensor.detach().clone()

    return map_tensors(value, copied)


def load_weights(model: nn.Module, state: Mapping[str, Any], *, strict: bool = True) -> None:
    """Call `model.load_state_dict` without ever holding the weights twice."""
    kept = {key: in_memory(value) for key, value in state.items() if key.endswith("_extra_state")}
    with _CopyingInPieces():
        whole = with_versions({**state, **kept}, versions_for(model, state))
        model.load_state_dict(whole, strict=strict)
    # A module's own loading may keep a given tensor, which would change with the file.
    attributes = (value for module in model.modules() for value in vars(module).values())
    for held in (*model.parameters(), *model.buffers(), *attributes):
        is_ordinary = type(held) in (Tensor, nn.Parameter) and is_dense(held)
        if is_ordinary and held.untyped_storage() in _mapped:
            held.data = in_memory(held.data)


class _CopyingInPieces(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.copy_ and len(args) == 2 and is_plain(args[1]):
            return _copy_in_pieces(*args)
        return func(*args, **(kwargs or {}))


def _copy_in_pieces(target: Tensor, source: Tensor) -> Tensor:
    is_mapped = source.untyped_storage() in _mapped and source.is_contiguous()
    has_rows = source.nbytes > mmap.PAGESIZE and source.shape == target.shape
    if not (is_mapped and has_rows):
        return target.copy_(source)
    if type(target) not in (Tensor, nn.Parameter):  # a subclass may not support slicing
        target.copy_(source)
        _release_pages(source)
        return target
    rows = max(1, PIECE_BYTES * len(source) // source.nbytes)
    for start in range(0, len(source), rows):
        piece = source[start : start + rows]
        target[start : start + rows].copy_(piece)
        _release_pages(piece)
    return target


def hand_back_free_heap() -> None:
    """Return the heap's holes to the system. glibc would keep those that loading leaves."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(ctypes.c_size_t(0))


def _release_pages(piece: Tensor) -> None:
    """Drop a mapped tensor's pages. It takes libc, since PyTorch hides its `mmap` object."""
    start = piece.data_ptr() + -piece.data_ptr() % mmap.PAGESIZE
    length = (piece.data_ptr() + piece.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0:
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


def _digest_of(tensor: Tensor) -> str:
    values = tensor.detach().cpu().contiguous()
    digest = hashlib.sha256(f"{values.dtype} {list(values.shape)}".encode())
    digest.update(values.view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def parameter_digests(model: nn.Module) -> dict[str, str]:
    return {
        name: _digest_of(weight)
        for name, weight in model.named_parameters(remove_duplicate=False)
        if type(weight) is nn.Parameter and is_dense(weight) and not weight.is_meta
    }


def tensors_with_digests(state: Mapping[str, Any], digests: Mapping[str, str]) -> dict[str, Tensor]:
    """Return the tensors of a state dict that have these digests."""
    tensors = {key: state[key] for key in digests if isinstance(state.get(key), Tensor)}
    return {key: tensor for key, tensor in tensors.items() if _digest_of(tensor) == digests[key]}


def refuse_unloadable(state: Any, owner: str, key: str = "") -> None:
    """Raise if a state holds anything that `torch.load(weights_only=True)` would reject."""
    if isinstance(state, Tensor) and type(state) not in PLAIN_TYPES:
        state = state.detach().cpu()  # as it is saved; a device may have a class of its own
    if type(state) in PLAIN_TYPES:
        return
    if type(state) in (dict, OrderedDict, list, tuple):
        for name, value in state.items() if isinstance(state, dict) else enumerate(state):
            refuse_unloadable(name, owner, key)
            refuse_unloadable(value, owner, f"{key}.{name}".lstrip("."))
        if isinstance(state, dict):
            refuse_unloadable(versions_in(state), owner, f"{key}._metadata".lstrip("."))
        return
    try:
        torch.save(state, file := io.BytesIO())
        file.seek(0)
        torch.load(file, weights_only=True)
    except Exception as error:
        kind = f"{type(state).__module__}.{type(state).__qualname__}"
        raise UsageError(
            f"The {owner}'s state {key} is a {kind}, with which no checkpoint could be opened. "
            "Keep it as tensors, or as plain numbers, strings, lists and dicts."
        ) from error
