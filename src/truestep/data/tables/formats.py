"""Telling from a file's first bytes that it is in another format than a table's, or too large."""

import re
import zipfile
from pathlib import Path

from truestep.data.records import is_named_json
from truestep.data.source import open_bytes, refuse_if_too_large, unpacked_size
from truestep.errors import UsageError

BYTES_PER_CELL, BYTES_PER_JSON_CELL = 16, 64  # at the peak of reading
TOO_LARGE = "Use fewer rows or columns, or save arrays for data=npz, which memory-maps them."
SUPPORTED = (
    "CSV, TSV, other delimited text and JSON Lines, also gzipped; Parquet; and .xlsx workbooks"
)
HEAD_BYTES = 2**18
OTHER_FORMATS = {  # by how they begin
    "an ARFF file": rb"(?is)(\s*%[^\n]*\n)*\s*@relation\s",
    "one JSON document": rb'\s*(\[\s*\{|\{[ \t\r]*\n)\s*"[^"\n]*"\s*:|\s*\[\s*\[',
    "XML or HTML": rb"(?i)\s*<(\?xml|!doctype|html|table)",
    "a LIBSVM file": rb"[-+\d.,]+( +\d+:[-+\d.eE]+){2,} *\r?\n",
    "an old or a protected spreadsheet": rb"\xd0\xcf\x11\xe0",
    "an SQLite database": rb"SQLite format",
    "a Feather file": rb"ARROW1|FEA1",
    "an HDF5 file": rb"\x89HDF",
    "a MATLAB file": rb"MATLAB \d",
    "a NumPy array, which data=npz reads": rb"\x93NUMPY",
    "a pickle": rb"\x80[\x02-\x05]",
    "a file of Stata, SPSS or R": rb"<stata_dta>|\$FL[23]|RDX\d\n|X\n\0\0\0",
    "a PDF": rb"%PDF-",
    "packed by bzip2, xz, zstd or 7z": rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf",
}


def is_json_lines(path: Path) -> bool:
    with open_bytes(path) as file:
        head = file.read(HEAD_BYTES)
    return is_named_json(path) or bool(re.match(rb'(\xef\xbb\xbf)?\s*\{ *"[^"\n]*" *:', head))


def refuse_unreadable(path: Path) -> None:
    """Raise if a file is in a format that isn't read, or holds more cells than memory would."""
    with open_bytes(path) as file:
        head = file.read(HEAD_BYTES).removeprefix(b"\xef\xbb\xbf")
    other = next((name for name, start in OTHER_FORMATS.items() if re.match(start, head)), None)
    if head.startswith(b"PK\x03\x04") and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            is_workbook = any(name.endswith("workbook.xml") for name in archive.namelist())
        other = None if is_workbook else "a zip archive or an OpenDocument file"
    if other:
        raise UsageError(f"{path} is {other}. data=csv reads {SUPPORTED}. Save it as one of those.")
    if head and not head.startswith((b"PK", b"PAR1")):  # which state their sizes
        cells = max(map(head.count, b",;\t|")) or len(head.split())
        cells += head.count(b"\n")
        per_cell = BYTES_PER_JSON_CELL if is_json_lines(path) else BYTES_PER_CELL
        needed = per_cell * cells * unpacked_size(path) / len(head)
        refuse_if_too_large(needed, f"The table {path}", TOO_LARGE)
