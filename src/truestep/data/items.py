"""Reading a user's items as if all global generators were seeded anew for each of them.

Seeding takes longer than reading an item from memory. So only the generators that the dataset has
been seen to use are seeded. The others are watched, and a batch that uses one is read again.
"""

import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Subset

from truestep.errors import add_note, listed
from truestep.state.reachable import Reachable
from truestep.utils import randomness
from truestep.utils.global_generators import GLOBAL_GENERATORS
from truestep.utils.randomness import Fork
from truestep.utils.stalls import waiting_for
from truestep.utils.tensors import bytes_of, tensors_in

SAMPLE_SIZE = 16
STATE_READERS = {"getstate", "get_state", "get_rng_state", "fork_rng", "initial_seed"}


@dataclass
class ItemReader:
    """How a dataset's items are read. By default all generators are seeded for each."""

    seeded: set[str] = field(default_factory=lambda: set(GLOBAL_GENERATORS))
    uses_getitems: bool = True
    reads_batches: bool = False  # in one call of `__getitems__`, as long as no item draws

    @classmethod
    def for_dataset(cls, dataset: Any, *, uses_getitems: bool = True) -> "ItemReader":
        """Return the quickest reader that gives a sample of the items as the default one does.

        An item may depend on a seed without drawing, or on the items that are read with it.
        """
        plain, found = cls(uses_getitems=uses_getitems), Reachable({"dataset": dataset})
        # A trial would move a private generator. Code that reads a state leaves no trace of it.
        if found.private_generators() or found.names & STATE_READERS:
            return plain
        with suppress(Exception):  # which will show when its item is due
            expected, drawn = plain._survey(dataset)
            for reads_batches in dict.fromkeys([plain._may_read_batches(dataset), False]):
                quick = cls(set(drawn), uses_getitems, reads_batches and not drawn)
                if quick.digest_of_sample(dataset) == expected:
                    return quick
        return plain

    def _survey(self, dataset: Any) -> tuple[int, set[str]]:
        """Digest the sample, and name what it draws from. A cache would hide that afterwards."""
        items, drawn = [], set[str]()
        for row in evenly_spaced(len(dataset), SAMPLE_SIZE).tolist():
            with randomness.forked(seed=randomness.derive_seed("example", 0, row)), Fork() as fork:
                with waiting_for(f"item {row} of the dataset"):
                    items.append(self._item_reader(dataset)(row))
                drawn |= set(filter(fork.has_used, GLOBAL_GENERATORS))
        return checksum_of(items), drawn

    def _may_read_batches(self, dataset: Any) -> bool:
        """A Hugging Face transform sees its whole batch, and a sample may not show that it does."""
        inner = dataset
        while isinstance(inner, Subset):
            inner = inner.dataset
        has_getitems = self.uses_getitems and bool(getattr(dataset, "__getitems__", None))
        return has_getitems and _table_format(inner) != "custom"

    def read(
        self, dataset: Any, rows: list[int], seed: int, numbers: list[int], fork: Fork
    ) -> list[Any]:
        """Return the items of these rows, whose seeds follow from `seed` and from their numbers.

        Call this first in a `fork` without a seed, which shows what they draw from.
        """
        while True:
            items = self._read_batch(dataset, rows) if self.reads_batches else None
            items = items or self._read_each(dataset, rows, seed, numbers)
            watched = GLOBAL_GENERATORS.keys() - self.seeded
            if not (drawn := set(filter(fork.has_used, watched))):
                return items
            self.seeded |= drawn
            self.reads_batches = False

    def digest_of_sample(self, dataset: Any) -> int | None:
        """Digest a few items. Return None on an error, which will show when its item is due."""
        rows = evenly_spaced(len(dataset), SAMPLE_SIZE).tolist()
        with suppress(Exception), Fork() as fork:
            return checksum_of(self.read(dataset, rows, 0, rows, fork))
        return None

    def seed_the_others(self, seed: int, last_number: int) -> None:
        """Leave all generators as the last item would, since collating may draw from any."""
        (own_seed,) = randomness.derive_seeds("example", seed, [last_number])
        for name in GLOBAL_GENERATORS.keys() - self.seeded:
            GLOBAL_GENERATORS[name].seed(own_seed)

    def read_stacked(self, dataset: Any, rows: list[int]) -> dict[str, Any] | None:
        """Return a Hugging Face table's columns, which collating its items would give again."""
        if not (self.reads_batches and _table_format(dataset) == "torch"):
            return None
        with (
            waiting_for(lambda: f"the items {listed(rows, 3)} of the dataset"),
            suppress(Exception),
        ):
            columns = dict(dataset[rows])
            if all(torch.is_tensor(one) or isinstance(one[0], str) for one in columns.values()):
                return columns
        return None

    def _read_batch(self, dataset: Any, rows: list[int]) -> list[Any] | None:
        """Return None if it fails. Reading the items one by one then shows on which."""
        with (
            waiting_for(lambda: f"the items {listed(rows, 3)} of the dataset"),
            suppress(Exception),
        ):
            items = dataset.__getitems__(list(rows))
            if isinstance(items, list) and len(items) == len(rows):
                return items
        return None

    def _read_each(self, dataset: Any, rows: list[int], seed: int, numbers: list[int]) -> list[Any]:
        items: list[Any] = []
        item_at, seeders = (
            self._item_reader(dataset),
            [GLOBAL_GENERATORS[name].seed for name in self.seeded],
        )
        seeds = randomness.derive_seeds("example", seed, numbers) if seeders else numbers

        def place() -> str:
            return f"item {rows[min(len(items), len(rows) - 1)]} of the dataset"

        try:
            with waiting_for(place):
                for row, own_seed in zip(rows, seeds, strict=True):
                    for seed_one in seeders:
                        seed_one(own_seed)
                    items.append(item_at(row))
        except StopIteration as error:  # which a loader would take for the end of the data
            raise RuntimeError(f"StopIteration was raised in {place()}") from error
        except Exception as error:  # its traceback would not say which item
            add_note(error, place())
            raise
        return items

    def _item_reader(self, dataset: Any) -> Callable[[int], Any]:
        """Return what reads one item. Like a DataLoader, this prefers `__getitems__`."""

        def by_getitems(row: int) -> Any:
            items = dataset.__getitems__([row])
            return items[0] if isinstance(items, list) and len(items) == 1 else dataset[row]

        has_getitems = self.uses_getitems and getattr(dataset, "__getitems__", None)
        return by_getitems if has_getitems else dataset.__getitem__


