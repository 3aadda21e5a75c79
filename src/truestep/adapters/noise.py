"""Holding PyTorch's random numbers still, so that two ways to compute one thing can be compared."""

import math
from functools import cache
from statistics import NormalDist
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from truestep.utils.intercepting import named_arguments


class HeldNoise(TorchDispatchMode):
    """Replaces each usual random draw by one quantile of its distribution.

    So an example gets the same noise wherever it stands in a batch. Rarer draws, such as a
    permutation, stay random.
    """

    supports_higher_order_operators = True

    def __init__(self, quantile: float = 0.6) -> None:
        super().__init__()
        self.quantile = quantile

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if fused := _fused_dropout(func):  # whose mask can't be reached, so it is turned off
            position, name = fused
            if position < len(args):
                args = (*args[:position], 0.0, *args[position + 1 :])
            else:
                kwargs = kwargs | {name: 0.0}
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
            kind = func.overloadpacket.__name__.rstrip("_").removesuffix("_like")
            value = self._value_of(kind, named_arguments(func, args, kwargs))
            if isinstance(value, torch.Tensor):
                result.copy_(value)
            elif value is not None:
                result.fill_(value)
        return result

    def _value_of(self, kind: str, given: dict[str, Any]) -> Any:
        """Return the quantile of an operator's distribution, or None for a rare one."""
        share = self.quantile
        if kind in ("rand", "uniform"):
            return given.get("from", 0.0) * (1 - share) + given.get("to", 1.0) * share
        if kind in ("randn", "normal"):
            return given.get("mean", 0.0) + given.get("std", 1.0) * NormalDist().inv_cdf(share)
        if kind == "bernoulli":
            return given.get("p", given["self"]) > share
        if kind == "randint":
            low = given.get("low", 0)
            return low + int(share * (given["high"] - low))
        return -math.log(1 - share) / given["lambd"] if kind == "exponential" else None


@cache
def _fused_dropout(operator: Any) -> tuple[int, str] | None:
    """Return the position and name of the dropout rate, for an operator that applies it inside."""
    schema = getattr(operator, "_schema", None)  # no public way
    is_dropout = operator is torch.ops.aten.native_dropout.default
    rates = ("p",) if is_dropout else ("dropout_p", "dropout")
    names = [argument.name for argument in schema.arguments] if schema else []
    return next(((index, name) for index, name in enumerate(names) if name in rates), None)
