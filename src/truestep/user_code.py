"""Importing and constructing the user's own code."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from truestep.errors import UsageError, did_you_mean


@contextmanager
def importable_from(*folders: Path) -> Iterator[None]:
    added = [str(folder) for folder in folders]
    sys.path[:0] = added
    importlib.invalidate_caches()
    try:
        yield
    finally:
        for entry in added:
            sys.path.remove(entry)


@contextmanager
def working_in(directory: Path) -> Iterator[None]:
    """Where the run began, if that still exists: own code is imported there, and may name files
    relative to it."""
    here = Path.cwd()
    if directory.is_dir():
        os.chdir(directory)
    try:
        with importable_from(Path.cwd(), here):
            yield
    finally:
        os.chdir(here)


def locate(target: str, key: str) -> Any:
    """The object with this dotted name. An error inside the user's module keeps its traceback."""
    parts = target.split(".")
    if len(parts) < 2 or not all(part.isidentifier() for part in parts):
        raise UsageError(f"{key}={target} must be module.Name, as nets.Mine for Mine in nets.py.")
    found: Any = None
    for count, part in enumerate(parts, start=1):
        name = ".".join(parts[:count])
        if found is not None and hasattr(found, part):
            found = getattr(found, part)
            continue
        try:
            found = importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            if found is None:
                problem = f"there is no {part}.py in {Path.cwd()}, and no package of that name."
                hint = did_you_mean(part, [file.stem for file in Path.cwd().glob("*.py")])
            else:
                problem = f"{'.'.join(parts[: count - 1])} has no {part}."
                hint = did_you_mean(part, dir(found))
            raise UsageError(f"{key}={target}: {problem}{hint}") from None
    return found


def build_nested(value: Any, key: str) -> Any:
    """A value from the config, in which each mapping with a `_target_` has become its object."""
    if isinstance(value, list):
        return [build_nested(item, key) for item in value]
    if not isinstance(value, dict):
        return value
    built = {name: build_nested(item, f"{key}.{name}") for name, item in value.items()}
    if "_target_" not in built:
        return built
    return construct(locate(built.pop("_target_"), f"{key}._target_"), built, key)


def construct(
    make: Callable[..., Any],
    arguments: Mapping[str, Any],
    group: str,
    offered: Mapping[str, Any] | None = None,
) -> Any:
    """Call `make`, adding those `offered` arguments that it names and that aren't given."""
    return make(**fitted_arguments(make, arguments, group, offered))


def fitted_arguments(
    make: Callable[..., Any],
    arguments: Mapping[str, Any],
    group: str,
    offered: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    if not callable(make):
        raise UsageError(f"{group}._target_ must name a class or a function, not {make!r}.")
    try:
        parameters = inspect.signature(make).parameters
    except ValueError:  # some built-in classes have no signature
        return dict(arguments)
    named = {n: p for n, p in parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    who = getattr(make, "__qualname__", group)
    for name in arguments:
        if name not in named and not takes_any:
            hint = did_you_mean(name, named)
            raise UsageError(f"{group}.{name}: {who} takes no such argument.{hint}")
    filled = {n: v for n, v in (offered or {}).items() if n in named and v is not None}
    filled |= arguments
    for name, parameter in named.items():
        if name not in filled and parameter.default is parameter.empty:
            raise UsageError(f"{who} needs the argument {name}. Give it as +{group}.{name}=…")
    return filled
