"""A user's DataLoader as a split: the batches that its sampler gives, epoch by epoch."""

import reprlib
from collections.abc import Iterator, Sequence, Sized
from contextlib import suppress
from itertools import accumulate, islice
from operator import index
from typing import Any, cast

import numpy as np
import torch
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, default_collate

from truestep.data.dataset_examples import Batching, Collate
from truestep.data.epochs import Epochs, has_set_epoch, parts_of
from truestep.data.samplers import ListedBatches
from truestep.data.source import digest
from truestep.errors import UsageError
from truestep.state.generators import is_unseeded
from truestep.utils.console import counted
from truestep.utils.stalls import waiting_for

# Their epochs are equally long. Without a generator of their own, they carry nothing over.
PLAIN_SAMPLERS = (
    torch_data.BatchSampler,
    torch_data.RandomSampler,
    torch_data.SequentialSampler,
    torch_data.SubsetRandomSampler,
    torch_data.WeightedRandomSampler,
)
# A sampler is endless if it states more batches than these. So is one that gives twice the batches
# that it states, and more draws than both of the others allow.
MOST_BATCHES, MOST_DRAWS, MOST_LAPS = 10**7, 10**6, 16
BLOCK = 1024  # batches of an endless sampler, which stand in for an epoch
USE_SEEDS = (
    "Give it a seeded generator, or let it draw from torch's, NumPy's or Python's global one."
)


class OneItem:
    """Collates for a DataLoader with `batch_size=None`, whose items are ready batches."""

    def __init__(self, convert: Any) -> None:
        self.convert = convert

    def __call__(self, items: list[Any]) -> Any:
        return self.convert(items[0])


def collate_of(loader: DataLoader[Any]) -> Collate | None:
    """Return a loader's collate function, or None for PyTorch's default."""
    if loader.batch_sampler is None:
        return OneItem(loader.collate_fn)
    return None if loader.collate_fn is default_collate else loader.collate_fn


def stated_batch_size(loader: DataLoader[Any]) -> int | None:
    if loader.batch_sampler is None:
        return 1
    is_plain = type(loader.batch_sampler) is torch_data.BatchSampler
    return loader.batch_sampler.batch_size if is_plain else None  # type: ignore[attr-defined]


def samplers_in(loader: DataLoader[Any]) -> list[Any]:
    """Return a loader's outermost sampler, and then those that it wraps."""

    def is_sampler(value: Any) -> bool:
        is_order = has_set_epoch(value) and not hasattr(value, "__getitem__")
        return is_order or isinstance(value, torch_data.Sampler)

    samplers = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    for outer in samplers:
        for inner in [getattr(outer, "sampler", None), *parts_of(outer, is_sampler)]:
            if inner is not None and all(inner is not one for one in samplers):
                samplers.append(inner)
    return samplers


