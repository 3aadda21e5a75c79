"""Recognising the objects that `fit` was given, which no config describes."""

import hashlib
import inspect
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from textwrap import dedent
from types import CodeType
from typing import Any

from torch import Tensor, nn

from truestep.config.schema import Config
from truestep.errors import UsageError
from truestep.storage.code.discovery import is_users_module
from truestep.storage.code.meaning import meaning_of
from truestep.utils.keys import SAMPLING_KEYS
from truestep.utils.options import CustomOption

log = logging.getLogger(__name__)

COMPARED = ("model", "task")  # the data has its fingerprint
DEEPEST = 3
Descriptions = list[Mapping[str, Any]]


def name_of(thing: Any) -> str:
    named = thing if hasattr(thing, "__qualname__") else type(thing)
    return f"{named.__module__}.{named.__qualname__}"


def give(config: Config, group: str, made: Any) -> None:
    option = getattr(config, group)
    idle = [name for name in option.model_extra or () if f"{group}.{name}" not in SAMPLING_KEYS]
    if not isinstance(option, CustomOption) or idle:
        key = f"{group}.{idle[0]}" if idle else group
        raise UsageError(f"settings: {key} has no meaning here, since the {group} is an argument.")
    option.give(made)


def modules_behind(objects: Mapping[str, Any]) -> list[str]:
    parts = [part for thing in objects.values() for part in _parts(thing)]
    return list(dict.fromkeys(getattr(part, "__module__", None) or "" for part in parts))


def _parts(thing: Any) -> list[Any]:
    return list(thing.modules()) if isinstance(thing, nn.Module) else [thing]


def describe(thing: Any) -> dict[str, str]:
    """Its name, and digests of its structure with its settings, and of its own code."""
    structure = re.sub(r" at 0x[0-9a-f]+", "", repr([_settings(part) for part in _parts(thing)]))
    seen: set[int] = set()
    sources = sorted({source for part in _parts(thing) for source in _sources(part, seen)})
    return {"name": name_of(thing), "structure": _digest(structure), "code": _digest(repr(sources))}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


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


def _sources(thing: Any, seen: set[int]) -> Iterator[str]:
    """What the user's own functions say, and those they use. A notebook's cells can be read too."""
    thing = thing.func if isinstance(thing, partial) else thing
    bases = (thing if isinstance(thing, type) else type(thing)).__mro__
    members = [thing, *(value for base in bases for value in vars(base).values())]
    for function in (getattr(m, "__func__", m) for m in members if inspect.isroutine(m)):
        if not inspect.isfunction(function) or id(function) in seen:
            continue
        if not is_users_module(function.__module__):
            continue
        seen.add(id(function))
        with suppress(OSError):  # typed at a prompt
            yield meaning_of(".py", dedent(inspect.getsource(function)))
        for name, value in _globals_of(function.__code__, function.__globals__):
            if inspect.isfunction(value) or inspect.isclass(value):
                yield from _sources(value, seen)
            elif isinstance(value, int | float | str) and name.isupper() and "SEED" not in name:
                yield f"{name} = {value!r}"


def _globals_of(code: CodeType, scope: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Also those of the user's modules that it names, as in `helpers.scaled`."""
    modules = [scope[name] for name in code.co_names if inspect.ismodule(scope.get(name))]
    for names in (scope, *(vars(module) for module in modules if is_users_module(module.__name__))):
        yield from ((name, names[name]) for name in code.co_names if name in names)
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _globals_of(inner, scope)


def describe_all(objects: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    described = {role: describe(thing) for role, thing in objects.items()}
    if "model" in objects:
        plain = [weight for weight in objects["model"].parameters() if type(weight) is nn.Parameter]
        firsts = [
            w.detach().flatten()[:8].tolist() for w in plain if not (w.is_meta or w.is_sparse)
        ]
        described["model"]["weights"] = _digest(repr(firsts))
    return described


def differs(aspect: str, now: Mapping[str, str], role: str, known: Descriptions) -> bool:
    """From both the first start and the last end, which `known` has: training changes some."""
    earlier = [one[role][aspect] for one in known if aspect in one.get(role, {})]
    return bool(earlier) and now[aspect] not in earlier


def refuse_other_objects(
    now: Mapping[str, Any], known: Descriptions, folder: object, *, is_over: bool
) -> None:
    """With an edited method a run may go on, but its old result is not that of the new code."""
    aspects = {"structure": "its layers or settings differ"}
    if is_over:
        aspects["code"] = "its code has changed"
    for role in COMPARED:
        for aspect, problem in aspects.items():
            if role in now and differs(aspect, now[role], role, known):
                raise UsageError(
                    f"{folder} holds a run of another {role}: {problem}. Choose another folder."
                )
    # No refusal, since a script that sets no seed builds other weights each time.
    if is_over and differs("weights", now["model"], "model", known):
        log.warning(
            f"The run in {folder} began with other weights than this model has, and its own "
            "replace them. To train from these, choose another folder."
        )
