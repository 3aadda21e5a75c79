"""Activation checkpointing, for any model."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from truestep.models.batch_norm import batch_norms
from truestep.modules import has_children, has_parameters, repeated_blocks, replace_forward

log = logging.getLogger(__name__)


def checkpoint_activations(model: nn.Module, undo: ExitStack) -> None:
    """Recompute each block's activations in backward instead of keeping them."""
    blocks = list(repeated_blocks(model).values())
    if not blocks and _is_chain(model, 4):
        blocks = [model]
    blocks = blocks or _composite_parts(model)
    if not blocks:
        log.warning(
            "trainer.activation_checkpointing finds nothing to recompute, and saves no memory. "
            "Group the model's layers into blocks, in an nn.ModuleList or an nn.Sequential."
        )
    for block in blocks:
        if _is_chain(block, 8 if len(blocks) > 1 else 4):
            replace_forward(block, partial(_in_segments, block), undo)
        else:
            replace_forward(block, partial(_recomputed, block, block.forward), undo)


def _is_chain(module: nn.Module, fewest_layers: int) -> bool:
    return type(module) is nn.Sequential and len(module) >= fewest_layers


def _composite_parts(model: nn.Module) -> list[nn.Module]:
    parts = []
    for child in model.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):  # these are never called
            parts += _composite_parts(child)
        elif has_children(child):
            parts.append(child)
    return parts


def _in_segments(sequence: Any, x: Any) -> Any:
    """A flat list of n layers, as about √n blocks that each start at a layer with weights."""
    length, segments = round(len(sequence) ** 0.5), [nn.Sequential()]
    for layer in sequence:
        # An in-place activation at a segment's start would spoil the input that is kept.
        if len(segments[-1]) >= length and has_parameters(layer):
            segments.append(nn.Sequential())
        segments[-1].append(layer)
    for segment in segments:
        x = _recomputed(segment, segment.forward, x)
    return x


def _recomputed(block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    contexts: dict[str, Any] = {}
    if batch_norms(block):
        contexts["context_fn"] = lambda: (nullcontext(), _statistics_kept(block))
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, **contexts)


@contextmanager
def _statistics_kept(block: nn.Module) -> Iterator[None]:
    """The second forward pass must not count the batch into BatchNorm's statistics again."""
    kept = [(buffer, buffer.clone()) for norm in batch_norms(block) for buffer in norm.buffers()]
    try:
        yield
    finally:
        for buffer, value in kept:
            buffer.data.copy_(value)
