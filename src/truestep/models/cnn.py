"""A small convolutional network."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from truestep.data.pixels import channels_are_last
from truestep.errors import UsageError
from truestep.models.mlp import ACTIVATIONS, Activation
from truestep.models.model_config import ModelConfig
from truestep.utils.options import Count, Fraction, Whole

LARGEST_FINAL_SIDE = 7
# No device can be asked whether its kernels are right, and MPS's BatchNorm gradients are not.
CHANNELS_LAST_DEVICES = ("cpu", "cuda")


class CNNConfig(ModelConfig):
    channels: Annotated[list[Count], Field(min_length=1)] = [32, 64]
    convs_per_stage: Count = 1
    width: Whole = 128
    activation: Activation = "relu"
    dropout: Fraction = 0.0
    norm: Literal["batch", "layer"] | None = "batch"

    def create(self, input_shape: list[int], outputs: int) -> nn.Module:
        return CNN(self, input_shape, outputs)

    def lay_out(self, model: nn.Module, device: torch.device) -> None:
        if device.type not in CHANNELS_LAST_DEVICES:
            model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]


class CNN(nn.Module):
    """Stages of 3x3 convolutions that each end by halving the image, then a dense head."""

    def __init__(self, config: CNNConfig, input_shape: Sequence[int], out_features: int) -> None:
        super().__init__()
        if len(input_shape) not in (2, 3):
            raise UsageError(
                f"model=cnn needs images, but an example has shape {tuple(input_shape)}. "
                "Use model=mlp."
            )
        self.input_has_channels_last = channels_are_last(input_shape)
        if self.input_has_channels_last:
            input_shape = [input_shape[2], *input_shape[:2]]
        depth, *sides = [1, *input_shape][-3:]

        self.stages = nn.ModuleList()
        activation = ACTIVATIONS[config.activation]
        for count in config.channels:
            stage = nn.Sequential()
            for conv in range(config.convs_per_stage):
                stage.append(nn.Conv2d(depth, count, 3, padding=1, bias=config.norm is None))
                if conv == config.convs_per_stage - 1 and min(sides) > 1:
                    stage.append(nn.MaxPool2d(2))  # first, so what follows has a quarter to do
                    sides = [side // 2 for side in sides]
                if config.norm == "batch":
                    stage.append(nn.BatchNorm2d(count))
                elif config.norm == "layer":
                    stage.append(nn.GroupNorm(1, count))
                stage.append(activation())
                depth = count
            self.stages.append(stage)

        # Large images are averaged down, or the head would hold nearly all the weights.
        window = [math.ceil(side / LARGEST_FINAL_SIDE) for side in sides]
        self.pool = nn.AvgPool2d((window[0], window[1])) if max(window) > 1 else nn.Identity()
        features = depth * (sides[0] // window[0]) * (sides[1] // window[1])
        self.head = nn.Sequential(nn.Flatten())
        if config.width:
            self.head.extend([nn.Linear(features, config.width), activation()])
            features = config.width
        self.head.extend([nn.Dropout(config.dropout), nn.Linear(features, out_features)])
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() == 3:
            x = x.unsqueeze(1)
        elif self.input_has_channels_last:
            x = x.permute(0, 3, 1, 2)
        x = x.float()
        if x.device.type not in CHANNELS_LAST_DEVICES:
            x = x.clone(memory_format=torch.contiguous_format)
        for stage in self.stages:
            x = stage(x)
        return self.head(self.pool(x))
