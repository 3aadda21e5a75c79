"""The built-in data: interleaved spiral arms in the plane."""

import math

import torch

from truestep.data.arrays import Pair, assemble
from truestep.data.bundle import Data, Wishes
from truestep.data.splits import SplitPlan
from truestep.randomness import new_generator


def load_spiral(
    plan: SplitPlan, wishes: Wishes, *, points: int, arms: int, turns: float, noise: float
) -> Data:
    generator = new_generator("spiral", plan.seed)
    arm = torch.arange(points) % arms
    along = 0.1 + 0.9 * torch.rand(points, generator=generator, dtype=torch.float64)
    angle = 2 * math.pi * (turns * along + arm / arms)
    x = 2 * along[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)
    x += noise * torch.randn(points, 2, generator=generator, dtype=torch.float64)
    pair = Pair(x.numpy(), arm.numpy(), "the spiral", "the spiral's arm")
    data = assemble({"train": pair}, {}, plan, wishes, labels=[f"arm {i}" for i in range(arms)])
    data.feature_names = ["x", "y"]
    return data
