"""Which of a table's rows are examples."""

import logging
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from truestep.data.tables.cells import Column
from truestep.data.tables.reading import RawTable
from truestep.errors import UsageError

log = logging.getLogger(__name__)

TOTAL = r"(grand )?(totals?|sum|summe|gesamt):?"


def blank_rows(table: RawTable) -> np.ndarray:
    """Rows of nothing but delimiters, as spreadsheets write an empty row."""
    blank = np.ones(table.size, dtype=bool)
    for name in table.columns:
        if table.delimiter is None or not blank.any():
            return np.zeros(table.size, dtype=bool)
        blank &= Column(table, name).is_blank()
    return blank


def _refuse_a_row_of_totals(table: RawTable, last: int) -> None:
    for name, cells in table.columns.items():
        cell = cells[last].as_py()
        is_total = isinstance(cell, str) and re.fullmatch(TOTAL, cell.strip(), re.IGNORECASE)
        if is_total and cells.index(cell).as_py() == last:
            raise UsageError(
                f"{table.place(last, name)} says {cell!r}, so it is no example. Remove that row."
            )


def rows_with_target(table: RawTable, has_target: np.ndarray) -> np.ndarray:
    if has_target.any():
        _refuse_a_row_of_totals(table, int(np.flatnonzero(has_target)[-1]))
    if not has_target.all() and (lacking := ~has_target & ~blank_rows(table)).any():
        log.warning(
            f"{table.path}: rows without a target are dropped: {lacking.sum():,} "
            f"(the first is row {table.line_of(int(lacking.argmax()))})."
        )
    if table.conventions.is_mended and not has_target.all():
        _empty(table, ~has_target)
    return np.flatnonzero(has_target)


def _empty(table: RawTable, rows: np.ndarray) -> None:
    """So that a footer's words, such as Total, have no say in what a column holds."""
    for name, cells in table.columns.items():
        gap = pa.scalar("" if pa.types.is_string(cells.type) else None, cells.type)
        table.columns[name] = pc.if_else(pa.array(rows), gap, cells)
