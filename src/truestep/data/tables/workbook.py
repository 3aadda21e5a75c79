"""A sheet of an .xlsx workbook, as the text of a table, so that both are read by the same rules."""

import csv
import datetime
import io
import warnings
import zipfile
from contextlib import closing
from pathlib import Path
from typing import Any

from openpyxl import load_workbook

from truestep.data.source import refuse_if_too_large
from truestep.data.tables.dialect import TableText
from truestep.errors import UsageError, did_you_mean, listed

DELIMITER = "\t"
BYTES_PER_BYTE_OF_XML = 4


def read_sheet(path: Path, name: str | None, decimal: str | None, must_exist: bool) -> TableText:
    """Read the named sheet, or the first with content. A lone sheet may have any name."""
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        fix = "Save the sheet as CSV."
        refuse_if_too_large(size * BYTES_PER_BYTE_OF_XML, f"The workbook {path}", fix)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles and extensions
            title, titles, rows = _find_sheet(path, name, must_exist)
    except UsageError:
        raise
    except Exception as error:  # damage can surface as nearly any exception
        raise UsageError(
            f"{path} is damaged, or is no .xlsx workbook ({error}). Save the table as CSV."
        ) from error
    width = max(map(len, rows), default=0)
    lines = [[_as_text(cell, decimal) for cell in row] + [""] * (width - len(row)) for row in rows]
    text = io.StringIO()
    csv.writer(text, delimiter=DELIMITER).writerows(lines)
    others = f", of {listed(titles)} (data.sheet sets this)" if len(titles) > 1 else ""
    note = f"{path.name} is read from the sheet {title}{others}"
    floats = {index for row in rows for index, cell in enumerate(row) if isinstance(cell, float)}
    return TableText(path, "utf-8", text.getvalue().encode(), [note], floats)


def _find_sheet(path: Path, name: str | None, must_exist: bool) -> tuple[str, list[str], list[Any]]:
    """Return the chosen sheet's title, all sheets' titles, and the chosen one's rows."""
    with _open(path, data_only=True) as book:
        sheets = {sheet.title: sheet for sheet in book.worksheets}
        if name is not None and name not in sheets and (must_exist or len(sheets) > 1):
            raise UsageError(
                f"{path} has no sheet {name!r}.{did_you_mean(name, sheets)} "
                f"It has {listed(list(sheets))}."
            )
        visible = [title for title, sheet in sheets.items() if sheet.sheet_state == "visible"]
        for title in [name] if name and name in sheets else visible:
            if any(rows := _rows(sheets[title])):
                _refuse_uncomputed(path, sheets[title])
                return title, list(sheets), rows
    raise UsageError(f"{path} is empty." if name not in sheets else f"{path}: {name} is empty.")


def _open(path: Path, *, data_only: bool) -> Any:
    file = io.BytesIO(path.read_bytes())  # given a path, openpyxl would go by its suffix
    return closing(load_workbook(file, read_only=True, data_only=data_only, keep_links=False))


def _rows(sheet: Any) -> list[list[Any]]:
    """Return the rows without their empty last cells, of which formatting can make thousands."""
    sheet.reset_dimensions()  # some programs state wrong ones
    rows = []
    for row in map(list, sheet.iter_rows(values_only=True)):
        while row and row[-1] is None:
            row.pop()
        rows.append(row)
    return rows


def _refuse_uncomputed(path: Path, values: Any) -> None:
    """Raise if a formula has no saved value, since it would pass for a missing one."""
    with _open(path, data_only=False) as book:
        formulas = book[values.title]
        formulas.reset_dimensions()
        first, are_zero = None, True  # of the formulas
        for rows in zip(formulas.iter_rows(), values.iter_rows(), strict=True):
            for formula, saved in zip(*rows, strict=True):
                if formula.data_type != "f":
                    continue
                # A formula that gave an empty text has no value either, but the type of a text.
                if saved.value is None and saved.data_type == "n":
                    raise _not_computed(path, formula.coordinate, values.title)
                first, are_zero = first or formula.coordinate, are_zero and saved.value == 0
        # XlsxWriter saves every formula as 0, and asks the spreadsheet to compute them.
        if first and are_zero and _asks_to_be_computed(path):
            raise _not_computed(path, first, values.title)


def _not_computed(path: Path, cell: str, sheet: str) -> UsageError:
    return UsageError(
        f"{path}, cell {cell} of {sheet} holds a formula without its value: it was not computed. "
        "Open the workbook in a spreadsheet, and save it again."
    )


def _asks_to_be_computed(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:  # openpyxl reports this setting as on where it is absent
        books = [name for name in archive.namelist() if name.endswith("workbook.xml")]
        return any(b'fullCalcOnLoad="1"' in archive.read(name) for name in books)


def _as_text(cell: Any, decimal: str | None) -> str:
    if cell is None:
        return ""
    if isinstance(cell, float):
        return repr(cell).replace(".", decimal or ".")
    if isinstance(cell, datetime.datetime | datetime.time):
        return cell.isoformat(timespec="seconds")
    if isinstance(cell, datetime.timedelta):
        return _as_text(cell.total_seconds(), decimal)
    return " ".join(str(cell).splitlines())  # so that a row keeps its number
