"""Inspecting the modules and parameters of any model, and replacing how one is called."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from truestep.errors import UsageError, did_you_mean, listed


def repeated_blocks(model: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """Return the outermost members of the model's layer lists that hold several layers."""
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


def replace_method(owner: Any, name: str, method: Callable[..., Any], undo: ExitStack) -> None:
    """Replace a method of one object until `undo` closes."""
    if name in vars(owner):
        undo.callback(setattr, owner, name, getattr(owner, name))
    else:
        undo.callback(delattr, owner, name)
    vars(method)["__wrapped__"] = getattr(owner, name)  # for its signature
    setattr(owner, name, method)


def set_training(model: nn.Module, kept_in_eval: Iterable[str]) -> None:
    """Call train() on the model, and eval() on the named parts."""
    model.train()
    for name in kept_in_eval:
        model.get_submodule(name).eval()


def parts_in_eval(model: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """Return the outermost modules that are in eval(), as after from_pretrained."""
    parts: dict[str, nn.Module] = {}
    for name, child in model.named_children():
        if child.training:
            parts |= parts_in_eval(child, f"{prefix}{name}.")
        elif model.training or has_parameters(child):
            parts[prefix + name] = child
    return parts


def is_frozen(module: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in module.parameters())


@contextmanager
def keeping_modes(model: nn.Module) -> Iterator[None]:
    """Put each module back in its training or evaluation mode afterwards."""
    modes = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        model.train(modes[model])
        for module, training in modes.items():
            module.training = training


def make_contiguous(weights: Iterable[nn.Parameter]) -> None:
    for weight in weights:
        weight.data = weight.data.contiguous()


def device_of(model: nn.Module) -> torch.device:
    return next((weight.device for weight in model.parameters()), torch.device("cpu"))


def float_type(model: nn.Module) -> torch.dtype:
    """Return the type of the model's first float weight."""
    floats = (weight.dtype for weight in model.parameters() if weight.is_floating_point())
    return next(floats, torch.float32)


def select(pattern: str, names: Collection[str], key: str) -> list[str]:
    """Return the names that match a shell pattern, or lie in a module that does. Raise if none."""
    found = [n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")]
    if not found:
        raise UsageError(
            f"{key}: the pattern {pattern!r} matches no parameter.{did_you_mean(pattern, names)} "
            f"There are {listed(list(names), 12)}."
        )
    return found


@contextmanager
def explaining_misfit_weights(
    fix: str = "code=saved runs the code that it was trained with",
    cause: str = "The model's code has changed since this run",
) -> Iterator[None]:
    """Explain the RuntimeError of `load_state_dict`. Put nothing but that call inside."""
    try:
        yield
    except RuntimeError as error:
        raise UsageError(f"{cause}, and its weights don't fit; {fix}.\n{error}") from None
