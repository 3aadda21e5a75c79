"""A small convolutional network."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from truestep.errors import UsageError
from truestep.models.layers import ACTIVATIONS
from truestep.models.structure import channels_are_last

LARGEST_FINAL_SIDE = 7


class CNN(nn.Module):
    """Stages of 3x3 convolutions that each end by halving the image, then a dense head."""

    def __init__(
        self,
        input_shape: Sequence[int],
        out_features: int,
        channels: Sequence[int] = (32, 64),
        convs_per_stage: int = 1,
        width: int = 128,
        activation: str = "relu",
        dropout: float = 0.0,
        norm: str | None = "batch",
    ) -> None:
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
        for count in channels:
            stage = nn.Sequential()
            for conv in range(convs_per_stage):
                stage.append(nn.Conv2d(depth, count, 3, padding=1, bias=norm is None))
                if conv == convs_per_stage - 1 and min(sides) > 1:
                    stage.append(nn.MaxPool2d(2))  # first, so what follows has a quarter to do
                    sides = [side // 2 for side in sides]
                if norm:
                    stage.append(
                        nn.BatchNorm2d(count) if norm == "batch" else nn.GroupNorm(1, count)
                    )
                stage.append(ACTIVATIONS[activation]())
                depth = count
            self.stages.append(stage)

        # Large images are averaged down, or the head would hold nearly all the weights.
        window = [math.ceil(side / LARGEST_FINAL_SIDE) for side in sides]
        self.pool = nn.AvgPool2d((window[0], window[1])) if max(window) > 1 else nn.Identity()
        features = depth * (sides[0] // window[0]) * (sides[1] // window[1])
        dense = [nn.Linear(features, width), ACTIVATIONS[activation]()] if width else []
        self.head = nn.Sequential(
            nn.Flatten(), *dense, nn.Dropout(dropout), nn.Linear(width or features, out_features)
        )
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() == 3:
            x = x.unsqueeze(1)
        elif self.input_has_channels_last:
            x = x.permute(0, 3, 1, 2)
        x = x.float()
        for stage in self.stages:
            x = stage(x)
        return self.head(self.pool(x))
