"""Turning a file's bytes into text."""

import codecs
import re
from itertools import chain, filterfalse
from pathlib import Path

import chardet

from truestep.data.source import SplitFilesConfig, open_bytes
from truestep.data.spec import Data, DataRequest, DataSpec
from truestep.errors import UsageError, listed
from truestep.utils.options import Name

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
        self._kind, self._version = kind, request.rules.version
        self._chosen: dict[str, str] = {}
        self._names: dict[str, list[str]] = {}  # of the files, by their encoding

    def choose(self, key: str, path: Path) -> str:
        encoding = self._asked or self._stored.get(key) or _detect(path, self._kind, self._version)
        self._chosen[key] = encoding
        self._names.setdefault(encoding, []).append(path.name)
        return encoding

    def record(self, data: Data) -> None:
        data.spec.encoding |= {"asked_encoding": self._asked, "file_encodings": self._chosen}
        for encoding, names in self._names.items():
            verb = "is" if len(names) == 1 else "are"
            data.notes.append(
                f"{listed(names, 3)} {verb} read as {encoding} (data.encoding sets this)"
            )


def new_file_encoding(spec: DataSpec, path: Path) -> str:
    """A file to predict or evaluate needn't have been saved as the training files were."""
    return _detect(path, spec.kind, spec.rules.version, spec.encoding.get("asked_encoding"))


def _detect(path: Path, kind: str, reading_version: int, code_page: str | None = None) -> str:
    """A file that isn't Unicode is in `code_page`, if that is known."""
    block_bytes = BLOCK_BYTES
    if reading_version == 1:  # it knew one code page, and judged by the whole file
        code_page, block_bytes = "cp1252", -1
    # ASCII tells nothing, so chardet is shown the first part of the file that has more.
    with open_bytes(path) as file:
        start = file.read(block_bytes)
        blocks = chain([start], iter(lambda: file.read(block_bytes), b""))
        sample = next(filterfalse(bytes.isascii, blocks), start) + file.read(block_bytes)
    if reading_version > 2 and _is_damaged_utf_8(sample):
        return "utf-8"  # so that the stray byte is named, and the rest isn't garbled
    candidates = PROSE_ENCODINGS if kind == "text" and not code_page else TABLE_ENCODINGS
    found = chardet.detect(
        sample, max_bytes=len(sample) or 1, include_encodings=candidates, compat_names=False
    )["encoding"]
    if code_page and found not in UNICODE:
        return code_page
    return found or "utf-8"


def _is_damaged_utf_8(sample: bytes) -> bool:
    """One stray byte makes chardet choose a code page, in which hardly any bytes pair up so."""
    beyond_ascii = [letter for letter in sample.decode(errors="replace") if not letter.isascii()]
    return len(beyond_ascii) > 10 * beyond_ascii.count("\ufffd") > 0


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
            "Fix that line, save the file as UTF-8, or set data.encoding."
        ) from error


def refuse_nul(text: str, path: Path) -> None:
    if "\0" in text:
        line = _last_line(text.partition("\0")[0])
        fix = "Check data.encoding. Token ids belong in a .bin or .npy file."
        raise UsageError(f"{path} is not text: line {line} holds a NUL byte. {fix}")


def _last_line(text: str) -> int:
    return len(re.findall(r"\r\n?|\n", text)) + 1
