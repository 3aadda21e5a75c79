"""Turning a file's bytes into text."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, filterfalse
from pathlib import Path
from typing import IO, cast

import chardet

from truestep.data.source import SplitFilesConfig
from truestep.data.spec import Data, DataRequest, DataSpec
from truestep.errors import UsageError
from truestep.options import Name

UTF_8 = ("ascii", "utf-8", "utf-8-sig")
UNICODE = (*UTF_8, "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# Given more to choose from, chardet takes the few accents of a table for another alphabet.
TABLE_ENCODINGS = (*UNICODE, "cp1252")
PROSE_ENCODINGS = (*TABLE_ENCODINGS, "cp1251", "cp932", "cp949", "gb18030", "big5hkscs")
BLOCK_BYTES = 4096


class EncodedFilesConfig(SplitFilesConfig):
    encoding: Name | None = None

    def check(self, group: str) -> None:
        super().check(group)
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise UsageError(
                f"data.encoding={self.encoding} is not an encoding that Python knows, "
                "such as utf-8, cp1252 or shift_jis."
            ) from None


class FileEncodings:
    """Chooses the encoding of each file that a run trains on. A saved run keeps its choices."""

    def __init__(self, config: EncodedFilesConfig, request: DataRequest, kind: str) -> None:
        self._asked = config.encoding and codecs.lookup(config.encoding).name
        self._stored = request.stored.encoding.get("file_encodings", {}) if request.stored else {}
        self._kind, self._version = kind, request.reading_version
        self._chosen: dict[str, str] = {}
        self._notes: list[str] = []

    def choose(self, key: str, path: Path) -> str:
        encoding = self._asked or self._stored.get(key) or _guess(path, self._kind, self._version)
        self._chosen[key] = encoding
        self._notes.append(f"{path.name} is read as {encoding} (data.encoding sets this)")
        return encoding

    def record(self, data: Data) -> None:
        data.spec.encoding |= {"asked_encoding": self._asked, "file_encodings": self._chosen}
        data.notes += self._notes


def new_file_encoding(spec: DataSpec, path: Path) -> str:
    """A file to predict or evaluate needn't have been saved as the training files were."""
    if asked := spec.encoding.get("asked_encoding"):
        return _unicode_or(asked, path, BLOCK_BYTES)
    return _guess(path, spec.kind, spec.reading_version)


def _guess(path: Path, kind: str, reading_version: int) -> str:
    if reading_version == 1:
        return _unicode_or("cp1252", path, block_bytes=-1)  # it judged by the whole file
    candidates = PROSE_ENCODINGS if kind == "text" else TABLE_ENCODINGS
    return _detect(path, candidates, BLOCK_BYTES) or "utf-8"


def _unicode_or(encoding: str, path: Path, block_bytes: int) -> str:
    found = _detect(path, TABLE_ENCODINGS, block_bytes)
    return found if found in UNICODE else encoding


def _detect(path: Path, candidates: Sequence[str], block_bytes: int) -> str | None:
    """ASCII tells nothing, so chardet is shown the first part of the file that has more."""
    with open_bytes(path) as file:
        start = file.read(block_bytes)
        blocks = chain([start], iter(lambda: file.read(block_bytes), b""))
        sample = next(filterfalse(bytes.isascii, blocks), start) + file.read(block_bytes)
    size = len(sample) or 1
    found = chardet.detect(sample, max_bytes=size, include_encodings=candidates, compat_names=False)
    return found["encoding"]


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
        raise UsageError(f"{path} is damaged ({error}).") from error


def decode_file(path: Path, encoding: str) -> str:
    with open_bytes(path) as file:
        content = file.read()
    try:
        return content.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        refuse_nul(content.decode(encoding, "replace"), path)
        line = _last_line(error.object[: error.start].decode(encoding, "replace"))
        raise UsageError(
            f"{path}, line {line}: the byte 0x{error.object[error.start]:02x} is not {encoding}. "
            "Mend that line, save the file as UTF-8, or set data.encoding."
        ) from error


def refuse_nul(text: str, path: Path) -> None:
    if "\0" in text:
        line = _last_line(text.partition("\0")[0])
        mend = "Check data.encoding. Token ids belong in a .bin or .npy file."
        raise UsageError(f"{path} is not text: line {line} holds a NUL byte. {mend}")


def _last_line(text: str) -> int:
    return len(re.findall(r"\r\n?|\n", text)) + 1
