"""The keys that data sources share."""

import gzip
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, ClassVar, Literal, cast

from truestep.data.spec import Data, DataRequest
from truestep.data.splits import SplitPlan
from truestep.errors import UsageError
from truestep.utils.environment import expanded
from truestep.utils.options import (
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


def existing_path(path: str, key: str = "data.path") -> Path:
    found = expanded(path)
    if not found.exists():
        raise UsageError(f"{key}: {found} does not exist.")
    if not os.access(found, os.R_OK):
        raise UsageError(f"{key}: {found} can't be read: permission denied.")
    return found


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


WHOLE_FILE_LIMIT = 2**30  # larger files are fingerprinted by their size and by samples


def existing_file(path: str, key: str = "data.path") -> Path:
    if not (found := existing_path(path, key)).is_file():
        raise UsageError(f"{key}: {found} is not a file.")
    return found


def is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The file's content, unpacked if it is gzipped, whatever its name says."""
    try:
        with gzip.open(path) if is_gzipped(path) else path.open("rb") as file:
            yield cast(IO[bytes], file)
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"{path} is damaged ({error}). Copy or download it again.") from error


def digest(chunks: Iterable[Any]) -> str:
    checksum = size = 0
    for chunk in chunks:
        checksum, size = zlib.crc32(chunk, checksum), size + memoryview(chunk).nbytes
    return f"{size}-{checksum:08x}"


def digest_file(path: Path, samples: int | None = None) -> str:
    size, block = path.stat().st_size, 2**20
    stride = block if size <= WHOLE_FILE_LIMIT else size // 256
    if samples:
        stride = max(block, size // samples)
    starts = sorted({*range(0, size, stride), max(0, size - block)})
    with path.open("rb") as file:
        return f"{size}:" + digest(os.pread(file.fileno(), block, start) for start in starts)


def memory_limit() -> float:
    """Data that is held in memory may take half of it."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2


def refuse_if_too_large(needed_bytes: float, what: str, fix: str) -> None:
    if needed_bytes > (limit := memory_limit()):
        raise UsageError(
            f"{what} would take about {needed_bytes / 2**30:.1f} GiB; the limit is half of this "
            f"machine's memory, {limit / 2**30:.1f} GiB. {fix}"
        )
