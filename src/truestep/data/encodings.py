"""Turning a file's bytes into text. chardet detects the encoding, and a saved run keeps it."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import chardet

from truestep.data.source import SplitFilesConfig, open_bytes
from truestep.data.spec import Data, DataRequest, DataSpec
from truestep.errors import UsageError, listed
from truestep.storage.migrate import ReadingRules
from truestep.utils.options import Name

UTF_8 = ("ascii", "utf-8", "utf-8-sig")
UNICODE = (*UTF_8, "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# Given more to choose from, chardet takes the few accents of a table for another alphabet.
TABLE_ENCODINGS = (*UNICODE, "cp1252")
PROSE_ENCODINGS = (*TABLE_ENCODINGS, "cp1251", "cp932", "cp949", "gb18030", "big5hkscs")
MAX_BYTES = 2**24  # that chardet examines; it takes 0.2 s for each MiB that isn't Unicode


class EncodedFilesConfig(SplitFilesConfig):
    """A source of text files, with the key `data.encoding`."""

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
    """The encodings of a run's files: as the user asked, else as stored, else as detected."""

    def __init__(self, config: EncodedFilesConfig, request: DataRequest, kind: str) -> None:
        self._kind, self._rules = kind, request.rules
        self._asked = config.encoding and codecs.lookup(config.encoding).name
        self._paths = {key: Path(path) for key, path in config.paths().items()}
        stored = request.stored.encoding.get("file_encodings", {}) if request.stored else {}
        self._known = {path: self._asked or stored.get(key) for key, path in self._paths.items()}
        self._used: dict[Path, str] = {}

    def choose(self, path: Path) -> str:
        self._used[path] = (
            self._used.get(path) or self._known[path] or _detect(path, self._kind, self._rules)
        )
        return self._used[path]

    def record(self, data: Data) -> None:
        """Store the chosen encodings in the spec, and note them for the start of the run."""
        by_key = {key: self._used[path] for key, path in self._paths.items() if path in self._used}
        data.spec.encoding |= {"asked_encoding": self._asked, "file_encodings": by_key}
        for encoding in dict.fromkeys(self._used.values()):
            names = [path.name for path, own in self._used.items() if own == encoding]
            files = f"{listed(names, 3)} {'is' if len(names) == 1 else 'are'}"
            data.notes.append(f"{files} read as {encoding} (data.encoding sets this)")


def new_file_encoding(spec: DataSpec, path: Path) -> str:
    """Return the encoding of a file to predict or evaluate, which may differ from training's."""
    return _detect(path, spec.kind, spec.rules, spec.encoding.get("asked_encoding"))


def _detect(path: Path, kind: str, rules: ReadingRules, asked: str | None = None) -> str:
    """Ask chardet. Where the run has a code page, chardet only tells whether it is Unicode."""
    code_page = rules.code_page or asked
    with open_bytes(path) as file:
        # Up to a line's end, since half a character would rule out its encoding.
        start = file.read(-1 if rules.code_page else MAX_BYTES) + file.readline(MAX_BYTES)
    found = chardet.detect(
        start,
        max_bytes=len(start) or 1,
        include_encodings=PROSE_ENCODINGS if kind == "text" and not code_page else TABLE_ENCODINGS,
        no_match_encoding="cp1252" if code_page else "utf-8",
        compat_names=False,
    )["encoding"]
    if code_page and found not in UNICODE:
        return code_page
    # UTF-8 includes ASCII, and the control characters for which chardet answers None.
    return "utf-8" if found is None or found == "ascii" else found


def decode_file(path: Path, encoding: str) -> str:
    """Return a file's text, or raise with the line of the first byte that can't be decoded."""
    with open_bytes(path) as file:
        content = file.read()
    try:
        return content.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        refuse_nul(content.decode(encoding, "replace"), path)
        line = _count_lines(error.object[: error.start].decode(encoding, "replace"))
        raise UsageError(
            f"{path}, line {line}: the byte 0x{error.object[error.start]:02x} is not {encoding}. "
            "Fix that line, save the file as UTF-8, or set data.encoding."
        ) from error


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[IO[str]]:
    """Open a file that is too large to decode at once, with its line ends as \\n."""
    with open_bytes(path) as file:
        try:
            yield io.TextIOWrapper(file, encoding)
        except UnicodeDecodeError as error:
            raise UsageError(
                f"{path}: the byte 0x{error.object[error.start]:02x}, after "
                f"{error.object[: error.start][-30:].decode(encoding, 'replace')!r}, is not "
                f"{encoding}. Fix that line, save the file as UTF-8, or set data.encoding."
            ) from error


def refuse_nul(text: str, path: Path, earlier_lines: int = 0) -> None:
    if "\0" in text:
        line = earlier_lines + _count_lines(text.partition("\0")[0])
        fix = "Check data.encoding. Token ids belong in a .bin or .npy file."
        raise UsageError(f"{path} is not text: line {line} holds a NUL byte. {fix}")


def _count_lines(text: str) -> int:
    return len(re.findall(r"\r\n?|\n", text)) + 1
