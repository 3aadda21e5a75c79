"""Batches from a user's own map-style Dataset, and a fingerprint that notices when it changes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from truestep.data.samplers import Examples
from truestep.data.source import digest
from truestep.data.splits import LazyRows
from truestep.errors import UsageError, add_note, listed
from truestep.storage.migrate import ReadingRules
from truestep.task import Batch
from truestep.utils import randomness
from truestep.utils.calling import PerExample
from truestep.utils.stalls import waiting_for
from truestep.utils.tensors import bytes_of, map_tensors, tensors_in

TARGET_KEYS = ("labels", "label", "targets", "target", "y")
SAMPLE_SIZE = 16
Collate = Callable[[list[Any]], Any]


@dataclass
class DatasetExamples(Examples):
    """A user's Dataset. Random draws in `__getitem__` follow from the seed, epoch and example."""

    dataset: Any
    rows: np.ndarray | LazyRows | None = None
    collate: Collate | None = None
    target_key: str | None = None
    # Where collating gives a tuple with an entry per example: 0 is the batch, 1 is its inputs.
    per_example_depth: int | None = None
    rules: ReadingRules = field(default_factory=ReadingRules)
    in_memory: bool = False

    def __len__(self) -> int:
        return len(self.dataset if self.rows is None else self.rows)

    def fetch(self, ids: Tensor, seed: int) -> Batch:
        with randomness.forked():
            collated = self._collate_items(self.fetch_items(ids, seed))
        if not self.rules.keeps_float64:
            collated = narrow_doubles(collated)
        inputs, targets = self._inputs_and_targets(collated)
        if self.per_example_depth is not None and type(inputs) is tuple:
            inputs = PerExample(inputs)
        return Batch(inputs, targets, ids)

    def fetch_items(self, ids: Tensor, seed: int) -> list[Any]:
        items = []
        for row in (ids.numpy() if self.rows is None else self.rows[ids.numpy()]).tolist():
            randomness.seed_all(randomness.derive_seed("example", seed, row))
            place = f"item {row} of the dataset"
            try:
                items.append(_never_ending(place, self._item, row))
            except Exception as error:  # its traceback would not say which item
                add_note(error, place)
                raise
        return items

    def _item(self, row: int) -> Any:
        """Fetch one example. Like a DataLoader, this prefers `__getitems__`."""
        if self.rules.uses_getitems and getattr(self.dataset, "__getitems__", None):
            items = self.dataset.__getitems__([row])
            if isinstance(items, list) and len(items) == 1:
                return items[0]
        return self.dataset[row]

    def _collate_items(self, items: list[Any]) -> Any:
        if self.collate:
            return _never_ending("data.collate", self.collate, items)
        try:
            return default_collate(items)
        except (RuntimeError, TypeError) as error:
            raise UsageError(
                f"The dataset's items can't be stacked into a batch ({error}). "
                "Name a function that does it, by padding for example, in data.collate."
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
            two, three = self._collate_items(items[:2]), self._collate_items(items)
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
            if (len(two), len(three)) == (2, 3):
                self.per_example_depth = depth
            if len(two) != len(three) or len(two) > 2:
                return
            two, three = two[0], three[0]

    def collate_draws_numbers(self) -> bool:
        """Return whether collating uses the global random generators."""
        with randomness.forked():
            items = self.fetch_items(torch.arange(min(8, len(self))), 0)
            before = map_tensors(randomness.capture(), Tensor.tolist)
            self._collate_items(items)
            return map_tensors(randomness.capture(), Tensor.tolist) != before


def _never_ending(place: str, read: Callable[..., Any], *arguments: Any) -> Any:
    """Call a user's function. A loader would take its StopIteration for the end of the data."""
    try:
        with waiting_for(place):
            return read(*arguments)
    except StopIteration as error:
        raise RuntimeError(f"StopIteration was raised in {place}") from error


def narrow_doubles(value: Any) -> Any:
    """Cast float64 to float32, except inside objects, for runs whose reading rules say so."""

    def narrow(item: Any) -> Any:
        return item.float() if isinstance(item, Tensor) and item.dtype == torch.float64 else item

    return map_tensors(value, narrow, lambda item: not isinstance(item, Mapping | list | tuple))


def sample_of(examples: Examples, seed: int = 0) -> Batch:
    """Fetch a few examples from all over a split."""
    return examples.fetch(evenly_spaced(len(examples), SAMPLE_SIZE), seed)


def evenly_spaced(size: int, count: int) -> Tensor:
    """Return evenly spaced ids. Fingerprints rely on float32 here, which may round past the end."""
    return torch.linspace(0, size - 1, count).long().clamp(max=size - 1).unique()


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
