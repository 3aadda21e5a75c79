"""The datasets, streams and DataLoaders that a user gives, each as examples that can be fetched."""

import re
from collections.abc import Iterator, Mapping, Sized
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from truestep.data.dataset_examples import Collate, DatasetExamples
from truestep.data.epochs import Epochs, epochs_of, with_set_epoch
from truestep.data.items import ItemReader
from truestep.data.own_state import OwnState
from truestep.data.samplers import Examples
from truestep.data.spec import SPLITS, DataRequest
from truestep.data.streams import checks
from truestep.data.streams.splits import open_stream, stream_examples
from truestep.data.user_loader import USE_SEEDS, UserLoader, collate_of
from truestep.errors import UsageError


class GivenSplits:
    """Opens what a user's function returned, or what `fit` or `evaluate` was given."""

    def __init__(
        self,
        splits: Mapping[str, Any],
        request: DataRequest,
        collate: Collate | None = None,
        eval_collate: Collate | None = None,
        target_key: str | None = None,
    ) -> None:
        self._request, self._target_key = request, target_key
        given = {split: one for split, one in splits.items() if isinstance(one, DataLoader)}
        self.datasets = {split: dataset_of(one, split) for split, one in splits.items()}
        self.collates = collates_by_split(splits, collate, eval_collate)
        self.eval_collate = next(one for split, one in self.collates.items() if split != "train")

        stored = request.stored.encoding.get("streams", {}) if request.stored else {}
        self.streams = {
            split: open_stream(dataset, split, stored.get(split))
            for split, dataset in self.datasets.items()
            if isinstance(dataset, IterableDataset)
        }
        self._epochs = self._begin_first_epoch()
        distinct = tuple({id(one): one for one in self.collates.values() if one}.values())
        collates = distinct[0] if len(distinct) == 1 else distinct or None
        self.own_state = OwnState(self.datasets, collates, self._epochs.get("train", ()))
        self.loaders = {
            split: UserLoader(loader, split, self._epochs[split] if split == "train" else [])
            for split, loader in given.items()
        }
        if (loader := self.loaders.get("train")) and loader.epochs:
            self.own_state.order, self.own_state.samplers = loader.epochs, loader.samplers
        self._readers: dict[str, ItemReader] = {}

    def _begin_first_epoch(self) -> dict[str, list[Epochs]]:
        """Call `set_epoch(0)`. Return, by split, the epochs of datasets that training moves on."""
        owners = {
            split: with_set_epoch(dataset)
            if self._request.rules.calls_set_epoch and split not in self.streams
            else []
            for split, dataset in self.datasets.items()
        }
        distinct = {id(owner): owner for own in owners.values() for owner in own}
        epochs = {key: epochs_of(owner) for key, owner in distinct.items()}
        trained = set(map(id, owners.get("train", ())))
        return {s: [epochs[id(o)] for o in own if id(o) in trained] for s, own in owners.items()}

    def examples(self, split: str, rows: Any = None) -> DatasetExamples:
        """Return a split that was given or, with `rows`, one that is cut from `train`."""
        source = split if rows is None else "train"
        examples = DatasetExamples(
            self.streams[source][1] if source in self.streams else self.datasets[source],
            collate=self.collates.get(split, self.eval_collate),
            target_key=self._target_key,
            rules=self._request.rules,
            reader=self._reader(source),
            epochs=self._epochs[source],
            batch_size=self._request.batch_size or 1,
            is_single=self._comes_singly(source),
        )
        if loader := self.loaders.get(source):
            examples.rows, examples.batching = loader.rows, loader.batching
            examples.batch_size = loader.batching.size
            examples.has_repeats = source == "train" and source not in self.streams
        with self.own_state.kept():
            examples.learn_structure()
        if source in self.streams:
            return stream_examples(*self.streams[source], examples)
        return examples if rows is None else replace(examples, rows=rows)

    def _comes_singly(self, split: str) -> bool:
        train, own = (self.loaders.get(name) for name in ("train", split))
        trains_singly = (train.batching.size if train else self._request.batch_size) == 1
        if own is None:
            return trains_singly
        return own.batching.size == 1 and (trains_singly or own.batching.ends is not None)

    def _reader(self, split: str) -> ItemReader:
        dataset, uses_getitems = self.datasets[split], self._request.rules.uses_getitems
        if split in self.streams:  # its items are read before they are fetched
            return ItemReader(set())
        if split not in self._readers:
            self._readers[split] = ItemReader.for_dataset(dataset, uses_getitems=uses_getitems)
        return self._readers[split]

    def may_differ_when_rebuilt(self) -> bool:
        orders = [loader.epochs for loader in self.loaders.values() if loader.epochs]
        return bool(self.streams) or any(order.generators for order in orders)

    def refuse_differing(self, rebuilt: Mapping[str, Any]) -> None:
        """Raise if a stream or a sampler that was built again differs, as by drawing a seed."""
        for split, (stream, _) in self.streams.items():
            checks.refuse_unrepeatable_build(stream, dataset_of(rebuilt[split], split))
        for split, loader in self.loaders.items():
            other = UserLoader(rebuilt[split], split, []).epochs
            if (
                loader.epochs
                and other
                and loader.epochs.generators
                and loader.epochs.first != other.first
            ):
                raise UsageError(
                    f"The {split} DataLoader gives another order each time it is built. {USE_SEEDS}"
                )

    def notes(self, splits: Mapping[str, Examples]) -> Iterator[str]:
        """Say what a user may not expect of the loaders and the collate functions."""
        for loader in self.loaders.values():
            yield from loader.notes()
        collated = {
            split: examples
            for split, examples in splits.items()
            if isinstance(examples, DatasetExamples) and examples.collate
        }
        if any(examples.is_filled_up for examples in collated.values()):
            yield (
                "the collate function fails on some numbers of items: such a batch is filled up "
                "with repeats, which are dropped after collating"
            )
        held_out = next((one for split, one in collated.items() if split != "train"), None)
        with self.own_state.kept() as snapshot:
            draws = held_out is not None and held_out.collate_draws_numbers()
            moved = {change.name for change in snapshot.changes()}
        if draws or any(
            name.startswith("collate") for name in moved & self.own_state.generators.keys()
        ):
            yield (
                "the collate function draws random numbers, in validation too "
                "(data.eval_collate names another)"
            )


