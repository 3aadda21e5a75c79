"""State as large as a model, on its way between rank 0 and the others.

Only its outline is pickled. The tensors follow one by one, so that a rank can keep just its share.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from truestep.engine.ranks import Ranks
from truestep.storage.mapped import in_memory
from truestep.tensors import is_plain, map_tensors, tensors_in


def outline(value: Any) -> Any:
    """With the shapes and types of its tensors, but without their values."""
    return map_tensors(value, lambda t: torch.empty_like(t, device="meta") if is_plain(t) else t)


def announced(value: Any, ranks: Ranks) -> Any:
    """Collective: the main rank keeps its value, and the others get the outline."""
    if ranks.world_size == 1:
        return value
    theirs = ranks.from_main(outline(value))
    return value if ranks.is_main else theirs


def received(value: Any, ranks: Ranks) -> Any:
    """Collective: a part of what was announced, whole and in each rank's own memory."""

    def receive(tensor: Tensor) -> Tensor:
        if not is_plain(tensor):
            return in_memory(tensor)
        own = in_memory(tensor) if ranks.is_main else torch.empty_like(tensor, device="cpu")
        ranks.broadcast([_bytes_of(own)])
        return own

    return map_tensors(value, receive)


def sent_to_main(value: Any, ranks: Ranks) -> list[Any]:
    """Collective: every rank's value on the main one, and their outlines on the others."""
    values = ranks.gather(outline(value))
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
    """Of one without gaps. gloo doesn't know every type."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
