"""`data=custom`: a user's own function, the datasets that it returns, and their splits."""

import re
from collections.abc import Callable, Mapping, Sized
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from pydantic import PrivateAttr, ValidationError
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from truestep.data import copies, in_memory
from truestep.data.arrays import check_multilabel_targets, name_labels, soft_label_axis
from truestep.data.dataset_examples import (
    TARGET_KEYS,
    Collate,
    DatasetExamples,
    fingerprint,
    narrow_doubles,
    sample_of,
)
from truestep.data.examples import ArrayExamples
from truestep.data.labels import name_classes, read_labels, sampled_labels
from truestep.data.own_state import OwnState
from truestep.data.samplers import Examples
from truestep.data.source import DataConfig, Sampling, digest
from truestep.data.spec import SPLITS, Data, DataRequest, DataSpec
from truestep.data.splits import SplitPlan
from truestep.data.streams import checks
from truestep.data.streams.splits import StreamExamples, open_stream, stream_examples, stream_notes
from truestep.errors import UsageError, listed
from truestep.task import Batch
from truestep.utils import randomness, user_code
from truestep.utils.keys import OWN_KEYS
from truestep.utils.options import AtLeastTwo, CustomOption, Name, OnResume
from truestep.utils.tensors import is_dense, tensors_in

OWN_LOSS = ("custom", "model_loss")  # tasks that may do without targets
LAZY_FROM = 2**24  # examples; a larger dataset gets no array of its rows or of its order
USUAL_FRACTION = 0.15  # the default of data.val_fraction
MOST_HELD_OUT = 20_000  # examples, by default, of a dataset beyond LAZY_FROM
NO_VAL_FROM_STREAM = "no val split is cut from a stream; return {'train': …, 'val': …}"


