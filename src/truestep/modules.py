"""Looking at the modules of any model, and replacing how one is called."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn


def repeated_blocks(model: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """The outermost members of the model's lists of layers that are made of several layers."""
    blocks = {}
    is_list = isinstance(model, nn.ModuleList | nn.Sequential)
    for name, child in model.named_children():
        callable_whole = not isinstance(child, nn.ModuleList | nn.ModuleDict)
        composite = has_children(child) and has_parameters(child)
        if is_list and callable_whole and composite:
            blocks[prefix + name] = child
        else:
            blocks |= repeated_blocks(child, f"{prefix}{name}.")
    return blocks


def has_children(module: nn.Module) -> bool:
    return next(module.children(), None) is not None


def has_parameters(module: nn.Module, *, recurse: bool = True) -> bool:
    return next(module.parameters(recurse), None) is not None


def replace_forward(module: nn.Module, forward: Callable[..., Any], undo: ExitStack) -> None:
    """Unlike a wrapping module, this keeps the parameters' names."""
    if "forward" in vars(module):
        undo.callback(setattr, module, "forward", module.forward)
    else:
        undo.callback(delattr, module, "forward")
    module.forward = forward
