"""Finding out how a delimited text file is laid out, and on which line a row stands."""

import codecs
import csv
import io
import itertools
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from truestep.data.encodings import detect_encoding, open_bytes
from truestep.errors import UsageError

DELIMITERS = "\t;|,"  # at a tie the earlier wins: commas are also found inside numbers
HEAD_BYTES = 2**18
LONGEST_HEAD = 2**26
MOST_TITLE_ROWS = 30
PLAIN_MARKS = str.maketrans("‘’“”–—", "''\"\"--")


def tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip().strip("\u200b\ufeff")


def name_key(name: str) -> str:
    """Column names match whatever their letter case, and whether a space or _ parts the words."""
    return re.sub(r"[\s_]+", "_", tidy(name).casefold())


def word_key(word: str) -> str:
    """Spellings of one category differ in case, spaces, the shape of quotes or a final full
    stop."""
    word = " ".join(unicodedata.normalize("NFKC", word).translate(PLAIN_MARKS).split())
    word = word.rstrip(".") or word
    return word.casefold() if len(word) > 1 else word  # single letters may differ by case alone


@dataclass
class Layout:
    path: Path
    encoding: str
    delimiter: str
    header: list[str]
    lines_before_rows: int  # titles and the header
    sample: list[list[str]]  # the first rows
    bytes_per_row: float
    spaced_quotes: bool  # as in `1, "a, b"`, which only Python's own reader takes apart rightly

    def records(self) -> Iterator[tuple[int, list[str]]]:
        """Each row after the header that isn't blank, with the number of its first line."""
        with io.TextIOWrapper(open_bytes(self.path), self.encoding, "replace", "") as lines:
            for first_line, _, cells in _records(lines, self.delimiter):
                if first_line > self.lines_before_rows:
                    yield first_line, cells

    def line_of(self, row: int) -> int:
        rows = (line for line, cells in self.records() if len(cells) == len(self.header))
        return next(itertools.islice(rows, row, None))


def _records(lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, int, list[str]]]:
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    lines_read = 0
    for cells in reader:
        if cells:
            yield lines_read + 1, reader.line_num, cells
        lines_read = reader.line_num


def sniff(path: Path, expected_names: Collection[str], delimiter: str | None = None) -> Layout:
    """`expected_names` help to tell the header from title rows above it."""
    text, encoding, size = _head(path)
    if stated := re.match(r'"?sep=(.)"?\s*[\r\n]', text):  # Excel's hint
        delimiter = delimiter or stated[1]
    keys = {name_key(name) for name in expected_names}
    best: tuple[tuple[bool, bool, int], Layout] | None = None
    for candidate in delimiter or DELIMITERS:
        records = list(_records(io.StringIO(text, newline=""), candidate))
        records = [record for record in records if any(cell.strip() for cell in record[2])]
        if not records:
            continue
        position = _header_position([cells for *_, cells in records], keys)
        _, last_line, header = records[position]
        sample = [cells for *_, cells in records[position + 1 :] if len(cells) == len(header)]
        score = (not keys.isdisjoint(map(name_key, header)), len(header) > 1, len(sample))
        if best is None or score > best[0]:
            spaced = re.search(rf'(^|[{re.escape(candidate)}]) +"', text, re.MULTILINE) is not None
            row_bytes = size / len(records)
            layout = Layout(path, encoding, candidate, header, last_line, sample, row_bytes, spaced)
            best = score, layout
    if best is None:
        raise UsageError(f"{path} is empty.")
    return best[1]


def _head(path: Path) -> tuple[str, str, int]:
    """The file's first complete lines, its encoding, and the bytes that they take."""
    try:
        with open_bytes(path) as file:
            start = file.read(HEAD_BYTES)
            while max(map(start.count, (b"\n", b"\r"))) < 100 and len(start) < LONGEST_HEAD:
                if not (more := file.read(len(start))):
                    break
                start += more
            is_whole = not file.read(1)
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"{path} is damaged ({error}).") from error
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UsageError(f"{path} is a spreadsheet or a zip archive. Save the table as CSV.")
    if (encoding := detect_encoding(start)) is None:
        line = start.count(b"\n", 0, start.index(b"\0")) + 1
        raise UsageError(f"{path} is neither text nor Parquet: line {line} holds a NUL byte.")
    text = codecs.getincrementaldecoder(encoding)("replace").decode(start)
    if not is_whole:
        text = text[: max(text.rfind("\n"), text.rfind("\r")) + 1]
    return text, encoding, len(start)


def _header_position(rows: list[list[str]], keys: set[str]) -> int:
    """Title rows are narrower than the table, or are padded to its width with empty cells."""
    width = Counter(map(len, rows)).most_common(1)[0][0]
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    usual = sorted(filled)[len(filled) // 2]
    candidates = [
        position
        for position, row in enumerate(rows[:MOST_TITLE_ROWS])
        if filled[position] >= min(usual, 2) and filled[position] * 2 > usual
    ]
    naming = [p for p in candidates if not keys.isdisjoint(map(name_key, rows[p]))]
    fitting = [p for p in candidates if len(rows[p]) == width]
    return ([p for p in naming if p in fitting] or naming or fitting or [0])[0]