class _DatasetSplitter:
    """Finds out what a user's datasets hold, and cuts the splits that are missing."""

    def __init__(
        self,
        datasets: dict[str, Any],
        reader: DatasetExamples,
        plan: SplitPlan,
        request: DataRequest,
    ) -> None:
        self._datasets, self._reader, self._plan, self._request = datasets, reader, plan, request
        stored = request.stored.encoding if request.stored else {}
        self._streams = {
            split: open_stream(dataset, split, stored.get("streams", {}).get(split))
            for split, dataset in datasets.items()
            if isinstance(dataset, IterableDataset)
        }
        self._is_stream = "train" in self._streams
        self._before_reading = self._digests_of_memory()
        reader.dataset = self._streams["train"][1] if self._is_stream else datasets["train"]
        reader.rules = request.rules
        reader.learn_structure()
        self._given = {split: self._examples(split) for split in datasets}
        self._whole = self._given["train"]
        self._is_huge = isinstance(self._whole, DatasetExamples) and len(self._whole) > LAZY_FROM
        if request.stored:
            self._is_huge = request.stored.has_lazy_order
        self._notes: list[str] = []

    def data(self, classes: int | None) -> Data:
        """Return the splits and their spec. `classes` is data.classes."""
        whole, request = self._whole, self._request
        sample = whole.fetch(torch.arange(min(2, len(whole))), 0)
        spec = _describe(sample, whole, request)
        spec.has_lazy_order = self._is_huge
        spec.encoding["target_key"] = self._reader.target_key
        if self._streams:
            spec.encoding["streams"] = {
                split: {"size": stream.size, "has_exact_state": stream.has_exact_state}
                for split, (stream, _) in self._streams.items()
            }
        data = Data({}, spec, fingerprint(self._given, request.rules), notes=self._notes)
        # What has changed while those examples were read is the dataset's state, and not its data.
        digests = self._digests_of_memory().items()
        if constant := [one for name, one in digests if self._before_reading.get(name) == one]:
            data.fingerprint["the data in memory"] = digest(map(str.encode, constant))

        if self._is_stream and not request.stored:
            train = self._streams["train"][0]
            for other in [one for one, _ in self._streams.values() if one is not train]:
                checks.refuse_entangled(train, other)
                data.cautions += checks.caution_about_moving_split(train, other)

        has_classes = spec.outputs is None and spec.task in ("classification", "language_model")
        classifies = has_classes and spec.task == "classification"
        one_each = classifies and sample.targets.numel() == len(sample)  # one label per example
        if has_classes:
            self._count_classes(spec, classes, one_each)
        if request.task == "auto":
            kind = "floats" if spec.task == "regression" else "whole numbers"
            data.notes.append(f"{spec.task}, since the targets are {kind} (task= sets this)")

        rows = self._cut(data, is_stratified=one_each and "val" not in self._datasets)
        splits = self._given | {split: self._examples("train", own) for split, own in rows.items()}
        data.splits = {split: splits[split] for split in SPLITS if split in splits} | splits
        data.rows = {} if self._is_huge else rows
        data.targets_are_in_memory = "_all_labels" in vars(self)  # they have been read by now

        def train_targets() -> np.ndarray:
            if len(self._all_labels) == len(whole):
                return self._all_labels[rows["train"]]
            return read_labels(data.splits["train"], None)

        def locate(split: str, example: int) -> str:
            if split in rows:
                return f"item {rows[split][example]} of the dataset"
            return f"item {example} of {split}"

        data.train_targets, data.locate = train_targets, locate
        return data

    def _digests_of_memory(self) -> dict[str, str]:
        is_asked = self._request.rules.fingerprints_memory
        return {
            f"{split}.{name}": in_memory.digest_of(content)
            for split, dataset in self._datasets.items()
            if is_asked and split not in self._streams
            for name, content in in_memory.contents_of(dataset).items()
        }

    def check_rebuilding(self, build: Callable[[], Any], seed: int) -> None:
        """Raise if a stream differs when it is built again, as when it draws its own seed."""
        if self._streams and not self._request.stored:
            with randomness.forked(seed=seed):
                rebuilt = _by_split(build())
            for split, (stream, _) in self._streams.items():
                checks.refuse_unrepeatable_build(stream, rebuilt[split])

    @cached_property
    def _all_labels(self) -> np.ndarray:
        if self._is_stream or self._is_huge:
            what = "a stream" if self._is_stream else f"a dataset of over {LAZY_FROM:,} items"
            raise UsageError(
                f"Balancing needs the labels of all examples, which aren't read for {what}. "
                "List task.class_weights instead."
            )
        return read_labels(self._whole, self._datasets["train"])

    def _count_classes(self, spec: DataSpec, count: int | None, one_each: bool) -> None:
        request = self._request
        count = request.stored.outputs if request.stored else count
        if count is None and (one_each or request.task != "model_loss"):
            if isinstance(self._whole, StreamExamples):
                labels, where = self._whole.first_labels(), " at the start of the stream"
            elif self._is_huge:
                labels, where = sampled_labels(self._whole), " in a sample"
            else:
                labels, where = self._all_labels, ""
            count = int(labels[labels != request.ignore_index].max(initial=0)) + 1
            self._notes.append(f"labels from 0 to {count - 1:,}{where} (data.classes sets this)")
        name_classes(spec, self._datasets["train"], count)
        if request.stored:  # a run keeps the classes with which it began
            spec.labels, spec.outputs = request.stored.labels, request.stored.outputs

    def _cut(self, data: Data, *, is_stratified: bool) -> dict[str, Any]:
        """Return the rows of each split that is cut from `train`."""
        plan, size, given = self._plan, len(self._whole), self._datasets.keys() & {"val", "test"}
        if self._is_stream:
            self._refuse_to_cut_a_stream(given)
            self._notes += stream_notes(*self._streams["train"])
            if plan.val_fraction and "val" not in given:
                self._notes.append(NO_VAL_FROM_STREAM)
            return {}
        if not self._is_huge:
            labels = self._all_labels if is_stratified else None
            groups = self._find_leaks(data, labels) if plan.folds or plan.fractions(given) else None
            return plan.cut(size, given=given, targets=labels, groups=groups)
        if plan.val_fraction == USUAL_FRACTION and "val" not in given:
            plan = replace(plan, val_fraction=min(USUAL_FRACTION, MOST_HELD_OUT / size))
            self._notes.append("so large a dataset holds out few (data.val_fraction sets this)")
        return plan.cut_lazily(size, given) if plan.folds or plan.fractions(given) else {}

    def _find_leaks(self, data: Data, labels: np.ndarray | None) -> np.ndarray | None:
        """Note what a random split would leak, and return the groups that keep copies together."""

        def input_of(example: int) -> Tensor | None:
            inputs = tensors_in(self._whole.fetch(torch.tensor([example]), 0).inputs)
            return next((one[0] for one in inputs if is_dense(one) and one.ndim > 1), None)

        fix = "Cut the series first, and give its later part as val."
        with suppress(Exception):  # a collate function may need several items
            data.cautions += copies.caution_about_windows(input_of, len(self._whole), fix)
        if not self._request.rules.keeps_copies_together:
            return None
        columns = in_memory.columns_of(self._datasets["train"])
        if (groups := copies.groups_of_copies(lambda: columns, labels)) is not None:
            data.note_copies(groups)
        return groups

    def _refuse_to_cut_a_stream(self, given: set[str]) -> None:
        plan = self._plan
        is_asked = plan.val_fraction not in (0, USUAL_FRACTION) and "val" not in given
        if plan.folds or is_asked or (plan.test_fraction and "test" not in given):
            raise UsageError(
                "Nothing is cut from a stream, so data.folds, data.val_fraction and "
                "data.test_fraction don't apply. Return {'train': …, 'val': …, 'test': …}."
            )

    def _examples(self, split: str, rows: Any = None) -> Examples:
        """Wrap a split's dataset. A plain TensorDataset is indexed directly, which is faster."""
        reader, dataset = self._reader, self._datasets[split]
        if split in self._streams:
            return stream_examples(*self._streams[split], reader)
        if type(dataset) is not TensorDataset or len(dataset.tensors) != 2 or reader.collate:
            return replace(reader, dataset=dataset, rows=rows)
        x, y = dataset.tensors if reader.rules.keeps_float64 else narrow_doubles(dataset.tensors)
        return ArrayExamples(x, y, None if rows is None else torch.from_numpy(rows))


