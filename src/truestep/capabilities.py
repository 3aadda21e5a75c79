"""What a device can do, asked of the device wherever PyTorch allows that."""

from functools import cache
from typing import Any

import torch


def ask(device: torch.device, question: str, default: Any = None) -> Any:
    """The answer of a function in its module, such as `torch.cuda`, if that has the function."""
    function = getattr(torch.get_device_module(device), question, None)
    return function(device) if function else default


def own_memory(device: torch.device) -> int:
    """In bytes; 0 if it works in the main memory."""
    return getattr(ask(device, "get_device_properties"), "total_memory", 0)


@cache
def has_streams(device: torch.device) -> bool:
    """Whether a copy to it, from pinned memory, can overlap with its work."""
    return device.type != "cpu" and hasattr(getattr(torch, device.type, None), "current_stream")


@cache
def widest_float(device: torch.device) -> torch.dtype:
    try:
        return torch.zeros(1, dtype=torch.float64, device=device).dtype
    except (TypeError, RuntimeError):  # as on MPS
        return torch.float32
