"""Class labels: finding them and their names in a user's Dataset, and balanced sampling."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from truestep.data.dataset_examples import DatasetExamples
from truestep.data.examples import unwrapped
from truestep.data.samplers import BalancedSampler, Examples, Permutation
from truestep.data.spec import Data, DataSpec
from truestep.errors import UsageError

SCAN_BATCH = 256
SAMPLED = 10_000  # examples whose labels are read, if a dataset is too large to read whole
MOST_CLASSES = 2**20  # larger whole numbers are taken for amounts, which get no labels


def name_classes(spec: DataSpec, dataset: Any, count: int | None) -> None:
    """Set the spec's outputs and labels for `count` classes, by the dataset's names if any."""
    if spec.task == "language_model":
        spec.outputs = count
    elif count is not None and count <= MOST_CLASSES:
        names = _class_names(dataset)
        is_named = isinstance(names, Sequence) and len(names) >= count
        spec.labels = [str(name) for name in (names if is_named else range(count))]
        spec.outputs = len(spec.labels)


def _class_names(dataset: Any) -> Any:
    """Return a dataset's `classes`, as torchvision sets them, also through PyTorch's wrappers."""
    if hasattr(dataset, "classes"):
        return dataset.classes
    if isinstance(dataset, ConcatDataset):
        first, *others = map(_class_names, dataset.datasets)
        return first if isinstance(first, Sequence) and all(first == o for o in others) else None
    return _class_names(dataset.dataset) if isinstance(dataset, Subset) else None


def _stated_targets(dataset: Any) -> np.ndarray | None:
    """Return each item's label from a `targets` attribute, which saves reading all items."""
    stated = getattr(dataset, "targets", None)
    if isinstance(stated, list | Tensor | np.ndarray) and len(stated) == len(dataset):
        return np.asarray(stated) if np.ndim(stated[0]) == 0 else None
    if isinstance(dataset, Subset) and (inner := _stated_targets(dataset.dataset)) is not None:
        return inner[np.asarray(dataset.indices)]
    if isinstance(dataset, ConcatDataset):
        parts = [part for part in map(_stated_targets, dataset.datasets) if part is not None]
        return np.concatenate(parts) if len(parts) == len(dataset.datasets) else None
    return None


def read_labels(examples: Examples, dataset: Any) -> np.ndarray:
    """Return the labels of all examples as one flat array."""
    if (stated := _stated_targets(dataset)) is not None:
        first = examples.fetch(torch.arange(min(8, len(examples))), 0).targets
        if first.tolist() == stated[:8].tolist():  # else a transform changes them
            return stated
    return labels_of(examples, torch.arange(len(examples)))


def sampled_labels(examples: Examples) -> np.ndarray:
    """Return the labels of a random sample of the examples."""
    ids = Permutation(len(examples), "labels")[np.arange(min(SAMPLED, len(examples)))]
    return labels_of(examples, torch.from_numpy(ids))


def labels_of(examples: Examples, ids: Tensor) -> np.ndarray:
    source = unwrapped(examples)
    size = 1 if isinstance(source, DatasetExamples) and source.is_single else SCAN_BATCH
    parts = [examples.fetch(part, 0).targets.flatten().long() for part in ids.split(size)]
    return torch.cat(parts).numpy()


def balance(data: Data, ignore_index: int, *, shuffles: bool) -> None:
    """Give the data a sampler that draws each class equally often."""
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
    data.order = partial(BalancedSampler, size, members=members)
    repeats = size / len(members) / min(map(len, members))
    data.notes.append(
        f"classes are drawn equally often: each of the rarest {repeats:.3g} times an epoch"
    )
