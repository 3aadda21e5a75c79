"""Which examples each update sees, and how ranks and micro-batches share them."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from truestep.contracts import Examples
from truestep.engine.orders import Order, Shuffled
from truestep.randomness import derive_seed


class GlobalBatch(NamedTuple):
    """The examples of one update."""

    seed: int  # of this epoch, for augmentation
    ids: Tensor
    examples: Examples | None = None  # from a stream, whose examples can't be fetched by number
    bookmark: dict[str, Any] | None = None  # where that stream stands afterwards


class Replaying(NamedTuple):
    """A stream is on its way back to where the run stopped."""

    done: int  # examples
    total: int


class Batches(Protocol):
    """The global batches of a run."""

    batch_size: int
    seed: int

    @property
    def size(self) -> int | None:
        """The examples of an epoch, if that is known."""

    @property
    def is_sequential(self) -> bool:
        """Whether going through it is the reading itself, which only one process can do."""

    @property
    def batches_per_epoch(self) -> int | None: ...

    @property
    def epoch(self) -> int: ...

    def __iter__(self) -> Iterator[GlobalBatch | Replaying]:
        """From the next update's on. Reading ahead changes nothing."""

    def advance(self, bookmark: dict[str, Any] | None) -> None:
        """The next batch, which had this bookmark, has become an update."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def count_batches(size: int, batch_size: int, drop_last: bool) -> int:
    return size // batch_size if drop_last else -(-size // batch_size)


@dataclass
class BatchStream:
    """Batches that are a pure function of the seed and one integer, the position."""

    is_sequential = False

    size: int
    batch_size: int
    seed: int = 0
    shuffle: bool = False
    drop_last: bool = False
    endless: bool = True
    position: int = 0
    order: Order | None = None  # in place of what `shuffle` says

    @property
    def batches_per_epoch(self) -> int:
        return count_batches(self.size, self.batch_size, self.drop_last)

    @property
    def epoch(self) -> int:
        return self.position // self.batches_per_epoch

    def __iter__(self) -> Iterator[GlobalBatch]:
        order = self.order or (Shuffled(self.size, self.seed) if self.shuffle else Order())
        first_epoch, first_batch = divmod(self.position, self.batches_per_epoch)
        for epoch in itertools.count(first_epoch) if self.endless else [first_epoch]:
            seed = derive_seed("epoch", self.seed, epoch)
            for batch in range(first_batch, self.batches_per_epoch):
                start, variant = (
                    batch * self.batch_size,
                    batch * order.variants // self.batches_per_epoch,
                )
                ids = order.ids(epoch, start, min(self.size, start + self.batch_size))
                yield GlobalBatch(derive_seed(seed, variant) if variant else seed, ids)
            first_batch = 0

    def advance(self, bookmark: dict[str, Any] | None = None) -> None:
        self.position += 1

    def state_dict(self) -> dict[str, Any]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.position = state["position"]


class Pass(NamedTuple):
    """The examples of one forward pass. If there are none, a filler takes their place."""

    rows: slice  # of the global batch
    part: int | None = None  # the virtual rank


@dataclass
class Layout:
    """This rank's slices of a global batch."""

    rank: int = 0
    world_size: int = 1
    micro_batch_size: int | None = None
    virtual_ranks: int | None = None

    def passes(self, size: int) -> list[Pass]:
        """Equally many on every rank, so that collectives pair up. Some may be empty."""
        if self.virtual_ranks:
            own = self._by_parts(size, self.virtual_ranks, self.rank)
            most = len(self._by_parts(size, self.virtual_ranks, 0))
            return own + [Pass(slice(0, 0), self.rank)] * (most - len(own))
        count = self.world_size * self._passes_for(math.ceil(size / self.world_size))
        return [Pass(rows) for rows in _cut(0, size, count)[self.rank :: self.world_size]]

    def _by_parts(self, size: int, parts: int, rank: int) -> list[Pass]:
        own = list(enumerate(_cut(0, size, parts)))[rank :: self.world_size]
        return [
            Pass(rows, part)
            for part, whole in own
            if whole.stop > whole.start
            for rows in _cut(whole.start, whole.stop, self._passes_for(whole.stop - whole.start))
        ]

    def _passes_for(self, examples: int) -> int:
        return math.ceil(examples / (self.micro_batch_size or examples))


def _cut(start: int, stop: int, count: int) -> list[slice]:
    """As `torch.tensor_split` does: the longer ones come first."""
    length, longer_ones = divmod(stop - start, count)
    starts = [start + index * length + min(index, longer_ones) for index in range(count + 1)]
    return list(itertools.starmap(slice, itertools.pairwise(starts)))