def _describe(sample: Batch, examples: Examples, request: DataRequest) -> DataSpec:
    """Make the spec from a first batch: the input's shape, and the task of the targets."""
    first = next((t for t in tensors_in(sample.inputs) if not t.is_nested), None)
    spec = DataSpec("custom", request.task, None if first is None else list(first.shape[1:]), None)
    targets = sample.targets
    if not isinstance(targets, Tensor):
        if request.task not in OWN_LOSS:
            raise UsageError(
                "An item of the dataset has no numeric target. Return (input, target) "
                f"or a dict with one of {listed(TARGET_KEYS)}, name its key in data.target, "
                "or use task=custom or task=model_loss. A list of numbers must be a tensor, "
                'which with_format("torch") makes of it in `datasets`.'
            )
        return spec
    if request.task in ("auto", *OWN_LOSS):
        is_amount = targets.is_floating_point() or targets.is_complex()
        spec.task = "regression" if is_amount else "classification"
    if spec.task == "multilabel":
        check_multilabel_targets(sample_of(examples).targets.cpu().float().numpy(), "the dataset")
        name_labels(spec, targets.shape[1:].numel())
    if spec.task == "regression":
        spec.outputs = targets.shape[1:].numel()
    may_be_soft = spec.task == "classification" and targets.is_floating_point()
    if may_be_soft and (axis := soft_label_axis(sample_of(examples).targets)) is not None:
        spec.encoding["soft_axis"] = axis
        name_classes(spec, getattr(examples, "dataset", None), targets.shape[axis])
    return spec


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

    def check(self, group: str) -> None:
        super().check(group)
        _parse_sampling(self._typed_without_plus())

    def _typed_without_plus(self) -> dict[str, Any]:
        """Return the sampling keys that are surely truestep's, and not the user's arguments."""
        added = self.model_extra or {}
        return {name: added[name] for name in added.get(OWN_KEYS, ()) if name in added}

    def _own_keys(self) -> dict[str, Any]:
        """Return the sampling keys typed without a +, and those that the function doesn't take."""
        added = self.model_extra or {}
        unclear = (added.keys() & Sampling.model_fields.keys()) - self._typed_without_plus().keys()
        if unclear and self._given is None:
            unclear = {name for name in unclear if not user_code.takes(self.locate("data"), name)}
        return self._typed_without_plus() | {name: added[name] for name in unclear}

    def sampling(self) -> Sampling:
        return _parse_sampling(self._own_keys())

    def arguments(self, group: str) -> dict[str, Any]:
        own = {OWN_KEYS, *self._own_keys()}
        return {name: value for name, value in super().arguments(group).items() if name not in own}

    def load(self, request: DataRequest) -> Data:
        build = partial(self.instantiate, "data", {"classes": self.classes, "target": self.target})
        with randomness.forked(seed=self.split_seed):
            made = build()
            collate = self._given_collate
            if collate is None and self.collate:
                collate = user_code.locate(self.collate, "data.collate")
            reader = DatasetExamples(None, collate=collate, target_key=self.target)
            own_state = OwnState(datasets := _by_split(made), collate)
            splitter = _DatasetSplitter(datasets, reader, self.split_plan, request)
            if self._given is None:
                splitter.check_rebuilding(build, self.split_seed)
            data = splitter.data(self.classes)
            data.own_state = own_state
            return data


def _parse_sampling(keys: dict[str, Any]) -> Sampling:
    try:
        sampling = Sampling(**keys)
    except ValidationError as error:
        name, problem = error.errors()[0]["loc"][0], error.errors()[0]["msg"]
        raise UsageError(f"data.{name}={keys[str(name)]} is not valid. {problem}.") from None
    sampling.check("data")
    return sampling


def _by_split(made: Any) -> dict[str, Any]:
    """Check what the user's function returned, and give each dataset its split's name."""
    if isinstance(made, list | tuple) and made and all(isinstance(part, Dataset) for part in made):
        raise UsageError("The data is a sequence of datasets. Name them: {'train': …, 'val': …}.")
    datasets = dict(made) if isinstance(made, Mapping) else {"train": made}
    datasets = {"val" if k == "validation" else k: v for k, v in datasets.items() if v is not None}
    further = {name for name in datasets if re.fullmatch(r"val_[^/]+", str(name))}
    if "train" not in datasets or datasets.keys() - {*SPLITS, *further}:
        raise UsageError(
            f"The data has the keys {list(datasets)}; it takes train, val and test, "
            "and val_NAME for further validation sets."
        )
    for split, dataset in datasets.items():
        if isinstance(dataset, IterableDataset):
            continue
        indexable = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
        if isinstance(dataset, DataLoader) or not indexable:
            raise UsageError(
                f"The {split} data is a {type(dataset).__name__}. It must be a map-style Dataset, "
                "with __len__ and __getitem__, or an IterableDataset."
            )
        if not len(dataset):
            raise UsageError(f"The {split} dataset is empty.")
    return datasets
