"""The optional methods of a Task.

The base class has none of them, since a subclass may use these names for something else.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType
from typing import Any

from torch import nn

from truestep.task import Batch, Task
from truestep.utils import randomness
from truestep.utils.calling import accepts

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
    """Methods that may have been meant as hooks, and aren't taken for them."""
    hooks = hooks_of(task)
    for name, method in _methods(task).items():
        is_callable_so = accepts(inspect.signature(method), *ARGUMENTS[name])
        is_ambiguous = is_callable_so and name in ("after_update", "samples")
        if getattr(hooks, name) or (_is_helper(task, name) and not is_ambiguous):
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
    is_named_so, is_helper = names[: len(wanted)] == wanted, _is_helper(task, name)
    if name == "phases":  # a word with other meanings, and a method that is cheap to try
        return _gives_patterns(method) or (is_named_so and not is_helper)
    return is_named_so or not is_helper


def _gives_patterns(phases: Callable[[int], Any]) -> bool:
    with suppress(Exception), randomness.forked():
        given = [v if isinstance(v, list | tuple | set) else [v] for v in phases(0).values()]
        return bool(given) and all(isinstance(one, str) for patterns in given for one in patterns)
    return False


def _is_helper(task: Task, name: str) -> bool:
    """Whether another of the task's methods uses it."""
    members = [value for base in type(task).__mro__ for value in vars(base).values()]
    others = [inspect.unwrap(f) for f in members if inspect.isfunction(f) and f.__name__ != name]
    return any(_mentions(other.__code__, name) for other in others if inspect.isfunction(other))


def _mentions(code: CodeType, name: str) -> bool:
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return name in code.co_names or any(_mentions(one, name) for one in inner)


def modules_of_task(task: Any) -> list[nn.Module]:
    if isinstance(task, nn.Module):
        return [task]
    held = vars(task).values() if isinstance(task, Task) else ()
    return [value for value in held if isinstance(value, nn.Module)]
