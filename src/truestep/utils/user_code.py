"""Importing and constructing the user's own code."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from truestep.errors import UsageError, did_you_mean

# These keys say how to call a `_target_`, and are no arguments of it.
RESERVED_KEYS = ("_target_", "_args_", "_partial_", "_recursive_", "_convert_")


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
def working_in(directory: Path, then: Path | None = None) -> Iterator[None]:
    """Work in and import from `directory`, if it exists. With `then`, work there instead."""
    here = Path.cwd()
    if directory.is_dir():
        os.chdir(directory)
    try:
        with importable_from(Path.cwd(), here):
            os.chdir(then or Path.cwd())
            yield
    finally:
        os.chdir(here)


def locate(target: str, key: str) -> Any:
    """Import the object with this dotted name. An error in its module keeps its traceback."""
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


def check_reserved_keys(node: Mapping[str, Any], key: str) -> None:
    for name in ("_partial_", "_recursive_"):
        if not isinstance(node.get(name, False), bool):
            raise UsageError(f"{key}.{name} must be true or false.")
    if not isinstance(node.get("_args_", []), list):
        raise UsageError(f"{key}._args_ must be a list in brackets.")
    if node.get("_convert_", "all") not in ("none", "partial", "object", "all"):
        raise UsageError(f"{key}._convert_ must be none, partial, object or all.")


def build_nested(value: Any, key: str, recursive: bool = True) -> Any:
    """Replace each mapping that has a `_target_` by its object, anywhere in a config value.

    The result is that of `hydra.utils.instantiate(value, _convert_="all")`. But that would wrap the
    user's exceptions in its own, and wouldn't name the key of a wrong argument.
    """
    if isinstance(value, list):
        return [build_nested(item, f"{key}.{i}", recursive) for i, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    check_reserved_keys(value, key)
    recursive = value.get("_recursive_", recursive)
    if "_target_" not in value:
        return {n: build_nested(item, f"{key}.{n}", recursive) for n, item in value.items()}
    make = locate(str(value["_target_"]), f"{key}._target_")
    positional = positional_arguments(value, key, recursive)
    arguments = keyword_arguments(value, key, recursive)
    has_containers = any(type(item) in (list, dict) for item in [*positional, *arguments.values()])
    if value.get("_convert_") == "none" and has_containers:
        raise UsageError(f"{key}._convert_=none: truestep passes plain lists and dicts. Remove it.")
    if value.get("_partial_"):
        missing_arguments(make, arguments, key, positional)  # which refuses unknown ones
        return partial(make, *positional, **arguments)
    return make(*positional, **fitted_arguments(make, arguments, key, {}, positional))


def positional_arguments(node: Mapping[str, Any], key: str, recursive: bool = True) -> list[Any]:
    given = node.get("_args_", [])
    return build_nested(given, f"{key}._args_") if node.get("_recursive_", recursive) else given


def keyword_arguments(node: Mapping[str, Any], key: str, recursive: bool = True) -> dict[str, Any]:
    given = {name: item for name, item in node.items() if name not in RESERVED_KEYS}
    return build_nested(given, key) if node.get("_recursive_", recursive) else given


def fitted_arguments(
    make: Callable[..., Any],
    arguments: Mapping[str, Any],
    group: str,
    offered: Mapping[str, Any],
    positional: Sequence[Any] = (),
) -> dict[str, Any]:
    """Return `arguments`, plus those `offered` that `make` names. Raise if one is missing."""
    named = _open_parameters(make, arguments, group, positional)
    filled = {n: v for n, v in offered.items() if n in named and v is not None} | dict(arguments)
    if missing := missing_arguments(make, filled, group, positional):
        who, name = getattr(make, "__qualname__", group), missing[0]
        is_positional = named[name].kind is inspect.Parameter.POSITIONAL_ONLY
        how = f"in +{group}._args_=[…]" if is_positional else f"as +{group}.{name}=…"
        raise UsageError(f"{who} needs the argument {name}. Give it {how}")
    return filled


def missing_arguments(
    make: Callable[..., Any], arguments: Mapping[str, Any], group: str, positional: Sequence[Any]
) -> list[str]:
    """Return the required arguments that aren't given. Raise for any that `make` doesn't take."""
    named = _open_parameters(make, arguments, group, positional)
    return [name for name, p in named.items() if name not in arguments and p.default is p.empty]


def _open_parameters(
    make: Callable[..., Any], arguments: Mapping[str, Any], group: str, positional: Sequence[Any]
) -> dict[str, inspect.Parameter]:
    """Return the parameters that `positional` leaves open. Raise for an unknown argument."""
    if not callable(make):
        raise UsageError(f"{group}._target_ must name a class or a function, not {make!r}.")
    try:
        signature = inspect.signature(make)
    except ValueError:  # some built-in classes have no signature
        return {}
    who, parameters = getattr(make, "__qualname__", group), signature.parameters
    try:
        taken = signature.bind_partial(*positional).arguments
    except TypeError:
        raise UsageError(f"{group}._args_: {who} takes fewer positional arguments.") from None
    named = {n: p for n, p in parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    for name in arguments:
        if name in named and name in taken:
            raise UsageError(f"{group}.{name} is also given in {group}._args_.")
        if name not in named and not takes_any:
            hint = did_you_mean(name, named)
            raise UsageError(f"{group}.{name}: {who} takes no such argument.{hint}")
    return {name: parameter for name, parameter in named.items() if name not in taken}


def takes(make: Callable[..., Any], keyword: str) -> bool:
    """Tell whether a callable accepts this keyword argument."""
    try:
        with suppress(ValueError):  # some built-in classes have no signature
            inspect.signature(make).bind_partial(**{keyword: None})
    except TypeError:
        return False
    return True


def argument_names(make: Any) -> list[str]:
    """Return the names of a callable's arguments, or none if it has no signature."""
    with suppress(TypeError, ValueError):
        return list(inspect.signature(make).parameters)
    return []


def first_argument(make: Any) -> str | None:
    return next(iter(argument_names(make)), None)
