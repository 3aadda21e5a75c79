"""Reading a table's cells with Arrow. What the cells mean is decided in `cells.py`."""

import itertools
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet

from truestep.data.encodings import is_gzipped
from truestep.data.paths import refuse_if_too_large
from truestep.data.tables.layout import Layout, name_key, sniff, tidy
from truestep.errors import UsageError, did_you_mean, listed

BYTES_PER_CELL = 16  # at the peak of reading
TOO_LARGE = "Use fewer rows or columns, or save arrays for data=npz, which memory-maps them."
QUICK_MISSING = ["", "NA", "N/A", "NaN", "nan", "null", "NULL"]
PLAIN = {
    mark: re.compile(rf"\s*[-+]?(\d+[{mark}]?\d*|[{mark}]\d+)([eE][-+]?\d+)?\s*") for mark in ".,"
}
THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2}[.,]\d{3}\s*")  # 1.234: one, or over a thousand?


@dataclass
class RawTable:
    """Columns of numbers, where Arrow could read them as such, and of text."""

    path: Path
    columns: dict[str, pa.ChunkedArray]
    size: int
    line_of: Callable[[int], int]  # as an editor or a spreadsheet numbers them
    decimal: str | None = None  # the mark that the columns of numbers were seen to use
    delimiter: str | None = None

    def place(self, row: int, column: str | None = None) -> str:
        cell = "" if column is None else f", column {column!r}"
        return f"{self.path}, row {self.line_of(row)}{cell}"

    def find(self, name: str) -> str | None:
        if name in self.columns:
            return name
        alike = [column for column in self.columns if name_key(column) == name_key(name)]
        return alike[0] if len(alike) == 1 else None

    def require(self, name: str, why: str) -> str:
        if (found := self.find(name)) is None:
            raise UsageError(
                f"{self.path} has no column {name!r} ({why}).{did_you_mean(name, self.columns)} "
                f"Its header reads: {listed(list(self.columns), 20)}."
            )
        return found


def read_table(
    path: Path,
    expected_names: Collection[str],
    as_text: Collection[str] = (),
    delimiter: str | None = None,
    decimal: str | None = None,
) -> RawTable:
    with path.open("rb") as file:
        if file.read(4) == b"PAR1":
            return _read_parquet(path)
    layout = sniff(path, expected_names, delimiter)
    names = _column_names(layout)
    rows = path.stat().st_size * (3 if is_gzipped(path) else 1) / layout.bytes_per_row
    refuse_if_too_large(rows * len(names) * BYTES_PER_CELL, f"The table {path}", TOO_LARGE)
    numeric, seen_decimal = _plain_numbers(layout, names, decimal)
    numeric -= {name for name in names if name_key(name) in map(name_key, as_text)}
    table = _read_delimited(layout, names, numeric, seen_decimal or decimal or ".")
    columns = dict(zip(names, table.columns, strict=True))
    return RawTable(path, columns, table.num_rows, layout.line_of, seen_decimal, layout.delimiter)


def _column_names(layout: Layout) -> list[str]:
    names = [tidy(name) or f"Unnamed: {index}" for index, name in enumerate(layout.header)]
    for index, name in enumerate(names):
        if name in names[:index]:
            raise UsageError(
                f"{layout.path}, row {layout.lines_before_rows}: columns {names.index(name) + 1} "
                f"and {index + 1} are both named {name!r}. The table needs a header row with a "
                "name of its own for each column."
            )
    return names


def _plain_numbers(
    layout: Layout, names: list[str], decimal: str | None
) -> tuple[set[str], str | None]:
    """The columns that Arrow can read as numbers at once, and the decimal mark that they show."""
    cells = {
        name: {row[index] for row in layout.sample[:200]} - set(QUICK_MISSING)
        for index, name in enumerate(names)
    }
    plain = {
        mark: {name for name in names if cells[name] and all(map(pattern.fullmatch, cells[name]))}
        for mark, pattern in PLAIN.items()
    }
    clear = {
        mark: {
            name
            for name in plain[mark]
            if any(mark in cell and not THOUSANDS.fullmatch(cell) for cell in cells[name])
        }
        for mark in PLAIN
    }
    shown = [mark for mark in PLAIN if clear[mark] and decimal in (None, mark)]
    if shown:
        whole = plain["."] & plain[","]
        return clear[shown[0]] | whole, shown[0] if len(shown) == 1 else None
    return plain["."] & plain[","], None


