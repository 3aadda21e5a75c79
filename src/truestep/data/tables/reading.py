"""Reading a table's cells with Arrow. What the cells mean is decided in `cells.py`."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet

from truestep.data import records
from truestep.data.encodings import UTF_8
from truestep.data.source import is_gzipped, refuse_if_too_large
from truestep.data.spec import DataSpec
from truestep.data.tables import dialect as sniffing
from truestep.data.tables.dialect import ROW_NAMES, Dialect, TableText, name_key, tidy
from truestep.data.tables.formats import BYTES_PER_CELL, TOO_LARGE, is_json_lines, refuse_unreadable
from truestep.errors import UsageError, did_you_mean, listed
from truestep.storage.migrate import ReadingRules

QUICK_MISSING = ["", "NA", "N/A", "NaN", "nan", "null", "NULL"]  # which Arrow reads as null
MOST_KEYS = 10_000  # in JSON Lines, where each record may have keys of its own
PLAIN_NUMBER = {
    ".": re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*"),
    ",": re.compile(r"\s*[-+]?(\d+,?\d*|,\d+)([eE][-+]?\d+)?\s*"),
}
THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2}[.,]\d{3}\s*")  # 1.234: one, or over a thousand?


@dataclass
class Conventions:
    """How a run's tables are written, as far as the user said so. Checkpoints store this."""

    missing: Collection[str] = ()
    decimal: str | None = None
    sheet: str | None = None
    # For a table without a header: the names of its columns, and of those that it may lack.
    numbered: list[str] | None = None
    optional: Sequence[str] = ()
    rules: ReadingRules = field(default_factory=ReadingRules)

    def store_in(self, spec: DataSpec) -> None:
        stated = {k: v for k, v in vars(self).items() if k != "rules"}
        spec.encoding["conventions"] = stated | {"reading_version": self.rules.version}
        spec.rules = self.rules

    @classmethod
    def of(cls, spec: DataSpec) -> "Conventions":
        known = {k: v for k, v in spec.encoding["conventions"].items() if k in cls.__annotations__}
        return cls(**known, rules=spec.rules)


@dataclass
class RawTable:
    """Columns of numbers, where Arrow could read them as such, and of text."""

    path: Path
    conventions: Conventions
    columns: dict[str, pa.ChunkedArray]
    size: int
    line_of: Callable[[int], int]  # as an editor or a spreadsheet numbers them
    decimal: str | None = None  # the mark that the columns of numbers were seen to use
    delimiter: str | None = None
    notes: list[str] = field(default_factory=list)  # guesses about how it is written
    with_decimal_point: Collection[str] = ()  # columns that are known to use one

    def place(self, row: int, column: str | None = None) -> str:
        cell = "" if column is None else f", column {column!r}"
        return f"{self.path}, row {self.line_of(row)}{cell}"

    def require(self, name: str, why: str) -> str:
        """Return a column's name as this table spells it, or raise if it has no such column."""
        if name in self.columns:
            return name
        alike = [column for column in self.columns if name_key(column) == name_key(name)]
        if len(alike) != 1:
            raise UsageError(
                f"{self.path} has no column {name!r} ({why}).{did_you_mean(name, self.columns)} "
                f"Its header reads: {listed(list(self.columns), 20)}."
                + "".join(f" {note}." for note in self.notes)
            )
        return alike[0]


