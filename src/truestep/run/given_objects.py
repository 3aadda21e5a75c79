"""Recognising the objects that `fit` was given, which no config describes."""

import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from textwrap import dedent
from types import CodeType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from truestep.config.schema import Config
from truestep.errors import UsageError
from truestep.run.job import Job
from truestep.storage.code.discovery import is_users_module
from truestep.storage.code.meaning import digest, meaning_of
from truestep.utils.console import log
from truestep.utils.keys import SAMPLING_KEYS
from truestep.utils.options import CustomOption

RECIPES = ("optimizer", "scheduler")
COMPARED = ("model", "task", *RECIPES)  # the data has its fingerprint
DEEPEST = 3  # levels of containers that count among an object's settings
# The objects as they were at a run's first start and at its last end, since training changes some.
Descriptions = list[Mapping[str, Any]]


def name_of(thing: Any) -> str:
    is_named = hasattr(thing, "__qualname__") and hasattr(thing, "__module__")
    named = thing if is_named else type(thing)
    return f"{named.__module__}.{named.__qualname__}"


def give(config: Config, group: str, made: Any) -> None:
    """Put an object in the place of a group's custom option. Raise if that has arguments."""
    option = getattr(config, group)
    unused = [name for name in option.model_extra or () if f"{group}.{name}" not in SAMPLING_KEYS]
    if not isinstance(option, CustomOption) or (
        unused and not (group in RECIPES and callable(made))
    ):
        key = f"{group}.{unused[0]}" if unused else group
        raise UsageError(f"settings: {key} has no meaning here, since the {group} is an argument.")
    option.give(made)


def modules_behind(objects: Mapping[str, Any]) -> list[str]:
    """Return the names of the modules that define these objects and their submodules."""
    parts = [part for thing in objects.values() for part in _layers(thing)]
    return list(dict.fromkeys(getattr(part, "__module__", None) or "" for part in parts))


def _layers(thing: Any) -> list[Any]:
    """Return an object and its parts: submodules, or the schedulers and functions in a recipe."""
    if isinstance(thing, Mapping | list | tuple):
        parts = thing.values() if isinstance(thing, Mapping) else thing
        return [layer for part in parts for layer in _layers(part)]
    if isinstance(thing, LRScheduler):
        inner = (vars(thing).get(name, []) for name in ("lr_lambdas", "_schedulers"))
        return [thing, *_layers(list(inner))]
    return list(thing.modules()) if isinstance(thing, nn.Module) else [thing]


def describe(thing: Any) -> dict[str, str]:
    """Return an object's name, and digests of its structure and of its own code."""
    structure = re.sub(r" at 0x[0-9a-f]+", "", repr([_settings(part) for part in _layers(thing)]))
    seen: set[int] = set()
    sources = sorted({source for part in _layers(thing) for source in _sources(part, seen)})
    return {"name": name_of(thing), "structure": digest(structure), "code": digest(repr(sources))}


def _settings(thing: Any, depth: int = 0) -> Any:
    """Reduce an object to plain values: its public attributes, and the shapes of its tensors."""
    if isinstance(thing, bool | int | float | str | None):
        return thing
    if isinstance(thing, Tensor):
        return "lazy" if nn.parameter.is_lazy(thing) else list(thing.shape)
    if isinstance(thing, list | tuple) and depth < DEEPEST:
        return [_settings(item, depth + 1) for item in thing[:100]]
    if isinstance(thing, Mapping) and depth < DEEPEST:
        return [(str(key), _settings(item, depth + 1)) for key, item in islice(thing.items(), 100)]
    if isinstance(thing, Optimizer):
        groups = [] if depth else thing.param_groups
        return name_of(thing), [_settings(group, 1) for group in groups]
    if isinstance(thing, partial):
        return _settings([thing.func, thing.args, list(thing.keywords.items())], depth - 1)
    if inspect.isfunction(thing) and not depth:
        held = inspect.getclosurevars(thing).nonlocals.items()
        return name_of(thing), {key: value for key, value in held if isinstance(value, float | str)}
    if depth or inspect.isroutine(thing):
        return name_of(thing)
    named = {key: value for key, value in getattr(thing, "__dict__", {}).items() if key[0] != "_"}
    if isinstance(thing, nn.Module):
        # Other tensors are mostly what the last forward pass left there.
        named = {k: v for k, v in named.items() if not isinstance(v, Tensor | None)}
        named.update(thing.named_parameters(recurse=False))
        named.update(thing.named_buffers(recurse=False))
        named.pop("training", None)
    return type(thing).__name__, {key: _settings(value, 1) for key, value in sorted(named.items())}


