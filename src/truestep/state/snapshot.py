"""A snapshot of all that running a user's objects can change in them, to compare or put back.

A deep copy won't do: a hook or a loss that closes over the model would still reach the original.
"""

import copy
import io
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import Dataset

from truestep.state.generators import set_state, state_of
from truestep.state.kept_tensors import COPIED_BYTES, KeptTensor, keep, too_large_to_copy
from truestep.state.namespaces import Namespace
from truestep.state.reachable import (
    Reachable,
    entry_name,
    has_members,
    held_by,
    holds_state,
    members_of,
)
from truestep.utils.tensors import is_plain, tensors_in

MISSING = object()


@dataclass
class Change:
    """One piece of state that differs from the snapshot."""

    name: str
    restore: Callable[[], object]
    value: Any = None  # what an attribute or a container holds now


class Snapshot(ExitStack):
    """The state that was found in some objects. It can be restored until it is closed.

    It keeps the tensors that are `copied`. By default it keeps all, and copies a large one only
    when something writes to it, which slows every operator down until it is closed.
    """

    def __init__(
        self,
        found: Reachable,
        copied: Collection[Tensor] | None = None,
        array_bytes: float = COPIED_BYTES,  # with `copied`, only smaller NumPy arrays are kept
    ) -> None:
        super().__init__()
        self.found = found
        self._entries = [(path, one, dict(one)) for path, one in found.namespaces.items()]
        self._members = [(path, one, members_of(one)) for path, one in found.containers.items()]
        self._arrays = [
            (path, array, array.copy())
            for path, array in found.arrays.items()
            if copied is None or array.nbytes < array_bytes
        ]
        self._generators = [(path, one, state_of(one)) for path, one in found.generators.items()]
        self._stand_ins: list[_StandIn] = []
        tensors = {p: t for p, t in found.tensors.items() if copied is None or t in copied}
        if copied is None:
            kept = keep(list(tensors.values()), self)
        else:
            kept = [KeptTensor(tensor, is_large=False) for tensor in tensors.values()]
        self.tensors = dict(zip(tensors, kept, strict=True))

    def __enter__(self) -> "Snapshot":
        """Let copies stand in for the iterators, which can't be set back."""
        for path, namespace, before in self._entries:
            for key, value in before.items():
                is_iterator = isinstance(value, Iterator) and not isinstance(value, io.IOBase)
                if is_iterator and not holds_state(value):
                    stand_in = _StandIn(entry_name(path, key), value)
                    namespace[key] = before[key] = stand_in.iterator
                    self._stand_ins.append(stand_in)
                    self.callback(stand_in.leave, namespace, key)
        return self

    def lost(self) -> list[str]:
        """Name the tensors that have changed and can't be put back."""
        return [name for name, one in self.tensors.items() if one.is_lost()]

    def drawn_from(self) -> dict[str, int]:
        """Count the items taken from each iterator that can't be copied, as a generator can't."""
        return {one.name: len(one.drawn) for one in self._stand_ins if one.drawn}

    def copy_of(self, state: Any) -> Any:
        """Deep-copy a state dict, but share the large tensors that nothing has touched."""
        kept = self.tensors.values()
        untouched = {one.data.untyped_storage() for one in kept if not one.is_copied}
        plain = filter(is_plain, tensors_in(state))
        return copy.deepcopy(state, {id(t): t for t in plain if t.untyped_storage() in untouched})

    def changes(self) -> list[Change]:
        """List the pieces of state that differ from the snapshot."""
        changes = [Change(n, one.restore) for n, one in self.tensors.items() if one.has_changed()]
        for path, namespace, before in self._entries:
            changes += _changed_entries(path, namespace, before)
        for path, container, members in self._members:
            if not has_members(container, members):
                changes.append(Change(path, partial(_refill, container, members), container))
        for path, array, values in self._arrays:
            if not np.array_equal(array, values):
                changes.append(Change(path, partial(np.copyto, array, values)))
        for path, generator, state in self._generators:
            if not _are_equal_states(state_of(generator), state):
                changes.append(Change(path, partial(set_state, generator, state)))
        return changes

    def restore(self) -> None:
        for change in self.changes():
            change.restore()


def small_tensors(found: Reachable) -> set[Tensor]:
    """Return the tensors that cost little to copy."""
    return set(found.tensors.values()) - too_large_to_copy(found.tensors.values())


@contextmanager
def keeping_apart_from_models(roots: Mapping[str, object]) -> Iterator[None]:
    """Put back what happens inside to these objects, but not to the models that they refer to."""
    found = Reachable(roots, skipped=held_by(roots, nn.Module | Dataset)).without_weights()
    with Snapshot(found, set(found.tensors.values())) as snapshot:
        try:
            yield
        finally:
            snapshot.restore()


class _StandIn:
    """Takes an iterator's place: as a copy, or else by noting its items, to give them again."""

    def __init__(self, name: str, original: Iterator[Any]) -> None:
        self.name, self._original = name, original
        self.drawn: list[Any] = []
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Python 3.12 deprecates this for itertools
                self.iterator = copy.deepcopy(original)
        except Exception:
            self.iterator = self._noting()

    def _noting(self) -> Iterator[Any]:
        for item in self._original:
            self.drawn.append(item)
            yield item

    def _replaying(self) -> Iterator[Any]:
        yield from self.drawn
        for item in self._original:  # noqa: UP028 (which would close it)
            yield item

    def leave(self, namespace: Namespace, key: str) -> None:
        if namespace.get(key) is self.iterator:
            namespace[key] = self._replaying() if self.drawn else self._original


def _changed_entries(path: str, namespace: Namespace, before: dict[str, Any]) -> Iterator[Change]:
    for key in dict.fromkeys([*before, *namespace]):
        if key not in before:
            restore: Callable[[], object] = partial(namespace.__delitem__, key)
        elif namespace.get(key, MISSING) is not before[key]:
            restore = partial(namespace.__setitem__, key, before[key])
        else:
            continue
        yield Change(entry_name(path, key), restore, namespace.get(key))


def _refill(container: Any, members: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        half = len(members) // 2
        for key, value in zip(members[:half], members[half:], strict=True):
            container[key] = value  # a Counter's update would add
    else:
        (container.update if isinstance(container, set) else container.extend)(members)


def _are_equal_states(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor | np.ndarray):
        return np.array_equal(a, b)
    if isinstance(a, dict):
        return all(_are_equal_states(a[key], b[key]) for key in a)
    return a == b
