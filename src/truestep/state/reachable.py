"""Finding all that can be reached from a user's objects, and can hold state."""

import inspect
import io
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from enum import Enum
from functools import cache, partial
from itertools import islice
from operator import is_
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

from truestep.state.generators import Generator, is_generator
from truestep.state.namespaces import (
    Cells,
    ClassValues,
    Members,
    Namespace,
    TensorMembers,
    attributes_of,
    outer_names,
)
from truestep.task import Task
from truestep.utils.environment import LIBRARY_FOLDERS
from truestep.utils.global_generators import TWISTERS
from truestep.utils.tensors import is_dense

DEEPEST = 8  # containers, objects and functions, from the nearest module
MOST_ITEMS = 1000  # a longer container is data: its members count, but not what is inside them
IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes})
MODULE_PARTS = ("_parameters", "_buffers", "_modules")
Container = dict | list | set | deque


class Reachable:
    """What can be reached from some objects. Each thing is listed once, under its first path.

    With `shared`, that includes what their code shares with other code: closures, the attributes
    of classes, and globals. What is in `skipped` is not looked into.
    """

    def __init__(
        self, roots: Mapping[str, object], *, shared: bool = True, skipped: Iterable[object] = ()
    ) -> None:
        self.namespaces: dict[str, Namespace] = {}
        self.owners: dict[str, object] = {}  # the objects and functions that have those
        self.containers: dict[str, Any] = {}
        self.tensors: dict[str, Tensor] = {}
        self.arrays: dict[str, np.ndarray] = {}
        self.generators: dict[str, Generator] = {}
        self.names: set[str] = set()  # of the globals and attributes in the user's functions
        self._seen = {id(one): one for one in skipped}
        self._shared: deque[tuple[str, Any, int]] = deque()
        for path, root in roots.items():
            self._visit(path, root, 0)
        while shared and self._shared:  # last, so that a thing is named by its attribute
            self._visit_code(*self._shared.popleft())

    def private_generators(self) -> dict[str, Generator]:
        """Return the generators other than the global ones, which a bound method may lead to."""
        shared = (*TWISTERS, torch.default_generator)
        return {path: one for path, one in self.generators.items() if one not in shared}

    def without_weights(self) -> "Reachable":
        """Leave out the modules' parameters, which FSDP swaps, and return self."""
        weights = {p for p, t in self.tensors.items() if isinstance(t, nn.Parameter)}
        self.tensors = {p: tensor for p, tensor in self.tensors.items() if p not in weights}
        kept = (p for p in self.namespaces if p not in weights and not p.endswith("._parameters"))
        self.namespaces = {path: self.namespaces[path] for path in kept}
        return self

    def _visit(self, path: str, value: Any, depth: int) -> None:
        if type(value) in IMMUTABLE or id(value) in self._seen:
            return
        depth = 0 if isinstance(value, nn.Module) else depth + 1
        if depth > DEEPEST:
            return
        self._seen[id(value)] = value
        if isinstance(value, Container | tuple):
            self._visit_container(path, value, depth)
        elif isinstance(value, Tensor):
            self._visit_tensor(path, value, depth)
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and value.dtype.kind in "biufc":
                self.arrays[path] = value
        elif is_generator(value):
            self.generators[path] = value
        elif isinstance(value, MethodType):
            self._visit(path, value.__self__, depth)
            self._visit(f"{path}.method", value.__func__, depth)
        elif isinstance(value, partial):
            self._visit(path, (value.func, *value.args, *value.keywords.values()), depth)
        elif isinstance(value, FunctionType | type):
            self._shared.append((path, value, depth))
        elif holds_state(value):
            self._visit_object(path, value, depth)

    def _visit_container(self, path: str, items: Any, depth: int) -> None:
        if not isinstance(items, tuple):
            self.containers[path] = items
        pairs = items.items() if isinstance(items, dict) else enumerate(items)
        for index, (key, item) in enumerate(islice(pairs, MOST_ITEMS)):
            # Other keys, such as parameters or their ids, have no name that a new process shares.
            self._visit(f"{path}.{key if isinstance(key, str) else index}", item, depth)

    def _visit_tensor(self, path: str, tensor: Tensor, depth: int) -> None:
        # FSDP's StaleWeight can't be read. To import that class would import the compiler.
        if hasattr(tensor, "stands_for") or nn.parameter.is_lazy(tensor):
            return
        if is_dense(tensor) and tensor.is_leaf and not tensor.is_meta:
            self.tensors[path] = tensor
            if isinstance(tensor, nn.Parameter):
                self._add_namespace(path, TensorMembers(tensor), depth)

    def _visit_object(self, path: str, value: Any, depth: int) -> None:
        self.owners[path] = value
        if isinstance(value, torch.jit.ScriptModule):  # whose dict holds none of its tensors
            for name, tensor in [*value.named_parameters(), *value.named_buffers()]:
                self._visit(f"{path}.{name}", tensor, depth)
            return
        attributes = attributes_of(value)
        for part in MODULE_PARTS if isinstance(value, nn.Module) else ():
            self._seen[id(attributes[part])] = self.namespaces[f"{path}.{part}"] = attributes[part]
            for name, member in attributes[part].items():
                self._visit(f"{path}.{name}", member, depth)
        self._add_namespace(path, attributes, depth)
        self._visit(path, type(value), depth)

    def _add_namespace(self, path: str, namespace: Namespace, depth: int) -> None:
        self.namespaces[path] = namespace
        for name, value in list(namespace.items()):
            self._visit(f"{path}.{name}", value, depth)

    def _visit_code(self, path: str, code: Any, depth: int) -> None:
        if isinstance(code, FunctionType):
            self._visit_function(path, code, depth)
        elif _is_users(code.__module__):
            name = f"{code.__module__}.{code.__qualname__}"
            self._add_namespace(name, ClassValues(code), depth)
            for key, member in vars(code).items():
                if key != "__init__":  # which has run
                    function = getattr(member, "__func__", getattr(member, "fget", member))
                    self._visit(f"{name}.{key}", function, depth)
            self._visit(name, code.__bases__, depth - 1)

    def _visit_function(self, path: str, function: FunctionType, depth: int) -> None:
        names = outer_names(function.__code__)
        cells = Cells(function, [name for name in names if name in function.__code__.co_freevars])
        module = sys.modules.get(function.__globals__.get("__name__", ""))
        if not _is_users(getattr(module, "__name__", "")):  # but it may wrap a user's function
            wrapped = tuple(one for one in cells.values() if inspect.isroutine(one))
            self._visit(path, (*wrapped, getattr(function, "__wrapped__", None)), depth)
            return
        self.names.update(names, function.__code__.co_names)
        # By its own name, since its first path may lead through one of truestep's wrappers.
        path = function.__qualname__.replace(".<locals>", "")
        while f"{path}.closure" in self.namespaces:
            path += "+"
        self._add_namespace(f"{path}.closure", cells, depth)
        self._add_namespace(f"{path}.attributes", vars(function), depth)
        self._visit(f"{path}.defaults", function.__defaults__, depth)
        self._visit_globals(module, [name for name in names if name not in cells.names], depth)
        for name in names:  # as in `settings.step += 1`
            other = function.__globals__.get(name)
            if isinstance(other, ModuleType) and _is_users(other.__name__):
                self._visit_globals(other, function.__code__.co_names, depth)

    def _visit_globals(self, module: Any, names: Iterable[str], depth: int) -> None:
        path = f"{module.__name__}.globals"
        members: Any = self.namespaces.setdefault(path, Members(module))
        for name in names:
            members.names[name] = None
            self._visit(f"{module.__name__}.{name}", vars(module).get(name), depth)


