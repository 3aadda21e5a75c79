"""How a batch's inputs become the arguments of a model's `forward`."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
TAKES_ANYTHING = inspect.signature(lambda *args, **kwargs: None)


class PerExample(tuple[Any, ...]):
    """A tuple with an entry for each example, as `zip(*items)` makes. It is one argument."""


class WholeDict(dict[str, Any]):
    """A dict that is one argument, whatever its keys."""


def as_arguments(inputs: Any, way: str | None) -> Any:
    """Mark the inputs as `one` argument or as `several`, whatever forward's signature suggests."""
    if way == "one" and type(inputs) in (dict, tuple):
        return WholeDict(inputs) if isinstance(inputs, dict) else PerExample(inputs)
    return tuple(inputs) if way == "several" and type(inputs) is list else inputs


def arguments_for(model: nn.Module, inputs: Any) -> Arguments:
    """Unpack a tuple or dict if `forward` takes its parts, and else pass it whole."""
    signature = forward_signature(model)
    if isinstance(inputs, Mapping) and not isinstance(inputs, WholeDict):
        return _from_dict(signature, inputs)
    if isinstance(inputs, list | tuple) and not isinstance(inputs, PerExample | PackedSequence):
        stays_whole = isinstance(inputs, list) and accepts(signature, inputs)
        if accepts(signature, *inputs) and not stays_whole:
            return tuple(inputs), {}
    return (inputs,), {}


def _from_dict(signature: inspect.Signature, inputs: Mapping[str, Any]) -> Arguments:
    named = {key: value for key, value in inputs.items() if key in signature.parameters}
    if takes_any_keyword(signature) and accepts(signature, **inputs):
        return (), dict(inputs)
    if named or not accepts(signature, inputs):
        return (), named or dict(inputs)
    if isinstance(inputs, dict) and len(inputs) == 1:
        return tuple(inputs.values()), {}
    return (inputs,), {}


def takes_any_keyword(signature: inspect.Signature) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())


def accepts(signature: inspect.Signature, /, *args: Any, **kwargs: Any) -> bool:
    """Return whether a call with these arguments fits the signature."""
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def forward_signature(model: nn.Module) -> inspect.Signature:
    """Return the signature of the model's `forward`, without `self`."""
    model = getattr(model, "_orig_mod", model)  # one that its user has compiled
    if own := vars(model).get("forward"):  # replaced on the instance
        with suppress(ValueError):  # TorchScript's has no signature
            return inspect.signature(own)
    return _without_self(inspect.getattr_static(type(model), "forward"))


@lru_cache(maxsize=8)
def _without_self(forward: Callable[..., Any]) -> inspect.Signature:
    if not inspect.isfunction(forward):  # as in TorchScript
        return TAKES_ANYTHING
    parameters = list(inspect.signature(forward).parameters.values())
    if parameters[0].kind is parameters[0].VAR_POSITIONAL:
        return inspect.Signature(parameters)
    return inspect.Signature(parameters[1:])


def explain_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """Say how the model was called, which the traceback of its failure doesn't show."""
    parts = [*map(_describe, args), *(f"{name}={_describe(v)}" for name, v in kwargs.items())]
    note = f"truestep called model({', '.join(parts)}). A Task's forward can call it otherwise."
    lists = [value for value in (*args, *kwargs.values()) if type(value) is list]
    if any({getattr(item, "ndim", None) for item in items} == {1} for items in lists):
        note += (
            " PyTorch collates a list of numbers into a list of tensors, one for each position. "
            "Let the items hold tensors; with `datasets`, call with_format('torch')."
        )
    return note


def _describe(value: Any) -> str:
    if isinstance(value, Tensor) and not value.is_nested:
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return type(value).__name__
