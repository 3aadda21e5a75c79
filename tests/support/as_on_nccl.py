"""Makes gloo's collectives refuse the tensors that NCCL refuses. Every forked rank does this."""

from functools import wraps

import torch
import torch.distributed as dist

COLLECTIVES = (
    *("broadcast", "all_reduce", "all_gather"),
    *("all_gather_into_tensor", "all_to_all_single", "reduce_scatter_tensor"),
)
FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def _check(tensor):
    if tensor.is_sparse or tensor.dtype == torch.int16:
        raise TypeError(f"NCCL has no {tensor.layout} tensors of {tensor.dtype}")
    other_format = FORMATS.get(tensor.ndim, torch.contiguous_format)
    if not (tensor.is_contiguous() or tensor.is_contiguous(memory_format=other_format)):
        raise ValueError("Tensors must be contiguous")


def _strict(collective):
    @wraps(collective)
    def checked(*args, **kwargs):
        for value in (*args, *kwargs.values()):
            if isinstance(value, torch.Tensor):
                _check(value)
        return collective(*args, **kwargs)

    return checked


def install():
    for name in COLLECTIVES:
        setattr(dist, name, _strict(getattr(dist, name)))
