"""How a delimited text file is written, and on which line a row stands.

Arrow parses the table, but tells neither the rows above a header nor line numbers. Python's `csv`
looks those up, and none of the cells that it sees reach the table.
"""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from truestep.data.encodings import decode_file, refuse_nul
from truestep.data.paths import open_bytes
from truestep.data.tables.spelling import name_key
from truestep.errors import UsageError

DELIMITERS = "\t;|,"  # at a tie the earlier wins: commas are also found inside numbers
HEAD_BYTES = 2**18
LONGEST_HEAD = 2**26
MOST_TITLE_ROWS = 30


@dataclass
class Dialect:
    path: Path
    encoding: str
    delimiter: str
    header: list[str]
    header_line: int  # its last one, since a quoted name may hold line ends
    sample: list[list[str]]  # the first rows
    bytes_per_row: float
    needs_rewriting: bool  # Arrow can't take it straight from the disk

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row after the header that isn't empty, with the number of its first line."""
        with open_bytes(self.path) as file:
            lines = io.TextIOWrapper(file, self.encoding, errors="replace", newline="")
            for first_line, _, cells in _numbered_rows(lines, self.delimiter):
                if first_line > self.header_line:
                    yield first_line, cells

    def rewritten(self) -> bytes:
        """As UTF-8, and without spaces before a cell: in `1, "a, b"` Arrow would see no quotes."""
        cell_start = rf"(?<![^{re.escape(self.delimiter)}\r\n])"
        quoted = '"[^"]*(?:""[^"]*)*"'
        text = decode_file(self.path, self.encoding) + "\n"
        return re.sub(f"{cell_start}(?: *({quoted})| +)", r"\1", text).encode()

    def line_of(self, row: int) -> int:
        lines = (line for line, cells in self.rows() if len(cells) == len(self.header))
        return next(itertools.islice(lines, row, None))


def _numbered_rows(lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, int, list[str]]]:
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    lines_read = 0
    for cells in reader:
        if cells:
            yield lines_read + 1, reader.line_num, cells
        lines_read = reader.line_num


def sniff(path: Path, encoding: str, names: Collection[str], delimiter: str | None) -> Dialect:
    """The `names` of expected columns help to tell the header from title rows above it."""
    head, head_bytes = _read_head(path, encoding)
    if stated := re.match(r'"?sep=(.)"?\s*[\r\n]', head):  # Excel's hint
        delimiter = delimiter or stated[1]
    keys = {name_key(name) for name in names}
    dialects = []
    for candidate in delimiter or DELIMITERS:
        numbered = _numbered_rows(io.StringIO(head, newline=""), candidate)
        row_at = {last_line: cells for _, last_line, cells in numbered if "".join(cells).strip()}
        if not (rows := list(row_at.values())):
            continue
        position = _header_position(rows, keys)
        header, line = rows[position], list(row_at)[position]
        sample = [cells for cells in rows[position + 1 :] if len(cells) == len(header)]
        size = head_bytes / len(rows)
        is_spaced = re.search(rf'(^|[{re.escape(candidate)}]) +"', head, re.MULTILINE)
        rewrite = bool(is_spaced) or "\ufffd" in head
        dialects.append(Dialect(path, encoding, candidate, header, line, sample, size, rewrite))
    if not dialects:
        raise UsageError(f"{path} is empty.")
    return max(dialects, key=lambda dialect: _score(dialect, keys))


def _score(dialect: Dialect, keys: set[str]) -> tuple[bool, bool, int]:
    return _has_name(dialect.header, keys), len(dialect.header) > 1, len(dialect.sample)


def _has_name(cells: list[str], keys: set[str]) -> bool:
    return not keys.isdisjoint(map(name_key, cells))


def _read_head(path: Path, encoding: str) -> tuple[str, int]:
    """The file's first complete lines, and the bytes that they take."""
    with open_bytes(path) as file:
        start = file.read(HEAD_BYTES)
        while max(start.count(b"\n"), start.count(b"\r")) < 100 and len(start) < LONGEST_HEAD:
            if not (more := file.read(len(start))):
                break
            start += more
        is_whole = not file.read(1)
    text = start.decode(encoding, "replace").removeprefix("\ufeff")
    refuse_nul(text, path)
    if not is_whole:
        text = text[: max(text.rfind("\n"), text.rfind("\r")) + 1]
    return text, len(start)


def _header_position(rows: list[list[str]], keys: set[str]) -> int:
    """Title rows are narrower than the table, or are padded to its width with empty cells."""
    width = Counter(map(len, rows)).most_common(1)[0][0]
    filled = [len([cell for cell in row if cell.strip()]) for row in rows]
    usual = sorted(filled)[len(filled) // 2]
    candidates = [
        position
        for position, count in enumerate(filled[:MOST_TITLE_ROWS])
        if count >= min(usual, 2) and count * 2 > usual
    ]
    naming = [position for position in candidates if _has_name(rows[position], keys)]
    fitting = [position for position in candidates if len(rows[position]) == width]
    both = [position for position in naming if position in fitting]
    return (both or naming or fitting or [0])[0]