def _read_delimited(layout: Layout, names: list[str], numeric: set[str], decimal: str) -> pa.Table:
    if layout.spaced_quotes:
        return _read_slowly(layout, names)
    try:
        return _read_with_arrow(layout, names, numeric, decimal)
    except (OSError, EOFError) as error:
        raise UsageError(f"{layout.path} is damaged ({error}).") from error
    except UnicodeError as error:
        raise UsageError(f"{layout.path} mixes encodings ({error}). Save it as UTF-8.") from error
    except pa.ArrowInvalid as error:
        if "invalid UTF8" in str(error):
            _refuse_mixed_encodings(layout)
            return _read_delimited(replace(layout, encoding="cp1252"), names, numeric, decimal)
        column = re.match(r"In CSV column #(\d+)", str(error))
        if column and (name := names[int(column[1])]) in numeric:
            # A column didn't go on as it began. If a second one doesn't either, many won't.
            rest = numeric - {name} if len(numeric) > len(names) - 3 else set()
            return _read_delimited(layout, names, rest, decimal)
        return _read_slowly(layout, names)


def _read_with_arrow(layout: Layout, names: list[str], numeric: set[str], decimal: str) -> pa.Table:
    encoding = "utf8" if layout.encoding.startswith("utf-8") else layout.encoding
    block = max(2**20, int(layout.bytes_per_row * 1024))
    with pa.input_stream(layout.path, "gzip" if is_gzipped(layout.path) else None) as stream:
        return csv.read_csv(
            stream,
            csv.ReadOptions(
                column_names=names,
                skip_rows=layout.lines_before_rows,
                encoding=encoding,
                block_size=block,
            ),
            csv.ParseOptions(delimiter=layout.delimiter, newlines_in_values=True),
            csv.ConvertOptions(
                column_types={n: pa.float64() if n in numeric else pa.string() for n in names},
                null_values=QUICK_MISSING,
                decimal_point=decimal,
            ),
        )


def _refuse_mixed_encodings(layout: Layout) -> None:
    """A file that starts as plain ASCII may turn out to be Windows-1252, but not also UTF-8."""
    broken, sound = None, layout.encoding != "utf-8"
    for line, cells in itertools.chain([(0, layout.header)], layout.records()):
        text = "".join(cells)
        if "\ufffd" in text:
            broken = broken or line
        elif not text.isascii():
            sound = True
        if broken and sound:
            raise UsageError(
                f"{layout.path}, row {broken} is not UTF-8, though other rows are. "
                "Save the whole file in one encoding."
            )


def _read_slowly(layout: Layout, names: list[str]) -> pa.Table:
    """With Python's reader, which knows on what line it is and forgives lines of only spaces."""
    schema = pa.schema([(name, pa.string()) for name in names])
    rows = _even_rows(layout)
    batches = []
    while chunk := list(itertools.islice(rows, 2**14)):
        batches.append(pa.record_batch(list(map(list, zip(*chunk, strict=True))), schema=schema))
    return pa.Table.from_batches(batches, schema)


def _even_rows(layout: Layout) -> Iterator[list[str]]:
    for line, cells in layout.records():
        if len(cells) == len(layout.header):
            yield cells
        elif tidy("".join(cells)).strip("\x1a"):  # DOS ended files with that character
            raise UsageError(
                f"{layout.path}, row {line} has {len(cells)} cells, but the header (row "
                f"{layout.lines_before_rows}) has {len(layout.header)}. It starts "
                f"{layout.delimiter.join(cells)[:60]!r}. Mend or remove that row; a cell that "
                f"holds {layout.delimiter!r} needs quotes."
            )


def _read_parquet(path: Path) -> RawTable:
    try:
        file = parquet.ParquetFile(path)
        cells = file.metadata.num_rows * file.metadata.num_columns
        refuse_if_too_large(cells * BYTES_PER_CELL, f"The table {path}", TOO_LARGE)
        table = file.read()
    except (pa.ArrowException, OSError) as error:
        raise UsageError(f"{path} is a damaged Parquet file ({error}).") from error
    columns = zip(map(tidy, table.column_names), map(_number_or_text, table.columns), strict=True)
    return RawTable(path, dict(columns), table.num_rows, lambda row: row + 1, ".")


def _number_or_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    kind = column.type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return column
    if pa.types.is_timestamp(kind):
        column = pc.cast(column, pa.timestamp("s", kind.tz), safe=False).cast(pa.timestamp("s"))
    try:
        return column.cast(pa.float64() if pa.types.is_decimal(kind) else pa.string())
    except pa.ArrowException:  # lists, structs and raw bytes
        return pa.chunked_array([pa.nulls(len(column), pa.string())])
