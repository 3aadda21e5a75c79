"""A Hugging Face tokenizer, and the cache of the files that it has tokenized."""

import fcntl
import hashlib
import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np

from truestep.data import records
from truestep.data.source import WHOLE_FILE_LIMIT, digest_file
from truestep.data.text_files import BLOCK, END_OF_DOCUMENT, TextFiles, plain_text
from truestep.errors import UsageError, first_line, missing_extra
from truestep.storage.files import TEMPORARY, WriteFailed, atomic_write
from truestep.utils.console import log
from truestep.utils.environment import expanded

CACHE_VERSION = 1  # raise it when the same file would get other tokens
CHARACTERS_AT_ONCE = 2**18  # a token takes some 200 bytes while it is made
SECONDS_BETWEEN_LINES = 5
# A text is cut where no token spans: between two words, or failing that after a line.
LAST_BOUNDARIES = (re.compile(r"(?s).*\w(?= \w)"), re.compile(r"(?s).*\S\n(?=\S)"))
Piece = tuple[str, bool]  # some text, and whether a document ends with it


class Tokenizer:
    """A tokenizer as checkpoints store it, so that a run needs neither the hub nor its folder."""

    def __init__(self, definition: str, end_token: int | None) -> None:
        if find_spec("tokenizers") is None:
            raise missing_extra("data.tokenizer", "tokenizer")
        import tokenizers

        self.stored = {"definition": definition, "end_token": end_token}
        self.digest = hashlib.sha256(repr(self.stored).encode()).hexdigest()
        self._backend = tokenizers.Tokenizer.from_str(definition)
        self._backend.no_truncation()
        self._backend.no_padding()
        self.size = max(self._backend.get_vocab().values()) + 1
        self._end = self.encode(END_OF_DOCUMENT) if end_token is None else [end_token]

    def encode(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    def decode(self, tokens: list[int]) -> str:
        return self._backend.decode(tokens, skip_special_tokens=False)

    def cached(self, path: Path, files: TextFiles) -> Path:
        """Return the .npy file of a file's tokens. The first process that needs it writes it."""
        is_sampled = path.stat().st_size > WHOLE_FILE_LIMIT  # so an edit may not show in its digest
        about = [
            CACHE_VERSION,
            self.digest,
            digest_file(path),
            is_sampled and path.stat().st_mtime_ns,
        ]
        about += [files.has_records(path), files.field]
        about += [] if records.is_parquet(path) else [files.encoding_of(path)]
        target = cache_folder() / f"{hashlib.sha256(repr(about).encode()).hexdigest()[:32]}.npy"
        if not _is_whole(target):
            with _alone_at(target):
                if not _is_whole(target):
                    with atomic_write(target) as file:
                        self._write(file, _pieces_of(path, files), path.name)
        return target

    def _write(self, file: IO[bytes], pieces: Iterable[Piece], name: str) -> None:
        dtype, count = np.dtype(np.uint16 if self.size <= 2**16 else np.uint32), 0
        log.info(f"Tokenizing {name}, once, into {cache_folder()}.")
        last_line = time.monotonic()
        _write_header(file, dtype, count)
        for group in _grouped(pieces):
            texts, ends = zip(*group, strict=True)
            encoded = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
            ids = (one.ids + self._end * is_end for one, is_end in zip(encoded, ends, strict=True))
            tokens = np.fromiter(chain.from_iterable(ids), dtype)
            file.write(tokens.tobytes())
            count += len(tokens)
            if time.monotonic() > last_line + SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                log.info(f"Tokenizing {name}: {count:,} tokens so far.")
        file.seek(0)
        _write_header(file, dtype, count)
        log.info(f"Tokenized {name}: {count:,} tokens.")


def load_tokenizer(name: str) -> Tokenizer:
    """Load a tokenizer from a folder or from the hub. No code that comes with it is run."""
    if find_spec("transformers") is None:
        raise missing_extra("data.tokenizer", "tokenizer")
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    path = expanded(name)
    try:
        if path.is_file():
            loaded: Any = PreTrainedTokenizerFast(tokenizer_file=str(path))
        else:
            source = path if path.exists() else name
            loaded = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        definition = loaded.backend_tokenizer.to_str()
    except Exception as error:  # the library raises many kinds, and some without a class
        raise UsageError(
            f"data.tokenizer={name} is neither a folder with a tokenizer.json, nor a name that "
            f"Hugging Face's hub has given one for ({first_line(error)[:300]})."
        ) from error
    if len(loaded) <= len(loaded.all_special_ids):  # as a model's folder without its files gives
        raise UsageError(f"data.tokenizer={name} has no vocabulary. Save the tokenizer there too.")
    ends = (loaded.eos_token_id, loaded.sep_token_id)
    return stored_tokenizer(definition, next((one for one in ends if one is not None), None))


stored_tokenizer = lru_cache(maxsize=1)(Tokenizer)


def cache_folder() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "truestep"
    return expanded(os.environ.get("TRUESTEP_CACHE") or shared) / "tokens"


def _is_whole(cached: Path) -> bool:
    with suppress(OSError, ValueError, EOFError):
        np.load(cached, mmap_mode="r")
        return True
    return False


@contextmanager
def _alone_at(target: Path) -> Iterator[None]:
    """Wait while another rank or trial writes this file, and remove what a killed one has left."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        lock = target.with_suffix(".lock").open("w")
    except OSError as error:
        problem = WriteFailed(target.parent, error)
        raise UsageError(f"{problem} TRUESTEP_CACHE names another folder.") from error
    with lock:
        with suppress(OSError):  # without locks, each does the work, and the result is the same
            fcntl.lockf(lock, fcntl.LOCK_EX)
            for left in target.parent.glob(f".{target.name}.*"):
                if TEMPORARY.fullmatch(left.name):
                    left.unlink()
        yield


def _write_header(file: IO[bytes], dtype: np.dtype, count: int) -> None:
    """Write a .npy file's header. NumPy pads it, so that its length doesn't follow the count."""
    header = {"descr": dtype.str, "fortran_order": False, "shape": (count,)}
    np.lib.format.write_array_header_1_0(file, header)


def _pieces_of(path: Path, files: TextFiles) -> Iterator[Piece]:
    if not files.has_records(path):
        yield from ((plain_text(text), False) for text in _cut(files.blocks(path)))
        return
    for document in files.documents(path):
        *first, last = _cut(document[n : n + BLOCK] for n in range(0, len(document), BLOCK))
        yield from ((text, False) for text in first)
        yield last, True


def _cut(blocks: Iterable[str]) -> Iterator[str]:
    """Cut a text anew, so that the tokens of its pieces are those of the whole."""
    rest = ""
    for block in blocks:
        if len(rest) >= BLOCK:
            found = next(filter(None, (pattern.match(rest) for pattern in LAST_BOUNDARIES)), None)
            end = found.end() if found else len(rest)
            yield rest[:end]
            rest = rest[end:]
        rest += block
    yield rest


def _grouped(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    group: list[Piece] = []
    size = 0
    for piece in pieces:
        group.append(piece)
        if (size := size + len(piece[0]) + 16) >= CHARACTERS_AT_ONCE:
            yield group
            group, size = [], 0
    if group:
        yield group
