"""Initialising weights, with the gain that suits each layer's activation."""

import math

import torch
from torch import nn

WEIGHTED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
RECTIFIERS = (nn.ReLU, nn.ReLU6, nn.GELU, nn.SiLU, nn.Mish, nn.PReLU)


def initialise(model: nn.Module, scheme: str) -> None:
    """`kaiming`, `xavier` or `orthogonal` for linear and convolution layers; biases become 0."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the bits of an orthogonal start depend on the threads
    for layer, gain in _gains(model).items():
        if scheme == "kaiming":
            nn.init.normal_(layer.weight, std=gain / math.sqrt(layer.weight[0].numel()))
        elif scheme == "xavier":
            nn.init.xavier_uniform_(layer.weight, gain)
        else:
            # Into a copy, since it needs a contiguous tensor and channels-last weights aren't.
            weight = nn.init.orthogonal_(layer.weight.new_empty(layer.weight.shape), gain)
            layer.weight.data.copy_(weight)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
    torch.set_num_threads(threads)


def _gains(model: nn.Module) -> dict[nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d, float]:
    """A layer's activation is the first that is registered after it and before the next layer."""
    gains, waiting = {}, None
    for _, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, WEIGHTED):
            gains[module], waiting = 1.0, module
        elif waiting is not None and (gain := _gain_of(module)) is not None:
            gains[waiting], waiting = gain, None
    return gains


def _gain_of(module: nn.Module) -> float | None:
    if isinstance(module, nn.LeakyReLU):
        return nn.init.calculate_gain("leaky_relu", module.negative_slope)
    if isinstance(module, RECTIFIERS):
        return nn.init.calculate_gain("relu")
    return nn.init.calculate_gain("tanh") if isinstance(module, nn.Tanh) else None