def dataset_of(split: Any, name: str) -> Any:
    """Return the dataset of a DataLoader, or a dataset itself. Raise if it is neither."""
    dataset = split.dataset if isinstance(split, DataLoader) else split
    if isinstance(dataset, IterableDataset):
        return dataset
    if not (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")):
        raise UsageError(
            f"The {name} data is a {type(dataset).__name__}. It must be a map-style Dataset, "
            "with __len__ and __getitem__, an IterableDataset, or a DataLoader of either."
        )
    if not len(dataset):
        raise UsageError(f"The {name} dataset is empty.")
    return dataset


def collates_by_split(
    splits: Mapping[str, Any], collate: Collate | None, eval_collate: Collate | None
) -> dict[str, Collate | None]:
    """Return the collate function of `train`, of `val` and of any other split that is given."""

    def choose(split: str, named: Collate | None, otherwise: Collate | None) -> Collate | None:
        if not isinstance(loader := splits.get(split), DataLoader):
            return named or otherwise
        own = collate_of(loader)
        if own and named and own is not named:
            key = "collate" if split == "train" else "eval_collate"
            raise UsageError(
                f"The {split} DataLoader has a collate_fn, and {key} names another. Leave one out."
            )
        return own or named or (collate if collate is otherwise else None)

    of_train = choose("train", collate, collate)
    names = dict.fromkeys([*splits, "val"]).keys() - {"train"}
    held_out = sorted(names, key=lambda name: (name not in splits, name != "val", name))
    return {"train": of_train} | {name: choose(name, eval_collate, of_train) for name in held_out}


def by_split(made: Any) -> dict[str, Any]:
    """Check what the user's function returned, and give each part its split's name."""
    is_sequence = isinstance(made, list | tuple) and made
    if is_sequence and all(isinstance(part, Dataset | DataLoader) for part in made):
        raise UsageError("The data is a sequence of datasets. Name them: {'train': …, 'val': …}.")
    splits = dict(made) if isinstance(made, Mapping) else {"train": made}
    splits = {"val" if k == "validation" else k: v for k, v in splits.items() if v is not None}
    further = {name for name in splits if re.fullmatch(r"val_[^/]+", str(name))}
    if "train" not in splits or splits.keys() - {*SPLITS, *further}:
        raise UsageError(
            f"The data has the keys {list(splits)}; it takes train, val and test, "
            "and val_NAME for further validation sets."
        )
    return splits
