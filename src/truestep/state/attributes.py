"""The state of a model, a task or an optimizer that no `state_dict()` holds, for checkpoints.

All that can be reached from them is noted when a run starts, and a checkpoint gets what has changed
since. Settings, which don't change, thus still come from the code and the config.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import nn

from truestep.state.codec import Codec, Unsavable
from truestep.state.generators import is_generator
from truestep.state.reachable import MODULE_PARTS, Container, Reachable, entry_name
from truestep.utils.environment import PACKAGE
from truestep.utils.tensors import checksum, is_plain, map_tensors, tensors_in

CONSTANT_BYTES = 2**20  # of tensors that haven't changed, the smallest are saved up to this much
ABSENT, UNKNOWN = ("absent",), ("unknown",)  # in place of an encoded value
SHARED = "shared with"  # and the place of the same object
# PyTorch's schedulers set the first only for a warning, and FSDP adds such hooks as it first runs.
NO_STATE = ("_opt_called", "_state_dict_pre_hooks", "_load_state_dict_pre_hooks", *MODULE_PARTS)
Place = tuple[str, str]  # a namespace's path, and a key in it


@dataclass(frozen=True)
class Entry:
    """One attribute as it is now."""

    plain: Any  # its encoded value
    digest: str
    size: int = 0  # the bytes of its tensors


NO_ENTRY = Entry(ABSENT, "absent")


class Attributes:
    """Saves and loads what changes outside `state_dict()`. What is in `saved` is left to others."""

    def __init__(
        self, roots: Mapping[str, Any], device: torch.device, saved: Iterable[object] = ()
    ) -> None:
        saved = list(saved)
        found = Reachable(roots, skipped=saved)
        self._namespaces, self._codec = found.namespaces, Codec(device)
        self._in_state_dicts = _places_in_state_dicts(roots, found)
        self._shapes = {place: self._shape_at(place) for place in self._in_state_dicts}
        self._homes = self._refer_to_what_stays(found, saved)
        self._left_out = {place for place in self._places() if self._is_among(place, saved)}
        self._first: dict[Place, Entry] = {}
        for place in self._places():
            self._codec.learning = entry_name(*place)
            entry = self._entry(place)
            self._first[place] = Entry(UNKNOWN, entry.digest) if entry.size else entry
        self._codec.learning = None
        self._loaded: set[Place] = set()  # into objects that had these values already

    def _refer_to_what_stays(self, found: Reachable, saved: list[object]) -> dict[int, Place]:
        """Name what a resumed run has anyway. Return the place that saves each other parameter."""
        codec = self._codec
        for path, owner in found.owners.items():
            codec.refer(path, owner)
            codec.refer(f"the class of {path}", type(owner))
        for index, value in enumerate(saved):
            codec.refer(f"saved elsewhere {index}", value)
        weights = [self._value_at(place) for place in self._in_state_dicts]
        held = set(map(id, weights))
        plain = [tensor for tensor in found.tensors.values() if is_plain(tensor.data)]
        storages = {tensor.untyped_storage() for tensor in plain if id(tensor) in held}
        for path, tensor in found.tensors.items():
            is_view = is_plain(tensor.data) and tensor.untyped_storage() in storages
            if id(tensor) in held or is_view or isinstance(tensor, nn.Parameter):
                codec.refer(path, tensor)
        homes: dict[int, Place] = {}
        for place in self._places():
            value = self._value_at(place)
            if isinstance(value, nn.Parameter) and id(value) not in held:
                homes.setdefault(id(value), place)
        return homes

    def _is_among(self, place: Place, saved: list[object]) -> bool:
        return any(self._value_at(place) is one for one in saved)

    def _places(self) -> Iterator[Place]:
        for path, namespace in self._namespaces.items():
            yield from ((path, key) for key in list(namespace) if key not in NO_STATE)

    def _value_at(self, place: Place) -> Any:
        return self._namespaces[place[0]].get(place[1])

    def _shape_at(self, place: Place) -> Any:
        value = self._value_at(place)
        return None if value is None or nn.parameter.is_lazy(value) else value.shape

    def _entry(self, place: Place) -> Entry:
        path, key = place
        value = self._value_at(place)
        if key not in self._namespaces[path] or place in self._left_out or _is_truesteps(value):
            return NO_ENTRY
        if key.startswith("_") and "_hooks" in key:  # they are known by their number alone
            hooks = value.values() if isinstance(value, Mapping) else ()
            count = sum(callable(hook) and not _is_truesteps(hook) for hook in hooks)
            return Entry(UNKNOWN, str(count)) if count else NO_ENTRY
        is_in_state_dict = place in self._in_state_dicts
        if is_in_state_dict and self._shape_at(place) == self._shapes[place]:
            return NO_ENTRY
        # A buffer of another shape is saved here too, or `load_state_dict` would refuse it.
        by_content = self._homes.get(id(value)) == place or (is_in_state_dict and value is not None)
        try:
            plain = self._codec.encode_content(value) if by_content else self._codec.encode(value)
        except Unsavable:
            return Entry(UNKNOWN, type(value).__qualname__)
        if type(plain) is not tuple:
            return Entry(plain, repr(plain))
        size = sum(tensor.numel() * tensor.itemsize for tensor in tensors_in(plain))
        return Entry(plain, _digest(plain), size)

    def _entries(self) -> dict[Place, Entry]:
        return {place: self._entry(place) for place in self._first | dict.fromkeys(self._places())}

    def _changed(self, entries: dict[Place, Entry]) -> dict[Place, Entry]:
        return {
            place: entry
            for place, entry in entries.items()
            if entry.digest != self._first.get(place, NO_ENTRY).digest or place in self._loaded
        }

    def changes(self) -> dict[str, Entry]:
        """Return, by name, the attributes that have changed."""
        return {entry_name(*p): entry for p, entry in self._changed(self._entries()).items()}

    def state_dict(self) -> tuple[dict[str, Any], dict[Place, str]]:
        """Return the state, and a digest of each of its values.

        The state has the `values` to load, the digests of large `constants`, and `unsaved` names.
        """
        entries = self._entries()
        changed = self._changed(entries)
        unsaved = [place for place, entry in changed.items() if entry.plain is UNKNOWN]
        if unsaved:  # a flag may say that those were made, and a resumed run must make them again
            unsaved += [place for place, entry in changed.items() if type(entry.plain) is bool]
        # A script that sets no seed builds other constants each time.
        constants = [(place, e) for place, e in entries.items() if e.size and place not in changed]
        digests, total = {}, 0
        for place, entry in sorted(constants, key=lambda pair: pair[1].size):
            total += entry.size
            if total <= CONSTANT_BYTES:
                changed[place] = entry
            else:
                digests[place] = entry.digest
        values = self._each_object_once({p: e for p, e in changed.items() if p not in unsaved})
        state = {
            "values": map_tensors(values, lambda tensor: tensor.to("cpu", copy=True)),
            "constants": digests,
            "unsaved": sorted(entry_name(*place) for place in unsaved),
        }
        return state, {place: changed[place].digest for place in values}

    def _each_object_once(self, entries: dict[Place, Entry]) -> dict[Place, Any]:
        """Return the plain values. Names that share an object point to the first of them."""
        firsts: dict[tuple[int, str], Place] = {}
        values = {}
        for place, entry in entries.items():
            value, first = self._value_at(place), place
            if isinstance(value, torch.Tensor | np.ndarray | Container) or is_generator(value):
                first = firsts.setdefault((id(value), entry.digest), place)
            values[place] = entry.plain if first == place else (SHARED, first)
        return values

    def load_state_dict(self, state: Mapping[str, Any], *, rewinds: bool = False) -> list[str]:
        """Set the saved values, and name those that can't be. `rewinds` undoes other changes."""
        values, failed = dict(state["values"]), []
        for place, now in self._entries().items() if rewinds else ():
            first = self._first.get(place, NO_ENTRY)
            if now.digest != first.digest and first.plain is not UNKNOWN is not now.plain:
                values.setdefault(place, first.plain)
        self._codec.start_decoding()
        for place, plain in values.items():
            try:
                self._set(place, plain)
            except Exception:  # the code has changed, or a generator is of another device
                failed.append(entry_name(*place))
        for place in state["values"].keys() & self._first.keys():
            if not (entry := self._entry(place)).size and entry.digest == self._first[place].digest:
                self._loaded.add(place)
        return failed

    def _set(self, place: Place, plain: Any) -> None:
        if place[0] not in self._namespaces:
            raise Unsavable
        namespace, key = self._namespaces[place[0]], place[1]
        if type(plain) is tuple and plain[0] == ABSENT[0]:
            if place not in self._in_state_dicts:
                namespace.pop(key, None)
        elif type(plain) is tuple and plain[0] == SHARED:
            namespace[key] = self._value_at(plain[1])
        elif self._homes.get(id(old := namespace.get(key))) == place and plain[0] == "tensor":
            namespace[key] = self._codec.decode_content(plain, old)
        else:
            namespace[key] = self._codec.decode(plain, old)

    def other_constants(self, state: Mapping[str, Any]) -> list[str]:
        """Name the large constants that differ from those of the saved run."""
        known = [place for place in state["constants"] if place[0] in self._namespaces]
        return [entry_name(*p) for p in known if self._entry(p).digest != state["constants"][p]]


def _places_in_state_dicts(roots: Mapping[str, Any], found: Reachable) -> set[Place]:
    """Return the places of the parameters and buffers that a root's `state_dict()` has."""
    paths = {id(owner): path for path, owner in found.owners.items()}
    places = set()
    for root in (root for root in roots.values() if isinstance(root, nn.Module)):
        keys = root.state_dict().keys()
        for name, module in root.named_modules():
            for part in ("_parameters", "_buffers"):
                path = f"{paths.get(id(module))}.{part}"
                for key, tensor in found.namespaces.get(path, {}).items():
                    is_trained = tensor is not None and tensor.requires_grad
                    is_saved = f"{name}.{key}".lstrip(".") in keys
                    if is_saved or (is_trained and part == "_parameters"):
                        places.add((path, key))
    return places


def _is_truesteps(value: object) -> bool:
    """Return whether it is a function that truestep has put there, as an instrument does."""
    function = value.func if isinstance(value, partial) else value
    code = getattr(function, "__func__", function)
    return isinstance(code, FunctionType) and code.__code__.co_filename.startswith(f"{PACKAGE}/")


def _digest(plain: Any) -> str:
    return hashlib.sha256(ascii(map_tensors(plain, checksum)).encode()).hexdigest()
