"""Turning any value in a user's objects into plain data that `weights_only=True` loads, and back.

A number, a string or None stands for itself. All else is a tuple that starts with its kind.
Decoding imports nothing, and calls no constructor of the user's.
"""

import sys
import warnings
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from truestep.state.generators import is_generator, set_state, state_of
from truestep.state.namespaces import attributes_of
from truestep.state.reachable import (
    IMMUTABLE,
    MOST_ITEMS,
    Container,
    has_members,
    holds_state,
    members_of,
)
from truestep.utils.concealing import hide, reveal

DEEPEST = 40  # so deep a value contains itself


class Unsavable(Exception):
    """A value has no plain form, or its plain form names something that isn't here."""


class Codec:
    """Encodes and decodes values. Objects that it was told to `refer` to go by their names."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._names: dict[int, str] = {}
        self._objects: dict[str, Any] = {}
        self._long: dict[int, list[Any]] = {}  # the members that a long container had
        self._written: set[int] = set()
        self.learning: str | None = None  # while set, what has no plain form is named after this

    def refer(self, name: str, value: object) -> None:
        if id(value) not in self._names:
            while name in self._objects:
                name += "+"
            self._names[id(value)], self._objects[name] = name, value

    def encode(self, value: Any, depth: int = 0) -> Any:
        """Return the plain form. It shares the value's tensors, which stay on their device."""
        if type(value) is str and (hidden := hide(value)) != value:
            return "secret", hidden
        if type(value) in IMMUTABLE:
            is_an_id = type(value) is int and value in self._names
            return ("id", self._names[value]) if is_an_id else value
        if id(value) in self._names and not self._has_other_members(value):
            return "reference", self._names[id(value)]
        if self.learning and isinstance(value, Container) and len(value) > MOST_ITEMS:
            self._long[id(value)] = members_of(value)
        elif depth < DEEPEST:
            with suppress(Exception):  # a library's object may refuse any look at it
                return self.encode_content(value, depth + 1)
        if not self.learning:
            raise Unsavable
        self.refer(self.learning, value)
        return "reference", self._names[id(value)]

    def _has_other_members(self, value: Any) -> bool:
        return id(value) in self._long and not has_members(value, self._long[id(value)])

    def encode_content(self, value: Any, depth: int = 0) -> tuple[Any, ...]:
        """Encode what is in a value, even if that value is referred to."""

        def inner(part: Any) -> Any:
            return self.encode(part, depth)

        if isinstance(value, Tensor):
            return _encode_tensor(value)
        if isinstance(value, np.ndarray | np.generic):
            return _encode_array(value)
        if is_generator(value):
            made_from = getattr(value, "bit_generator", value)
            is_on_device = getattr(value, "device", torch.device("cpu")).type != "cpu"
            return "generator", inner(type(made_from)), is_on_device, inner(state_of(value))
        if isinstance(value, dict):
            pairs = [(inner(key), inner(item)) for key, item in value.items()]
            factory = value.default_factory if isinstance(value, defaultdict) else None
            return "mapping", inner(type(value)), pairs, inner(factory)
        if isinstance(value, list | tuple | deque | set | frozenset):
            items = list(map(inner, value))
            items = sorted(items, key=repr) if isinstance(value, set | frozenset) else items
            return "items", inner(type(value)), items, getattr(value, "maxlen", None)
        if isinstance(value, torch.dtype | torch.device):
            return "as it is", value
        if isinstance(value, Iterator) and type(value).__module__ in ("builtins", "itertools"):
            return "iterator", *map(inner, _reduced(value))
        if holds_state(value) and not self.learning:  # it was made since the run began
            return "object", inner(type(value)), inner(dict(attributes_of(value)))
        return "global", *_global_name(value)

    def decode(self, saved: Any, old: Any = None) -> Any:
        """Return the value. If `old` is of its kind, that is filled, since others may share it."""
        if type(saved) is not tuple:
            return saved
        kind, *parts = saved
        if kind in ("id", "reference"):
            if parts[0] not in self._objects:
                raise Unsavable
            return id(self._objects[parts[0]]) if kind == "id" else self._objects[parts[0]]
        if kind == "as it is":
            return parts[0]
        if kind == "secret":
            return reveal(parts[0])
        if kind == "global":
            return _global(*parts)
        # What others still go by, such as a weight, must keep its own content.
        is_referred_to = id(old) in self._names and id(old) not in self._long
        is_taken = is_referred_to or id(old) in self._written
        return self.decode_content(saved, None if is_taken else old)

    def decode_content(self, saved: tuple[Any, ...], old: Any) -> Any:
        """Decode into `old` if it is of the right kind, even if it is referred to."""
        kind, *parts = saved
        value = getattr(self, f"_decode_{kind}")(old, *parts)
        if isinstance(value, Tensor | np.ndarray):
            self._written.add(id(value))
        return value

    def start_decoding(self) -> None:
        """Forget which tensors were filled. One that two names shared is filled only once."""
        self._written.clear()

    def _decode_tensor(
        self, old: Any, value: Tensor, is_parameter: bool, requires_grad: bool, is_on_device: bool
    ) -> Tensor:
        fits = isinstance(old, Tensor) and (old.shape, old.dtype) == (value.shape, value.dtype)
        if fits and old.is_leaf and old.layout == torch.strided and 0 not in old.stride():
            old.detach().copy_(value)
            return old
        new = value.to(self._device if is_on_device else "cpu", copy=True)
        if is_parameter:
            return nn.Parameter(new, requires_grad)
        return new.requires_grad_(requires_grad)

    def _decode_array(
        self, old: Any, content: Tensor, dtype: str, shape: list[int], is_scalar: bool
    ) -> Any:
        array = content.numpy().view(dtype).reshape(shape).copy()
        fits = isinstance(old, np.ndarray) and (old.shape, old.dtype) == (array.shape, array.dtype)
        if is_scalar or not (fits and old.flags.writeable):
            return array[()] if is_scalar else array
        np.copyto(old, array)
        return old

    def _decode_generator(self, old: Any, kind: Any, is_on_device: bool, state: Any) -> Any:
        kind, generator = self.decode(kind), old
        if not (is_generator(old) and type(getattr(old, "bit_generator", old)) is kind):
            if issubclass(kind, np.random.BitGenerator):
                generator = np.random.Generator(kind())
            elif issubclass(kind, torch.Generator):
                generator = torch.Generator(self._device if is_on_device else "cpu")
            elif is_generator(kind.__new__(kind)):
                generator = kind()
        set_state(generator, self.decode(state))
        return generator

    def _decode_mapping(self, old: Any, kind: Any, pairs: list[Any], factory: Any) -> Any:
        kind = self.decode(kind)
        mapping = old if type(old) is kind else kind.__new__(kind)
        keys = [self.decode(key) for key, _ in pairs]
        saved = zip(keys, pairs, strict=True)
        values = [self.decode(item, dict.get(mapping, key)) for key, (_, item) in saved]
        mapping.clear()
        for key, value in zip(keys, values, strict=True):
            mapping[key] = value
        if isinstance(mapping, defaultdict):
            mapping.default_factory = self.decode(factory)
        return mapping

    def _decode_items(self, old: Any, kind: Any, items: list[Any], maxlen: int | None) -> Any:
        kind = self.decode(kind)
        earlier = dict(enumerate(old)) if type(old) is kind else {}
        values = [self.decode(item, earlier.get(index)) for index, item in enumerate(items)]
        if issubclass(kind, tuple | frozenset):
            return getattr(kind, "_make", kind)(values)
        if type(old) is not kind or getattr(old, "maxlen", None) != maxlen:
            old = deque(maxlen=maxlen) if kind is deque else kind.__new__(kind)
        old.clear()
        (old.update if isinstance(old, set) else old.extend)(values)
        return old

    def _decode_iterator(self, _old: Any, *parts: Any) -> Any:
        make, arguments, state = map(self.decode, parts)
        if not (make is iter or (isinstance(make, type) and issubclass(make, Iterator))):
            raise Unsavable
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            iterator: Any = make(*arguments)
            if state is not None:
                iterator.__setstate__(state)
        return iterator

    def _decode_object(self, _old: Any, kind: Any, attributes: Any) -> Any:
        kind = self.decode(kind)
        value = kind.__new__(kind)
        for name, item in self.decode(attributes).items():
            object.__setattr__(value, name, item)
        return value