def read_table(
    path: Path,
    encoding_of: Callable[[Path], str],
    conventions: Conventions,
    expected_names: Collection[str] = (),
    as_text: Collection[str] = (),
    delimiter: str | None = None,
    *,
    for_training: bool = False,
    doubts_header: bool = False,
) -> RawTable:
    """Read a file of any format. Columns of a delimited one that `as_text` names stay text."""
    refuse_unreadable(path)
    with path.open("rb") as file:
        signature = file.read(4)
    is_workbook = signature == b"PK\x03\x04"
    if for_training and conventions.sheet is not None and not is_workbook:
        raise UsageError(f"data.sheet is for an .xlsx workbook, which {path} is not.")
    if signature == b"PAR1" or (not is_workbook and is_json_lines(path)):
        if for_training and conventions.numbered is not None:
            raise UsageError(f"data.header=false, but the columns of {path} have names.")
        if signature == b"PAR1":
            return _read_parquet(path, conventions)
        return _read_json_lines(path, encoding_of(path), conventions)
    if is_workbook:
        from truestep.data.tables import workbook  # its library takes a while to import

        text = workbook.read_sheet(path, conventions.sheet, conventions.decimal, for_training)
        delimiter = workbook.DELIMITER
    else:
        text = TableText(path, encoding_of(path))
    has_header = conventions.numbered is None
    skips = conventions.rules.skips_comment_lines
    dialect = sniffing.sniff(
        text, expected_names, delimiter, has_header=has_header, skips_comments=skips
    )
    if doubts_header:
        sniffing.refuse_missing_header(dialect)
    if not has_header:
        sniffing.refuse_title_row(dialect)
    if conventions.numbered:
        dialect = _number_as_in_training(dialect, conventions)
    table = _read_columns(dialect, conventions, as_text)
    if dialect.delimiter == " " and not delimiter:
        table.notes.append(f"spaces part the cells of {path.name} (data.delimiter sets this)")
    if dialect.header[0] == ROW_NAMES:
        del table.columns[ROW_NAMES]
        note = f"{path.name} has a cell more than its header in each row: the row's name"
        table.notes.append(note)
    return table


def _number_as_in_training(dialect: Dialect, conventions: Conventions) -> Dialect:
    """Name the columns as training did, so that those after an absent target keep their number."""
    whole = conventions.numbered or []
    for names in (whole, [name for name in whole if name not in conventions.optional]):
        if len(names) == len(dialect.header):
            if dialect.sample[:1] == [names]:  # it has these as its header after all
                return replace(dialect, header=names, header_line=dialect.line_of(0))
            return replace(dialect, header=names)
    raise UsageError(
        f"{dialect.path} has {len(dialect.header)} columns, but the table that the model learnt "
        f"from had {len(whole)} and no header. Give the same ones, with or without the target."
    )


def _read_columns(dialect: Dialect, conventions: Conventions, as_text: Collection[str]) -> RawTable:
    path, names = dialect.path, sniffing.column_names(dialect)
    numeric, seen = _plain_numbers(dialect, names, conventions.decimal)
    numeric -= {name for name in names if name_key(name) in map(name_key, as_text)}
    table = _read_delimited(dialect, names, numeric, seen or conventions.decimal or ".")
    columns = dict(zip(names, table.columns, strict=True))
    raw = RawTable(path, conventions, columns, len(table), dialect.line_of, seen, dialect.delimiter)
    raw.notes += dialect.text.notes
    raw.with_decimal_point = {n for i, n in enumerate(names) if i in dialect.text.float_columns}
    return raw


def _plain_numbers(
    dialect: Dialect, names: list[str], decimal: str | None
) -> tuple[set[str], str | None]:
    """Return the columns that Arrow can parse as numbers, and the decimal mark that they show."""
    whole: set[str] = set()
    showing: dict[str, set[str]] = {".": set(), ",": set()}
    for index, name in enumerate(names):
        cells = {row[index] for row in dialect.sample[:200]} - set(QUICK_MISSING)
        marks = [mark for mark, number in PLAIN_NUMBER.items() if all(map(number.fullmatch, cells))]
        if cells and len(marks) == 2:
            whole.add(name)
        elif marks and any(marks[0] in cell and not THOUSANDS.fullmatch(cell) for cell in cells):
            showing[marks[0]].add(name)
    shown = [mark for mark in showing if showing[mark] and decimal in (None, mark)]
    if not shown:
        return whole, None
    return whole | showing[shown[0]], shown[0] if len(shown) == 1 else None


def _read_delimited(dialect: Dialect, names: list[str], numeric: set[str], mark: str) -> pa.Table:
    """Parse the file, and parse it again where the first rows misled about the rest."""
    try:
        return _parse(dialect, names, numeric, mark)
    except (pa.ArrowInvalid, OSError, UnicodeError) as error:
        column = re.match(r"In CSV column #(\d+)", str(error))  # Arrow gives nothing but this text
        if column and (name := names[int(column[1])]) in numeric:
            # Once a few columns have turned out to hold text, many will.
            rest = numeric - {name} if len(numeric) > len(names) - 3 else set()
            return _read_delimited(dialect, names, rest, mark)
        if not dialect.needs_normalising:  # decoding it also names a bad byte or a damaged file
            return _read_delimited(replace(dialect, needs_normalising=True), names, numeric, mark)
        _refuse_uneven_rows(dialect)
        raise UsageError(f"{dialect.path} can't be read as a table ({error}).") from error


