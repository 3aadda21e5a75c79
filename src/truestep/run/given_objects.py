"""Recognising the objects that `fit` was given, which no config describes."""

import hashlib
import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from textwrap import dedent
from typing import Any

from torch import Tensor, nn

from truestep.errors import UsageError
from truestep.snapshot.discovery import is_users_module
from truestep.snapshot.meaning import meaning_of

COMPARED = ("model", "task")  # the data has its fingerprint
DEEPEST = 3


def name_of(thing: Any) -> str:
    named = thing if hasattr(thing, "__qualname__") else type(thing)
    return f"{named.__module__}.{named.__qualname__}"


def modules_behind(objects: Mapping[str, Any]) -> list[str]:
    parts = [part for thing in objects.values() for part in _parts(thing)]
    return list(dict.fromkeys(getattr(part, "__module__", None) or "" for part in parts))


def _parts(thing: Any) -> list[Any]:
    return list(thing.modules()) if isinstance(thing, nn.Module) else [thing]


def describe(thing: Any) -> dict[str, str]:
    """Its name, and digests of its structure with its settings, and of its own code."""
    structure = re.sub(r" at 0x[0-9a-f]+", "", repr([_settings(part) for part in _parts(thing)]))
    sources = sorted({source for part in _parts(thing) for source in _sources(part)})
    digests = (
        hashlib.sha256(text.encode()).hexdigest()[:12] for text in (structure, repr(sources))
    )
    return {"name": name_of(thing), **dict(zip(("structure", "code"), digests, strict=True))}


def _settings(thing: Any, depth: int = 0) -> Any:
    if isinstance(thing, bool | int | float | str | None):
        return thing
    if isinstance(thing, Tensor):
        return "lazy" if nn.parameter.is_lazy(thing) else list(thing.shape)
    if isinstance(thing, list | tuple) and depth < DEEPEST:
        return [_settings(item, depth + 1) for item in thing[:100]]
    if isinstance(thing, Mapping) and depth < DEEPEST:
        return [(str(key), _settings(item, depth + 1)) for key, item in islice(thing.items(), 100)]
    if isinstance(thing, partial):
        return _settings([thing.func, thing.args, list(thing.keywords.items())], depth - 1)
    if inspect.isfunction(thing) and not depth:
        held = inspect.getclosurevars(thing).nonlocals.items()
        return name_of(thing), {key: value for key, value in held if isinstance(value, float | str)}
    if depth or inspect.isroutine(thing):
        return name_of(thing)
    named = {key: value for key, value in getattr(thing, "__dict__", {}).items() if key[0] != "_"}
    if isinstance(thing, nn.Module):
        # Other tensors are mostly what the last pass left there.
        named = {k: v for k, v in named.items() if not isinstance(v, Tensor | None)}
        named |= dict(thing.named_parameters(recurse=False)) | dict(
            thing.named_buffers(recurse=False)
        )
        named.pop("training", None)
    return type(thing).__name__, {key: _settings(value, 1) for key, value in sorted(named.items())}


def _sources(thing: Any) -> Iterator[str]:
    """What the user's own functions say. A notebook's cells can be read too."""
    thing = thing.func if isinstance(thing, partial) else thing
    members = [thing, *(value for base in type(thing).__mro__ for value in vars(base).values())]
    for function in members:
        if inspect.isfunction(function) and is_users_module(function.__module__):
            with suppress(OSError):  # typed at a prompt
                yield meaning_of(".py", dedent(inspect.getsource(function)))


def describe_all(objects: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    return {role: describe(thing) for role, thing in objects.items()}


def refuse_other_objects(
    now: Mapping[str, Any], known: list[Mapping[str, Any]], folder: object, *, is_over: bool
) -> None:
    """`known` has them as they were at the first start and at the last end: training changes some.

    With an edited method a run may go on, but its old result is not that of the new code.
    """
    aspects = {"structure": "its layers or settings differ"}
    if is_over:
        aspects["code"] = "its code has changed"
    for role in COMPARED:
        for aspect, problem in aspects.items():
            earlier = [one[role][aspect] for one in known if role in one]
            if role in now and earlier and now[role][aspect] not in earlier:
                raise UsageError(
                    f"{folder} holds a run of another {role}: {problem}. Choose another folder."
                )
