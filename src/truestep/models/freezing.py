"""`model.freeze`."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from torch import nn

from truestep.models.batch_norm import batch_norms
from truestep.patterns import select


def freeze(model: nn.Module, patterns: Sequence[str], undo: ExitStack) -> None:
    """Stop training the matching parameters. A frozen BatchNorm keeps its statistics too."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    names = [name for pattern in patterns for name in select(pattern, parameters, "model.freeze")]
    frozen = {parameters[name] for name in names}
    for parameter in frozen:
        parameter.requires_grad_(False)
    for norm in batch_norms(model):
        if norm.affine and frozen.issuperset(norm.parameters()):
            undo.enter_context(norm.register_forward_pre_hook(_use_running_statistics))


def _use_running_statistics(norm: nn.Module, _inputs: Any) -> None:
    norm.training = False
