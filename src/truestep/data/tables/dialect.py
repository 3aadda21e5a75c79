"""Sniffing a delimited file's delimiter and header, and finding the line of a row.

Arrow parses the table, but tells neither the rows above a header nor line numbers. Python's `csv`
looks those up, and none of the cells that it sees reach the table.
"""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from itertools import islice, pairwise, takewhile
from pathlib import Path
from statistics import median
from typing import IO

from truestep.data.encodings import decode_file, refuse_nul
from truestep.data.source import open_bytes
from truestep.errors import UsageError

DELIMITERS = "\t;|,"  # at a tie the earlier wins: commas are also found inside numbers
HEAD_BYTES = 2**18
LONGEST_HEAD = 2**26
MOST_TITLE_ROWS = 30
COMMENT = re.compile(r'"?(#|%|//)|\s*$')  # or an empty line among those
ROW_NAMES = "(row names)"  # for the column that R writes without a name in the header
GROUPED = r"[-+]?[1-9]\d{0,2}( \d{3})+(\.\d+)? *"  # 1 234 567
RUN_TOGETHER = re.compile(rf"(?!{GROUPED}\Z)([-+]?[\d.]+ +)+[-+]?[\d.]+ *")
PLAIN_MARKS = str.maketrans("‘’“”–—", "''\"\"--")
MISSING_WORDS = ("", "na", "nan", "?", "null")
FEWEST_ROWS = 5  # from which a first row can be judged


@dataclass
class TableText:
    """A text file, or the text that was made of a workbook's sheet."""

    path: Path
    encoding: str
    content: bytes | None = None
    notes: Sequence[str] = ()
    float_columns: Collection[int] = ()  # true numbers of a sheet, whose decimal mark is known

    def open(self) -> AbstractContextManager[IO[bytes]]:
        return open_bytes(self.path) if self.content is None else io.BytesIO(self.content)


@dataclass
class Dialect:
    """How a delimited file is written, as its first rows show."""

    text: TableText
    delimiter: str
    header: list[str]
    header_line: int  # the header's last line, since a quoted name may span several
    sample: list[list[str]]  # the first rows
    bytes_per_row: float
    needs_normalising: bool  # Arrow can't take it straight from the disk

    @property
    def path(self) -> Path:
        return self.text.path

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each row after the header that isn't empty, with the number of its first line."""
        with self.text.open() as file:
            lines = io.TextIOWrapper(file, self.text.encoding, errors="replace", newline="")
            for first_line, _, cells in _numbered_rows(lines, self.delimiter):
                if first_line > self.header_line:
                    yield first_line, cells

    def normalised(self) -> bytes:
        """Return UTF-8 without spaces before cells. In `1, "a, b"` Arrow would see no quotes."""
        cell_start = rf"(?<![^{re.escape(self.delimiter)}\r\n])"
        quoted = '"[^"]*(?:""[^"]*)*"'
        content = self.text.content
        text = (content.decode() if content else decode_file(self.path, self.text.encoding)) + "\n"
        if self.delimiter == " ":  # any number of spaces separates two cells
            text = re.sub(rf"({quoted})|\t", lambda found: found[1] or " ", text)
            return re.sub(rf"({quoted})|(?<![^\r\n]) +| +(?![^ \r\n])", r"\1", text).encode()
        return re.sub(f"{cell_start}(?: *({quoted})| +)", r"\1", text).encode()

    def line_of(self, row: int) -> int:
        lines = (line for line, cells in self.rows() if len(cells) == len(self.header))
        return next(islice(lines, row, None))


