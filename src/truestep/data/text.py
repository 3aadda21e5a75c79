"""Text for language models: a file of characters, or of token ids."""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from truestep.contracts import IGNORE_INDEX, Batch
from truestep.data import encodings
from truestep.data.paths import digest_file, existing_file, refuse_if_too_large
from truestep.data.source import PATH_KEYS
from truestep.data.spec import Data, DataRequest, DataSpec
from truestep.data.splits import SplitPlan
from truestep.errors import UsageError
from truestep.options import Count, Fraction

TOKEN_SUFFIXES = (".bin", ".npy")
BYTES_PER_CHARACTER = 12  # while a text is being turned into ids
LARGEST_VOCABULARY = 2**20


@dataclass
class Windows:
    """Consecutive windows of tokens, each with the same window one token on as its target.

    For evaluation the last one is padded, so that every token but the first is scored once.
    For training (`moving`) all are full, and they move by a random offset each epoch.
    """

    tokens: np.ndarray
    context: int
    ignore_index: int = IGNORE_INDEX
    moving: bool = False

    @property
    def in_memory(self) -> bool:
        return not isinstance(self.tokens, np.memmap)

    def __len__(self) -> int:
        whole, rest = divmod(len(self.tokens) - 1, self.context)
        return whole + 1 if rest and not self.moving else max(1, whole)

    def fetch(self, ids: Tensor, seed: int) -> Batch:
        starts, last = ids.numpy() * self.context, len(self.tokens) - 1
        if self.moving:
            starts = np.minimum(starts + seed % self.context, max(0, last - self.context))
        positions = starts[:, None] + np.arange(self.context + 1)
        window = np.asarray(self.tokens[np.minimum(positions, last)]).astype(np.int64)
        targets = np.where(positions[:, 1:] <= last, window[:, 1:], self.ignore_index)
        return Batch(torch.from_numpy(window[:, :-1].copy()), torch.from_numpy(targets), ids)

    def near(self, device: torch.device) -> "Windows":
        return self


class TextConfig(encodings.EncodedFilesConfig):
    holds_tokens: ClassVar[bool] = True

    val_fraction: Fraction = 0.1
    context: Count = 64
    token_dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] = "uint16"
    vocab_size: Count | None = None

    def load(self, request: DataRequest) -> Data:
        files = self.split_paths(existing_file)
        context, vocab_size = self.context, self.vocab_size
        settings: dict[str, Any] = {"context": context, "token_dtype": self.token_dtype}
        file_encodings = encodings.FileEncodings(self, request, "text")
        tokens = {}
        if files["train"].suffix in TOKEN_SUFFIXES:
            for split, file in files.items():
                tokens[split] = read_tokens(file, self.token_dtype, vocab_size)
            vocab_size = vocab_size or max(int(ids.max()) for ids in tokens.values()) + 1
        else:
            texts = {}
            for split, file in files.items():
                texts[split] = _read_text(file, partial(file_encodings.choose, split))
            characters = settings["characters"] = "".join(sorted(set().union(*texts.values())))
            vocab_size = max(vocab_size or 0, len(characters))
            for split, text in texts.items():
                tokens[split] = encode_text(text, characters, str(files[split]))
        tokens = _cut_from_the_end(tokens, self.split_plan)
        for split, ids in tokens.items():
            if len(ids) < 2:
                source = files.get(split, self.path)
                raise UsageError(f"{source} is too short: {split} gets {len(ids)} tokens.")
        splits = {
            split: Windows(ids, context, request.ignore_index, moving=split == "train")
            for split, ids in tokens.items()
        }
        spec = DataSpec("text", "language_model", [context], vocab_size, encoding=settings)
        fingerprint = {PATH_KEYS[split]: digest_file(file) for split, file in files.items()}
        data = Data(dict(splits), spec, fingerprint)
        data.locate = lambda split, i: f"the {split} text, near token {i * context:,}"
        file_encodings.record(data)
        return data


def _cut_from_the_end(tokens: dict[str, np.ndarray], plan: SplitPlan) -> dict[str, np.ndarray]:
    """Neighbouring windows are too alike for a random split, so the end is held out."""
    whole, end = tokens["train"], len(tokens["train"])
    for split, fraction in (("test", plan.test_fraction), ("val", plan.val_fraction)):
        if fraction and split not in tokens:
            start = max(0, int(end - fraction * len(whole)))
            tokens[split], end = whole[start:end], start
    tokens["train"] = whole[:end]
    return {split: tokens[split] for split in ("train", "val", "test") if split in tokens}


def _read_text(path: Path, encoding_of: Callable[[Path], str]) -> str:
    mend = "Tokenise it into a .bin or .npy file of ids, which is memory-mapped."
    refuse_if_too_large(path.stat().st_size * BYTES_PER_CHARACTER, f"The text {path}", mend)
    text = encodings.decode_file(path, encoding_of(path))
    encodings.refuse_nul(text, path)
    return plain_text(text)


def read_new_text(path: Path, spec: DataSpec) -> str:
    return _read_text(path, partial(encodings.new_file_encoding, spec))


def plain_text(text: str) -> str:
    """One spelling of line ends and of accented letters, whichever system wrote them."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def encode_text(text: str, characters: str, source: str) -> np.ndarray:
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


def read_tokens(path: Path, dtype: str, vocab_size: int | None) -> np.ndarray:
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
    limit = vocab_size or LARGEST_VOCABULARY
    if tokens.min() < 0 or int(tokens.max()) >= limit:
        position = int(tokens.argmin() if tokens.min() < 0 else tokens.argmax())
        raise UsageError(
            f"{path}: token {position:,} is {tokens[position]}, outside 0 to {limit - 1}. "
            "Check data.vocab_size and data.token_dtype."
        )
    return tokens


def spell(tokens: list[int], encoding: dict[str, Any]) -> str:
    """Tokens as text; as numbers if the model learnt from a file of ids."""
    if (characters := encoding.get("characters")) is None:
        return "".join(f"{token} " for token in tokens)
    return "".join(characters[token] if token < len(characters) else "\ufffd" for token in tokens)


def read_like_training(path: Path, spec: DataSpec) -> np.ndarray:
    if "characters" in spec.encoding:
        return encode_text(read_new_text(path, spec), spec.encoding["characters"], str(path))
    if path.suffix not in TOKEN_SUFFIXES:
        raise UsageError(f"This model reads token ids, so {path} must be a .bin or .npy file.")
    return read_tokens(path, spec.encoding["token_dtype"], spec.outputs)