def _parse(dialect: Dialect, names: list[str], numeric: set[str], decimal_mark: str) -> pa.Table:
    reading = csv.ReadOptions(column_names=names, skip_rows=dialect.header_line)
    reading.block_size = max(2**20, int(dialect.bytes_per_row * 1024))
    if dialect.needs_normalising:
        stream = pa.BufferReader(dialect.normalised())
        reading.block_size = max(2**26, reading.block_size)  # the longest row must fit
    else:
        stream = pa.input_stream(dialect.path, "gzip" if is_gzipped(dialect.path) else None)
        reading.encoding = "utf8" if dialect.text.encoding in UTF_8 else dialect.text.encoding
    parsing = csv.ParseOptions(delimiter=dialect.delimiter, newlines_in_values=True)
    parsing.invalid_row_handler = lambda row: "skip" if _is_blank(row.text, dialect) else "error"
    converting = csv.ConvertOptions(null_values=QUICK_MISSING, decimal_point=decimal_mark)
    converting.column_types = {n: pa.float64() if n in numeric else pa.string() for n in names}
    with stream:
        return csv.read_csv(stream, reading, parsing, converting)


def _is_blank(row: str, dialect: Dialect) -> bool:
    return not tidy(row.replace(dialect.delimiter, "")).strip('"\x1a')  # DOS ended files with \x1a


def _refuse_uneven_rows(dialect: Dialect) -> None:
    first = f"the header (row {dialect.header_line})" if dialect.header_line else "the table"
    for line, cells in dialect.rows():
        text = dialect.delimiter.join(cells)
        if len(cells) != len(dialect.header) and not _is_blank(text, dialect):
            raise UsageError(
                f"{dialect.path}, row {line} has {len(cells)} cells, but {first} has "
                f"{len(dialect.header)}. It starts {text[:60]!r}. "
                f"Fix or remove that row; a cell that holds {dialect.delimiter!r} needs quotes."
            )


def _read_parquet(path: Path, conventions: Conventions) -> RawTable:
    with records.reading_parquet(path):
        file = parquet.ParquetFile(path)
        cells = file.metadata.num_rows * file.metadata.num_columns
        refuse_if_too_large(cells * BYTES_PER_CELL, f"The table {path}", TOO_LARGE)
        table = file.read()
    columns = zip(map(tidy, table.column_names), map(_number_or_text, table.columns), strict=True)
    return RawTable(path, conventions, dict(columns), len(table), lambda row: row + 1, ".")


def _read_json_lines(path: Path, encoding: str, conventions: Conventions) -> RawTable:
    """Read a column for each key. Arrow's own reader would refuse an "NA" among numbers."""
    cells: dict[str, list[Any]] = {}
    lines: list[int] = []
    for line, record in records.json_lines(path, encoding):
        if not record.keys() <= cells.keys():
            cells |= {name: [None] * len(lines) for name in record if name not in cells}
            if len(cells) > MOST_KEYS:
                raise UsageError(
                    f"{path} has over {MOST_KEYS:,} different keys, so it is no table."
                )
        for name, column in cells.items():
            column.append(record.get(name))
        lines.append(line)
    columns = {tidy(name): _as_column(cells.pop(name)) for name in list(cells)}
    return RawTable(path, conventions, columns, len(lines), lines.__getitem__, ".")


def _as_column(values: list[Any]) -> pa.ChunkedArray:
    kinds = set(map(type, values)) - {type(None)}
    if kinds <= {int, float} or kinds <= {list, dict}:
        with suppress(pa.ArrowException, OverflowError):
            return _number_or_text(pa.chunked_array([values]))
    texts = [one if isinstance(one, str | None) else json.dumps(one) for one in values]
    return pa.chunked_array(
        [[one and records.without_surrogates(one) for one in texts]], pa.string()
    )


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
