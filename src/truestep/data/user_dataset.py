"""A user's own map-style Dataset: what it holds, and its splits."""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from pydantic import PrivateAttr
from torch import Tensor
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
)

from truestep import randomness, user_code
from truestep.contracts import Batch, Examples
from truestep.data.arrays import soft_label_axis
from truestep.data.dataset_examples import TARGET_KEYS, Collate, DatasetExamples, narrow_doubles
from truestep.data.examples import ArrayExamples
from truestep.data.fingerprint import fingerprint, sample_of
from truestep.data.source import DataConfig
from truestep.data.spec import SPLITS, Data, DataRequest, DataSpec
from truestep.errors import UsageError, listed
from truestep.options import AtLeastTwo, CustomOption, Name, OnResume
from truestep.tensors import tensors_in

SCAN_BATCH = 256
MOST_CLASSES = 2**20  # whole numbers beyond this are amounts, for a task of the user's own
OWN_LOSS = ("custom", "model_loss")  # tasks that may do without targets


class CustomDataConfig(DataConfig, CustomOption):
    arguments_on_resume = dict.fromkeys(["path", "val_path", "test_path"], OnResume.MOVED)

    collate: str | None = None
    target: Name | None = None
    classes: AtLeastTwo | None = None
    _given_collate: Collate | None = PrivateAttr(None)

    def give_collate(self, collate: Collate | None) -> None:
        self._given_collate = collate

    def is_quick_to_read(self) -> bool:
        return False

    def load(self, request: DataRequest) -> Data:
        shared = {"classes": self.classes, "target": self.target}
        with randomness.forked(seed=self.split_seed):
            made = self.instantiate("data", shared)
            collate = self._given_collate
            if collate is None and self.collate:
                collate = user_code.locate(self.collate, "data.collate")
            return self._describe_and_split(_by_split(made), collate, request)

    def _describe_and_split(
        self, datasets: dict[str, Any], collate: Collate | None, request: DataRequest
    ) -> Data:
        reader = DatasetExamples(datasets["train"], collate=collate, target_key=self.target)
        reader.reading_version = request.reading_version
        reader.inputs_as = request.stored.encoding.get("inputs_as") if request.stored else None
        reader.learn_structure()
        given = {split: _examples(reader, dataset) for split, dataset in datasets.items()}
        whole = given["train"]
        sample = whole.fetch(torch.arange(min(2, len(whole))), 0)
        spec = _describe(sample, whole, request)
        spec.encoding |= {"target_key": reader.target_key, "inputs_as": reader.inputs_as}
        data = Data({}, spec, fingerprint(given, request.reading_version))

        all_labels = cache(lambda: _read_labels(whole, datasets["train"]))
        strata = None
        if spec.outputs is None and spec.task in ("classification", "language_model"):
            one_each = spec.task == "classification" and sample.targets.numel() == len(sample)
            count = request.stored.outputs if request.stored else self.classes
            if count is None and (one_each or request.task != "model_loss"):
                count = _count_classes(all_labels(), request)
                data.notes.append(f"labels from 0 to {count - 1:,} (data.classes sets this)")
            _name_classes(spec, datasets["train"], count)
            if request.stored:  # an earlier release counted and named them otherwise
                spec.labels, spec.outputs = request.stored.labels, request.stored.outputs
            if one_each and "val" not in datasets:
                strata = all_labels()
        if request.task == "auto":
            kind = "floats" if spec.task == "regression" else "whole numbers"
            data.notes.append(f"{spec.task}, since the targets are {kind} (task= sets this)")

        rows = self.split_plan.cut(len(whole), given=datasets.keys() - {"train"}, targets=strata)
        cut = {split: _examples(reader, datasets["train"], own) for split, own in rows.items()}
        data.splits = {split: (given | cut)[split] for split in SPLITS if split in given | cut}
        data.rows = rows
        data.targets_are_in_memory = all_labels.cache_info().currsize > 0

        def train_targets() -> np.ndarray:
            if len(all_labels()) == len(whole):
                return all_labels()[rows["train"]]
            return _read_labels(data.splits["train"], None)

        def locate(split: str, example: int) -> str:
            if split in rows:
                return f"item {rows[split][example]} of the dataset"
            return f"item {example} of {split}"

        data.train_targets, data.locate = train_targets, locate
        return data


def _examples(reader: DatasetExamples, dataset: Any, rows: np.ndarray | None = None) -> Examples:
    if type(dataset) is not TensorDataset or len(dataset.tensors) != 2 or reader.collate:
        return replace(reader, dataset=dataset, rows=rows)
    x, y = narrow_doubles(dataset.tensors) if reader.reading_version == 1 else dataset.tensors
    return ArrayExamples(x, y, None if rows is None else torch.from_numpy(rows))


