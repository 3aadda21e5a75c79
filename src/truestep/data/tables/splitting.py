"""The columns of time or groups that split a table, and what is wrong with them."""

import re
from collections.abc import Iterator

import numpy as np

from truestep.data.spec import Caution
from truestep.data.tables.cells import MONTHS, Column, UnclearDates, number_as_text
from truestep.data.tables.dialect import word_key
from truestep.errors import UsageError

YEAR = r"(?P<year>(1[89]|2[01])\d\d)"
PERIODS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(?P<year>\d{4})([-/ ]?[QWMH]|[-/ ])(?P<part>\d\d?)",  # 2021-03, 2021 Q1, 2021-W07
        rf"{YEAR}\.(?P<part>0?[1-9]|[1-4]\d|5[0-3])",  # 2021.9 and 2021.10, unlike 2021.75
        rf"[QH]?(?P<part>0?[1-9]|1[0-2])[-/. ]{YEAR}",  # 03.2021, Q1 2021
        rf"(?P<part>{'|'.join(MONTHS)})[a-z]*[-/., ]+{YEAR}",
    )
]
ENDS_IN_A_YEAR = re.compile(r"\d{1,4}(19|20)\d\d")  # 31122021
FRACTION_OF_A_SECOND = re.compile(r":\d\d:\d\d[.,](\d+)")


def times_to_split_by(column: Column, rows: np.ndarray) -> np.ndarray:
    """Return the times of `rows` as numbers, or raise if the column can't order them."""
    try:
        times = times_in(column)
    except UnclearDates as reason:
        raise UsageError(f"data.order_by: {column.where} can't be ordered: {reason}.") from None
    words, codes = column.words()
    if times is None:
        raise UsageError(
            f"data.order_by: {column.where} holds neither numbers nor dates, but cells "
            f"such as {column.first_word()!r}. Write dates as 2024-12-31 or 2024-12-31 23:59."
        )
    if len(words) > 3 and all(map(ENDS_IN_A_YEAR.fullmatch, words)):
        raise UsageError(
            f"data.order_by: {column.where} seems to hold dates that end in their year, such as "
            f"{words[0]}, whose order isn't that of the numbers. Write them as 2024-12-31."
        )
    if (missing := np.isnan(times[rows])).any():
        place = column.table.place(int(rows[missing.argmax()]), column.name)
        raise UsageError(f"data.order_by: {place} is empty, so its split is unknown. Fix that row.")
    fractions = [float(f"0.{f[1]}") if f else 0.0 for f in map(FRACTION_OF_A_SECOND.search, words)]
    return times[rows] + np.array(fractions)[codes[rows]] / 86_400


def times_in(column: Column) -> np.ndarray | None:
    """Return a column of periods, numbers, times or dates as sortable numbers, or else None."""
    if column.is_text and (periods := _periods_in(column)) is not None:
        return periods
    if column.is_numeric():
        return column.numbers()
    if (shares := column.times()) is not None:
        return shares
    dates = column.dates()
    return dates[0] if dates else None


def _periods_in(column: Column) -> np.ndarray | None:
    """Return periods such as 2021-03 and Q1 2021 as 100 x year + part, or None for other text."""
    for period in PERIODS:
        if period.fullmatch(column.first_word()):
            words, codes = column.words()
            found = list(filter(None, map(period.fullmatch, words)))
            if len(found) == len(words):
                numbers = [100 * int(one["year"]) + _part_number(one["part"]) for one in found]
                return np.array([*numbers, np.nan])[codes]
    return None


def _part_number(part: str) -> int:
    return int(part) if part.isdigit() else MONTHS.index(part.lower()) + 1


def describe_order(
    column: Column, times: np.ndarray, rows: np.ndarray, cut: dict[str, np.ndarray]
) -> str:
    def cell_at(position: int) -> str:
        cell = column.table.columns[column.name][int(rows[position])].as_py()
        return cell.strip() if isinstance(cell, str) else number_as_text(cell)

    lasts = [f"{name} to {cell_at(own[times[own].argmax()])}" for name, own in cut.items()]
    return f"split by {column.name}: {', '.join(lasts)}"


def caution_about_midnight(
    column: Column, times: np.ndarray, rows: np.ndarray
) -> Iterator[Caution]:
    steps = np.diff(times)
    is_clock = not column.is_numeric() and column.times() is not None
    if is_clock and np.mean(steps >= 0) >= 0.8 and (drops := steps < -0.5).any():
        yield Caution(
            column.table.place(int(rows[drops.argmax() + 1]), column.name),
            "The times of day begin again here, but data.order_by takes them for those of one day.",
            "If this is a later day, add the date to the column.",
            "time_order",
        )


def caution_about_overlap(column: Column, end_of_training: float) -> Iterator[Caution]:
    """Warn if the time column of a validation or test file has rows before training's end."""
    try:
        times = times_in(column)
    except UnclearDates:
        times = None
    fix = "Give a file of later rows."
    if times is None:
        evidence = "Its times can't be read, so its rows may not come after training."
        yield Caution(column.where, evidence, fix)
    elif count := np.count_nonzero(times < end_of_training):
        evidence = f"{count:,} of its rows come before the end of training, despite data.order_by."
        yield Caution(column.where, evidence, fix, "time_order")


def groups_in(column: Column) -> np.ndarray:
    """Return each row's group number. A row without a group gets a negative one of its own."""
    words, codes = column.words()
    if column.table.conventions.rules.normalises_groups:
        first: dict[str, int] = {}
        alike = [first.setdefault(word_key(word), code) for code, word in enumerate(words)]
        codes = np.array([*alike, -1])[codes]
    return np.where(codes >= 0, codes, -1 - np.arange(len(codes)))


def caution_about_lone_rows(column: Column, lone_rows: np.ndarray, size: int) -> Iterator[Caution]:
    if len(lone_rows):
        yield Caution(
            column.table.place(int(lone_rows[0]), column.name),
            f"Rows without a group: {len(lone_rows):,}. Each may land in any split.",
            "If they belong to one, write it in each row. Merged cells fill only their first.",
            "ungrouped_rows" if len(lone_rows) >= size / 3 else None,
        )
