"""Token ids in one file or in many shards, read from the disk as they are needed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from truestep.errors import UsageError

SUFFIXES = (".bin", ".npy")
SCAN_BLOCK = 2**20
LARGEST_VOCABULARY = 2**20


class Shard(NamedTuple):
    path: Path
    dtype: np.dtype
    offset: int
    size: int


@dataclass(frozen=True)
class TokenFiles:
    """A stretch of the shards, end to end. Unlike a memory map, it keeps nothing it has read."""

    shards: Sequence[Shard]
    ends: np.ndarray
    start: int
    stop: int
    limit: int = LARGEST_VOCABULARY

    @classmethod
    def open(cls, paths: Sequence[Path], dtype: str, vocab_size: int | None) -> "TokenFiles":
        shards = [_shard(path, dtype) for path in paths]
        ends = np.cumsum([shard.size for shard in shards])
        return cls(shards, ends, 0, int(ends[-1]), vocab_size or LARGEST_VOCABULARY)

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, part: slice) -> "TokenFiles":
        start, stop, _ = part.indices(len(self))
        return replace(self, start=self.start + start, stop=self.start + max(start, stop))

    def read(self) -> np.ndarray:
        return np.concatenate(list(self._blocks()))

    def largest(self) -> int:
        return max(int(block.max()) for block in self._blocks())

    def _blocks(self) -> Iterator[np.ndarray]:
        position = self.start
        while position < self.stop:
            number = int(np.searchsorted(self.ends, position, "right"))
            shard, end = self.shards[number], int(self.ends[number])
            count, first = (
                min(self.stop, end, position + SCAN_BLOCK) - position,
                position - end + shard.size,
            )
            offset = shard.offset + first * shard.dtype.itemsize
            block = np.fromfile(shard.path, shard.dtype, count, offset=offset)
            self._check(block, count, shard.path, first)
            yield block.astype(np.int64)
            position += count

    def _check(self, block: np.ndarray, count: int, path: Path, first: int) -> None:
        if len(block) < count:
            raise UsageError(f"{path} has become shorter since this run began.")
        if block.min() < 0 or int(block.max()) >= self.limit:
            index = int(block.argmin() if block.min() < 0 else block.argmax())
            raise UsageError(
                f"{path}: token {first + index:,} is {block[index]}, "
                f"outside 0 to {self.limit - 1}. Check data.vocab_size and data.token_dtype."
            )


def _shard(path: Path, dtype: str) -> Shard:
    try:
        if path.suffix == ".npy":
            tokens = np.load(path, mmap_mode="r")
        else:
            tokens = np.memmap(path, dtype=dtype, mode="r")
    except (ValueError, EOFError) as error:
        raise UsageError(
            f"{path} can't be read as token ids ({error}). For a .bin file, check data.token_dtype."
        ) from error
    if tokens.ndim != 1 or tokens.dtype.kind not in "iu" or not len(tokens):
        found = f"{tokens.dtype} {tokens.shape}"
        raise UsageError(f"{path} must be one row of whole numbers, not {found}.")
    return Shard(path, tokens.dtype, tokens.offset, len(tokens))
