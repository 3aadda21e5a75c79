"""`data=custom`: a user's own function, and the datasets that it returns."""

import re
from collections.abc import Mapping, Sized
from functools import partial
from typing import Any

from pydantic import PrivateAttr, ValidationError
from torch.utils.data import DataLoader, Dataset, IterableDataset

from truestep.data.dataset_examples import Collate, DatasetExamples
from truestep.data.dataset_splits import DatasetSplitter
from truestep.data.source import DataConfig, Sampling
from truestep.data.spec import SPLITS, Data, DataRequest
from truestep.errors import UsageError
from truestep.utils import randomness, user_code
from truestep.utils.keys import OWN_KEYS
from truestep.utils.options import AtLeastTwo, CustomOption, Name, OnResume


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
        _validated(self._marked())

    def _marked(self) -> dict[str, Any]:
        added = self.model_extra or {}
        return {name: added[name] for name in added.get(OWN_KEYS, ()) if name in added}

    def _own_keys(self) -> dict[str, Any]:
        """Those that were typed without a +, and those that the function has no argument for."""
        added = self.model_extra or {}
        unclear = (added.keys() & Sampling.model_fields.keys()) - self._marked().keys()
        if unclear and self._given is None:
            unclear = {name for name in unclear if not user_code.takes(self.locate("data"), name)}
        return self._marked() | {name: added[name] for name in unclear}

    def sampling(self) -> Sampling:
        return _validated(self._own_keys())

    def arguments(self, group: str) -> dict[str, Any]:
        own = {OWN_KEYS, *self._own_keys()}
        return {name: value for name, value in super().arguments(group).items() if name not in own}

    def load(self, request: DataRequest) -> Data:
        shared = {"classes": self.classes, "target": self.target}
        with randomness.forked(seed=self.split_seed):
            made = self.instantiate("data", shared)
            collate = self._given_collate
            if collate is None and self.collate:
                collate = user_code.locate(self.collate, "data.collate")
            reader = DatasetExamples(None, collate=collate, target_key=self.target)
            splitter = DatasetSplitter(by_split(made), reader, self.split_plan, request)
            if self._given is None:
                splitter.check_rebuilding(partial(self._built_again, shared))
            return splitter.data(self.classes)

    def _built_again(self, shared: dict[str, Any]) -> dict[str, Any]:
        with randomness.forked(seed=self.split_seed):
            return by_split(self.instantiate("data", shared))


def _validated(keys: dict[str, Any]) -> Sampling:
    try:
        sampling = Sampling(**keys)
    except ValidationError as error:
        name, problem = error.errors()[0]["loc"][0], error.errors()[0]["msg"]
        raise UsageError(f"data.{name}={keys[str(name)]} is not valid. {problem}.") from None
    sampling.check_folds()
    return sampling


def by_split(made: Any) -> dict[str, Any]:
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
