"""Fast-forwarding counters and growing lists, to reveal a threshold that lies far ahead."""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple

from truestep.adapters.probe import guessing
from truestep.state.reachable import MOST_ITEMS, Reachable, entry_name

LATE = 10**6 - 1  # so that the next count is a multiple of any usual period
LONG = 1024
MOST_NAMED = 8


class Number(NamedTuple):
    """One number in the state, or the length of a list."""

    value: float
    fast_forward: Callable[[], object]
    is_length: bool = False


def numbers_in(found: Reachable) -> dict[str, Number]:
    numbers = {}
    for name, holder, key in _entries(found):
        if type(value := holder[key]) in (int, float):
            numbers[name] = Number(value, partial(holder.__setitem__, key, type(value)(LATE)))
    for name, tensor in found.tensors.items():
        if tensor.numel() == 1 and not (tensor.requires_grad or tensor.is_complex()):
            numbers[name] = Number(tensor.item(), partial(tensor.fill_, LATE))
    for name, items in found.containers.items():
        if isinstance(items, list | deque):
            numbers[name] = Number(len(items), partial(_lengthen, items), is_length=True)
    return numbers


def _entries(found: Reachable) -> Iterator[tuple[str, Any, Any]]:
    for path, namespace in found.namespaces.items():
        yield from ((entry_name(path, key), namespace, key) for key in namespace)
    for path, items in found.containers.items():
        if isinstance(items, dict | list) and len(items) <= MOST_ITEMS:
            keys = items if isinstance(items, dict) else range(len(items))
            yield from ((f"{path}[{key!r:.20}]", items, key) for key in keys)


def _lengthen(items: list[Any] | deque[Any]) -> None:
    items.extend(list(islice(cycle(list(items)), max(0, LONG - len(items)))))


def fast_forward(found: Reachable, names: Collection[str]) -> None:
    for name, number in numbers_in(found).items():
        if name in names:
            number.fast_forward()


def differing_numbers(ours: Mapping[str, Number], theirs: Mapping[str, Number]) -> list[str]:
    """Name the numbers that both have, and that differ by more than rounding."""
    pairs = ((name, ours[name].value, theirs[name].value) for name in ours if name in theirs)
    return [name for name, a, b in pairs if not math.isclose(a, b, rel_tol=3e-6)]


def acting_late(names: list[str], differs_with: Callable[[list[str]], bool]) -> list[str]:
    """Return those of the numbers that make a difference once they are large."""

    def matter(some: list[str]) -> bool:
        with guessing():
            return differs_with(some)
        return len(some) > 1  # so large a number may be out of range

    if not (names and matter(names)):
        return []
    return names if len(names) == 1 else [name for name in names[:MOST_NAMED] if matter([name])]
