"""Changes to any model that keep its parameter names: freezing, and activation checkpointing."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

from truestep.models.structure import repeated_blocks
from truestep.patterns import select

log = logging.getLogger(__name__)


class _Replacement(partial[Any]):
    """A module's forward function for the length of a run."""


def replace_forward(module: nn.Module, function: Callable[..., Any], *first: Any) -> None:
    module.forward = _Replacement(function, *first)


def undo(model: nn.Module) -> None:
    """Take back the forward functions and hooks that a run has set."""
    for module in model.modules():
        if isinstance(vars(module).get("forward"), _Replacement):
            del module.forward
        for key, hook in list(module._forward_pre_hooks.items()):
            if hook is _use_running_statistics:
                del module._forward_pre_hooks[key]


def batch_norms(model: nn.Module) -> list[_BatchNorm]:
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    """Stop training the matching parameters. A frozen BatchNorm keeps its statistics too."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    frozen = {
        parameters[n] for pattern in patterns for n in select(pattern, parameters, "model.freeze")
    }
    for parameter in frozen:
        parameter.requires_grad_(False)
    for norm in batch_norms(model):
        if norm.affine and frozen.issuperset(norm.parameters()):
            norm.register_forward_pre_hook(_use_running_statistics)


def _use_running_statistics(norm: nn.Module, _inputs: Any) -> None:
    norm.training = False


def allow_lone_examples(model: nn.Module) -> None:
    """BatchNorm can't normalise one value, as in a last batch of one: use its running
    statistics."""
    for norm in batch_norms(model):
        if not isinstance(norm, nn.SyncBatchNorm):
            replace_forward(norm, _forward_perhaps_alone, norm)


def _forward_perhaps_alone(norm: _BatchNorm, x: torch.Tensor) -> torch.Tensor:
    training, norm.training = norm.training, norm.training and x.numel() > x.shape[1]
    try:
        return type(norm).forward(norm, x)
    finally:
        norm.training = training


def checkpoint_activations(model: nn.Module) -> None:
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
            replace_forward(block, _in_segments, block)
        else:
            replace_forward(block, _recomputed, block, block.forward)


def _is_chain(module: nn.Module, fewest_layers: int) -> bool:
    return type(module) is nn.Sequential and len(module) >= fewest_layers


def _composite_parts(model: nn.Module) -> list[nn.Module]:
    parts = []
    for child in model.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):  # these are never called
            parts += _composite_parts(child)
        elif any(True for _ in child.children()):
            parts.append(child)
    return parts


def _in_segments(sequence: nn.Sequential, x: Any) -> Any:
    """A flat list of n layers, as about √n blocks that each start at a layer with weights."""
    length, segments = round(len(sequence) ** 0.5), [nn.Sequential()]
    for layer in sequence:
        # An in-place activation at a segment's start would spoil the input that is kept.
        if len(segments[-1]) >= length and any(True for _ in layer.parameters()):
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
