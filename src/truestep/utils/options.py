"""How config keys are declared: each with its type, its range and what a resume may do with it.

A key's default repeats the YAML's, and a test keeps the two equal. It fills in what a config saved
by an earlier release, or a user's own option file, doesn't have.
"""

import inspect
import os
from collections.abc import Mapping
from enum import IntEnum
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr

from truestep.errors import UsageError
from truestep.utils import user_code
from truestep.utils.concealing import reveal
from truestep.utils.environment import expanded


class OnResume(IntEnum):
    """What happens if a key differs from the saved run's, from the mildest to the strictest."""

    FREE = 0  # it changes speed or logging, not the experiment
    MOVED = 1  # a file's place; its content is compared separately
    APPLIED = 2  # the experiment changes from here on, which the run records
    APPLIED_IF_SET = 3  # the same, but not to or from null
    ON_FORK = 4  # only a fork may change it
    REFUSED = 5


T = TypeVar("T")
Free = Annotated[T, OnResume.FREE]
Moved = Annotated[T, OnResume.MOVED]
Applied = Annotated[T, OnResume.APPLIED]
AppliedIfSet = Annotated[T, OnResume.APPLIED_IF_SET]
OnFork = Annotated[T, OnResume.ON_FORK]
Refused = Annotated[T, OnResume.REFUSED]


def _as_text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value  # a column may be named 2024


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _as_whole(value: Any) -> Any:
    return int(value) if type(value) is float and value.is_integer() else value


def _absolute(path: str) -> str:
    return os.path.abspath(expanded(path))  # noqa: PTH100 (keeps links as typed)


Count = Annotated[int, Field(ge=1)]
LargeCount = Annotated[Count, BeforeValidator(_as_whole)]  # which may be typed as 2e9
Whole = Annotated[int, Field(ge=0)]
AtLeastTwo = Annotated[int, Field(ge=2)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, BeforeValidator(_as_text)]
Names = Annotated[list[Name], BeforeValidator(_as_list)]
Location = Annotated[Name, AfterValidator(_absolute)]
Auto = Literal["auto"]

# `name` says which option a section is, so a constructor argument of that name is kept under this.
NAME_ARGUMENT = "_name_"


class Section(BaseModel):
    """A group of config keys. A key without a rule for resuming has `unmarked_keys`."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)
    unmarked_keys: ClassVar[OnResume] = OnResume.REFUSED

    def __setstate__(self, state: dict[Any, Any]) -> None:
        self.model_rebuild()  # before 2.14, pydantic doesn't build a class that is only unpickled
        super().__setstate__(state)

    def on_resume(self, key: str) -> OnResume:
        """Return the rule for resuming of a key, which may lie in a nested section."""
        name, _, inner_key = key.partition(".")
        if name not in type(self).model_fields:
            return self.unmarked_keys
        if isinstance(inner := getattr(self, name), Section):
            return inner.on_resume(inner_key)
        marks = type(self).model_fields[name].metadata
        return next((mark for mark in marks if isinstance(mark, OnResume)), self.unmarked_keys)


class Option(Section):
    """One option of a config group."""

    needs_extra: ClassVar[str | None] = None  # the name of a package and of its extra
    name: str

    @property
    def label(self) -> str:
        return self.name

    def check(self, group: str) -> None:
        """Refuse keys that are each in range, but make no sense together."""


class CustomOption(Option):
    """An option that names the user's own code. Keys that aren't declared are its arguments."""

    model_config = ConfigDict(extra="allow")
    arguments_on_resume: ClassVar[Mapping[str, OnResume]] = {}
    code: str | None = Field(None, alias="_target_")
    _given: Any = PrivateAttr(None)

    @property
    def label(self) -> str:
        return str(self.code)

    def on_resume(self, key: str) -> OnResume:
        return self.arguments_on_resume.get(key, super().on_resume(key))

    def check(self, group: str) -> None:
        if not self.code:
            raise UsageError(f"{group}=custom needs {group}._target_=module.Name, your own code.")
        user_code.check_reserved_keys(self._added_keys(), group)
        if group == "optimizer" and self._added_keys().get("_args_"):
            raise UsageError(
                "optimizer._args_ would take the place of the parameters. "
                "Give each argument by name, as +optimizer.NAME=…"
            )

    def give(self, made: Any) -> None:
        """Use this object instead of importing one, as `truestep.fit` does."""
        self._given = made

    @property
    def is_given(self) -> bool:
        return self._given is not None

    def locate(self, group: str) -> Any:
        return user_code.locate(self.label, f"{group}._target_")

    def _added_keys(self) -> dict[str, Any]:
        added = dict(self.model_extra or {})
        if NAME_ARGUMENT in added:
            added["name"] = added.pop(NAME_ARGUMENT)
        return added

    def arguments(self, group: str) -> dict[str, Any]:
        """Build the keyword arguments, without Hydra's reserved keys."""
        return user_code.keyword_arguments(reveal(self._added_keys()), group)

    def positional(self, group: str) -> list[Any]:
        """Build the arguments in `_args_`."""
        return user_code.positional_arguments(reveal(self._added_keys()), group)

    def instantiate(self, group: str, offered: Mapping[str, Any]) -> Any:
        """Build the user's object, with those `offered` arguments that its constructor names.

        `_partial_` leaves that call to truestep, and so changes nothing, except for a loss
        function: that stays partial until there are outputs and targets.
        """
        if self._given is not None:
            return self._given
        make, positional = self.locate(group), self.positional(group)
        arguments = self.arguments(group)
        if group == "task" and self._added_keys().get("_partial_") and not inspect.isclass(make):
            missing = user_code.missing_arguments(make, arguments, group, positional)
            if not set(missing) <= offered.keys():
                return partial(make, *positional, **arguments)
        fitted = user_code.fitted_arguments(make, arguments, group, offered, positional)
        return make(*positional, **fitted)