def held_by(roots: Mapping[str, object], kind: Any) -> list[object]:
    """Return the objects of this kind that can be reached from the roots, other than those."""
    owners = Reachable(roots).owners.values()
    return [
        one for one in owners if isinstance(one, kind) and all(one is not r for r in roots.values())
    ]


def members_of(container: Any) -> list[Any]:
    """List a container's members. A dict's keys come before its values."""
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def has_members(container: Any, members: list[Any]) -> bool:
    """Return whether a container holds these very objects."""
    return len(now := members_of(container)) == len(members) and all(map(is_, now, members))


def entry_name(path: str, key: object) -> str:
    """Name an entry of the namespace at this path, as its user would."""
    owner, _, last = path.rpartition(".")
    return f"{owner if last in (*MODULE_PARTS, 'closure', 'attributes', 'globals') else path}.{key}"


def holds_state(value: object) -> bool:
    """Return whether an object's attributes are the run's state, unlike a library's logger's."""
    if isinstance(value, nn.Module | Task | Dataset | Sampler | SimpleNamespace):
        return True
    package = type(value).__module__ or ""
    if isinstance(value, ModuleType | type | Enum | DataLoader | io.IOBase):
        return False
    if _is_users(package) or package.startswith("torchvision."):
        return True
    if package.startswith(("truestep.", "torch.distributed.")) or not hasattr(value, "__dict__"):
        return False
    if is_dataclass(value) or hasattr(type(value), "state_dict"):
        return True
    is_estimator = hasattr(type(value), "get_params")  # of scikit-learn
    held = (isinstance(one, Tensor | np.ndarray | nn.Module) for one in vars(value).values())
    return is_estimator or (any(held) and not isinstance(value, Iterator))


@cache
def _is_users(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    if module == "__main__" or module not in sys.modules:  # the latter was loaded from its path
        return bool(module)
    return isinstance(file, str) and not (
        file.startswith(LIBRARY_FOLDERS) or module.startswith("truestep.")
    )
