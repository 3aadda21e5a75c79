"""A user's own map-style Dataset."""

from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pydantic import PrivateAttr
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from truestep import randomness, user_code
from truestep.contracts import Batch, Examples
from truestep.data.examples import ArrayExamples
from truestep.data.paths import digest
from truestep.data.source import DataConfig
from truestep.data.spec import SPLITS, Data, DataRequest, DataSpec
from truestep.data.splits import SplitPlan
from truestep.errors import UsageError, listed
from truestep.options import AtLeastTwo, CustomOption, Name, OnResume
from truestep.tensors import map_tensors, tensors_in

TARGET_KEYS = ("labels", "label", "targets", "target", "y")
Collate = Callable[[list[Any]], Any]
SCAN_BATCH = 256
MOST_CLASSES = 2**20  # whole numbers beyond this are amounts, for a task of the user's own


@dataclass
class DatasetExamples:
    """Random numbers drawn in `__getitem__` follow from the seed, the epoch and the example."""

    dataset: Any
    rows: np.ndarray | None
    collate: Collate | None
    target_key: str | None
    in_memory: bool = False

    def __len__(self) -> int:
        return len(self.dataset if self.rows is None else self.rows)

    def fetch(self, ids: Tensor, seed: int) -> Batch:
        items = []
        with randomness.forked():
            for row in (ids.numpy() if self.rows is None else self.rows[ids.numpy()]).tolist():
                randomness.seed_all(randomness.derive_seed("example", seed, row))
                try:
                    items.append(self.dataset[row])
                except Exception as error:  # its traceback would not say which item
                    vars(error).setdefault("__notes__", []).append(f"item {row} of the dataset")
                    raise
            collated = self.collate(items) if self.collate else _stack(items)
        inputs, targets = self._taken_apart(map_tensors(collated, _single_precision))
        return Batch(inputs, targets, ids)

    def _taken_apart(self, collated: Any) -> tuple[Any, Any]:
        """A tuple ends with the target; in a dict it has one of the usual names."""
        if isinstance(collated, Mapping):
            inputs = dict(collated)
            key = self.target_key or next((key for key in TARGET_KEYS if key in inputs), None)
            if key is not None and key not in inputs:
                raise UsageError(f"data.target={key}, but an item has only {listed(list(inputs))}.")
            return inputs, None if key is None else inputs.pop(key)
        if not isinstance(collated, list | tuple):
            return collated, None
        if len(collated) == 1:
            return collated[0], None
        *arguments, targets = collated
        return arguments[0] if len(arguments) == 1 else tuple(arguments), targets

    def near(self, device: torch.device) -> "DatasetExamples":
        return self


def _single_precision(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.float64 else tensor  # as Python's floats collate


def _stack(items: list[Any]) -> Any:
    try:
        return default_collate(items)
    except (RuntimeError, TypeError) as error:
        raise UsageError(
            f"The dataset's items can't be stacked into a batch ({error}). "
            "Name a function that does it, by padding for example, in data.collate."
        ) from error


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
            return wrap_datasets(
                made,
                self.split_plan,
                request,
                collate=collate,
                target=self.target,
                classes=self.classes,
            )


def wrap_datasets(
    made: Any,
    plan: SplitPlan,
    request: DataRequest,
    *,
    collate: Collate | None = None,
    target: str | None = None,
    classes: int | None = None,
) -> Data:
    """`made` is a Dataset, which is split, or a mapping with `train` and any of `val` and
    `test`."""
    datasets = _by_split(made)

    def examples(home: str, rows: np.ndarray | None) -> Examples:
        dataset = datasets[home]
        if type(dataset) is TensorDataset and len(dataset.tensors) == 2 and collate is None:
            x, y = map(_single_precision, dataset.tensors)
            return ArrayExamples(x, y, None if rows is None else torch.from_numpy(rows))
        return DatasetExamples(dataset, rows, collate, target)

    whole = examples("train", None)
    sample = whole.fetch(torch.arange(min(2, len(whole))), 0)
    spec = _describe(sample, request)
    known_targets: list[np.ndarray] = []  # per example; reading them all is done once, if at all

    def targets_of(rows: Any) -> np.ndarray:
        if not known_targets:
            known_targets.extend(_scan_targets(whole))
        return np.concatenate([known_targets[row].ravel() for row in rows])

    strata = None
    if spec.task == "language_model":
        spec.outputs = classes or int(targets_of(range(len(whole))).max()) + 1
    if spec.task == "classification":
        if "val" not in datasets and sample.targets.numel() == len(sample):
            strata = targets_of(range(len(whole)))
        count = classes or int(targets_of(range(len(whole))).max()) + 1
        if count <= MOST_CLASSES:
            _name_classes(spec, datasets["train"], count)
    rows = plan.cut(len(whole), given=datasets.keys() - {"train"}, targets=strata)
    splits = {
        split: examples("train" if split in rows else split, rows.get(split))
        for split in SPLITS
        if split in rows or split in datasets
    }
    data = Data(splits, spec, _fingerprint(datasets, whole), rows)
    data.train_targets = lambda: targets_of(rows["train"])
    data.locate = lambda split, i: (
        f"item {rows[split][i]} of the dataset" if split in rows else f"item {i} of {split}"
    )
    return data


def _by_split(made: Any) -> dict[str, Any]:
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


def _describe(sample: Batch, request: DataRequest) -> DataSpec:
    inputs = list(tensors_in(sample.inputs))
    spec = DataSpec("custom", request.task, list(inputs[0].shape[1:]) if inputs else None, None)
    if not isinstance(sample.targets, Tensor):
        if request.task != "custom":
            raise UsageError(
                "An item of the dataset has no numeric target. Return (input, target) or a dict "
                f"with one of {listed(TARGET_KEYS)}, name its key in data.target, or use "
                "task=custom."
            )
    elif request.task in ("auto", "custom"):
        spec.task = "regression" if sample.targets.is_floating_point() else "classification"
    if spec.task == "regression":
        spec.outputs = sample.targets[0].numel()
    return spec


def _name_classes(spec: DataSpec, dataset: Any, count: int) -> None:
    names = getattr(dataset, "classes", None)  # as torchvision's datasets have it
    named = isinstance(names, Sequence) and len(names) >= count
    spec.labels = [str(name) for name in (names if named and names else range(count))]
    spec.outputs = len(spec.labels)


def _scan_targets(examples: Examples) -> list[np.ndarray]:
    stated = getattr(getattr(examples, "dataset", None), "targets", None)  # saves reading it all
    if isinstance(stated, list | Tensor | np.ndarray) and len(stated) == len(examples):
        first = examples.fetch(torch.arange(min(8, len(examples))), 0).targets.tolist()
        if first == [np.asarray(target).tolist() for target in stated[:8]]:
            return [np.asarray(target) for target in stated]
    chunks = torch.arange(len(examples)).split(SCAN_BATCH)
    return [np.asarray(t) for ids in chunks for t in examples.fetch(ids, 0).targets.long().numpy()]


def _fingerprint(datasets: dict[str, Any], whole: Examples) -> dict[str, str]:
    """The sizes and a few examples: reading a whole dataset could take hours."""
    batch = whole.fetch(torch.linspace(0, len(whole) - 1, 16).long().unique(), 0)
    tensors = tensors_in((batch.inputs, batch.targets))
    content = digest(
        t.detach().cpu().contiguous().flatten().view(torch.uint8).numpy() for t in tensors
    )
    return {"the dataset": f"{[len(dataset) for dataset in datasets.values()]} {content}"}
