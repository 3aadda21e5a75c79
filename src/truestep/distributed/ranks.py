"""The processes of one run, and the collectives between them.

State as large as a model travels in two steps. Only its outline (the containers, with shapes in
place of tensors) is pickled. The tensors follow one by one, so that a rank can keep just its share.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from truestep.errors import UsageError
from truestep.storage.state_dicts import in_memory
from truestep.utils.environment import is_launched
from truestep.utils.options import Free, Option, Positive
from truestep.utils.randomness import CPU
from truestep.utils.tensors import is_plain, map_tensors, tensors_in

T = TypeVar("T")


class DistributedConfig(Option):
    name: Free[str]
    timeout_minutes: Free[Positive] = 30.0
    sync_batch_norm: Free[bool] = True

    def mode(self, ranks: int) -> str:
        """Return single, ddp, zero or fsdp, with `auto` resolved for this many ranks."""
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
    """This process among the others. Its methods are collectives, and no-ops on one process."""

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
        """Return, per flag, whether any rank set it. This runs on the CPU, and waits for no GPU."""
        if self.world_size == 1:
            return flags
        return tuple(map(bool, self.sum(torch.tensor(flags, dtype=torch.int32)).tolist()))

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, on every rank. Tensors in it must be on the CPU."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value)
        return values

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite the tensors with rank 0's."""
        for tensor in tensors if self.world_size > 1 else ():
            dist.broadcast(sent := tensor.contiguous(), src=0)  # NCCL takes no other
            if sent is not tensor and not self.is_main:
                # An expanded tensor can only be written through the values that it repeats.
                own = tuple(slice(None if stride else 1) for stride in tensor.stride())
                tensor.detach()[own] = sent[own]

    def from_main(self, value: T) -> T:
        """Return rank 0's value on every rank."""
        box = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(box, src=0)
        return box[0]


def _outline(value: Any) -> Any:
    """Copy a value with the shapes and types of its tensors, but without their data."""
    return map_tensors(value, lambda t: torch.empty_like(t, device="meta") if is_plain(t) else t)


def broadcast_outline(value: Any, ranks: Ranks) -> Any:
    """Return rank 0's value there, and its outline on the other ranks."""
    if ranks.world_size == 1:
        return value
    theirs = ranks.from_main(_outline(value))
    return value if ranks.is_main else theirs


def broadcast_tensors(value: Any, ranks: Ranks) -> Any:
    """Fill in a part of an outline with rank 0's tensors, copied into each rank's own memory."""

    def receive(tensor: Tensor) -> Tensor:
        if not is_plain(tensor):
            return in_memory(tensor)
        own = in_memory(tensor) if ranks.is_main else torch.empty_like(tensor, device="cpu")
        ranks.broadcast([_bytes_of(own)])
        return own

    return map_tensors(value, receive)


def gather_on_main(value: Any, ranks: Ranks) -> list[Any]:
    """Return every rank's value on rank 0, and their outlines on the other ranks."""
    values = ranks.gather(_outline(value))
    if not ranks.is_main:
        for tensor in filter(is_plain, tensors_in(value)):
            dist.send(_bytes_of(tensor.contiguous()), dst=0)
        return values

    def receive(tensor: Tensor, rank: int) -> Tensor:
        if is_plain(tensor):
            tensor = torch.empty(tensor.shape, dtype=tensor.dtype)
            dist.recv(_bytes_of(tensor), src=rank)
        return tensor

    others = range(1, ranks.world_size)
    return [value, *(map_tensors(values[r], partial(receive, rank=r)) for r in others)]


def _bytes_of(tensor: Tensor) -> Tensor:
    """View a contiguous tensor as bytes, since gloo doesn't know every type."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
