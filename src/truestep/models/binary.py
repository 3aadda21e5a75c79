"""A perceptron with binary activations: the pattern for a model with its own autograd.Function."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from truestep.models.model_config import ModelConfig
from truestep.utils.options import Count, Whole


def sign(x: Tensor) -> Tensor:
    """-1 or 1, and never 0."""
    return (x >= 0).to(x.dtype) * 2 - 1


class SignWithStraightThrough(torch.autograd.Function):
    """The sign has no slope, so backward lets the gradient through wherever |x| <= 1."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return sign(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return gradients[0] * (x.abs() <= 1)


class Sign(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        # An exported file can't hold a Python Function, and needs no backward.
        return SignWithStraightThrough.apply(x) if torch.is_grad_enabled() else sign(x)


class BinaryMLPConfig(ModelConfig):
    depth: Whole = 2
    width: Count = 128

    def create(self, input_shape: list[int], outputs: int) -> nn.Module:
        return BinaryMLP(math.prod(input_shape), outputs, self.depth, self.width)


class BinaryMLP(nn.Module):
    def __init__(self, in_features: int, out_features: int, depth: int, width: int) -> None:
        super().__init__()
        sizes = [in_features] + [width] * depth
        self.hidden = nn.ModuleList(
            nn.Sequential(nn.Linear(size, width), nn.LayerNorm(width), Sign())
            for size in sizes[:-1]
        )
        self.head = nn.Linear(sizes[-1], out_features)

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1).float()
        for block in self.hidden:
            x = block(x)
        return self.head(x)
