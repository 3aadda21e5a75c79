"""A state dict's `_metadata`. Without it a module takes the dict for an old one, to convert."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import nn

Versions = Mapping[str, Any]  # by the module's name


def versions_in(state: Mapping[str, Any]) -> Versions | None:
    return getattr(state, "_metadata", None)


def with_versions(state: Mapping[str, Any], versions: Versions | None) -> dict[str, Any]:
    copied = OrderedDict(state)
    if versions is not None:
        vars(copied)["_metadata"] = versions
    return copied


def versions_for(model: nn.Module, saved: Mapping[str, Any]) -> Versions | None:
    """A checkpoint of truestep's that has none was written by the model's own code."""
    versions = versions_in(saved)
    return versions_in(model.state_dict()) if versions is None else versions
