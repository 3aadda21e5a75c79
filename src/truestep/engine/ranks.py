"""The processes of one run, and the few things that they tell each other."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from truestep.environment import is_launched
from truestep.errors import UsageError
from truestep.options import Free, Option, Positive
from truestep.randomness import CPU

T = TypeVar("T")


class DistributedConfig(Option):
    name: Free[str]
    timeout_minutes: Free[Positive] = 30.0
    sync_batch_norm: Free[bool] = True

    def mode(self, ranks: int) -> str:
        if self.name != "auto":
            return self.name
        return "ddp" if ranks > 1 else "single"

    def check_launch(self, ranks: int) -> None:
        if self.mode(ranks) != "single" and ranks == 1 and not is_launched():
            raise UsageError(
                f"distributed={self.name} needs a launcher to start the ranks:\n"
                f"  torchrun --standalone --nproc_per_node=2 train.py distributed={self.name}\n"
                "or --multirun hydra/launcher=slurm hydra.launcher.tasks_per_node=2."
            )
        if self.name == "single" and ranks > 1:
            raise UsageError(f"distributed=single, but there are {ranks} ranks. Leave it out.")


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

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite them with the main rank's."""
        for tensor in tensors if self.world_size > 1 else ():
            dist.broadcast(tensor, src=0)

    def from_main(self, value: T) -> T:
        box = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(box, src=0)
        return box[0]
