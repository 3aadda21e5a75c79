"""`data.sampler=balanced`."""

from functools import partial

import numpy as np
import torch

from truestep.data.samplers import BalancedSampler
from truestep.data.spec import Data
from truestep.errors import UsageError


def balance(data: Data, ignore_index: int, *, shuffles: bool) -> None:
    if not shuffles:
        raise UsageError("data.sampler=balanced draws at random, so it needs data.shuffle=true.")
    has_classes = data.spec.task == "classification" and "soft_axis" not in data.spec.encoding
    labels = data.train_targets() if has_classes and data.train_targets else None
    if labels is None or labels.size != (size := len(data.splits["train"])):
        raise UsageError(
            "data.sampler=balanced needs one class for each example, which this data doesn't have."
        )
    classes, counts = np.unique(labels, return_counts=True)
    by_class = torch.from_numpy(np.argsort(labels.ravel(), kind="stable")).split(counts.tolist())
    members = [own for label, own in zip(classes, by_class, strict=True) if label != ignore_index]
    data.order = partial(BalancedSampler, members, size)
    repeats = size / len(members) / min(map(len, members))
    data.notes.append(
        f"classes are drawn equally often: each of the rarest {repeats:.3g} times an epoch"
    )
