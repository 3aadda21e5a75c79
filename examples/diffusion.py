"""A diffusion model that draws a given class, sampled from its EMA. From this folder:

truestep train experiment=diffusion data.path=FOLDER_OF_FASHION_MNIST
"""

import math
from itertools import pairwise

import torch
from torch import nn
from torch.nn.functional import silu

import truestep

MEAN, STD = 0.286, 0.353  # by which data=idx standardises Fashion-MNIST
CLASSES, FREQUENCIES = 10, 16


class Block(nn.Module):
    def __init__(self, channels, context):
        super().__init__()
        self.norm = nn.GroupNorm(4, channels)
        self.first = nn.Conv2d(channels, channels, 3, padding=1)
        self.condition = nn.Linear(context, 2 * channels)
        self.second = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, x, context):
        scale, shift = self.condition(context)[..., None, None].chunk(2, dim=1)
        return x + self.second(silu(self.first(silu(self.norm(x))) * (1 + scale) + shift))


class UNet(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.time = nn.Linear(FREQUENCIES, 2 * width)
        self.label = nn.Embedding(CLASSES, 2 * width)
        self.entry = nn.Conv2d(1, width, 4, stride=2, padding=1)
        self.down = nn.Conv2d(width, 2 * width, 2, stride=2)
        self.up = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
        self.blocks = nn.ModuleList(Block(n * width, 2 * width) for n in (1, 2, 2, 1))
        self.exit = nn.Sequential(nn.Conv2d(width, 4, 3, padding=1), nn.PixelShuffle(2))

    def forward(self, noisy, angles, labels):
        waves = (angles.view(-1, 1) * torch.arange(FREQUENCIES, device=noisy.device)).cos()
        context = silu(self.time(waves) + self.label(labels))
        fine = self.blocks[0](self.entry(noisy), context)
        coarse = self.blocks[2](self.blocks[1](self.down(fine), context), context)
        return self.exit(self.blocks[3](fine + self.up(coarse), context))


class Denoising(truestep.Task):
    """An image turns into noise along a quarter circle, and the model predicts its velocity."""

    def __init__(self, sampling_steps):
        self.sampling_steps = sampling_steps

    def forward(self, model, batch):
        images, noise = batch.inputs, torch.randn_like(batch.inputs)
        angles = torch.rand(len(batch), 1, 1, 1, device=images.device) * math.pi / 2
        noisy = angles.cos() * images + angles.sin() * noise
        return model(noisy, angles, batch.targets), angles.cos() * noise - angles.sin() * images

    def loss(self, outputs, batch):
        predicted, velocity = outputs
        return (predicted - velocity).square().mean((1, 2, 3)).sum()

    def samples(self, model):
        device = next(model.parameters()).device
        labels = torch.arange(40, device=device) // 4
        x = torch.randn(len(labels), 1, 28, 28, device=device)
        for now, then in pairwise(torch.linspace(math.pi / 2, 0, self.sampling_steps + 1)):
            velocity = model(x, now.to(device).expand(len(x)), labels)
            x = (now - then).cos() * x - (now - then).sin() * velocity
        return {"four of each class": (x * STD + MEAN).clamp(0, 1)}
