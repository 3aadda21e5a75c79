"""Adapting BatchNorm layers to several ranks, and to a batch of one example."""

from contextlib import ExitStack
from functools import partial
from typing import Any, get_args

from torch import Tensor, nn

from truestep.utils.modules import replace_method

BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm


def batch_norms(model: nn.Module) -> list[BatchNorm]:
    return [module for module in model.modules() if isinstance(module, BatchNorm)]


def synchronise(model: nn.Module, undo: ExitStack) -> list[str]:
    """Convert to SyncBatchNorm. Return the layers left as they are, for their hooks or methods."""
    replacements: dict[nn.Module, nn.Module] = {}
    left = []
    for name, norm in list(model.named_modules(remove_duplicate=False)):
        if not isinstance(norm, BatchNorm) or isinstance(norm, nn.SyncBatchNorm):
            continue
        has_hooks = any(value for key, value in vars(norm).items() if key.endswith("_hooks"))
        has_own_code = type(norm) not in get_args(BatchNorm) or "forward" in vars(norm)
        if has_hooks or has_own_code or not name:
            left.append(name or "the model")
            continue
        if norm not in replacements:
            replacements[norm] = nn.SyncBatchNorm.convert_sync_batchnorm(norm)
        model.set_submodule(name, replacements[norm])
        undo.callback(model.set_submodule, name, norm)
    return left


def allow_lone_examples(model: nn.Module, undo: ExitStack) -> None:
    """Make BatchNorm use its running statistics for a lone value, which it can't normalise."""
    for norm in batch_norms(model):
        if not isinstance(norm, nn.SyncBatchNorm):
            replace_method(norm, "forward", partial(_forward_any_size, norm, norm.forward), undo)


def _forward_any_size(norm: nn.Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
    x = args[0] if args else None
    if not (norm.training and isinstance(x, Tensor) and x.ndim > 1 and x.numel() == x.shape[1]):
        return forward(*args, **kwargs)
    norm.training = False
    try:
        return forward(*args, **kwargs)
    finally:
        norm.training = True
