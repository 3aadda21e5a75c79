"""The keys that data sources share."""

from collections.abc import Callable
from pathlib import Path
from typing import ClassVar, Literal

from truestep.data.paths import existing_path
from truestep.data.spec import Data, DataRequest
from truestep.data.splits import SplitPlan
from truestep.errors import UsageError
from truestep.options import (
    AtLeastTwo,
    Fraction,
    Free,
    Location,
    Moved,
    Option,
    Section,
    Seed,
    Whole,
)

QUICK_TO_READ = 2**30  # bytes
PATH_KEYS = {"train": "data.path", "val": "data.val_path", "test": "data.test_path"}


class Sampling(Section):
    """Keys that every source has. Under `custom` these names may also be the user's arguments."""

    folds: AtLeastTwo | None = None
    fold: Whole | None = None
    sampler: Literal["balanced"] | None = None

    def check_folds(self) -> None:
        if self.folds is None and self.fold is not None:
            raise UsageError("data.fold needs data.folds, the number of folds.")
        if self.folds is not None and self.fold is None:
            raise UsageError(
                f"data.folds={self.folds} needs data.fold, from 0 to {self.folds - 1}. "
                "With --multirun and one value of data.folds, all folds are run."
            )
        if self.folds is not None and (self.fold or 0) >= self.folds:
            raise UsageError(f"data.fold counts from 0, so it must be below {self.folds}.")


class DataConfig(Option):
    holds_tokens: ClassVar[bool] = False

    val_fraction: Fraction = 0.15
    test_fraction: Fraction | None = None
    split_seed: Seed = 0
    shuffle: bool = True
    drop_last: bool = False
    num_workers: Free[Whole] = 0

    def load(self, request: DataRequest) -> Data:
        raise NotImplementedError

    def sampling(self) -> Sampling:
        return Sampling()

    @property
    def split_plan(self) -> SplitPlan:
        sampling = self.sampling()
        folds, fold = sampling.folds, sampling.fold or 0
        return SplitPlan(self.val_fraction, self.test_fraction, self.split_seed, folds, fold)

    def paths(self) -> dict[str, str]:
        """The files or folders that it reads, by their key."""
        return {}

    def check_paths(self) -> None:
        for key, path in self.paths().items():
            existing_path(path, key)

    def is_quick_to_read(self) -> bool:
        """Whether a sweep reads it to check its trials, perhaps on a cluster's login node."""
        paths = [Path(path) for path in self.paths().values()]
        files = [file for path in paths for file in (path, *path.rglob("*"))]
        return sum(file.stat().st_size for file in files) <= QUICK_TO_READ


class BuiltInDataConfig(Sampling, DataConfig):
    def sampling(self) -> Sampling:
        return self

    def check(self, group: str) -> None:
        self.check_folds()


class FileConfig(BuiltInDataConfig):
    path: Moved[Location | None] = None

    def check(self, group: str) -> None:
        super().check(group)
        if self.path is None:
            raise UsageError(f"data={self.name} needs data.path=…, where the data is.")

    def paths(self) -> dict[str, str]:
        return {"data.path": str(self.path)}


class SplitFilesConfig(FileConfig):
    """A source whose validation and test data may lie in files of their own."""

    val_path: Moved[Location | None] = None
    test_path: Moved[Location | None] = None

    def paths(self) -> dict[str, str]:
        given = zip(PATH_KEYS.values(), (self.path, self.val_path, self.test_path), strict=True)
        return {key: path for key, path in given if path is not None}

    def split_paths(self, existing: Callable[[str, str], Path] = existing_path) -> dict[str, Path]:
        """That of `train`, and of each other split that has its own."""
        given = self.paths()
        return {split: existing(given[k], k) for split, k in PATH_KEYS.items() if k in given}
