"""The processes of one run, and the few things that they tell each other."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from truestep.randomness import CPU

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process among the others. With one process, every method is a no-op."""

    device: torch.device = CPU
    rank: int = 0
    world_size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, values: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.all_reduce(values)
        return values

    def any(self, *flags: bool) -> tuple[bool, ...]:
        """Per flag, whether any rank set it. Flags travel between CPUs, so no GPU is waited for."""
        if self.world_size == 1:
            return flags
        return tuple(map(bool, self.sum(torch.tensor(flags, dtype=torch.int32)).tolist()))

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank. Tensors in it must be on the CPU."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value)
        return values

    def from_main(self, value: T) -> T:
        box = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(box, src=0)
        return box[0]
