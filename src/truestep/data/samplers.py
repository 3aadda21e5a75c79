"""Which examples each update sees. All orders are pure functions of a seed and a position."""

import itertools
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from truestep.task import Batch
from truestep.utils.randomness import derive_seed, new_generator

BATCHES_AT_ONCE = 32  # whose ids are worked out together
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

    def set_epoch(self, seed: int, epoch: int) -> bool:
        """Take the examples to an epoch of a run, and return whether they depend on that."""
        return False

    def batch_ends(self, size: int) -> list[int] | None:
        """Return where evaluation's batches end, unless they can all have this size."""
        return None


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
    epoch: int | None = None  # that the examples are to be taken to


class Replaying(NamedTuple):
    """The progress of a stream on its way back to where the run stopped."""

    done: int  # examples
    total: int


class Origin(NamedTuple):
    """Where a run's batch size began to apply. That is its start, unless a fork changed it."""

    position: int = 0
    epoch: int = 0
    offset: int = 0  # the examples of that epoch that earlier batches took
    examples: int = 0  # all that earlier batches took


class EqualBatches:
    """Counts batches of one size, of which an epoch's last may be short."""

    size: Any  # of an epoch, in examples. A stream may have none, and is then one endless epoch.
    batch_size: int
    drop_last: bool
    origin = Origin()

    def _count(self, examples: int) -> int:
        return examples // self.batch_size if self.drop_last else -(-examples // self.batch_size)

    @property
    def batches_per_epoch(self) -> Any:
        return self.size and self._count(self.size)

    def epoch_at(self, position: int) -> int:
        """Return a batch's epoch. Before the origin, this takes all epochs as equally long."""
        first, epoch, offset, _ = self.origin
        if position < first:
            return epoch * position // first
        if not self.size:
            return 0
        following = first + self._count(self.size - offset)
        return epoch + 1 + (position - following) // self._count(self.size)

    def start_of(self, epoch: int) -> int:
        """Return the position of an epoch's first batch, counting none before the origin."""
        origin = self.origin
        if epoch <= origin.epoch or not self.size:
            return origin.position
        following = origin.position + self._count(self.size - origin.offset)
        return following + (epoch - origin.epoch - 1) * self.batches_per_epoch

    def origin_at(self, position: int) -> Origin:
        """Return where the run stands before a batch, which must not precede the origin."""
        origin, epoch = self.origin, self.epoch_at(position)
        offset = (position - self.start_of(epoch)) * self.batch_size
        examples = origin.examples + (position - origin.position) * self.batch_size
        if epoch == origin.epoch:
            offset += origin.offset
        elif not self.drop_last:
            examples = origin.examples - origin.offset + (epoch - origin.epoch) * self.size + offset
        return Origin(position, epoch, offset, examples)

    def examples_before(self, position: int) -> int:
        return self.origin_at(max(position, self.origin.position)).examples

    def follow(self, earlier_sizes: Sequence[Sequence[int]]) -> None:
        """Go on after batches of other sizes. Each is given with the position where it ended."""
        own = self.batch_size
        for size, end in earlier_sizes:
            self.batch_size = size
            self.origin = self.origin_at(end)
        self.batch_size = own


@dataclass
class IndexBatchSampler(EqualBatches):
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
    def epoch(self) -> int:
        return self.epoch_at(self.position)

    def __iter__(self) -> Iterator[GlobalBatch]:
        """Yield the batches from the next update on. Reading ahead doesn't move the position."""
        first_epoch = self.epoch
        first_batch = self.position - self.start_of(first_epoch)
        for epoch in itertools.count(first_epoch) if self.endless else [first_epoch]:
            for seed, ids in self._batches(epoch, first_batch):
                yield GlobalBatch(seed, ids, epoch=epoch if self.endless else None)
            first_batch = 0

    def _batches(self, epoch: int, first: int) -> Iterator[tuple[int, Tensor]]:
        """Yield the seed and the ids of an epoch's batches, from the `first` on."""
        order = self.order or (RandomSampler(self.size, self.seed) if self.shuffle else Sampler())
        offset = self.origin.offset if epoch == self.origin.epoch else 0
        seed, count = derive_seed("epoch", self.seed, epoch), self._count(self.size - offset)
        for block in range(first, count, BATCHES_AT_ONCE):
            stop = min(self.size, offset + min(count, block + BATCHES_AT_ONCE) * self.batch_size)
            ids = order.ids(epoch, offset + block * self.batch_size, stop).split(self.batch_size)
            for batch, own in enumerate(ids, start=block):
                variant = batch * order.variants // count
                yield derive_seed(seed, variant) if variant else seed, own

    def advance(self, stream_state: dict[str, Any] | None = None) -> None:
        self.position += 1

    def state_dict(self) -> dict[str, Any]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.position = state["position"]


