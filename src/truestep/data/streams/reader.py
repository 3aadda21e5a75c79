"""Going through a stream, epoch after epoch, with a bookmark after every batch."""

import copy
import itertools
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from truestep.data.dataset_examples import bytes_of
from truestep.errors import UsageError, add_note
from truestep.task import Stateful
from truestep.utils import randomness
from truestep.utils.stalls import waiting_for
from truestep.utils.tensors import tensors_in

SHARED_FROM = 2**24  # bytes; a larger array that a stream holds is data, and isn't copied


class EmptyStream(UsageError):
    pass


class Place(NamedTuple):
    epoch: int = 0
    items: int = 0  # of this epoch
    checksum: int = 0  # of those
    earlier: int = 0  # the items of the epochs before
    state: dict[str, Any] | None = None  # the source's own, and that of the global generators


class Draw(NamedTuple):
    items: list[Any]
    after: Place


@dataclass
class Stream:
    """It is always a copy of the user's object that is read, so each reading begins alike."""

    dataset: Any
    name: str
    size: int | None = None
    has_exact_state: bool = False

    @property
    def has_state(self) -> bool:
        return isinstance(self.dataset, Stateful)

    def draws(
        self, size: int, seed: int, start: Place, *, endless: bool, with_state: bool = False
    ) -> Iterator[Draw]:
        """From an epoch's start, or from a place with a state. An epoch's last may be smaller."""
        dataset, place, is_new = self._copy(), start, True
        while True:
            for draw in _Epoch(dataset, self.name, seed, place, with_state).draws(size):
                place = draw.after
                yield draw
            if not place.items and is_new:
                raise EmptyStream(f"The {self.name} stream is empty.")
            if not place.items:  # it stays at its end, as a file does
                dataset, is_new = self._copy(), True
                continue
            if not endless:
                return
            place, is_new = Place(place.epoch + 1, earlier=place.earlier + place.items), False

    def _copy(self) -> Any:
        held = getattr(self.dataset, "__dict__", {}).values()
        arrays = [value for value in held if isinstance(value, Tensor | np.ndarray)]
        known: dict[int, Any] = {id(one): one for one in arrays if one.nbytes >= SHARED_FROM}
        known |= {id(one): list(one) for one in held if type(one) is list and len(one) > 1000}
        try:
            return copy.deepcopy(self.dataset, known)
        except (
            Exception
        ):  # such as an open file; the rehearsal shows whether it starts over by itself
            return self.dataset


class _Epoch:
    """The global generators are the stream's own while it is read, and follow seed and epoch."""

    def __init__(self, dataset: Any, name: str, seed: int, start: Place, with_state: bool) -> None:
        self._dataset, self._name, self._place, self._with_state = dataset, name, start, with_state
        with randomness.forked(seed=randomness.derive_seed("stream", seed, start.epoch)):
            if callable(getattr(dataset, "set_epoch", None)):
                dataset.set_epoch(start.epoch)
            if start.state:
                dataset.load_state_dict(copy.deepcopy(start.state["source"]))
            with waiting_for(f"the start of the {name} stream"), _explaining_workers(name):
                self._items = iter(dataset)
            self._generators = start.state["generators"] if start.state else randomness.capture()

    def draws(self, size: int) -> Iterator[Draw]:
        while items := self._read(size):
            checksum = self._place.checksum
            for item in items:
                checksum = checksum_of(item, checksum)
            state = None
            if self._with_state:
                own = copy.deepcopy(self._dataset.state_dict())
                state = {"source": own, "generators": self._generators}
            count = self._place.items + len(items)
            self._place = self._place._replace(items=count, checksum=checksum, state=state)
            yield Draw(items, self._place)

    def _read(self, size: int) -> list[Any]:
        items: list[Any] = []
        with randomness.forked():
            randomness.restore(self._generators)
            try:
                where = f"the {self._name} stream, after item {self._place.items}"
                with waiting_for(where), _explaining_workers(self._name):
                    items.extend(itertools.islice(self._items, size))
            except Exception as error:  # its traceback would not say which item
                add_note(error, f"item {self._place.items + len(items)} of the dataset")
                raise
            self._generators = randomness.capture()
        return items


@contextmanager
def _explaining_workers(name: str) -> Iterator[None]:
    try:
        yield
    except AttributeError as error:
        if error.obj is not None or error.name not in ("id", "num_workers"):
            raise
        raise UsageError(
            f"The {name} stream fails with {error}. It is read whole, so get_worker_info() is "
            "None, as without workers. Let it give all its examples then."
        ) from error
    except AssertionError as error:
        if "daemonic processes" not in str(error):
            raise
        raise UsageError(
            f"The {name} stream starts processes, which a worker can't. Set data.num_workers=0."
        ) from error


def checksum_of(item: Any, checksum: int = 0) -> int:
    if isinstance(item, Mapping):
        item = list(item.values())
    if isinstance(item, list | tuple) and not set(map(type, item)) <= {int, float}:
        for part in item:
            checksum = checksum_of(part, checksum)
        return checksum
    for chunk in _chunks(item):
        checksum = zlib.crc32(chunk, checksum)
    return checksum


def _chunks(leaf: Any) -> list[Any]:
    if isinstance(leaf, bytes):
        return [leaf]
    if isinstance(leaf, Image.Image) or (isinstance(leaf, np.ndarray) and leaf.dtype != object):
        return [leaf.tobytes()]
    if isinstance(leaf, int | float | str | np.generic | list | tuple):
        return [repr(leaf).encode()]
    return list(map(bytes_of, tensors_in(leaf)))
