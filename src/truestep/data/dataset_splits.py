"""Finding out what a user's datasets hold, and cutting the splits that are missing."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from truestep.data import copies, in_memory
from truestep.data.arrays import check_multilabel_targets, name_labels, soft_label_axis
from truestep.data.dataset_examples import (
    TARGET_KEYS,
    DatasetExamples,
    fingerprint,
    narrow_doubles,
    sample_of,
)
from truestep.data.examples import ArrayExamples
from truestep.data.given_splits import GivenSplits
from truestep.data.labels import name_classes, read_labels, sampled_labels
from truestep.data.samplers import Examples
from truestep.data.source import digest
from truestep.data.spec import SPLITS, Data, DataRequest, DataSpec
from truestep.data.splits import SplitPlan
from truestep.data.streams import checks
from truestep.data.streams.splits import StreamExamples, stream_notes
from truestep.errors import UsageError, listed
from truestep.storage.runs import ORDER
from truestep.task import Batch
from truestep.utils.tensors import is_dense, tensors_in

OWN_LOSS = ("custom", "model_loss")  # tasks that may do without targets
LAZY_FROM = 2**24  # examples; a larger dataset gets no array of its rows or of its order
USUAL_FRACTION = 0.15  # the default of data.val_fraction
MOST_HELD_OUT = 20_000  # examples, by default, of a dataset beyond LAZY_FROM


class DatasetSplitter:
    """Turns the splits that a user gave into a run's data."""

    def __init__(self, given: GivenSplits, plan: SplitPlan, request: DataRequest) -> None:
        self._source, self._plan, self._request = given, plan, request
        self._datasets, self._streams = given.datasets, given.streams
        self._is_stream = "train" in self._streams
        self._before_reading = self._digests_of_memory()
        self._given = {split: _indexed(given.examples(split)) for split in given.datasets}
        self._whole = self._given["train"]
        self._is_huge = isinstance(self._whole, DatasetExamples) and len(self._whole) > LAZY_FROM
        if request.stored:
            self._is_huge = request.stored.has_lazy_order
        self._notes: list[str] = []

    def data(self, classes: int | None) -> Data:
        """Return the splits and their spec. `classes` is data.classes."""
        whole, request = self._whole, self._request
        sample = whole.fetch(torch.arange(min(2, len(whole))), 0)
        spec = _describe(sample, whole, request, self._held_out_has_classes())
        spec.has_lazy_order = self._is_huge
        spec.encoding["target_key"] = getattr(whole, "target_key", None)
        if self._streams:
            spec.encoding["streams"] = {
                split: {"size": stream.size, "has_exact_state": stream.has_exact_state}
                for split, (stream, _) in self._streams.items()
            }
        data = Data({}, spec, fingerprint(self._given, request.rules), notes=self._notes)
        self._follow_loaders(data)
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
        cut = {split: _indexed(self._source.examples(split, own)) for split, own in rows.items()}
        splits = self._given | cut
        self._notes += self._source.notes(splits)
        data.splits = {split: splits[split] for split in SPLITS if split in splits} | splits
        data.rows = {} if self._is_huge else rows
        data.targets_are_in_memory = "_all_labels" in vars(self)  # they have been read by now

        def train_targets() -> np.ndarray:
            if len(self._all_labels) == len(whole):
                return self._all_labels[rows.get("train", slice(None))]
            return read_labels(data.splits["train"], None)

        def locate(split: str, example: int) -> str:
            if split in rows:
                return f"item {rows[split][example]} of the dataset"
            return f"item {example} of {split}"

        data.train_targets, data.locate = train_targets, locate
        return data

    def _held_out_has_classes(self) -> bool:
        """Return whether evaluation has labels, where a collate function may mix training's."""
        if self._source.collates["train"] is self._source.eval_collate:
            return False
        split = next((split for split in self._given if split != "train"), None)
        if split is None and (self._is_stream or "train" in self._source.loaders):
            return False
        examples = self._given[split] if split else self._source.examples("val", np.arange(1))
        targets = examples.fetch(torch.arange(min(2, len(examples))), 0).targets
        return isinstance(targets, Tensor) and not targets.is_floating_point()

    def _follow_loaders(self, data: Data) -> None:
        if loader := self._source.loaders.get("train"):
            data.spec.batch_size = loader.batching.size
            if loader.epochs:
                data.train_batches = loader
                data.fingerprint[ORDER] = str(loader.epochs.first)

    def _digests_of_memory(self) -> dict[str, str]:
        is_asked = self._request.rules.fingerprints_memory
        return {
            f"{split}.{name}": in_memory.digest_of(content)
            for split, dataset in self._datasets.items()
            if is_asked and split not in self._streams
            for name, content in in_memory.contents_of(dataset).items()
        }

    @cached_property
    def _all_labels(self) -> np.ndarray:
        if self._is_stream or self._is_huge:
            what = "a stream" if self._is_stream else f"a dataset of over {LAZY_FROM:,} items"
            raise UsageError(
                f"Balancing needs the labels of all examples, which aren't read for {what}. "
                "List task.class_weights instead."
            )
        is_part = len(self._whole) < len(self._datasets["train"])
        return read_labels(self._whole, None if is_part else self._datasets["train"])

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
            self._notes += stream_notes(*self._streams["train"])
        if self._is_stream or "train" in self._source.loaders:
            self._refuse_to_cut("a stream" if self._is_stream else "a DataLoader", given)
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

    def _refuse_to_cut(self, what: str, given: set[str]) -> None:
        plan = self._plan
        is_asked = plan.val_fraction not in (0, USUAL_FRACTION) and "val" not in given
        if plan.folds or is_asked or (plan.test_fraction and "test" not in given):
            raise UsageError(
                f"Nothing is cut from {what}, so data.folds, data.val_fraction and "
                "data.test_fraction don't apply. Return {'train': …, 'val': …, 'test': …}."
            )
        if plan.val_fraction and "val" not in given:
            self._notes.append(f"no val split is cut from {what}; return {{'train': …, 'val': …}}")


def _indexed(examples: DatasetExamples) -> Examples:
    """Index a plain TensorDataset directly, which is faster than reading its items."""
    dataset, rows = examples.dataset, examples.rows
    is_plain = type(dataset) is TensorDataset and len(dataset.tensors) == 2
    if not is_plain or examples.collate or examples.batch_ends(1):
        return examples
    x, y = dataset.tensors if examples.rules.keeps_float64 else narrow_doubles(dataset.tensors)
    return ArrayExamples(x, y, None if rows is None else torch.from_numpy(rows))


def _describe(
    sample: Batch, examples: Examples, request: DataRequest, has_classes: bool
) -> DataSpec:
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
        spec.task = "regression" if is_amount and not has_classes else "classification"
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
