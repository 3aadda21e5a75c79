"""Memory-mapped arrays on their way to a spawned loader worker, which would get a whole copy."""

from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import numpy as np


def send_by_name() -> None:
    """From now on a read-only map travels as its file's name, in a user's Dataset too."""
    ForkingPickler.register(np.memmap, _reduce)


def _reduce(array: np.memmap) -> Any:
    whole = array
    while isinstance(whole.base, np.memmap):
        whole = whole.base
    if whole.mode != "r" or whole.filename is None or not Path(whole.filename).exists():
        return array.__reduce__()
    start = array.ctypes.data - whole.ctypes.data
    place = (whole.filename, whole.offset, whole.nbytes)
    return _map_again, (place, array.shape, array.dtype, start, array.strides)


def _map_again(place: tuple[str, int, int], shape: Any, dtype: Any, *view: Any) -> np.memmap:
    file, offset, size = place
    return np.ndarray.__new__(
        np.memmap, shape, dtype, np.memmap(file, "u1", "r", offset, size), *view
    )
