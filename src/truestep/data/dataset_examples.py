"""Batches from a user's own map-style Dataset, and a fingerprint that notices when it changes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate, get_worker_info

from truestep.data.epochs import Epochs
from truestep.data.items import SAMPLE_SIZE, ItemReader, evenly_spaced
from truestep.data.samplers import Examples
from truestep.data.source import digest
from truestep.data.splits import LazyRows
from truestep.errors import Interrupted, UsageError, listed
from truestep.storage.migrate import ReadingRules
from truestep.task import Batch
from truestep.utils import randomness
from truestep.utils.calling import PerExample
from truestep.utils.global_generators import GLOBAL_GENERATORS
from truestep.utils.randomness import Fork
from truestep.utils.stalls import waiting_for
from truestep.utils.tensors import bytes_of, is_dense, map_tensors, tensors_in

TARGET_KEYS = ("labels", "label", "targets", "target", "y")
USUAL_MULTIPLES = (2, 3, 4, 8)  # of items, which a collate function may insist on
Collate = Callable[[list[Any]], Any]


class Batching(NamedTuple):
    """How a user's DataLoader batches a split."""

    size: int  # the most examples in a batch
    workers: int = 0
    drop_last: bool = False  # of a stream
    ends: list[int] | None = None  # of the batches of a held-out dataset


