"""A multi-layer perceptron, and a variant with binary activations."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from truestep.models.model_config import ModelConfig
from truestep.utils.options import Count, Fraction, Whole

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
}
Activation = Literal["relu", "leaky_relu", "gelu", "silu", "tanh", "sigmoid"]
NORMS = {"batch": nn.BatchNorm1d, "layer": nn.LayerNorm}


class MLPConfig(ModelConfig):
    depth: Whole = 2
    width: Count = 128
    activation: Activation = "relu"
    dropout: Fraction = 0.0
    norm: Literal["batch", "layer"] | None = None

    def create(self, input_shape: list[int], outputs: int) -> nn.Module:
        return MLP(self, math.prod(input_shape), outputs)


class MLP(nn.Module):
    def __init__(self, config: MLPConfig, in_features: int, out_features: int) -> None:
        super().__init__()
        self.hidden = nn.ModuleList()
        for _ in range(config.depth):
            # BatchNorm would cancel a bias.
            block = nn.Sequential(nn.Linear(in_features, config.width, bias=config.norm != "batch"))
            if config.norm:
                block.append(NORMS[config.norm](config.width))
            block.append(ACTIVATIONS[config.activation]())
            if config.dropout:
                block.append(nn.Dropout(config.dropout))
            self.hidden.append(block)
            in_features = config.width
        self.head = nn.Linear(in_features, out_features)

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1).float()
        for block in self.hidden:
            x = block(x)
        return self.head(x)


def _sign(x: Tensor) -> Tensor:
    """Return -1 or 1 for each element, and never 0."""
    return (x >= 0).to(x.dtype) * 2 - 1


class SignWithStraightThrough(torch.autograd.Function):
    """The sign, with a backward that lets the gradient through wherever |x| <= 1.

    This is the pattern for a model with its own `autograd.Function`.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return _sign(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return gradients[0] * (x.abs() <= 1)


class Sign(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        # An exported file can't hold a Python Function, and needs no backward.
        return SignWithStraightThrough.apply(x) if torch.is_grad_enabled() else _sign(x)


class BinaryMLPConfig(ModelConfig):
    depth: Whole = 2
    width: Count = 128

    def create(self, input_shape: list[int], outputs: int) -> nn.Module:
        layers = MLPConfig(name="mlp", depth=self.depth, width=self.width, norm="layer")
        model = layers.create(input_shape, outputs)
        for index in range(self.depth):
            model.set_submodule(f"hidden.{index}.2", Sign())  # after the linear layer and its norm
        return model