def _table_format(dataset: Any) -> str | None:
    """Return the format of a Hugging Face table, or None for any other dataset."""
    is_table = type(dataset).__module__ == "datasets.arrow_dataset"
    return dataset.format["type"] if is_table else None


def evenly_spaced(size: int, count: int) -> Tensor:
    """Return evenly spaced ids. Fingerprints rely on float32 here, which may round past the end."""
    return torch.linspace(0, size - 1, count).long().clamp(max=size - 1).unique()


def checksum_of(item: Any, checksum: int = 0) -> int:
    """Continue a CRC-32 over the content of an item, however that is nested."""
    if isinstance(item, Mapping):
        item = list(item.values())
    if isinstance(item, list | tuple) and not set(map(type, item)) <= {int, float}:
        for part in item:
            checksum = checksum_of(part, checksum)
        return checksum
    if isinstance(item, bytes):
        return zlib.crc32(item, checksum)
    if isinstance(item, Image.Image) or (isinstance(item, np.ndarray) and item.dtype != object):
        return zlib.crc32(item.tobytes(), checksum)
    if isinstance(item, int | float | str | np.generic | list | tuple):
        return zlib.crc32(repr(item).encode(), checksum)
    for tensor in tensors_in(item):
        checksum = zlib.crc32(bytes_of(tensor).data, checksum)
    return checksum
