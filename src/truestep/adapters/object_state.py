"""A snapshot of all that a forward pass can change in the user's objects, to compare or restore.

A deep copy won't do: a hook or a loss that closes over the model would still reach the original.
Large tensors are copied only just before something writes to them.
"""

import copy
import inspect
import itertools
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, is_dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import Dataset

from truestep.adapters.trace import AfterEachCall
from truestep.utils.environment import LIBRARY_FOLDERS
from truestep.utils.tensors import are_equal, is_dense, is_plain, tensors_in

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
DEEPEST = 5  # containers and plain objects, from the nearest module
MOST_ITEMS = 1000  # a longer container is data, and only its length and members are kept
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
        return _are_equal_states(self.tensor, self._value)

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
            if not _are_equal_states(self.data, self._value):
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
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    return [given.get(a.name) for a in schema.arguments if a.alias_info and a.alias_info.is_write]


def _is_same_view(a: Tensor, b: Tensor) -> bool:
    if (a.device, a.layout) != (b.device, b.layout):
        return False
    places = [(t.untyped_storage(), t.storage_offset(), t.shape, t.stride()) for t in (a, b)]
    return places[0] == places[1]


def _sample_of(tensor: Tensor) -> Tensor:
    stride = max(1, round((tensor.numel() / SAMPLE_SIZE) ** (1 / tensor.ndim)))
    return tensor[(slice(None, None, stride),) * tensor.ndim].clone()


@dataclass
class Kept:
    """One piece of state, with functions to compare it and to put it back."""

    name: str
    has_changed: Callable[[], bool]
    restore: Callable[[], object]
    holder: dict[Any, Any] | None = None  # the dict that holds it, if it is an attribute or entry
    key: Any = None  # its key in that dict


