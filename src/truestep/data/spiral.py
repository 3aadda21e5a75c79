"""The built-in data: interleaved spiral arms in the plane."""

import math
from typing import Annotated

import torch
from pydantic import Field

from truestep.data.arrays import Pair, assemble
from truestep.data.source import BuiltInDataConfig
from truestep.data.spec import Data, DataRequest
from truestep.utils.options import AtLeastTwo, NonNegative, Positive
from truestep.utils.randomness import new_generator


class SpiralConfig(BuiltInDataConfig):
    points: Annotated[int, Field(ge=10)] = 3000
    arms: AtLeastTwo = 3
    turns: Positive = 1.25
    noise: NonNegative = 0.06

    def load(self, request: DataRequest) -> Data:
        generator = new_generator("spiral", self.split_seed)
        arm = torch.arange(self.points) % self.arms
        along = 0.1 + 0.9 * torch.rand(self.points, generator=generator, dtype=torch.float64)
        angle = 2 * math.pi * (self.turns * along + arm / self.arms)
        x = 2 * along[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)
        x += self.noise * torch.randn(self.points, 2, generator=generator, dtype=torch.float64)
        pair = Pair(x.numpy(), arm.numpy(), "the spiral", "the spiral's arm")
        labels = [f"arm {number}" for number in range(self.arms)]
        data = assemble(self, {"train": pair}, {}, request, labels)
        data.feature_names = ["x", "y"]
        return data
