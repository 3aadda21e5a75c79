"""Activation checkpointing, for any model."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from truestep.utils.modules import has_children, has_parameters, repeated_blocks, replace_method


def checkpoint_activations(model: nn.Module, undo: ExitStack) -> bool:
    """Recompute each block's activations in backward. Return whether there are any blocks."""
    blocks = list(repeated_blocks(model).values())
    if not blocks and _is_sequential(model, 4):
        blocks = [model]
    blocks = blocks or _composite_parts(model)
    for module in model.modules():
        # Hugging Face's models would append to their cache of keys again, so their own
        # checkpointing turns it off too.
        config: Any = getattr(module, "config", None)
        if getattr(config, "use_cache", None) is True:
            undo.callback(setattr, config, "use_cache", True)
            config.use_cache = False
    for block in blocks:
        if _is_sequential(block, 8 if len(blocks) > 1 else 4):
            replace_method(block, "forward", partial(_in_segments, block), undo)
        else:
            replace_method(block, "forward", partial(_recomputed, block, block.forward), undo)
    return bool(blocks)


def _is_sequential(module: nn.Module, fewest_layers: int) -> bool:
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
    """Run a Sequential of n layers as about √n recomputed segments."""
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
    """Run a block's forward so that backward runs it again."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    contexts: dict[str, Any] = {}
    if not torch.compiler.is_compiling() and list(block.buffers()):
        before = {name: buffer.detach().clone() for name, buffer in block.named_buffers()}
        contexts["context_fn"] = lambda: (nullcontext(), _with_buffers(block, before))
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, **contexts)


@contextmanager
def _with_buffers(block: nn.Module, values: dict[str, Tensor]) -> Iterator[None]:
    """Swap in the buffers that forward saw, so that recomputing doesn't move them twice."""
    with ExitStack() as undo:
        for name, value in values.items():
            path, _, attribute = name.rpartition(".")
            owner = block.get_submodule(path)
            undo.callback(setattr, owner, attribute, getattr(owner, attribute))
            setattr(owner, attribute, value)
        yield
