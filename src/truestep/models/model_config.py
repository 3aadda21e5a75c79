"""The keys that all models share, the option that names a user's own, and freezing."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field, PrivateAttr, ValidationError
from torch import nn

from truestep.data.source import DataConfig
from truestep.data.spec import DataSpec
from truestep.errors import UsageError, did_you_mean
from truestep.models.initial_weights import initialise
from truestep.utils.keys import flatten, show
from truestep.utils.modules import select
from truestep.utils.options import CustomOption, Names, Option

A_MAPPING = "the base model's own keys in braces, such as {width:32}"


class ModelConfig(Option):
    reads_tokens: ClassVar[bool] = False

    init: Literal["default", "kaiming", "xavier", "orthogonal"] = "default"
    freeze: Names = []
    mup_base: Annotated[dict[str, Any], Field(description=A_MAPPING, min_length=1)] | None = None

    def create(self, input_shape: list[int], outputs: int) -> nn.Module:
        """Build the model for examples of this shape, with this many numbers in its output."""
        raise NotImplementedError

    def build(self, spec: DataSpec) -> nn.Module:
        model = self._create_for(spec)
        if self.init != "default":
            initialise(model, self.init)
        return model

    def base_config(self) -> "ModelConfig":
        """Return the config of the model that `mup_base` describes."""
        plain = self.model_dump(by_alias=True) | {"mup_base": None}
        for key, value in flatten(self.mup_base or {}).items():
            *outer, name = key.removeprefix("model.").split(".")
            node: Any = plain
            for part in outer:
                node = node.get(part) if isinstance(node, dict) else None
            is_known = isinstance(node, dict) and (name in node or isinstance(self, CustomOption))
            if not is_known:
                hint = did_you_mean(key, flatten(plain))
                raise UsageError(f"model.mup_base: the model has no key {key}.{hint}")
            node[name] = value
        try:
            (base := self.model_validate(plain)).check("model")
        except (ValidationError, UsageError) as error:
            problem = error if isinstance(error, UsageError) else error.errors()[0]["msg"]
            raise UsageError(
                f"model.mup_base={show(self.mup_base)} is no model: {problem}"
            ) from None
        return base

    def build_base(self, spec: DataSpec) -> nn.Module:
        return self.base_config().build(spec)

    def lay_out(self, model: nn.Module, device: torch.device) -> None:
        """Choose the memory format for training on this device. A user's model keeps its own."""

    def _create_for(self, spec: DataSpec) -> nn.Module:
        if spec.input_shape is None or spec.outputs is None:
            raise UsageError(
                f"model={self.name} can't tell its sizes from this data. Use model=custom."
            )
        return self.create(spec.input_shape, spec.outputs)

    def check_fits(self, data: DataConfig, task: str) -> None:
        """Raise if this model can't take this kind of data."""
        if self.reads_tokens and not (data.holds_tokens or task == "language_model"):
            raise UsageError(
                f"model={self.name} needs data=text, or data=custom with task=language_model."
            )
        if data.holds_tokens and not self.reads_tokens:
            raise UsageError(
                f"data={data.name} needs a language model: add model=gpt, or model=custom."
            )


class CustomModelConfig(ModelConfig, CustomOption):
    _given_base: nn.Module | None = PrivateAttr(None)

    def give_base(self, base: nn.Module) -> None:
        self._given_base = base

    def build_base(self, spec: DataSpec) -> nn.Module:
        if not self.is_given:
            return super().build_base(spec)
        if self._given_base is None:
            raise UsageError("fit can't build a base model from keys. Give it one as mup_base=.")
        base = copy.deepcopy(self._given_base)
        if self.init != "default":
            initialise(base, self.init)
        return base

    def _create_for(self, spec: DataSpec) -> nn.Module:
        model = self.instantiate("model", spec.sizes())
        if not isinstance(model, nn.Module):
            raise UsageError(f"model._target_={self.code} gave {type(model)}, not an nn.Module.")
        return model

    def check_fits(self, data: DataConfig, task: str) -> None:
        """Accept any data, since only a first batch can tell."""


def freeze(model: nn.Module, patterns: Sequence[str], undo: ExitStack) -> dict[str, bool]:
    """Stop training the matching parameters. Return, by name, whether each was trainable."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    names = [name for pattern in patterns for name in select(pattern, parameters, "model.freeze")]
    was_trainable = {name: parameters[name].requires_grad for name in names}
    for name in names:
        if parameters[name].requires_grad:
            undo.callback(_thaw, model, name)  # by name, since sharding replaces the parameter
            parameters[name].requires_grad_(False)
    return was_trainable


def _thaw(model: nn.Module, name: str) -> None:
    dict(model.named_parameters(remove_duplicate=False))[name].requires_grad_(True)
