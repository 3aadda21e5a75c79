"""The maximal update parametrization (muP) of one model, relative to its base model.

It lives in the initial weights and the optimizer's rates wherever it can, so that a checkpoint's
weights fit the plain model. Only a tied readout and the scale of attention change a forward pass.
"""

import copy
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

MARK = "_has_mup"  # on a model whose weights are scaled already


@dataclass(frozen=True)
class WeightScale:
    """How a weight compares with the base model's. The two fans are ratios."""

    fan_in: float  # of the length of the sum in which it is used
    fan_out: float
    base_shape: list[int]
    initial: float = 1.0  # multiplies the values that the constructor drew

    @property
    def role(self) -> Literal["input", "hidden", "readout"]:
        if self.fan_in == 1:
            return "input"
        return "readout" if self.fan_out == 1 else "hidden"

    @property
    def size(self) -> float:
        """Return how large its initial values should be, against the base model's."""
        return self.fan_in ** (-1 if self.role == "readout" else -0.5)


@dataclass(frozen=True)
class InputMultiplier:
    """A forward pre-hook of a linear layer. It scales the product, and not the bias."""

    factor: float

    def __call__(self, _layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return (inputs[0] * self.factor,)


@dataclass(frozen=True)
class Scaling:
    """All that differs from the plain model. At the base size that is nothing."""

    weights: dict[str, WeightScale] = field(default_factory=dict)
    multipliers: dict[str, float] = field(default_factory=dict)  # of tied readouts, by module
    attributes: dict[str, float] = field(default_factory=dict)  # such as attention's scale

    def to_checkpoint(self) -> dict[str, Any]:
        return {"mup": asdict(self)} if self.weights else {}

    @classmethod
    def from_checkpoint(cls, checkpoint: dict[str, Any]) -> "Scaling":
        if not (stored := checkpoint.get("mup")):
            return cls()
        weights = {name: WeightScale(**one) for name, one in stored["weights"].items()}
        return cls(weights, stored["multipliers"], stored["attributes"])

    @torch.no_grad()
    def apply(self, model: nn.Module) -> None:
        """Scale a model in place. Doing so again, as after another `fit`, changes nothing."""
        for name, scale in () if vars(model).get(MARK) else self.weights.items():
            if scale.initial != 1:
                model.get_parameter(name).mul_(scale.initial)
        self.apply_to_forward(model)

    def apply_to_forward(self, model: nn.Module) -> None:
        """Prepare a model for weights that were trained with this scaling."""
        if self.weights:
            vars(model)[MARK] = True
        set_attributes(model, self.attributes)
        for name, factor in self.multipliers.items():
            layer = model.get_submodule(name)
            _remove_multiplier(layer)
            layer.register_forward_pre_hook(InputMultiplier(factor))

    def norm_factors(self) -> dict[str, float]:
        """Return what makes each gradient's norm count as much as at the base size."""
        return {name: (one.fan_out / one.fan_in) ** 0.5 for name, one in self.weights.items()}


def set_attributes(model: nn.Module, values: dict[str, float]) -> None:
    for path, value in values.items():
        owner, _, name = path.rpartition(".")
        setattr(model.get_submodule(owner), name, value)


def _remove_multiplier(layer: nn.Module) -> None:
    hooks = layer._forward_pre_hooks  # a handle wouldn't follow a copy of the model
    for key in [key for key, hook in hooks.items() if isinstance(hook, InputMultiplier)]:
        del hooks[key]


def without_multipliers(model: nn.Module, scaling: Scaling) -> nn.Module:
    """Return a copy whose tied readouts have weights of their own, with the multiplier in them."""
    model = copy.deepcopy(model)
    for name, factor in scaling.multipliers.items():
        layer: Any = model.get_submodule(name)
        _remove_multiplier(layer)
        layer.weight = nn.Parameter(layer.weight.detach() * factor)
    return model
