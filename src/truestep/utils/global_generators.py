"""The global generators of Python, NumPy and torch, and a quick way to see that one was used.

Asking Python and NumPy for their states takes a tenth of a small model's update. Comparing the
bytes of the objects that hold those states takes a microsecond.
"""

import ctypes
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch

TWISTERS: tuple[Any, ...] = (random.random.__self__, np.random.rand.__self__)  # type: ignore[attr-defined]


@dataclass
class GlobalGenerator:
    seed: Callable[[int], object]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    marker: Callable[[], object]  # equal markers mean equal states
    _last: tuple[object, Any] = (None, None)

    def marker_and_state(self) -> tuple[object, Any]:
        if (marker := self.marker()) != self._last[0]:
            self._last = marker, self.get_state()
        return self._last


@cache  # which also keeps the object alive
def _memory_of(holder: object) -> Any:
    """Return a view of an object after its header, which has the count of its references."""
    header = object.__basicsize__
    return (ctypes.c_char * (type(holder).__basicsize__ - header)).from_address(id(holder) + header)


def _python_marker(generator: Any = TWISTERS[0]) -> object:
    return _memory_of(generator).raw, generator.gauss_next


def _numpy_marker(generator: Any = TWISTERS[1]) -> object:
    return _memory_of(generator).raw, _memory_of(generator._bit_generator).raw


def _if_sound(marker: Callable[..., object], spare: Any, gauss: str) -> Callable[[], object]:
    """Return the marker if it sees a spare generator's draws, or else one that always differs."""
    seen = []
    for draw in ("random", "random", gauss, gauss):  # the last takes a number that was put aside
        getattr(spare, draw)(*([0, 1] if draw == gauss else []))
        seen.append(marker(spare))
    return marker if len(set(seen)) == len(seen) else object


def _numpy_state() -> Any:
    state: Any = np.random.get_state()
    return state[0], state[1].tolist(), *state[2:]  # a list is set twenty times as fast


_torch = torch.default_generator
GLOBAL_GENERATORS = {
    "python": GlobalGenerator(
        random.seed,
        random.getstate,
        random.setstate,
        _if_sound(_python_marker, random.Random(0), "gauss"),
    ),
    "numpy": GlobalGenerator(
        np.random.seed,
        _numpy_state,
        np.random.set_state,
        _if_sound(_numpy_marker, np.random.RandomState(0), "normal"),
    ),
    "torch": GlobalGenerator(
        _torch.manual_seed,
        _torch.get_state,
        _torch.set_state,
        lambda: _torch.get_state().numpy().tobytes(),
    ),
}
