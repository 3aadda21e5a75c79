"""What a run needs of BatchNorm layers."""

from contextlib import ExitStack
from functools import partial

from torch import Tensor, nn

from truestep.modules import replace_forward

BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm


def batch_norms(model: nn.Module) -> list[BatchNorm]:
    return [module for module in model.modules() if isinstance(module, BatchNorm)]


def allow_lone_examples(model: nn.Module, undo: ExitStack) -> None:
    """BatchNorm can't normalise one value, as in a last batch of one: use its statistics."""
    for norm in batch_norms(model):
        if not isinstance(norm, nn.SyncBatchNorm):
            replace_forward(norm, partial(_forward_perhaps_alone, norm), undo)


def _forward_perhaps_alone(norm: nn.Module, x: Tensor) -> Tensor:
    training = norm.training
    norm.training = training and x.numel() > x.shape[1]
    try:
        return type(norm).forward(norm, x)
    finally:
        norm.training = training
