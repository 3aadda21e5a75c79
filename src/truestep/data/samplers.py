"""Which examples each update sees. All orders are pure functions of a seed and a position."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from truestep.task import Batch
from truestep.utils.randomness import derive_seed, new_generator

ROUNDS = 6  # of the Feistel network


class Examples(Protocol):
    """One split of the data. `fetch` is a pure function of its arguments."""

    @property
    def in_memory(self) -> bool:
        """Return whether fetching is cheap enough to do without loader workers."""

    def __len__(self) -> int: ...

    def fetch(self, ids: Tensor, seed: int) -> Batch:
        """Return a batch. Augmentation draws only from `seed`, which stands for run and epoch."""

    def near(self, device: torch.device) -> "Examples":
        """Return these examples, moved to `device` if they are tensors that fit there."""
        return self


class Permutation:
    """A random permutation of any size in constant memory: a Feistel network with cycle walking."""

    def __init__(self, size: int, *seed_parts: int | str) -> None:
        self._size = size
        self._half = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
        self._keys = [np.uint64(derive_seed(*seed_parts, round_)) for round_ in range(ROUNDS)]

    def __getitem__(self, positions: np.ndarray) -> np.ndarray:
        values = self._feistel_rounds(positions.astype(np.uint64))
        while (outside := values >= self._size).any():
            values[outside] = self._feistel_rounds(values[outside])
        return values.astype(np.int64)

    def _feistel_rounds(self, values: np.ndarray) -> np.ndarray:
        mask = (np.uint64(1) << self._half) - np.uint64(1)
        left, right = values >> self._half, values & mask
        for key in self._keys:
            mixed = (right ^ key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
        return (left << self._half) | right


class Sampler:
    """The order in which an epoch visits the examples. This base class keeps their own order."""

    variants = 1  # how many different augmentations an example may get within one epoch

    def ids(self, epoch: int, start: int, stop: int) -> Tensor:
        """Return the examples at the positions from `start` to `stop` of an epoch."""
        return torch.arange(start, stop)


@dataclass
class RandomSampler(Sampler):
    """Shuffles a whole epoch at once, and caches the latest one's order."""

    size: int
    seed: int
    _last: tuple[int, Tensor] | None = field(default=None, init=False, repr=False)

    def ids(self, epoch: int, start: int, stop: int) -> Tensor:
        if self._last is None or self._last[0] != epoch:
            self._last = epoch, self._of_epoch(epoch)
        return self._last[1][start:stop]

    def _of_epoch(self, epoch: int) -> Tensor:
        return torch.randperm(self.size, generator=new_generator("order", self.seed, epoch))


@dataclass
class LazyRandomSampler(Sampler):
    """Shuffles without an array of the order, for very large datasets."""

    size: int
    seed: int

    def ids(self, epoch: int, start: int, stop: int) -> Tensor:
        permutation = Permutation(self.size, "order", self.seed, epoch)
        return torch.from_numpy(permutation[np.arange(start, stop)])


@dataclass
class BalancedSampler(RandomSampler):
    """Draws from the classes in turn. A class repeats an example only after it has given all."""

    variants = 32  # or a rare example would come many times in one form

    members: Sequence[Tensor]  # the examples of each class

    def _of_epoch(self, epoch: int) -> Tensor:
        generator = new_generator("balanced", self.seed, epoch)
        turns = math.ceil(self.size / len(self.members))
        columns = []
        for own in self.members:
            draws = torch.rand(math.ceil(turns / len(own)), len(own), generator=generator)
            columns.append(own[draws.argsort(dim=1, stable=True).flatten()[:turns]])
        draws = torch.rand(turns, len(columns), generator=generator)
        within_turn = draws.argsort(dim=1, stable=True)
        return torch.stack(columns, 1).gather(1, within_turn).flatten()[: self.size]


@dataclass
class MixtureSampler(Sampler):
    """Draws in exact proportions from several sources, whose ids are concatenated.

    Each source goes through its own examples at its own pace, in a new order each time round.
    """

    sizes: Sequence[int]
    weights: Sequence[float]
    shuffles: bool
    seed: int

    def ids(self, epoch: int, start: int, stop: int) -> Tensor:
        draws = epoch * sum(self.sizes) + np.arange(start, stop)
        ids, open_places = np.empty_like(draws), np.arange(len(draws))
        for source, weight in enumerate(self.weights):
            if not weight:
                continue
            # It takes its share of the draws, evenly spaced, and leaves the rest to the later ones.
            share = Fraction(weight / sum(self.weights[source:])).limit_denominator(10**6)
            taken = draws * share.numerator // share.denominator
            is_own = (draws + 1) * share.numerator // share.denominator > taken
            ids[open_places[is_own]] = self._of_source(source, taken[is_own])
            draws, open_places = (draws - taken)[~is_own], open_places[~is_own]
        return torch.from_numpy(ids)

    def _of_source(self, source: int, counts: np.ndarray) -> np.ndarray:
        """Return the ids that a source gives at these numbers of its own draws."""
        laps, positions = np.divmod(counts, self.sizes[source])
        for lap in np.unique(laps).tolist() if self.shuffles else ():
            permutation = Permutation(self.sizes[source], "mixture", self.seed, source, lap)
            positions[laps == lap] = permutation[positions[laps == lap]]
        return sum(self.sizes[:source]) + positions


class GlobalBatch(NamedTuple):
    """The examples of one update."""

    seed: int  # of this epoch, for augmentation
    ids: Tensor
    examples: Examples | None = None  # from a stream, whose examples can't be fetched by number
    stream_state: dict[str, Any] | None = None  # where that stream stands afterwards


class Replaying(NamedTuple):
    """The progress of a stream on its way back to where the run stopped."""

    done: int  # examples
    total: int


def count_batches(size: int, batch_size: int, drop_last: bool) -> int:
    return size // batch_size if drop_last else -(-size // batch_size)


@dataclass
class IndexBatchSampler:
    """Batches of ids that are a pure function of the seed and one integer, the position."""

    is_sequential = False  # for a stream, iterating reads the data, which one process must do

    size: int
    batch_size: int
    seed: int = 0
    shuffle: bool = False
    drop_last: bool = False
    endless: bool = True
    position: int = 0
    order: Sampler | None = None  # overrides `shuffle`

    @property
    def batches_per_epoch(self) -> int:
        return count_batches(self.size, self.batch_size, self.drop_last)

    @property
    def epoch(self) -> int:
        return self.position // self.batches_per_epoch

    def __iter__(self) -> Iterator[GlobalBatch]:
        """Yield the batches from the next update on. Reading ahead doesn't move the position."""
        order = self.order or (RandomSampler(self.size, self.seed) if self.shuffle else Sampler())
        first_epoch, first_batch = divmod(self.position, self.batches_per_epoch)
        for epoch in itertools.count(first_epoch) if self.endless else [first_epoch]:
            seed = derive_seed("epoch", self.seed, epoch)
            for batch in range(first_batch, self.batches_per_epoch):
                start = batch * self.batch_size
                variant = batch * order.variants // self.batches_per_epoch
                ids = order.ids(epoch, start, min(self.size, start + self.batch_size))
                yield GlobalBatch(derive_seed(seed, variant) if variant else seed, ids)
            first_batch = 0

    def advance(self, stream_state: dict[str, Any] | None = None) -> None:
        self.position += 1

    def state_dict(self) -> dict[str, Any]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.position = state["position"]
