"""What a run needs of BatchNorm layers."""

from contextlib import ExitStack
from functools import partial
from typing import Any, get_args

from torch import Tensor, nn

from truestep.utils.modules import replace_forward

BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm


def batch_norms(model: nn.Module) -> list[BatchNorm]:
    return [module for module in model.modules() if isinstance(module, BatchNorm)]


def synchronise(model: nn.Module, undo: ExitStack) -> list[str]:
    """Replace PyTorch's own layers by SyncBatchNorm. Returns the names of those that are left,
    since a replacement would drop their own methods or hooks."""
    replacements: dict[nn.Module, nn.Module] = {}
    left = []
    for name, norm in list(model.named_modules(remove_duplicate=False)):
        if not isinstance(norm, BatchNorm) or isinstance(norm, nn.SyncBatchNorm):
            continue
        has_hooks = any(value for key, value in vars(norm).items() if key.endswith("_hooks"))
        if (
            type(norm) not in get_args(BatchNorm)
            or has_hooks
            or "forward" in vars(norm)
            or not name
        ):
            left.append(name or "the model")
            continue
        if norm not in replacements:
            replacements[norm] = nn.SyncBatchNorm.convert_sync_batchnorm(norm)
        model.set_submodule(name, replacements[norm])
        undo.callback(model.set_submodule, name, norm)
    return left


def allow_lone_examples(model: nn.Module, undo: ExitStack) -> None:
    """BatchNorm can't normalise one value, as in a last batch of one: use its statistics."""
    for norm in batch_norms(model):
        if not isinstance(norm, nn.SyncBatchNorm):
            replace_forward(norm, partial(_forward_perhaps_alone, norm, norm.forward), undo)


def _forward_perhaps_alone(norm: nn.Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
    x = args[0] if args else None
    if not (norm.training and isinstance(x, Tensor) and x.ndim > 1 and x.numel() == x.shape[1]):
        return forward(*args, **kwargs)
    norm.training = False
    try:
        return forward(*args, **kwargs)
    finally:
        norm.training = True