@dataclass
class DatasetExamples(Examples):
    """A user's Dataset. Random draws in `__getitem__` follow from the seed, epoch and example.

    With `has_repeats`, an id beyond the length is an example that comes again within its epoch,
    and gets other draws.
    """

    dataset: Any
    rows: np.ndarray | LazyRows | None = None
    collate: Collate | None = None
    target_key: str | None = None
    # Where collating gives a tuple with an entry per example: 0 is the batch, 1 is its inputs.
    per_example_depth: int | None = None
    rules: ReadingRules = field(default_factory=ReadingRules)
    in_memory: bool = False
    reader: ItemReader = field(default_factory=ItemReader)
    epochs: Sequence[Epochs] = ()  # of the datasets in it that follow training's epoch
    batch_size: int = 1  # of training, which the collate function is sure to take
    batching: Batching | None = None
    has_repeats: bool = False
    is_single: bool = False  # each batch has one item, so a fetch of several may give the first
    is_filled_up: bool = False  # the collate function was seen to insist on a number of items

    def __len__(self) -> int:
        return len(self.dataset if self.rows is None else self.rows)

    def set_epoch(self, seed: int, epoch: int) -> bool:
        for of_dataset in self.epochs:
            of_dataset.go_to(seed, epoch)
        return bool(self.epochs)

    def batch_ends(self, size: int) -> list[int] | None:
        return self.batching.ends if self.batching else None

    def fetch(self, ids: Tensor, seed: int) -> Batch:
        ids, rows, numbers = self._locate(ids)
        count = len(rows)
        collated = None if self.collate else self.reader.read_stacked(self.dataset, rows)
        if collated is None:
            with Fork() as fork:
                collated, count = self._collate_or_fill_up(self._read(rows, seed, numbers, fork))
        if not self.rules.keeps_float64:
            collated = narrow_doubles(collated)
        inputs, targets = self._inputs_and_targets(collated)
        if self.per_example_depth is not None and type(inputs) is tuple:
            inputs = PerExample(inputs)
        if count == len(rows):
            return Batch(inputs, targets, ids)
        if not (filled := Batch(inputs, targets, ids[torch.arange(count) % len(ids)])).has_rows():
            raise UsageError(
                f"The collate function fails on {len(rows)} items and takes {count}, but what it "
                "returns has no row for each, by which the others could be left out again."
            )
        return replace(filled.rows(_without_repeats(filled, len(rows))), ids=ids)

    def fetch_items(self, ids: Tensor, seed: int) -> list[Any]:
        """Return the items before they are collated."""
        _, rows, numbers = self._locate(ids)
        with Fork() as fork:
            return self._read(rows, seed, numbers, fork)

    def _locate(self, ids: Tensor) -> tuple[Tensor, list[int], list[int]]:
        """Return the ids without the marks of repeats, their rows, and what tells those apart."""
        positions, repeats = ids.numpy(), None
        if self.has_repeats and positions.max() >= len(self):
            repeats, positions = np.divmod(positions, len(self))
            ids = torch.from_numpy(positions)
        rows = positions if self.rows is None else self.rows[positions]
        if repeats is None:
            return ids, (own := rows.tolist()), own
        return ids, rows.tolist(), (rows + repeats * len(self.dataset)).tolist()

    def _read(self, rows: list[int], seed: int, numbers: list[int], fork: Fork) -> list[Any]:
        items = self.reader.read(self.dataset, rows, seed, numbers, fork)
        if self.collate:
            self.reader.seed_the_others(seed, numbers[-1])
        return items

    def _collate_or_fill_up(self, items: list[Any]) -> tuple[Any, int]:
        """Collate the items, with repeats if only that works. Also return how many those are.

        Mixup needs pairs, for example, while checks and cut splits come in any size.
        """
        try:
            return self._collate(items), len(items)
        except (Interrupted, TimeoutError, UsageError):
            raise
        except Exception:
            multiples = (*USUAL_MULTIPLES, self.batch_size)
            counts = {-(-len(items) // one) * one for one in multiples} - {len(items)}
            for count in sorted(counts):
                with suppress(Exception):
                    return self._collate((items * count)[:count]), count
            raise

    def _collate(self, items: list[Any]) -> Any:
        if self.collate:
            try:
                with waiting_for("data.collate"):
                    return self.collate(list(items))
            except StopIteration as error:  # which a loader would take for the end of the data
                raise RuntimeError("StopIteration was raised in data.collate") from error
        try:
            return _stacked(items)
        except (RuntimeError, TypeError) as error:
            if self.is_single and len(items) > 1:  # only checks ask for several
                return self._collate(items[:1])
            raise UsageError(
                f"The dataset's items can't be stacked into a batch ({error}). "
                "Name a function that does it, by padding for example, in data.collate, "
                "or give it to fit as collate=."
            ) from error

    def _inputs_and_targets(self, collated: Any) -> tuple[Any, Any]:
        """Split a batch into inputs and targets: a tuple's last part, or one with a usual name."""
        if isinstance(collated, Mapping):
            inputs = dict(collated)
            return inputs, inputs.pop(self.target_key) if self.target_key else None
        if not isinstance(collated, list | tuple) or self.per_example_depth == 0:
            return collated, getattr(collated, self.target_key or "", None)
        if len(collated) == 1:
            return collated[0], None
        arguments = list(collated)
        targets = arguments.pop(self._target_position(collated))
        return arguments[0] if len(arguments) == 1 else tuple(arguments), targets

    def _target_position(self, collated: Any) -> int:
        fields = getattr(collated, "_fields", ()) if self.rules.finds_named_targets else ()
        # A field named y may be a coordinate.
        named = [key for key in TARGET_KEYS if key in fields and key != "y"]
        return fields.index(named[0]) if named else -1

    def learn_structure(self) -> None:
        """Collate two and then three items, to find the target's key and any per-example tuple."""
        with randomness.forked():
            items = self.fetch_items(torch.arange(3) % len(self), 0)
            (two, fewer), (three, more) = map(self._collate_or_fill_up, (items[:2], items))
        self.is_filled_up = more > 3
        if isinstance(two, Mapping):
            if self.target_key and self.target_key not in two:
                keys = listed(list(two))
                raise UsageError(f"data.target={self.target_key}, but an item has only {keys}.")
            self.target_key = self.target_key or next((k for k in TARGET_KEYS if k in two), None)
        elif not isinstance(two, Tensor | list | tuple) and self.rules.finds_named_targets:
            named = (key for key in TARGET_KEYS if isinstance(getattr(two, key, None), Tensor))
            self.target_key = self.target_key or next(named, None)
        else:
            self.target_key = None
        for depth in (0, 1):
            if not isinstance(two, list | tuple):
                return
            if len(two) == fewer != more == len(three):
                self.per_example_depth = depth
            if len(two) != len(three) or len(two) > 2:
                return
            two, three = two[0], three[0]

    def collate_draws_numbers(self) -> bool:
        """Return whether collating uses the global random generators."""
        items = self.fetch_items(torch.arange(min(8, len(self))), 0)
        with randomness.forked(), Fork() as fork:
            self._collate_or_fill_up(items)
            return any(map(fork.has_used, GLOBAL_GENERATORS))


def _without_repeats(filled: Batch, count: int) -> list[int]:
    """Return `count` rows. Copies go first, since a collate function may have sorted them in."""
    digests = [digest_of_batch(filled.rows([row])) for row in range(len(filled))]
    by_novelty = sorted(range(len(filled)), key=lambda row: digests.index(digests[row]) < row)
    is_in_order = digests[count:] == digests[: len(filled) - count]
    return list(range(count)) if is_in_order else sorted(by_novelty[:count])


def _stacked(items: list[Any]) -> Any:
    """Return what `default_collate` does, sooner for the usual tuples of tensors."""
    if set(map(type, items)) != {tuple} or len(set(map(len, items))) > 1 or get_worker_info():
        return default_collate(items)
    columns: list[Any] = []
    for column in zip(*items, strict=True):
        is_usual = type(column[0]) is Tensor and is_dense(column[0])
        columns.append(torch.stack(column) if is_usual else default_collate(list(column)))
    return columns


def narrow_doubles(value: Any) -> Any:
    """Cast float64 to float32, except inside objects, for runs whose reading rules say so."""

    def narrow(item: Any) -> Any:
        return item.float() if isinstance(item, Tensor) and item.dtype == torch.float64 else item

    return map_tensors(value, narrow, lambda item: not isinstance(item, Mapping | list | tuple))


def sample_of(examples: Examples, seed: int = 0) -> Batch:
    """Fetch a few examples from all over a split."""
    return examples.fetch(evenly_spaced(len(examples), SAMPLE_SIZE), seed)


def fingerprint(splits: dict[str, Examples], rules: ReadingRules) -> dict[str, str]:
    """Digest the sizes and a few examples of the splits. Reading all of them could take hours."""
    sizes = [len(examples) for examples in splits.values()]
    if not rules.fingerprints_every_split:
        batch = sample_of(splits["train"])
        tensors = (v for v in _leaves((batch.inputs, batch.targets)) if isinstance(v, Tensor))
        return {"the dataset": f"{sizes} {digest(map(bytes_of, tensors))}"}
    contents = [repeatable_digest(examples) or "random" for examples in splits.values()]
    return {"the dataset": f"{sizes} {' '.join(contents)}"}


def repeatable_digest(examples: Examples) -> str | None:
    """Digest a few examples. Return None if they come out differently a second time."""
    first, second = (digest_of_batch(sample_of(examples)) for _ in range(2))
    return first if first == second else None


def digest_of_batch(batch: Batch) -> str:
    return digest(_content(batch))


def _content(batch: Batch) -> Iterator[Any]:
    """Yield the bytes of a batch that a fingerprint depends on."""
    # Beside tensors, text is often the name of a file, which may move.
    has_tensors = next(tensors_in(batch.inputs), None) is not None
    for leaf in _leaves((batch.inputs, batch.targets)):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
            yield leaf.tobytes()
        elif isinstance(leaf, int | float) or (isinstance(leaf, str) and not has_tensors):
            yield repr(leaf).encode()
        else:
            yield from map(bytes_of, tensors_in(leaf))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    else:
        yield value