class ListedBatches(NamedTuple):
    """All batches of one epoch. It can stand for a `BatchSource` whose epochs are alike."""

    ids: Tensor
    ends: list[int]  # of each batch among the ids

    @property
    def is_endless(self) -> bool:
        return False

    def batches(self, seed: int, epoch: int) -> "ListedBatches":
        return self

    def ends_of(self, seed: int, epoch: int) -> Sequence[int]:
        return self.ends


class BatchSource(Protocol):
    @property
    def is_endless(self) -> bool:
        """Return whether its epochs are only equal blocks of one that never ends."""

    def batches(self, seed: int, epoch: int) -> ListedBatches: ...

    def ends_of(self, seed: int, epoch: int) -> Sequence[int]:
        """Return where an epoch's batches end among its ids, without drawing it again."""


@dataclass(kw_only=True)
class ListedBatchSampler(IndexBatchSampler):
    """Batches that a source lists epoch by epoch. Their sizes and their number may vary."""

    source: BatchSource
    marks_repeats: bool = False  # an example that comes again gets `size` added to its id
    _starts: list[int] = field(default_factory=lambda: [0], init=False, repr=False)

    @property
    def batches_per_epoch(self) -> int:
        return self.start_of(1)

    def epoch_at(self, position: int) -> int:
        while self._starts[-1] < position:
            self.start_of(len(self._starts))
        return bisect_right(self._starts, position) - 1

    def start_of(self, epoch: int) -> int:
        for earlier in range(len(self._starts) - 1, epoch):
            self._starts.append(self._starts[-1] + len(self.source.ends_of(self.seed, earlier)))
        return self._starts[epoch]

    def examples_before(self, position: int) -> int:
        examples, epoch = 0, 0
        while position > len(ends := self.source.ends_of(self.seed, epoch)):
            examples, position, epoch = examples + ends[-1], position - len(ends), epoch + 1
        return int(examples + (ends[position - 1] if position else 0))

    def _batches(self, epoch: int, first: int) -> Iterator[tuple[int, Tensor]]:
        ids, ends = self.source.batches(self.seed, epoch)
        if self.marks_repeats:
            ids = ids + self.size * _earlier_occurrences(ids)
        seed = derive_seed("epoch", self.seed, epoch)
        for start, stop in itertools.islice(itertools.pairwise([0, *ends]), first, None):
            yield seed, ids[start:stop]


class EndlessBatchSampler(ListedBatchSampler):
    """One epoch that never ends, which its source lists block by block."""

    @property
    def batches_per_epoch(self) -> Any:
        return None

    def epoch_at(self, position: int) -> int:
        return 0

    def start_of(self, epoch: int) -> int:
        return 0

    def __iter__(self) -> Iterator[GlobalBatch]:
        first_block, first = divmod(self.position, len(self.source.ends_of(self.seed, 0)))
        for block in itertools.count(first_block):
            yield from (GlobalBatch(*batch, epoch=0) for batch in self._batches(block, first))
            first = 0


def _earlier_occurrences(ids: Tensor) -> Tensor:
    """Count, for each id, how often it has come before."""
    ordered, places = ids.sort(stable=True)
    counts = torch.arange(len(ids)) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(ids).scatter_(0, places, counts)
