"""Text for language models, as characters or as token ids."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from truestep.data.spec import DataSpec
from truestep.data.text_files import TextFiles, refuse_too_much_text
from truestep.data.tokenizer import Tokenizer, stored_tokenizer
from truestep.errors import UsageError, listed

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


def read_new_text(path: Path, spec: DataSpec) -> str:
    """Read a text file that a trained model is to score or continue."""
    refuse_too_much_text([path])
    return TextFiles.like_training(spec).whole(path)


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


def tokenizer_of(encoding: Mapping[str, Any]) -> Tokenizer | None:
    stored = encoding.get("tokenizer")
    return stored_tokenizer(stored["definition"], stored["end_token"]) if stored else None


def decode_continuation(
    prompt: list[int], tokens: list[int], encoding: Mapping[str, Any]
) -> tuple[str, str]:
    """Return the text of a prompt and of what follows it. Without a vocabulary, give the ids."""
    if tokenizer := tokenizer_of(encoding):  # whose spaces may lie between the two
        start, whole = tokenizer.decode(prompt), tokenizer.decode(prompt + tokens)
        shared = len(start.rstrip("\ufffd"))  # a prompt may end inside a character
        return whole[:shared], whole[shared:]
    characters = encoding.get("characters")

    def decode(token: int) -> str:
        if characters is None:
            return f"{token} "
        return characters[token] if token < len(characters) else "\ufffd"

    return "".join(map(decode, prompt)), "".join(map(decode, tokens))


def tokenized(paths: Sequence[Path], tokenizer: Tokenizer, files: TextFiles) -> list[Path]:
    """Return files of token ids in place of those of text. Any without a token are left out."""
    ids = [path if path.suffix in SUFFIXES else tokenizer.cached(path, files) for path in paths]
    filled = [
        one
        for one, path in zip(ids, paths, strict=True)
        if one == path or np.load(one, mmap_mode="r").size
    ]
    if not filled:
        raise UsageError(f"{listed(paths, 2)} holds no text.")
    return filled


def read_like_training(path: Path, spec: DataSpec) -> np.ndarray | TokenFiles:
    """Read a new file as tokens, in the way in which the training files were read."""
    if "characters" in spec.encoding:
        return encode_text(read_new_text(path, spec), spec.encoding["characters"], str(path))
    if tokenizer := tokenizer_of(spec.encoding):
        (path,) = tokenized([path], tokenizer, TextFiles.like_training(spec))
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
