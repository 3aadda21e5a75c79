"""Which examples each update sees, and how ranks and micro-batches share them."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truestep.randomness import derive_seed, new_generator


class GlobalBatch(NamedTuple):
    """The examples of one update."""

    seed: int  # of this epoch, for augmentation
    ids: Tensor


@dataclass
class BatchStream:
    """The global batches of a run: a pure function of the seed and one integer, the position."""

    size: int
    batch_size: int
    seed: int = 0
    shuffle: bool = False
    drop_last: bool = False
    endless: bool = True
    position: int = 0

    @property
    def batches_per_epoch(self) -> int:
        if self.drop_last:
            return self.size // self.batch_size
        return math.ceil(self.size / self.batch_size)

    @property
    def epoch(self) -> int:
        return self.position // self.batches_per_epoch

    def __iter__(self) -> Iterator[GlobalBatch]:
        """The batches from the position on. Reading ahead doesn't move the position."""
        first_epoch, first_batch = divmod(self.position, self.batches_per_epoch)
        for epoch in itertools.count(first_epoch) if self.endless else [first_epoch]:
            order, seed = self._order(epoch), derive_seed("epoch", self.seed, epoch)
            for batch in range(first_batch, self.batches_per_epoch):
                yield GlobalBatch(
                    seed, order[batch * self.batch_size : (batch + 1) * self.batch_size]
                )
            first_batch = 0

    def _order(self, epoch: int) -> Tensor:
        if not self.shuffle:
            return torch.arange(self.size)
        return torch.randperm(self.size, generator=new_generator("order", self.seed, epoch))

    def state_dict(self) -> dict[str, Any]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.position = state["position"]


@dataclass
class Layout:
    """This rank's slices of a global batch."""

    rank: int = 0
    world_size: int = 1
    micro_batch_size: int | None = None

    def slices(self, size: int) -> list[slice]:
        """Equally many on every rank, so that collectives pair up. Some may be empty."""
        per_rank = math.ceil(size / self.world_size)
        count = self.world_size * math.ceil(per_rank / (self.micro_batch_size or per_rank))
        length, longer_ones = divmod(size, count)
        starts = [index * length + min(index, longer_ones) for index in range(count + 1)]
        return [slice(*starts[i : i + 2]) for i in range(self.rank, count, self.world_size)]