def _numbered_rows(lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, int, list[str]]]:
    """Yield the first line, the last line and the cells of each row that isn't empty."""
    csv.field_size_limit(2**31 - 1)
    if delimiter == " ":
        lines = (line.strip().replace("\t", " ") + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    lines_read = 0
    for cells in reader:
        if cells:
            yield lines_read + 1, reader.line_num, cells
        lines_read = reader.line_num


def sniff(
    text: TableText,
    names: Collection[str],
    delimiter: str | None,
    *,
    has_header: bool = True,
    skips_comments: bool = True,
) -> Dialect:
    """Find the delimiter and header. Expected column `names` help to skip title rows."""
    head, head_bytes = _read_head(text)
    first_line = 0
    if stated := re.match(r'"?sep=(.)"?\s*[\r\n]', head):  # Excel's hint
        delimiter, first_line = delimiter or stated[1], 1
    keys = {name_key(name) for name in names}
    if skips_comments and (comments := _comments_above(head, keys if has_header else set())):
        head = "\n" * comments + "".join(io.StringIO(head, newline="").readlines()[comments:])
        first_line = comments

    def read_with(candidate: str) -> Dialect:
        numbered = _numbered_rows(io.StringIO(head, newline=""), candidate)
        row_at = {last_line: cells for _, last_line, cells in numbered if "".join(cells).strip()}
        if not has_header:
            row_at = {line: cells for line, cells in row_at.items() if line > first_line}
            width = Counter(map(len, row_at.values())).most_common(1)[0][0] if row_at else 0
            row_at = {first_line: [str(number + 1) for number in range(width)]} | row_at
        rows = list(row_at.values()) or [[]]
        position = _header_position(rows, keys) if has_header else 0
        header, line = rows[position], [*row_at, 0][position]
        is_spaced = re.search(rf'(^|[{re.escape(candidate)}]) +"', head, re.MULTILINE)
        rewrite = bool(is_spaced or text.content) or "\ufffd" in head or candidate == " "
        dialect = Dialect(text, candidate, header, line, [], head_bytes / len(rows), rewrite)
        return _with_sample(dialect, rows[position + 1 :])

    found = [dialect for dialect in map(read_with, delimiter or DELIMITERS) if dialect.header]
    if not found:
        raise UsageError(f"{text.path} is empty.")
    # An expected name counts most, then having several columns, then the rows that fit.
    best = max(found, key=lambda d: (_has_name(d.header, keys), len(d.header) > 1, len(d.sample)))
    if delimiter or (has_header and _has_name(best.header, keys)):
        return best
    # Only as a last resort, since any text has spaces.
    if len(best.header) == 1 or _has_numbers_run_together(best):
        spaced = read_with(" ")
        return spaced if len(spaced.sample) >= max(1, len(best.sample)) else best
    return best


def _comments_above(head: str, keys: set[str]) -> int:
    """Count the comment lines at the top. The last of them may be the header, as NumPy's is."""
    lines = io.StringIO(head, newline="").readlines()
    count = len(list(takewhile(COMMENT.match, lines)))
    marked = [index for index, line in enumerate(lines[:count]) if line.strip()]
    if not marked or count == len(lines):
        return 0
    following = lines[count].replace('"', "")
    names_follow = any(_has_name(re.split(marks, following), keys) for marks in (r"[\t;|,]", r"\s"))
    return count if names_follow or not keys else marked[-1]


def _has_numbers_run_together(dialect: Dialect) -> bool:
    """Return whether most rows have a cell like `5 2`, as `1,5 2,5` has when cut at commas."""
    rows = dialect.sample[:200]
    return 2 * sum(any(map(RUN_TOGETHER.fullmatch, row)) for row in rows) > len(rows)


def _with_sample(dialect: Dialect, rows: list[list[str]]) -> Dialect:
    """Add the sample rows, and fit the header to rows that are all one cell wider or narrower."""
    header = dialect.header
    if header[:1] == ["#"] and rows and all(len(row) == len(header) - 1 for row in rows):
        dialect = replace(dialect, header=header[1:])  # as NumPy's savetxt writes it
    if len(rows) > 1 and len(header) > 1 and all(len(row) == len(header) + 1 for row in rows):
        if not any(row[-1] for row in rows):
            dialect = replace(dialect, header=[*header, ""])
        elif len({row[0] for row in rows}) == len(rows):
            dialect = replace(dialect, header=[ROW_NAMES, *header])
    return replace(dialect, sample=[row for row in rows if len(row) == len(dialect.header)])


def _has_name(cells: list[str], keys: set[str]) -> bool:
    return not keys.isdisjoint(map(name_key, cells))


def _read_head(source: TableText) -> tuple[str, int]:
    """Return the file's first complete lines, and the number of bytes read."""
    with source.open() as file:
        start = file.read(HEAD_BYTES)
        while _lines_in(start) < 100 and len(start) < LONGEST_HEAD:
            if not (more := file.read(len(start))):
                break
            start += more
        is_whole = not file.read(1)
    text = start.decode(source.encoding, "replace").removeprefix("\ufeff")
    refuse_nul(text, source.path)
    if not is_whole:
        text = text[: max(text.rfind("\n"), text.rfind("\r")) + 1]
    return text, len(start)


def _lines_in(start: bytes) -> int:
    """Count the lines that are no comments."""
    return sum(not line.startswith(b"#") for line in start.splitlines())


def _header_position(rows: list[list[str]], keys: set[str]) -> int:
    """Return the header's index. Title rows are narrower, or padded with empty cells."""
    width = Counter(map(len, rows)).most_common(1)[0][0]
    filled = [len([cell for cell in row if cell.strip()]) for row in rows]
    usual = sorted(filled)[len(filled) // 2]
    least = max(min(usual, 2), usual // 2 + 1)
    candidates = [i for i, count in enumerate(filled[:MOST_TITLE_ROWS]) if count >= least]
    naming = [position for position in candidates if _has_name(rows[position], keys)]
    fitting = [position for position in candidates if len(rows[position]) == width]
    both = [position for position in naming if position in fitting]
    return (both or naming or fitting or [0])[0]


def tidy(text: str) -> str:
    """Normalise accents, and strip spaces and invisible marks."""
    return unicodedata.normalize("NFC", text).strip().strip("\u200b\ufeff")


def name_key(name: str) -> str:
    """Return a key by which column names match, whatever their case, spaces or underscores."""
    return re.sub(r"[\s_]+", "_", tidy(name).casefold())


def word_key(word: str) -> str:
    """Return a key by which categories match, whatever their case, spaces, quotes or full stop."""
    word = " ".join(unicodedata.normalize("NFKC", word).translate(PLAIN_MARKS).split())
    word = word.rstrip(".") or word
    return word.casefold() if len(word) > 1 else word  # single letters may differ by case alone


def column_names(dialect: Dialect) -> list[str]:
    names = [tidy(name) or f"Unnamed: {index}" for index, name in enumerate(dialect.header)]
    for index, name in enumerate(names):
        if name in names[:index]:
            raise UsageError(
                f"{dialect.path}, row {dialect.header_line}: "
                f"columns {names.index(name) + 1} and {index + 1} are both named {name!r}. "
                "The table needs a header row with a name of its own for each column."
            )
    return names


def refuse_missing_header(dialect: Dialect) -> None:
    if _looks_like_data(dialect.header, [row for row in dialect.sample if row != dialect.header]):
        raise UsageError(
            f"{dialect.path} seems to have no header: row {dialect.header_line} "
            f"({dialect.delimiter.join(dialect.header)[:60]}) looks like the rows below it. "
            f"data.header=false names the columns 1 to {len(dialect.header)}, for data.target. "
            "If it is the header, set data.header=true."
        )


def refuse_title_row(dialect: Dialect) -> None:
    """Raise if a table without a header starts with one cell, which may be a title."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in dialect.sample]
    if len(filled) >= FEWEST_ROWS and filled[0] == 1 and median(filled) > 2:
        raise UsageError(
            f"{dialect.path} starts with a row of one cell ({''.join(dialect.sample[0])[:60]}), "
            "which may be a title. With data.header=false every row is an example, so remove it."
        )


def _looks_like_data(first: list[str], rows: list[list[str]]) -> bool:
    if len(rows) < FEWEST_ROWS:
        return False
    numbers, recurs = [], False
    for cell, column in zip(first, zip(*rows, strict=True), strict=True):
        cell = cell.strip()
        below = [one.strip() for one in column if one.strip().lower() not in MISSING_WORDS]
        if cell.lower() in MISSING_WORDS or not below:
            continue
        if sum(_as_number(one) is not None for one in below[:200]) > 0.9 * len(below[:200]):
            if (number := _as_number(cell)) is None:
                return False
            numbers.append(number)
        elif cell in below:
            recurs = True
        elif len(set(below)) <= len(below) / 5:  # a few categories, and it is none of them
            return False
    if _look_like_names(numbers) and not recurs:
        return False
    return bool(numbers) or recurs


def _look_like_names(numbers: Sequence[float]) -> bool:
    """Return whether numbers look like a header, as years, wavelengths and 0, 1, 2 do."""
    steps = [after - before for before, after in pairwise(numbers)]
    are_years = all(number.is_integer() and 1800 <= number <= 2200 for number in numbers)
    is_ordered = all(step > 0 for step in steps) or all(step < 0 for step in steps)
    is_even = len(steps) > 1 and max(steps) - min(steps) <= 0.01 * abs(steps[0])
    counts = list(numbers) == list(range(len(numbers))) and len(numbers) > 1
    return bool(numbers) and is_ordered and (are_years or is_even or counts or len(numbers) > 7)


def _as_number(cell: str) -> float | None:
    with suppress(ValueError):
        return float(cell.replace(",", ".")) if any(map(str.isdigit, cell)) else None
    return None