class UserLoader:
    """Draws a DataLoader's batches of ids, without reading its dataset."""

    def __init__(self, loader: DataLoader[Any], split: str, of_datasets: list[Epochs]) -> None:
        self._loader, self._split, self._of_datasets = loader, split, of_datasets
        self.samplers = samplers_in(loader)
        for sampler in filter(_is_distributed, self.samplers):
            raise UsageError(
                f"The {split} DataLoader has a {type(sampler).__name__} for each rank, but its "
                "batch is the global batch, which truestep shares out. In place of a "
                "DistributedSampler, give shuffle=True and the batch size of all ranks together. "
                "A sampler class of your own can take num_replicas=1 and rank=0."
            )
        self.is_endless = False
        self.rows: np.ndarray | None = None  # of the dataset, if the split has only these
        self.batching = Batching(stated_batch_size(loader) or 1, drop_last=loader.drop_last)
        self.epochs: Epochs | None = None  # None for a stream
        if not isinstance(loader.dataset, IterableDataset):
            self._draw_first_epoch()

    def _draw_first_epoch(self) -> None:
        self._size = len(cast(Sized, self._loader.dataset))
        owner = self.samplers[0], self._loader.generator
        self._is_plain = all(type(sampler) in PLAIN_SAMPLERS for sampler in self.samplers)
        if self._of_datasets and type(self.samplers[-1]) is torch_data.SubsetRandomSampler:
            self._is_plain = False  # a dataset's set_epoch may change the indices
        trial = Epochs(owner, self._never_ends, bool)
        trial.rewind()
        self.is_endless = bool(trial.first)
        if self.is_endless and self._split != "train":
            raise self._mistake("doesn't end. Let it give each example once")
        self.epochs = Epochs(owner, self._draw, _digest)
        if not self.epochs.repeats():
            raise UsageError(
                f"The {self._split} DataLoader's sampler gives another order each time, through an "
                f"unseeded generator or the clock, or it can be read only once. {USE_SEEDS}"
            )
        first = self.epochs.go_to(0, 0)
        self._ends, self._first_ends = dict[tuple[int, int], Any](), first.ends
        size = stated_batch_size(self._loader) or int(np.diff(first.ends, prepend=0).max())
        self.batching = Batching(size, self._loader.num_workers)
        ids, chosen = first.ids.numpy(), self.samplers[-1]
        if self._split != "train":
            self.batching = self.batching._replace(ends=first.ends)
            is_whole = np.array_equal(np.sort(ids), np.arange(self._size))
            self.rows = None if is_whole and stated_batch_size(self._loader) else ids
            self.epochs.leave()
        elif self._is_plain and type(chosen) is torch_data.SubsetRandomSampler:
            self.rows = np.unique(self._checked(list(chosen.indices)).numpy())

    def _start(self, seed: int, epoch: int) -> Iterator[list[Any]]:
        """Begin an epoch as a plain loop does, and return its batches."""
        loader = self._loader
        for of_dataset in self._of_datasets:  # the sampler may look at the dataset
            of_dataset.go_to(seed, epoch)
        for sampler in self.samplers:
            if callable(getattr(sampler, "set_epoch", None)):
                sampler.set_epoch(epoch)
        batches = iter(self.samplers[0])
        # A DataLoader draws its workers' seed next, which a plain loop's order follows from.
        if not (loader.persistent_workers and epoch):
            torch.empty((), dtype=torch.int64, device="cpu").random_(generator=loader.generator)
        return ([one] if loader.batch_sampler is None else _as_list(one) for one in batches)

    def _never_ends(self, seed: int, epoch: int) -> bool:
        stated, draws = 0, 0
        with suppress(TypeError, NotImplementedError):
            stated = self.samplers[0].__len__() if isinstance(self.samplers[0], Sized) else 0
        if stated > MOST_BATCHES or self._is_plain:
            return stated > MOST_BATCHES
        most_draws = max(MOST_DRAWS, MOST_LAPS * self._size)
        for count, batch in enumerate(self._start(seed, epoch)):
            if (draws := draws + len(batch)) > most_draws and count > 2 * stated:
                return True
        return False

    def _draw(self, seed: int, epoch: int) -> ListedBatches:
        """Return an epoch's batches or, of an endless sampler, the block of this number."""
        if not (self.is_endless and epoch):
            self._batches = self._start(seed, epoch)
        ids: list[Any] = []
        sizes: list[int] = []
        with waiting_for(lambda: f"the {self._split} sampler, after {len(sizes):,} batches"):
            for batch in islice(filter(None, self._batches), BLOCK if self.is_endless else None):
                ids += batch
                sizes.append(len(batch))
        if self.is_endless and len(sizes) < BLOCK:
            raise self._mistake("seemed endless, but has ended. Give it a __len__")
        if not sizes:
            raise self._mistake(f"gives no batch in epoch {epoch}")
        return ListedBatches(self._checked(ids), list(accumulate(sizes)))

    def _checked(self, ids: list[Any]) -> torch.Tensor:
        size = self._size
        try:
            numbers = torch.from_numpy(np.fromiter(map(index, ids), np.int64, len(ids)))
        except TypeError:
            raise self._mistake(
                f"gives {reprlib.repr(ids[0])} for an example, not its number. If those are lists "
                "of numbers, give the sampler as batch_sampler"
            ) from None
        if (outside := numbers[(numbers < -size) | (numbers >= size)]).numel():
            raise self._mistake(f"gives the item {int(outside[0]):,} of a dataset of {size:,}")
        return numbers % size

    def _mistake(self, problem: str) -> UsageError:
        return UsageError(f"The {self._split} DataLoader's sampler {problem}.")

    def notes(self) -> Iterator[str]:
        """Say what the loader gives, and what of it doesn't apply."""
        loader, name = self._loader, f"the {self._split} DataLoader"
        if loader.worker_init_fn:
            yield f"{name}'s worker_init_fn is not called; truestep seeds each example itself"
        if self.epochs is None:
            return
        if self._split == "train":
            kind = type(self.samplers[-1]).__name__
            count = f"{counted(len(self._first_ends), 'update')} in its first epoch"
            yield f"{name} gives {'updates without end' if self.is_endless else count}, by a {kind}"
            if not all(map(is_unseeded, self.epochs.generators.values())):
                yield f"{name} draws from a generator of its own, which seed doesn't move"
        elif self.rows is not None:
            scored, size = len(np.unique(self.rows)), self._size
            yield f"{name} gives {scored:,} of its dataset's {size:,} examples, always the same"

    def batches(self, seed: int, epoch: int) -> ListedBatches:
        """Return an epoch's batches, as positions in the split."""
        assert self.epochs is not None
        is_direct = self._is_plain and not (self.epochs.generators or self.is_endless)
        ids, ends = (self.epochs.enter if is_direct else self.epochs.go_to)(seed, epoch)
        if self.rows is not None:
            ids = torch.searchsorted(torch.from_numpy(self.rows), ids)
        return ListedBatches(ids, ends)

    def ends_of(self, seed: int, epoch: int) -> Sequence[int]:
        """Return where an epoch's batches end. A sampler's `len` is often only an estimate."""
        if self._is_plain or self.is_endless:
            return self._first_ends
        if (seed, epoch) not in self._ends:
            self._ends[seed, epoch] = np.array(self.batches(seed, epoch).ends)
        return self._ends[seed, epoch]


def _is_distributed(sampler: Any) -> bool:
    has_replicas = getattr(sampler, "num_replicas", 1) not in (1, None)
    return has_replicas or type(sampler) is DistributedSampler


def _as_list(batch: Any) -> list[Any]:
    return batch.tolist() if isinstance(batch, torch.Tensor | np.ndarray) else list(batch)


def _digest(batches: ListedBatches) -> str:
    return digest([batches.ids.numpy(), np.array(batches.ends)])
