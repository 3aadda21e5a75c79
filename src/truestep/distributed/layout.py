"""How ranks, virtual ranks and micro-batches divide a global batch."""

import itertools
import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple


class MicroBatchSlice(NamedTuple):
    """Where a micro-batch lies in the global batch. If it is empty, a dummy batch runs instead."""

    rows: slice  # of the global batch
    part: int | None = None  # the virtual rank, of which a dummy batch has none


@dataclass
class Layout:
    """How ranks and micro-batches divide a global batch."""

    rank: int = 0
    world_size: int = 1
    micro_batch_size: int | None = None
    virtual_ranks: int | None = None

    def slices(self, size: int) -> list[MicroBatchSlice]:
        """Return this rank's slices. All ranks get equally many, so that collectives pair up."""
        if self.virtual_ranks:
            layout = self.virtual_ranks, self.world_size, self.micro_batch_size
            own, of_main = _by_parts(size, self.rank, *layout), _by_parts(size, 0, *layout)
            return [*own, *[MicroBatchSlice(slice(0, 0))] * (len(of_main) - len(own))]
        each = _micro_batches_for(math.ceil(size / self.world_size), self.micro_batch_size)
        if (count := self.world_size * each) == 1:  # the usual case, on every update's path
            return [MicroBatchSlice(slice(0, size))]
        return list(map(MicroBatchSlice, _cut(0, size, count)[self.rank :: self.world_size]))


@lru_cache(maxsize=64)
def _by_parts(
    size: int, rank: int, parts: int, world_size: int, micro_batch_size: int | None
) -> tuple[MicroBatchSlice, ...]:
    """Return a rank's slices under virtual ranks, which fix the parts."""
    own, block = [], block_size(parts, world_size)
    for part, rows in enumerate(_cut(0, size, parts)):
        if part // block % world_size == rank and rows.stop > rows.start:
            count = _micro_batches_for(rows.stop - rows.start, micro_batch_size)
            own += [MicroBatchSlice(one, part) for one in _cut(rows.start, rows.stop, count)]
    return tuple(own)


def _micro_batches_for(examples: int, micro_batch_size: int | None) -> int:
    return math.ceil(examples / (micro_batch_size or examples))


def _cut(start: int, stop: int, count: int) -> list[slice]:
    """Cut a range into `count` slices, with the longer ones first, as `torch.tensor_split` does."""
    length, longer_ones = divmod(stop - start, count)
    starts = [start + index * length + min(index, longer_ones) for index in range(count + 1)]
    return list(itertools.starmap(slice, itertools.pairwise(starts)))


def block_size(parts: int, world_size: int) -> int:
    """Return how many neighbouring parts a rank gets at a time. A power of two is a subtree."""
    share = parts // world_size
    return share & -share
