"""The values of a model's tensors, kept without a second copy of a large one."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from truestep.utils.tensors import are_equal, is_plain, tensors_in

COPIED_BYTES = 2**24  # the smallest tensors are copied at once, up to this much
SAMPLE_SIZE = 1024
EXPORTS = (Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)


def too_large_to_copy(tensors: Iterable[Tensor]) -> set[Tensor]:
    """Only matrices, since BatchNorm's kernels write to its vectors without saying so."""
    large, total = set(), 0
    for tensor in sorted(tensors, key=lambda tensor: tensor.nbytes):
        total += tensor.nbytes
        wraps_others = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if total > COPIED_BYTES and tensor.ndim > 1 and not (wraps_others or tensor.is_quantized):
            large.add(tensor)
    return large


class KeptTensor:
    def __init__(self, tensor: Tensor, *, is_large: bool) -> None:
        self.tensor, self.data = tensor, tensor.data
        self._gradient, self._learns = tensor.grad, tensor.requires_grad
        self._value: Tensor | None = None
        if is_large:
            self._sample = _sample_of(self.data)
        else:
            self.copy()

    @property
    def is_copied(self) -> bool:
        return self._value is not None

    def copy(self) -> None:
        if self._value is None:
            self._value = self.data.clone()

    def has_its_value(self) -> bool:
        if self._value is None:
            return _is_set_to(self.tensor, self.data)
        return _same(self.tensor, self._value)

    def has_changed(self) -> bool:
        is_as_before = self.tensor.grad is self._gradient
        is_as_before &= self.tensor.requires_grad == self._learns
        return not (is_as_before and self.has_its_value())

    def is_lost(self) -> bool:
        """Whether it was written to behind PyTorch's back, as through an older NumPy view."""
        return self._value is None and not are_equal(_sample_of(self.data), self._sample)

    def restore(self) -> None:
        if self._value is not None:
            if self.data.shape != self._value.shape:
                self.data.resize_(self._value.shape)
            if not _same(self.data, self._value):
                self.data.copy_(self._value)
        self.tensor.data = self.data
        self.tensor.requires_grad_(self._learns).grad = self._gradient


def keep(tensors: list[Tensor], undo: ExitStack) -> list[KeptTensor]:
    """Until `undo` closes, a large one is copied just before anything writes to it."""
    large = too_large_to_copy(tensors)
    kept = [KeptTensor(tensor, is_large=tensor in large) for tensor in tensors]
    if large:
        on_write = undo.enter_context(_CopyOnWrite([one for one in kept if not one.is_copied]))
        undo.enter_context(_CopyOnExport(on_write))
    return kept


class _CopyOnWrite(TorchDispatchMode):
    supports_higher_order_operators = True  # such as flex attention

    def __init__(self, kept: list[KeptTensor]) -> None:
        super().__init__()
        self._by_storage: dict[torch.UntypedStorage, list[KeptTensor]] = {}
        for one in kept:
            self._by_storage.setdefault(one.data.untyped_storage(), []).append(one)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in tensors_in(_written_by(func, args, kwargs)):
            self.before_writing(tensor)
        return func(*args, **kwargs)

    def before_writing(self, tensor: Tensor) -> None:
        if tensor.layout == torch.strided:
            for one in self._by_storage.pop(tensor.untyped_storage(), ()):
                one.copy()


class _CopyOnExport(TorchFunctionMode):
    """What another library does with a tensor can't be seen, so it counts as a write."""

    def __init__(self, on_write: _CopyOnWrite) -> None:
        super().__init__()
        self._on_write = on_write

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in EXPORTS:
            self._on_write.before_writing(args[0])
        return func(*args, **(kwargs or {}))


def _written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    schema = getattr(func, "_schema", None)  # no public way
    if schema is None or not schema.is_mutable:
        return []
    if func is torch.ops.aten.copy_.default and _are_one(*args[:2]):  # a state dict loaded again
        return []
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    return [given.get(a.name) for a in schema.arguments if a.alias_info and a.alias_info.is_write]


def _are_one(a: Tensor, b: Any) -> bool:
    return is_plain(b) and (a.device, a.layout) == (b.device, b.layout) and _is_set_to(a, b)


def _is_set_to(a: Tensor, b: Tensor) -> bool:
    places = [(t.untyped_storage(), t.storage_offset(), t.shape, t.stride()) for t in (a, b)]
    return places[0] == places[1]


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and torch.equal(a, b)


def _sample_of(tensor: Tensor) -> Tensor:
    stride = max(1, round((tensor.numel() / SAMPLE_SIZE) ** (1 / tensor.ndim)))
    return tensor[(slice(None, None, stride),) * tensor.ndim].clone()
