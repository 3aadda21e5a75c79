"""A table's column names, and noticing a first row that is an example instead."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from statistics import median

from truestep.data.tables.dialect import Dialect
from truestep.data.tables.spelling import tidy
from truestep.errors import UsageError

GAPS = ("", "na", "nan", "?", "null")
FEWEST_ROWS = 5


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
    if _seems_an_example(dialect.header, [row for row in dialect.sample if row != dialect.header]):
        raise UsageError(
            f"{dialect.path} seems to have no header: row {dialect.header_line} "
            f"({dialect.delimiter.join(dialect.header)[:60]}) looks like the rows below it. "
            f"data.header=false names the columns 1 to {len(dialect.header)}, for data.target. "
            "If it is the header, set data.header=true."
        )


def refuse_title_row(dialect: Dialect) -> None:
    """Without a header to start from, a title can't be told from an example with many gaps."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in dialect.sample]
    if len(filled) >= FEWEST_ROWS and filled[0] == 1 and median(filled) > 2:
        raise UsageError(
            f"{dialect.path} starts with a row of one cell ({''.join(dialect.sample[0])[:60]}), "
            "which may be a title. With data.header=false every row is an example, so remove it."
        )


def _seems_an_example(first: list[str], rows: list[list[str]]) -> bool:
    if len(rows) < FEWEST_ROWS:
        return False
    numbers, recurs = [], False
    for cell, column in zip(first, zip(*rows, strict=True), strict=True):
        cell = cell.strip()
        below = [one.strip() for one in column if one.strip().lower() not in GAPS]
        if cell.lower() in GAPS or not below:
            continue
        if sum(_number(one) is not None for one in below[:200]) > 0.9 * len(below[:200]):
            if (number := _number(cell)) is None:
                return False
            numbers.append(number)
        elif cell in below:
            recurs = True
        elif len(set(below)) <= len(below) / 5:  # a few categories, and it is none of them
            return False
    if _names_columns(numbers) and not recurs:
        return False
    return bool(numbers) or recurs


def _names_columns(numbers: Sequence[float]) -> bool:
    """As years, wavelengths and pandas' 0, 1, 2 do."""
    steps = [after - before for before, after in pairwise(numbers)]
    are_years = all(number.is_integer() and 1800 <= number <= 2200 for number in numbers)
    is_ordered = all(step > 0 for step in steps) or all(step < 0 for step in steps)
    is_even = len(steps) > 1 and max(steps) - min(steps) <= 0.01 * abs(steps[0])
    counts = list(numbers) == list(range(len(numbers))) and len(numbers) > 1
    return bool(numbers) and is_ordered and (are_years or is_even or counts or len(numbers) > 7)


def _number(cell: str) -> float | None:
    with suppress(ValueError):
        return float(cell.replace(",", ".")) if any(map(str.isdigit, cell)) else None
    return None
