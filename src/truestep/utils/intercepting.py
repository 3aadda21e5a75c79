"""Watching the calls of PyTorch's functions and operators."""

from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode


class AfterEachCall(TorchFunctionMode):
    """Calls `observe(function, args, kwargs, result)` after each call of a PyTorch function."""

    def __init__(self, observe: Callable[[Any, Any, Any, Any], None]) -> None:
        super().__init__()
        self._observe = observe

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._observe(func, args, kwargs or {}, result)
        return result


class CallsOf(AfterEachCall):
    """Records the arguments with which these functions of PyTorch are called."""

    def __init__(self, *functions: Callable[..., Any]) -> None:
        self.calls: list[tuple[tuple[Any, ...], dict[str, Any]]] = []

        def record(function: Any, args: Any, kwargs: Any, result: Any) -> None:
            if function in functions:
                self.calls.append((args, kwargs))

        super().__init__(record)


def named_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of an operator's call by name, with its defaults."""
    declared = operator._schema.arguments  # no public way
    defaults = {one.name: one.default_value for one in declared if one.has_default_value()}
    return defaults | dict(zip((one.name for one in declared), args, strict=False)) | kwargs