def _by_split(made: Any) -> dict[str, Any]:
    if isinstance(made, list | tuple) and made and all(isinstance(part, Dataset) for part in made):
        raise UsageError("The data is a sequence of datasets. Name them: {'train': …, 'val': …}.")
    datasets = dict(made) if isinstance(made, Mapping) else {"train": made}
    datasets = {"val" if k == "validation" else k: v for k, v in datasets.items() if v is not None}
    if "train" not in datasets or datasets.keys() - set(SPLITS):
        raise UsageError(f"The data has the keys {list(datasets)}; it takes train, val and test.")
    for split, dataset in datasets.items():
        indexable = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
        if isinstance(dataset, IterableDataset | DataLoader) or not indexable:
            raise UsageError(
                f"The {split} data is a {type(dataset).__name__}. It must be a map-style Dataset, "
                "with __len__ and __getitem__: resuming and ranks need examples by number."
            )
        if not len(dataset):
            raise UsageError(f"The {split} dataset is empty.")
    return datasets


def _describe(sample: Batch, examples: Examples, request: DataRequest) -> DataSpec:
    first = next((t for t in tensors_in(sample.inputs) if not t.is_nested), None)
    spec = DataSpec("custom", request.task, None if first is None else list(first.shape[1:]), None)
    targets = sample.targets
    if not isinstance(targets, Tensor):
        if request.task not in OWN_LOSS:
            raise UsageError(
                "An item of the dataset has no numeric target. Return (input, target) "
                f"or a dict with one of {listed(TARGET_KEYS)}, name its key in data.target, "
                "or use task=custom or task=model_loss."
            )
        return spec
    if request.task in ("auto", *OWN_LOSS):
        is_amount = targets.is_floating_point() or targets.is_complex()
        spec.task = "regression" if is_amount else "classification"
    if spec.task == "regression":
        spec.outputs = targets.shape[1:].numel()
    may_be_soft = spec.task == "classification" and targets.is_floating_point()
    if may_be_soft and (axis := soft_label_axis(sample_of(examples).targets)) is not None:
        spec.encoding["soft_axis"] = axis
        _name_classes(spec, getattr(examples, "dataset", None), targets.shape[axis])
    return spec


def _count_classes(labels: np.ndarray, request: DataRequest) -> int:
    return int(labels[labels != request.ignore_index].max(initial=0)) + 1


def _name_classes(spec: DataSpec, dataset: Any, count: int | None) -> None:
    if spec.task == "language_model":
        spec.outputs = count
    elif count is not None and count <= MOST_CLASSES:
        names = _class_names(dataset)
        is_named = isinstance(names, Sequence) and len(names) >= count
        spec.labels = [str(name) for name in (names if is_named else range(count))]
        spec.outputs = len(spec.labels)


def _class_names(dataset: Any) -> Any:
    """As torchvision's datasets have them, also from inside PyTorch's wrappers."""
    if hasattr(dataset, "classes"):
        return dataset.classes
    if isinstance(dataset, ConcatDataset):
        first, *others = map(_class_names, dataset.datasets)
        return first if isinstance(first, Sequence) and all(first == o for o in others) else None
    return _class_names(dataset.dataset) if isinstance(dataset, Subset) else None


def _stated_targets(dataset: Any) -> np.ndarray | None:
    """A label per item, from a `targets` attribute, which saves reading them all."""
    stated = getattr(dataset, "targets", None)
    if isinstance(stated, list | Tensor | np.ndarray) and len(stated) == len(dataset):
        return np.asarray(stated) if np.ndim(stated[0]) == 0 else None
    if isinstance(dataset, Subset) and (inner := _stated_targets(dataset.dataset)) is not None:
        return inner[np.asarray(dataset.indices)]
    if isinstance(dataset, ConcatDataset):
        parts = [part for part in map(_stated_targets, dataset.datasets) if part is not None]
        return np.concatenate(parts) if len(parts) == len(dataset.datasets) else None
    return None


def _read_labels(examples: Examples, dataset: Any) -> np.ndarray:
    """All of them in one row, however many an example has."""
    if (stated := _stated_targets(dataset)) is not None:
        first = examples.fetch(torch.arange(min(8, len(examples))), 0).targets
        if first.tolist() == stated[:8].tolist():  # else a transform changes them
            return stated
    chunks = torch.arange(len(examples)).split(SCAN_BATCH)
    return torch.cat([examples.fetch(ids, 0).targets.flatten().long() for ids in chunks]).numpy()