def _sources(thing: Any, seen: set[int]) -> Iterator[str]:
    """Yield the meaning of the user's functions behind an object, also in a notebook's cells."""
    thing = thing.func if isinstance(thing, partial) else thing
    bases = (thing if isinstance(thing, type) else type(thing)).__mro__
    members = [thing, *(value for base in bases for value in vars(base).values())]
    for function in (getattr(m, "__func__", m) for m in members if inspect.isroutine(m)):
        is_new = id(function) not in seen
        if not (inspect.isfunction(function) and is_new and is_users_module(function.__module__)):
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
    """Yield the globals that code names, also inside the user's modules, as in `helpers.scaled`."""
    modules = [scope[name] for name in code.co_names if inspect.ismodule(scope.get(name))]
    for names in (scope, *(vars(module) for module in modules if is_users_module(module.__name__))):
        yield from ((name, names[name]) for name in code.co_names if name in names)
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _globals_of(inner, scope)


def _numbers_behind(function: Any) -> dict[str, Any]:
    """Return the numbers that a function takes from outside, as `lr` or as `args.lr`."""
    found = inspect.getclosurevars(function)
    outer = {**found.globals, **found.nonlocals, "defaults": function.__defaults__}
    for name, holder in list(outer.items()):
        members = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
        used = (*function.__code__.co_names, *function.__code__.co_consts)
        if not isinstance(holder, nn.Module | Optimizer):  # which training changes
            outer |= {
                f"{name}.{key}": members[key]
                for key in used
                if isinstance(key, str) and key in members
            }
    return {
        name: _settings(one, 1)
        for name, one in outer.items()
        if isinstance(one, int | float | tuple)
    }


def describe_all(objects: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    described = {role: describe(thing) for role, thing in objects.items()}
    for role in objects.keys() & RECIPES:
        numbers = [
            _numbers_behind(one) for one in _layers(objects[role]) if inspect.isfunction(one)
        ]
        described[role]["structure"] = digest(repr([described[role]["structure"], numbers]))
    if "model" in objects:
        plain = [weight for weight in objects["model"].parameters() if type(weight) is nn.Parameter]
        dense = [weight.detach() for weight in plain if not (weight.is_meta or weight.is_sparse)]
        firsts = [weight.flatten()[:8].tolist() for weight in dense]
        described["model"]["weights"] = digest(repr(firsts))
    return described


def differs_from_known(aspect: str, now: Mapping[str, str], role: str, known: Descriptions) -> bool:
    """Tell whether an aspect of an object differs from all of its known descriptions."""
    earlier = [one[role][aspect] for one in known if aspect in one.get(role, {})]
    return bool(earlier) and now[aspect] not in earlier


def refuse_other_objects(
    now: Mapping[str, Any], known: Descriptions, job: Job, *, is_over: bool
) -> None:
    """Raise if a folder's run is of another model or task, or of code that has changed."""
    folder, fix = job.shown, "Choose another folder."
    aspects = {"structure": f"its layers or settings differ. {fix}"}
    if is_over:
        aspects["code"] = f"its code has changed. {fix}"
    elif not job.accepts_edits:
        way_on = 'To go on from its weights with this code, add "code": "current" to the settings.'
        aspects["code"] = f"its code has changed. {fix} {way_on}"
    for role in COMPARED:
        for aspect, problem in aspects.items():
            if role in now and differs_from_known(aspect, now[role], role, known):
                raise UsageError(f"{folder} holds a run of another {role}: {problem}")
    # No refusal, since a script that sets no seed builds other weights each time.
    if is_over and differs_from_known("weights", now["model"], "model", known):
        log.warning(
            f"The run in {folder} began with other weights than this model has, and its own "
            "replace them. To train from these, choose another folder."
        )
