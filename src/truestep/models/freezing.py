"""Parts of a model that don't train."""

from collections.abc import Sequence
from contextlib import ExitStack

from torch import nn

from truestep.models.batch_norm import BatchNorm
from truestep.modules import is_frozen, parts_in_eval
from truestep.patterns import select


def freeze(model: nn.Module, patterns: Sequence[str], undo: ExitStack) -> list[str]:
    """Stop training the matching parameters. Returns the modules that stay in eval().

    Those are the frozen parts that arrive so, and the BatchNorms that are frozen here.
    """
    kept_in_eval = [name for name, part in parts_in_eval(model).items() if is_frozen(part)]
    parameters = dict(model.named_parameters(remove_duplicate=False))
    names = [name for pattern in patterns for name in select(pattern, parameters, "model.freeze")]
    frozen = {parameters[name] for name in names}
    for name in (name for name in names if parameters[name].requires_grad):
        undo.callback(_thaw, model, name)  # by name, since sharding replaces the parameter
        parameters[name].requires_grad_(False)
    for name, norm in model.named_modules():
        if isinstance(norm, BatchNorm) and norm.affine and frozen.issuperset(norm.parameters()):
            kept_in_eval.append(name)
    return kept_in_eval


def _thaw(model: nn.Module, name: str) -> None:
    dict(model.named_parameters(remove_duplicate=False))[name].requires_grad_(True)
