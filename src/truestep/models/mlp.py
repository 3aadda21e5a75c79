"""A multi-layer perceptron."""

import math
from collections.abc import Callable
from typing import Literal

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
