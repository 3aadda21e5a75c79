"""The optional methods of a Task.

The base class has none of them, since a subclass may use these names for something else.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from truestep.calling import accepts
from truestep.contracts import Batch, Task

ARGUMENTS = {
    "phases": ("step",),
    "after_update": ("model", "step"),
    "collect": ("model", "outputs", "batch"),
    "score": ("items",),
    "samples": ("model",),
}


@dataclass
class Hooks:
    phases: Callable[[int], Mapping[str, str | Sequence[str]]] | None = None
    after_update: Callable[[nn.Module, int], object] | None = None
    collect: Callable[[nn.Module, Any, Batch], Sequence[Any]] | None = None
    score: Callable[[list[Any]], Mapping[str, float]] | None = None
    samples: Callable[[nn.Module], Mapping[str, Any]] | None = None


def hooks_of(task: Task) -> Hooks:
    found = {name: method for name, method in _methods(task).items() if _fits(task, name, method)}
    if not found.keys() >= {"collect", "score"}:
        found = {name: method for name, method in found.items() if name not in ("collect", "score")}
    return Hooks(**found)


def near_misses(task: Task) -> Iterator[str]:
    """Methods that have a hook's name, but that neither truestep nor the task itself calls."""
    hooks = hooks_of(task)
    for name, method in _methods(task).items():
        if getattr(hooks, name) or _is_helper(task, name):
            continue
        if _fits(task, name, method):
            problem = f"it needs {_spelled('score' if name == 'collect' else 'collect')} too"
        else:
            problem = f"the hook is {_spelled(name)}"
        yield f"truestep never calls the task's {name}: {problem}."


def _spelled(name: str) -> str:
    return f"{name}({', '.join(ARGUMENTS[name])})"


def _methods(task: Task) -> dict[str, Callable[..., Any]]:
    defined = {name: inspect.getattr_static(type(task), name, None) for name in ARGUMENTS}
    return {
        name: getattr(task, name)
        for name, value in defined.items()
        if inspect.isroutine(value) and callable(getattr(task, name))
    }


def _fits(task: Task, name: str, method: Callable[..., Any]) -> bool:
    """Its arguments may have other names, unless it is the task's own, as `samples(n)` may be."""
    signature, wanted = inspect.signature(method), ARGUMENTS[name]
    if not accepts(signature, *wanted):
        return False
    names = tuple(parameter.lstrip("_") for parameter in signature.parameters)
    return names[: len(wanted)] == wanted or not _is_helper(task, name)


def _is_helper(task: Task, name: str) -> bool:
    """Whether another of the task's methods uses it."""
    members = [value for base in type(task).__mro__ for value in vars(base).values()]
    others = [f for f in members if inspect.isfunction(f) and f.__name__ not in (name, "__init__")]
    return any(name in inspect.unwrap(other).__code__.co_names for other in others)


def modules_of_task(task: Any) -> list[nn.Module]:
    if isinstance(task, nn.Module):
        return [task]
    held = vars(task).values() if isinstance(task, Task) else ()
    return [value for value in held if isinstance(value, nn.Module)]
