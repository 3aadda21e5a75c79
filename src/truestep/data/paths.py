"""Finding, opening and fingerprinting a source's files, and refusing those that are too large."""

import gzip
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, cast

from truestep.environment import expanded
from truestep.errors import UsageError

WHOLE_FILE_LIMIT = 2**30  # larger files are fingerprinted by their size and by samples


def existing_path(path: str, key: str = "data.path") -> Path:
    found = expanded(path)
    if not found.exists():
        raise UsageError(f"{key}: {found} does not exist.")
    if not os.access(found, os.R_OK):
        raise UsageError(f"{key}: {found} can't be read: permission denied.")
    return found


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


def refuse_if_too_large(needed_bytes: float, what: str, mend: str) -> None:
    if needed_bytes > (limit := memory_limit()):
        raise UsageError(
            f"{what} would take about {needed_bytes / 2**30:.1f} GiB; the limit is half of this "
            f"machine's memory, {limit / 2**30:.1f} GiB. {mend}"
        )
