"""Keeping tensors so that they can be put back. A large one is copied only if it is written to."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from truestep.utils.intercepting import AfterEachCall, named_arguments
from truestep.utils.tensors import are_equal, is_plain, tensors_in

COPIED_BYTES = 2**24  # the smallest tensors are copied at once, up to this much
SAMPLE_SIZE = 1024
EXPORTS = (Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)


def too_large_to_copy(tensors: Iterable[Tensor]) -> set[Tensor]:
    """Choose the tensors to copy lazily. Vectors aren't: BatchNorm's writes go undetected."""
    large, total = set(), 0
    for tensor in sorted(tensors, key=lambda tensor: tensor.nbytes):
        total += tensor.nbytes
        wraps_others = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if total > COPIED_BYTES and tensor.ndim > 1 and not (wraps_others or tensor.is_quantized):
            large.add(tensor)
    return large


class KeptTensor:
    """A tensor, with what is needed to put back its value, gradient and requires_grad."""

    def __init__(self, tensor: Tensor, *, is_large: bool) -> None:
        self.tensor, self.data = tensor, tensor.data
        self._gradient, self._requires_grad = tensor.grad, tensor.requires_grad
        self._value: Tensor | None = None
        self.is_large = is_large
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
            return _is_same_view(self.tensor, self.data)
        return _have_equal_values(self.tensor, self._value)

    def has_changed(self) -> bool:
        is_as_before = self.tensor.grad is self._gradient
        is_as_before &= self.tensor.requires_grad == self._requires_grad
        return not (is_as_before and self.has_its_value())

    def is_lost(self) -> bool:
        """Return whether it changed before it was copied, as through an existing NumPy view."""
        return self._value is None and not are_equal(_sample_of(self.data), self._sample)

    def restore(self) -> None:
        if self._value is not None:
            if self.data.shape != self._value.shape:
                self.data.resize_(self._value.shape)
            if not _have_equal_values(self.data, self._value):
                self.data.copy_(self._value)
        self.tensor.data = self.data
        self.tensor.requires_grad_(self._requires_grad).grad = self._gradient


def keep(tensors: list[Tensor], undo: ExitStack) -> list[KeptTensor]:
    """Keep these tensors. Until `undo` closes, a large one is copied just before a write."""
    large = too_large_to_copy(tensors)
    kept = [KeptTensor(tensor, is_large=tensor in large) for tensor in tensors]
    if large:
        on_write = undo.enter_context(_CopyOnWrite([one for one in kept if not one.is_copied]))
        undo.enter_context(AfterEachCall(on_write.after_call))
    return kept


class _CopyOnWrite(TorchDispatchMode):
    """Copies each of these tensors just before an operator first writes to it."""

    supports_higher_order_operators = True  # such as flex attention

    def __init__(self, kept: list[KeptTensor]) -> None:
        super().__init__()
        self._by_storage: dict[torch.UntypedStorage, list[KeptTensor]] = {}
        for one in kept:
            self._by_storage.setdefault(one.data.untyped_storage(), []).append(one)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in tensors_in(_written_by(func, args, kwargs)):
            self._before_writing(tensor)
        return func(*args, **kwargs)

    def after_call(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Copy a tensor that has gone to another library, whose writes can't be seen."""
        if function in EXPORTS:
            self._before_writing(args[0])

    def _before_writing(self, tensor: Tensor) -> None:
        if tensor.layout == torch.strided:
            for one in self._by_storage.pop(tensor.untyped_storage(), ()):
                one.copy()


def _written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Return the arguments that an operator writes to."""
    schema = getattr(func, "_schema", None)  # no public way
    if schema is None or not schema.is_mutable:
        return []
    if func is torch.ops.aten.copy_.default and is_plain(args[1]) and _is_same_view(*args[:2]):
        return []  # as when a module loads its own state dict
    given = named_arguments(func, args, kwargs)
    return [given.get(a.name) for a in schema.arguments if a.alias_info and a.alias_info.is_write]


def _is_same_view(a: Tensor, b: Tensor) -> bool:
    if (a.device, a.layout) != (b.device, b.layout):
        return False
    places = [(t.untyped_storage(), t.storage_offset(), t.shape, t.stride()) for t in (a, b)]
    return places[0] == places[1]


def _sample_of(tensor: Tensor) -> Tensor:
    stride = max(1, round((tensor.numel() / SAMPLE_SIZE) ** (1 / tensor.ndim)))
    return tensor[(slice(None, None, stride),) * tensor.ndim].clone()


def _have_equal_values(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and torch.equal(a, b)
