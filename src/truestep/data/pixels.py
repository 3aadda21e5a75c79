"""Normalising and augmenting batches of images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from truestep.data.examples import OnDemand
from truestep.data.source import BuiltInDataConfig, DataConfig
from truestep.errors import UsageError
from truestep.utils.options import Whole
from truestep.utils.randomness import new_generator
from truestep.utils.tensors import to_device

STATISTICS_SAMPLE = 4096  # images from which the mean and std are taken
FEWEST_SAMPLED, MOST_SAMPLED_BYTES = 64, 2**28  # limit that sample if it has to be decoded
BLOCK_BYTES = 2**22
COLOUR_CHANNELS = (1, 3, 4)


def channels_are_last(shape: Sequence[int]) -> bool:
    """Return whether an image of this shape is height x width x channels."""
    return len(shape) == 3 and shape[-1] in COLOUR_CHANNELS and shape[0] > max(COLOUR_CHANNELS)


def pixel_statistics(images: Any, rows: np.ndarray) -> dict[str, list[float]]:
    """Return each channel's mean and std over evenly spaced rows, on a scale of 0 to 1."""
    per_image, count = math.prod(images.shape[1:]), STATISTICS_SAMPLE
    if isinstance(images, OnDemand):
        count = min(count, max(FEWEST_SAMPLED, MOST_SAMPLED_BYTES // per_image))
    sample = rows[:: math.ceil(len(rows) / count)]
    by_channel: Any = np.zeros((1, 256), dtype=np.int64)
    blocks = min(len(sample), 1 + len(sample) * per_image // BLOCK_BYTES)
    for part in np.array_split(sample, blocks):
        planes = as_planes(torch.from_numpy(np.asarray(images[part]))).numpy().swapaxes(0, 1)
        by_channel = by_channel + [np.bincount(plane.ravel(), minlength=256) for plane in planes]
    levels = np.arange(256) / 255
    means, spreads = [], []
    for counts in by_channel:
        means.append(float(np.average(levels, weights=counts)))
        spreads.append(float(np.average((levels - means[-1]) ** 2, weights=counts) ** 0.5) or 1.0)
    return {"mean": means, "std": spreads}


def as_planes(images: Tensor) -> Tensor:
    """View a batch of images as N x C x H x W."""
    if images.ndim == 3:
        return images.unsqueeze(1)
    return images.permute(0, 3, 1, 2) if channels_are_last(images.shape[1:]) else images


@dataclass
class Augmentation:
    """Random crops and flips: a pure function of the epoch's seed and the example."""

    crop_padding: int = 0
    flip: bool = False
    _drawn: tuple[int, Tensor] | None = field(default=None, repr=False)

    def apply(self, images: Tensor, ids: Tensor, seed: int, split_size: int) -> Tensor:
        if self._drawn is None or self._drawn[0] != seed:
            generator = new_generator("augmentation", seed)
            self._drawn = seed, torch.rand(split_size, 3, generator=generator)
        chance = to_device(self._drawn[1][ids], images.device)
        planes, pad = as_planes(images), self.crop_padding
        count, channels, height, width = planes.shape
        shifts = (chance[:, :2] * (2 * pad + 1)).long()
        ys = shifts[:, :1] + torch.arange(height, device=images.device)
        xs = shifts[:, 1:] + torch.arange(width, device=images.device)
        if self.flip:
            xs = torch.where(chance[:, 2:] < 0.5, xs.flip(1), xs)
        sources = (ys[:, :, None] * (width + 2 * pad) + xs[:, None, :]).view(count, 1, -1)
        padded = functional.pad(planes, [pad] * 4).flatten(2)
        result = torch.empty_like(images)
        as_planes(result).copy_(padded.gather(2, sources.expand(-1, channels, -1)).view_as(planes))
        return result


class AugmentedConfig(BuiltInDataConfig):
    """A source that may hold images."""

    crop_padding: Whole = 0
    flip: bool = False


def augmentation_for(config: DataConfig, shape: Sequence[int]) -> Augmentation | None:
    """Return the augmentation that the config asks for, if any, for examples of this shape."""
    if not (isinstance(config, AugmentedConfig) and (config.crop_padding or config.flip)):
        return None
    if len(shape) not in (2, 3):
        raise UsageError(
            f"data.crop_padding and data.flip need images, but an example has shape {shape}."
        )
    return Augmentation(config.crop_padding, config.flip)


class PixelTransform:
    """Augments a batch if asked to, then standardises byte images. Floats keep their scale."""

    def __init__(
        self, statistics: dict[str, Any], augmentation: Augmentation | None = None, size: int = 0
    ) -> None:
        self._augmentation, self._size = augmentation, size
        self._scale = self._shift = None
        if "mean" in statistics:
            mean, std = (torch.tensor(statistics[key]).view(-1, 1, 1) for key in ("mean", "std"))
            self._scale, self._shift = 1 / (255 * std), -mean / std

    def __call__(self, images: Tensor, ids: Tensor, seed: int) -> Tensor:
        if self._augmentation:
            images = self._augmentation.apply(images, ids, seed, self._size)
        if self._scale is None or self._shift is None:
            return images.float() if images.dtype == torch.uint8 else images
        if self._scale.device != images.device:
            self._scale, self._shift = self._scale.to(images.device), self._shift.to(images.device)
        planes = as_planes(images).to(torch.float32, memory_format=torch.contiguous_format)
        return planes.mul_(self._scale).add_(self._shift)
