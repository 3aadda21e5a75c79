"""The places in which code keeps named values, each as a mutable mapping.

They are an object's attributes, a class's, a function's closure, and the globals that it names.
"""

import dis
import inspect
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import suppress
from functools import cache
from itertools import pairwise
from types import CodeType, FunctionType, MemberDescriptorType
from typing import Any

Namespace = MutableMapping[str, Any]
ADDS_TO_A_LOG = ("append", "extend", "add")


class Members(Namespace):
    """The named attributes of an object, a class or a module, where it has them."""

    def __init__(self, owner: Any, names: Iterable[str] = ()) -> None:
        self.owner, self.names = owner, dict.fromkeys(names)

    def __iter__(self) -> Iterator[str]:
        return (name for name in self.names if hasattr(self.owner, name))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Any:
        try:
            return getattr(self.owner, name)
        except AttributeError:
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self.owner, name, value)

    def __delitem__(self, name: str) -> None:
        delattr(self.owner, name)


class ClassValues(Members):
    """What a class holds besides its methods and properties."""

    def __iter__(self) -> Iterator[str]:
        for name, value in list(vars(self.owner).items()):
            if not (name.startswith(("__", "_abc_")) or hasattr(type(value), "__get__")):
                yield name


class TensorMembers(Members):
    """What is set on a tensor: its own attributes, whether it trains, and its hooks."""

    def __iter__(self) -> Iterator[str]:
        return iter(["requires_grad", "_backward_hooks", *vars(self.owner)])


class Cells(Members):
    """The variables that a function closes over."""

    def __init__(self, function: FunctionType, names: Iterable[str]) -> None:
        super().__init__(function, names)
        cells = function.__closure__ or ()
        self._cells = dict(zip(function.__code__.co_freevars, cells, strict=True))

    def __iter__(self) -> Iterator[str]:
        return (name for name in self.names if name in self)

    def __getitem__(self, name: str) -> Any:
        with suppress(ValueError):  # an empty cell
            return self._cells[name].cell_contents
        raise KeyError(name)

    def __setitem__(self, name: str, value: Any) -> None:
        self._cells[name].cell_contents = value

    def __delitem__(self, name: str) -> None:
        del self._cells[name].cell_contents


def attributes_of(value: object) -> Namespace:
    """Return an object's attributes, whether it keeps them in a dict or in slots."""
    if isinstance(getattr(value, "__dict__", None), dict):
        return vars(value)
    members = (item for base in type(value).__mro__ for item in vars(base).items())
    return Members(value, [name for name, one in members if type(one) is MemberDescriptorType])


@cache
def outer_names(code: CodeType) -> tuple[str, ...]:
    """Name the globals and closure variables that code uses, without those it only appends to.

    Such a list is the user's log. Nothing in a run depends on it, so it is left alone.
    """
    names = []
    for use, following in pairwise(dis.get_instructions(code)):
        is_outer = use.opname.endswith("_GLOBAL") or use.opname.endswith("_DEREF")
        is_logging = following.opname.startswith("LOAD") and following.argval in ADDS_TO_A_LOG
        if is_outer and not is_logging:
            names.append(use.argval)
    for inner in filter(inspect.iscode, code.co_consts):
        names += outer_names(inner)
    return tuple(dict.fromkeys(names))
