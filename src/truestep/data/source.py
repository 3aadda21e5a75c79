"""The base classes of the `data` configs, and opening, fingerprinting and sizing their files."""

import gzip
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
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
WHOLE_FILE_LIMIT = 2**30  # larger files are fingerprinted by their size and by samples
PATH_KEYS = {"train": "data.path", "val": "data.val_path", "test": "data.test_path"}


class Sampling(Section):
    """The keys for folds and samplers. Under `custom` these may also be the user's arguments."""

    folds: AtLeastTwo | None = None
    fold: Whole | None = None
    sampler: Literal["balanced"] | None = None

    def check(self, group: str) -> None:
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
    """The keys that every data source has. `load` reads the data."""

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
        """Return the files or folders that the source reads, by their config key."""
        return {}

    def check_paths(self) -> None:
        for key, path in self.paths().items():
            existing_path(path, key)

    def is_quick_to_read(self) -> bool:
        """Return whether a sweep may read the data to check its trials, as on a login node."""
        paths = [Path(path) for path in self.paths().values()]
        files = [file for path in paths for file in (path, *path.rglob("*"))]
        return sum(file.stat().st_size for file in files) <= QUICK_TO_READ


class BuiltInDataConfig(Sampling, DataConfig):
    def sampling(self) -> Sampling:
        return self


class FileConfig(BuiltInDataConfig):
    """A source that is read from `data.path`."""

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

    def split_paths(self) -> dict[str, Path]:
        """Return the path of `train`, and of each other split that has its own."""
        given = self.paths()
        return {split: Path(given[key]) for split, key in PATH_KEYS.items() if key in given}


def existing_path(path: str, key: str = "data.path") -> Path:
    found = expanded(path)
    if not found.exists():
        raise UsageError(f"{key}: {found} does not exist.")
    if not os.access(found, os.R_OK):
        raise UsageError(f"{key}: {found} can't be read: permission denied.")
    return found


def require_file(path: Path, key: str) -> None:
    if not existing_path(str(path), key).is_file():
        raise UsageError(f"{key}: {path} is not a file.")


def is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a file for reading, unpacked if it is gzipped, whatever its name says."""
    try:
        with gzip.open(path) if is_gzipped(path) else path.open("rb") as file:
            yield cast(IO[bytes], file)
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"{path} is damaged ({error}). Copy or download it again.") from error


def unpacked_size(path: Path) -> float:
    """Estimate the size of a file's content, without unpacking all of a gzipped one."""
    size = path.stat().st_size
    if not is_gzipped(path):
        return size
    with path.open("rb") as file, suppress(OSError, zlib.error):  # reading it names the damage
        rest = start = file.read(2**20)
        unpacked = 0
        while rest and unpacked < 2**24:  # a file may be several that were joined
            unpacker = zlib.decompressobj(wbits=31)
            unpacked += len(unpacker.decompress(rest, 2**24))
            rest = unpacker.unused_data if unpacker.eof else unpacker.unconsumed_tail
        used = len(start) - len(rest)
        stated = int.from_bytes(os.pread(file.fileno(), 4, size - 4), "little")  # modulo 4 GiB
        # In a file that was cut short, the last bytes mean nothing.
        return max(size * unpacked / used, stated if stated <= 1032 * size else 0)
    return size


def digest(chunks: Iterable[Any]) -> str:
    """Return the total size and the checksum of some buffers."""
    checksum = size = 0
    for chunk in chunks:
        checksum, size = zlib.crc32(chunk, checksum), size + memoryview(chunk).nbytes
    return f"{size}-{checksum:08x}"


def digest_file(path: Path, samples: int | None = None) -> str:
    """Fingerprint a file. Of a large one, or given `samples`, read only evenly spaced blocks."""
    size, block = path.stat().st_size, 2**20
    stride = block if size <= WHOLE_FILE_LIMIT else size // 256
    if samples:
        stride = max(block, size // samples)
    starts = sorted({*range(0, size, stride), max(0, size - block)})
    with path.open("rb") as file:
        return f"{size}:" + digest(os.pread(file.fileno(), block, start) for start in starts)


def memory_limit() -> float:
    """Return the bytes that data may take in memory: half of the machine's."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2


def refuse_if_too_large(needed_bytes: float, what: str, fix: str) -> None:
    if needed_bytes > (limit := memory_limit()):
        raise UsageError(
            f"{what} would take about {needed_bytes / 2**30:.1f} GiB; the limit is half of this "
            f"machine's memory, {limit / 2**30:.1f} GiB. {fix}"
        )