def _encode_tensor(tensor: Tensor) -> tuple[Any, ...]:
    if hasattr(tensor, "stands_for") or nn.parameter.is_lazy(tensor):
        raise Unsavable
    # A subclass on the CPU, such as a sharded or a quantized weight, is more than its values.
    is_ordinary = type(tensor) in (Tensor, nn.Parameter) or not (
        tensor.is_cpu or hasattr(tensor, "device_mesh")
    )
    if not is_ordinary or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        raise Unsavable
    is_parameter = isinstance(tensor, nn.Parameter)
    requires_grad = tensor.requires_grad and tensor.is_leaf
    return "tensor", tensor.detach(), is_parameter, requires_grad, not tensor.is_cpu


def _encode_array(value: np.ndarray | np.generic) -> tuple[Any, ...]:
    is_scalar = isinstance(value, np.generic)
    if value.dtype.kind not in "biufc" or not (is_scalar or value.flags.writeable):
        raise Unsavable
    contiguous = np.require(np.asarray(value), None, ["C", "W"])
    content = torch.from_numpy(contiguous.reshape(-1).view(np.uint8))
    return "array", content, value.dtype.str, list(value.shape), is_scalar


def _reduced(iterator: Any) -> tuple[Any, Any, Any]:
    """Return what makes the iterator again: a function, its arguments, and a state to set."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python 3.12 deprecates this for itertools
            make, arguments, *states = iterator.__reduce__()
    except TypeError as error:
        raise Unsavable from error
    return make, arguments, states[0] if states else None


def _global_name(value: Any) -> tuple[str, str]:
    """Return the module and the name under which a class, a function or an enum's member stands."""
    if isinstance(value, Enum):
        home, kind = _global_name(type(value))
        return home, f"{kind}.{value.name}"
    module = getattr(value, "__module__", None)
    for name in (getattr(value, "__qualname__", None), getattr(value, "__name__", None)):
        with suppress(Unsavable):
            if isinstance(module, str) and isinstance(name, str) and _global(module, name) is value:
                return module, name
    raise Unsavable


def _global(module: str, name: str) -> Any:
    try:
        return attrgetter(name)(sys.modules[module])
    except (KeyError, AttributeError) as error:
        raise Unsavable from error
