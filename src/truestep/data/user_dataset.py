"""`data=custom`: a user's own function, which returns datasets or DataLoaders."""

from functools import partial
from typing import Any

from pydantic import PrivateAttr, ValidationError

from truestep.data.dataset_examples import Collate
from truestep.data.dataset_splits import DatasetSplitter
from truestep.data.given_splits import GivenSplits, by_split
from truestep.data.source import DataConfig, Sampling
from truestep.data.spec import Data, DataRequest
from truestep.errors import UsageError
from truestep.utils import randomness, user_code
from truestep.utils.keys import OWN_KEYS
from truestep.utils.options import AtLeastTwo, CustomOption, Name, OnResume


class CustomDataConfig(DataConfig, CustomOption):
    arguments_on_resume = dict.fromkeys(["path", "val_path", "test_path"], OnResume.MOVED)

    collate: str | None = None
    eval_collate: str | None = None
    target: Name | None = None
    classes: AtLeastTwo | None = None
    _given_collates: dict[str, Collate | None] = PrivateAttr({})

    def give_collate(self, collate: Collate | None, eval_collate: Collate | None = None) -> None:
        self._given_collates = {"collate": collate, "eval_collate": eval_collate}

    def collate_function(self, key: str) -> Collate | None:
        """Return the function that `collate` or `eval_collate` stands for."""
        given, name = self._given_collates.get(key), getattr(self, key)
        return given or (user_code.locate(name, f"data.{key}") if name else None)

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
            splits = by_split(build())
            collates = self.collate_function("collate"), self.collate_function("eval_collate")
            given = GivenSplits(splits, request, *collates, target_key=self.target)
            if not (self.is_given or request.stored) and given.may_differ_when_rebuilt():
                with randomness.forked(seed=self.split_seed):
                    given.refuse_differing(by_split(build()))
            data = DatasetSplitter(given, self.split_plan, request).data(self.classes)
            data.own_state = given.own_state
            return data


def _parse_sampling(keys: dict[str, Any]) -> Sampling:
    try:
        sampling = Sampling(**keys)
    except ValidationError as error:
        name, problem = error.errors()[0]["loc"][0], error.errors()[0]["msg"]
        raise UsageError(f"data.{name}={keys[str(name)]} is not valid. {problem}.") from None
    sampling.check("data")
    return sampling
