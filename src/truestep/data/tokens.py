"""Text for language models, as characters or as token ids, and its windows."""

import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from truestep.data import encodings
from truestep.data.samplers import Examples
from truestep.data.source import refuse_if_too_large, unpacked_size
from truestep.data.spec import DataSpec
from truestep.errors import UsageError, listed
from truestep.task import IGNORE_INDEX, Batch

SUFFIXES = (".bin", ".npy")
SCAN_BLOCK = 2**20
LARGEST_VOCABULARY = 2**20
BYTES_PER_CHARACTER = 12  # while a text is being turned into ids


class Shard(NamedTuple):
    path: Path
    dtype: np.dtype
    offset: int
    size: int


@dataclass(frozen=True)
class TokenFiles:
    """A range of the shards' tokens, laid end to end. Unlike a memory map, it caches nothing."""

    shards: Sequence[Shard]
    ends: np.ndarray
    start: int
    stop: int
    limit: int = LARGEST_VOCABULARY

    @classmethod
    def open(cls, paths: Sequence[Path], dtype: str, vocab_size: int | None) -> "TokenFiles":
        shards = [_open_shard(path, dtype) for path in paths]
        ends = np.cumsum([shard.size for shard in shards])
        return cls(shards, ends, 0, int(ends[-1]), vocab_size or LARGEST_VOCABULARY)

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, part: slice) -> "TokenFiles":
        start, stop, _ = part.indices(len(self))
        return replace(self, start=self.start + start, stop=self.start + max(start, stop))

    def read(self) -> np.ndarray:
        return np.concatenate(list(self._read_blocks()))

    def largest(self) -> int:
        return max(int(block.max()) for block in self._read_blocks())

    def _read_blocks(self) -> Iterator[np.ndarray]:
        position = self.start
        while position < self.stop:
            number = int(np.searchsorted(self.ends, position, "right"))
            shard, end = self.shards[number], int(self.ends[number])
            count = min(self.stop, end, position + SCAN_BLOCK) - position
            first = position - end + shard.size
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


@dataclass
class Windows(Examples):
    """Consecutive windows of tokens, each with the same window one token on as its target.

    For evaluation the last one is padded, so that every token but the first is scored once.
    For training (`moving`) all are full, and they move by a random offset each epoch.
    """

    tokens: np.ndarray | TokenFiles
    context: int
    ignore_index: int = IGNORE_INDEX
    moving: bool = False

    @property
    def in_memory(self) -> bool:
        return isinstance(self.tokens, np.ndarray)

    def __len__(self) -> int:
        whole, rest = divmod(len(self.tokens) - 1, self.context)
        return whole + 1 if rest and not self.moving else max(1, whole)

    def fetch(self, ids: Tensor, seed: int) -> Batch:
        starts, last = ids.numpy() * self.context, len(self.tokens) - 1
        if self.moving:
            starts = np.minimum(starts + seed % self.context, max(0, last - self.context))
        positions = starts[:, None] + np.arange(self.context + 1)
        window = self._tokens_at(np.minimum(positions, last))
        targets = np.where(positions[:, 1:] <= last, window[:, 1:], self.ignore_index)
        return Batch(torch.from_numpy(window[:, :-1].copy()), torch.from_numpy(targets), ids)

    def _tokens_at(self, positions: np.ndarray) -> np.ndarray:
        if isinstance(self.tokens, np.ndarray):
            return self.tokens[positions].astype(np.int64)
        rows = [self.tokens[row[0] : row[-1] + 1].read()[row - row[0]] for row in positions]
        return np.stack(rows)


@dataclass
class JoinedWindows(Examples):
    """The windows of several sources, one source after the other."""

    parts: Sequence[Windows]

    @property
    def in_memory(self) -> bool:
        return all(part.in_memory for part in self.parts)

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def place(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return each example's source, and its number there."""
        starts = torch.tensor([0, *map(len, self.parts)]).cumsum(0)
        sources = torch.searchsorted(starts, ids.contiguous(), right=True) - 1
        return sources, ids - starts[sources]

    def fetch(self, ids: Tensor, seed: int) -> Batch:
        sources, own_ids = self.place(ids)
        inputs, targets = (ids.new_empty(len(ids), self.parts[0].context) for _ in range(2))
        for source in sources.unique().tolist():
            rows = sources == source
            batch = self.parts[source].fetch(own_ids[rows], seed)
            inputs[rows], targets[rows] = batch.inputs, batch.targets
        return Batch(inputs, targets, ids)


def refuse_too_much_text(paths: Sequence[Path]) -> None:
    fix = "Tokenise it into .bin or .npy files of ids, which stay on the disk."
    size = sum(map(unpacked_size, paths))
    refuse_if_too_large(size * BYTES_PER_CHARACTER, f"The text {listed(paths, 2)}", fix)


def read_text(path: Path, encoding: str) -> str:
    text = encodings.decode_file(path, encoding)
    encodings.refuse_nul(text, path)
    return plain_text(text)


def read_new_text(path: Path, spec: DataSpec) -> str:
    """Read a text file that a trained model is to score or continue."""
    refuse_too_much_text([path])
    return read_text(path, encodings.new_file_encoding(spec, path))


def plain_text(text: str) -> str:
    """Normalise line ends and accented letters, whichever system wrote them."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def encode_text(text: str, characters: str, source: str) -> np.ndarray:
    """Return each character's index in `characters`, or raise if one isn't there."""
    points = np.frombuffer(text.encode("utf-32-le"), dtype="<u4")
    table = np.full(0x110000, -1, dtype=np.int32)
    table[[ord(character) for character in characters]] = np.arange(len(characters))
    ids = table[points]
    if len(ids) and ids.min() < 0:
        position = int(ids.argmin())
        line = text.count("\n", 0, position) + 1
        raise UsageError(
            f"{source}, line {line}: "
            f"the character {text[position]!r} was not in the text that the model learnt from."
        )
    return ids


def decode_tokens(tokens: list[int], encoding: dict[str, Any]) -> str:
    """Decode tokens as text, or as numbers if the model learnt from a file of ids."""
    if (characters := encoding.get("characters")) is None:
        return "".join(f"{token} " for token in tokens)
    return "".join(characters[token] if token < len(characters) else "\ufffd" for token in tokens)


def read_like_training(path: Path, spec: DataSpec) -> np.ndarray | TokenFiles:
    """Read a new file as tokens, in the way in which the training files were read."""
    if "characters" in spec.encoding:
        return encode_text(read_new_text(path, spec), spec.encoding["characters"], str(path))
    if path.suffix not in SUFFIXES:
        raise UsageError(f"This model reads token ids, so {path} must be a .bin or .npy file.")
    return TokenFiles.open([path], spec.encoding["token_dtype"], spec.outputs)


def _open_shard(path: Path, dtype: str) -> Shard:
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