class ObjectState(ExitStack):
    """The state that can be reached from some objects. It can be restored until it is closed."""

    def __init__(self, roots: Mapping[str, object], *, generators_only: bool = False) -> None:
        super().__init__()
        self._found: dict[Tensor, str] = {}
        self._kept: list[Kept] = []
        self._dicts: list[tuple[str, dict[Any, Any], dict[Any, Any]]] = []
        self._seen: dict[int, object] = {}
        self._generators_only = generators_only
        for name, root in roots.items():
            self._keep_reachable(name, root, 0)
        self._tensors = keep(list(self._found), self)
        for one in self._tensors:
            self._kept.append(Kept(self._found[one.tensor], one.has_changed, one.restore))

    def lost(self) -> list[str]:
        """Name the tensors that have changed and can't be put back."""
        return [self._found[one.tensor] for one in self._tensors if one.is_lost()]

    def copy_of(self, state: Any) -> Any:
        """Deep-copy a state dict, but share the large tensors that nothing has touched."""
        untouched = {one.data.untyped_storage() for one in self._tensors if not one.is_copied}
        plain = filter(is_plain, tensors_in(state))
        return copy.deepcopy(state, {id(t): t for t in plain if t.untyped_storage() in untouched})

    def changes(self) -> list[Kept]:
        """List the pieces of state that differ from the snapshot."""
        changes = [kept for kept in self._kept if kept.has_changed()]
        for name, holder, before in self._dicts:
            for key in holder.keys() | before.keys():
                if holder.get(key, holder) is not before.get(key, holder):
                    changes.append(_changed_entry(name, holder, before, key))
        return changes

    def restore(self) -> None:
        for change in self.changes():
            change.restore()

    def _keep_reachable(self, name: str, value: Any, depth: int) -> None:
        depth = 0 if isinstance(value, nn.Module) else depth + 1
        if depth > DEEPEST or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, GENERATORS):
            self._keep_generator(name, value)
        elif isinstance(value, dict):
            self._keep_dict(name, value, depth)
        elif isinstance(value, list | tuple | set | deque):
            self._keep_sequence(name, value, depth)
        elif isinstance(value, Tensor | np.ndarray):
            # FSDP's StaleWeight can't be read. To import that class would import the compiler.
            if not (self._generators_only or hasattr(value, "stands_for")):
                self._keep_array(name, value)
        elif inspect.ismethod(value):
            self._keep_reachable(name, value.__self__, depth)
        elif inspect.isfunction(value):
            self._keep_closure(name, value, depth)
        elif _is_users(value):
            self._keep_dict(name, vars(value), depth)
            for base in type(value).__mro__:  # a generator may be shared by the class
                for key, shared in vars(base).items():
                    if isinstance(shared, GENERATORS):
                        self._keep_reachable(f"{name}.{key}", shared, depth)

    def _keep_dict(self, name: str, holder: dict[Any, Any], depth: int) -> None:
        if not self._generators_only:
            before = dict(holder)
            for key, value in holder.items():
                if isinstance(value, itertools.count):  # it can't be set back, so a copy stands in
                    holder[key] = copy.copy(value)
            self._dicts.append((name, holder, before))
        for key, value in itertools.islice(holder.items(), MOST_ITEMS):
            self._keep_reachable(_path(name, key), value, depth)

    def _keep_sequence(self, name: str, items: Any, depth: int) -> None:
        if not isinstance(items, tuple) and not self._generators_only:
            before = list(items)

            def has_changed() -> bool:
                return list(map(id, items)) != list(map(id, before))

            def restore() -> None:
                items.clear()
                (items.update if isinstance(items, set) else items.extend)(before)

            self._kept.append(Kept(name, has_changed, restore))
        for index, value in enumerate(itertools.islice(items, MOST_ITEMS)):
            self._keep_reachable(f"{name}.{index}", value, depth)

    def _keep_closure(self, name: str, function: Any, depth: int) -> None:
        cells = function.__closure__ or ()
        for key, cell in zip(function.__code__.co_freevars, cells, strict=True):
            with suppress(ValueError):  # an empty cell
                self._keep_cell(f"{name}.{key}", cell, cell.cell_contents)
                self._keep_reachable(f"{name}.{key}", cell.cell_contents, depth)
        for key in function.__code__.co_names:
            if isinstance(shared := function.__globals__.get(key), GENERATORS):
                self._keep_reachable(key, shared, depth)

    def _keep_cell(self, name: str, cell: Any, before: object) -> None:
        def restore() -> None:
            cell.cell_contents = before

        self._kept.append(Kept(name, lambda: cell.cell_contents is not before, restore))

    def _keep_generator(self, name: str, generator: Any) -> None:
        get: Any
        if isinstance(generator, np.random.Generator):
            bits = generator.bit_generator
            get, put = lambda: bits.state, lambda state: setattr(bits, "state", state)
        elif isinstance(generator, random.Random):
            get, put = generator.getstate, generator.setstate
        else:
            get, put = generator.get_state, generator.set_state
        with suppress(NotImplementedError):  # the system's own randomness has no state
            before = get()
            self._kept.append(
                Kept(name, lambda: not _are_equal_states(get(), before), lambda: put(before))
            )

    def _keep_array(self, name: str, array: Any) -> None:
        if isinstance(array, Tensor):
            has_values = is_dense(array) and not (array.is_meta or nn.parameter.is_lazy(array))
            if has_values and array.is_leaf:
                self._found[array] = name
        elif array.flags.writeable and array.dtype.kind in "biufc":
            before = array.copy()
            restore = partial(np.copyto, array, before)
            self._kept.append(Kept(name, lambda: not _are_equal_states(array, before), restore))


def _changed_entry(name: str, holder: dict[Any, Any], before: dict[Any, Any], key: Any) -> Kept:
    """Describe an attribute or dict entry that was set, replaced or deleted."""

    def restore() -> None:
        if key in before:
            holder[key] = before[key]
        else:
            del holder[key]

    return Kept(_path(name, key), lambda: True, restore, holder, key)


def _path(name: str, key: object) -> str:
    return name if key in ("_modules", "_parameters", "_buffers") else f"{name}.{key}"


def _are_equal_states(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor):
        return a.shape == b.shape and a.dtype == b.dtype and torch.equal(a, b)
    if isinstance(a, np.ndarray):
        return np.array_equal(a, b)
    if isinstance(a, dict):
        return all(_are_equal_states(a[key], b[key]) for key in a)
    return all(map(_are_equal_states, a, b)) if isinstance(a, tuple) else a == b


def _is_users(value: object) -> bool:
    """Return whether an object holds the run's own state, unlike a library's logger, say."""
    if not isinstance(getattr(value, "__dict__", None), dict) or inspect.ismodule(value):
        return False
    if isinstance(value, nn.Module | Dataset | SimpleNamespace) or is_dataclass(value):
        return True
    package = type(value).__module__
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package.startswith(("truestep.", "torchvision.")) or not file.startswith(LIBRARY_FOLDERS)
