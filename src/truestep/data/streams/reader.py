"""Reading a stream in chunks, epoch after epoch, and knowing the position after each chunk."""

import copy
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from truestep.data.items import checksum_of
from truestep.errors import UsageError, add_note
from truestep.utils import randomness
from truestep.utils.stalls import waiting_for

SHARED_FROM = 2**24  # bytes; a larger array that a stream holds is data, and isn't copied


class EmptyStream(UsageError):
    """A fresh copy of a stream gave no item."""


class Position(NamedTuple):
    """How far a stream has been read. Checkpoints store these fields."""

    epoch: int = 0
    items: int = 0  # read in this epoch
    checksum: int = 0  # of those items
    earlier: int = 0  # the items of the epochs before
    state: dict[str, Any] | None = None  # the source's own, and that of the global generators


START = Position()


class Chunk(NamedTuple):
    items: list[Any]
    after: Position


@dataclass
class Stream:
    """A user's IterableDataset. Each reading takes a copy of it, so that all begin alike."""

    dataset: Any
    name: str
    size: int | None = None
    has_exact_state: bool = False
    saves_state: bool = False  # whether each position holds the dataset's own state
    cut_at: Position = START  # a chunk ends there, whatever its size

    def chunks(
        self, size: int, start: Position = START, seed: int = 0, *, endless: bool = False
    ) -> Iterator[Chunk]:
        """Yield `size` items at a time, from an epoch's start or a position with a state."""
        dataset, position, is_new = self._copy(), start, True
        while True:
            for chunk in self._read_epoch(dataset, size, position, seed):
                position = chunk.after
                yield chunk
            if not position.items and is_new:
                raise EmptyStream(f"The {self.name} stream is empty.")
            if not position.items:  # the stream stays at its end, as a file does
                dataset, is_new = self._copy(), True
            elif endless:
                position = Position(position.epoch + 1, earlier=position.earlier + position.items)
                is_new = False
            else:
                return

    def starts_after_loading(self, position: Position, size: int) -> list[int]:
        """Load a position's state, and return the checksums of two starts of the next epoch."""
        dataset, following = self._copy(), Position(position.epoch + 1)
        next(self._read_epoch(dataset, size, position, 0), None)
        starts = (next(self._read_epoch(dataset, size, following, 0), None) for _ in range(2))
        return [chunk.after.checksum if chunk else 0 for chunk in starts]

    def _read_epoch(self, dataset: Any, size: int, at: Position, seed: int) -> Iterator[Chunk]:
        """Read on to the epoch's end, with global generators that are the stream's own."""
        with randomness.forked(seed=randomness.derive_seed("stream", seed, at.epoch)):
            if callable(getattr(dataset, "set_epoch", None)):
                dataset.set_epoch(at.epoch)
            if at.state:
                dataset.load_state_dict(copy.deepcopy(at.state["source"]))
            with waiting_for(f"the start of the {self.name} stream"), _explain_errors(self.name):
                source = iter(dataset)
            generators = at.state["generators"] if at.state else randomness.capture()
        while True:
            left = self.cut_at.items - at.items if at.epoch == self.cut_at.epoch else 0
            with randomness.forked():
                randomness.restore(generators)
                items = self._next_items(source, left if 0 < left < size else size, at.items)
                generators = randomness.capture()
            if not items:
                return
            checksum, state = at.checksum, None
            for item in items:
                checksum = checksum_of(item, checksum)
            if self.saves_state:
                state = {"source": copy.deepcopy(dataset.state_dict()), "generators": generators}
            at = at._replace(items=at.items + len(items), checksum=checksum, state=state)
            yield Chunk(items, at)

    def _next_items(self, source: Iterator[Any], count: int, done: int) -> list[Any]:
        items: list[Any] = []
        try:
            where = f"the {self.name} stream, after item {done}"
            with waiting_for(where), _explain_errors(self.name):
                items.extend(itertools.islice(source, count))
        except Exception as error:  # its traceback would not say which item
            add_note(error, f"item {done + len(items)} of the dataset")
            raise
        return items

    def _copy(self) -> Any:
        """Copy the dataset deeply, except for its large arrays and the items of long lists."""
        attributes = getattr(self.dataset, "__dict__", {}).values()
        arrays = [value for value in attributes if isinstance(value, Tensor | np.ndarray)]
        known: dict[int, Any] = {id(one): one for one in arrays if one.nbytes >= SHARED_FROM}
        known |= {id(one): list(one) for one in attributes if type(one) is list and len(one) > 1000}
        try:
            return copy.deepcopy(self.dataset, known)
        except Exception:  # as for an open file; the checks show whether it starts over by itself
            return self.dataset


@contextmanager
def _explain_errors(name: str) -> Iterator[None]:
    """Turn the errors of a stream that needs or starts worker processes into refusals."""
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
        if "daemonic processes" not in str(error):  # multiprocessing gives nothing but this text
            raise
        raise UsageError(
            f"The {name} stream starts processes, which a worker can't. Set data.num_workers=0."
        ) from error
