"""The column of time that data.order_by splits a table by."""

import re

import numpy as np

from truestep.data.spec import Caution
from truestep.data.tables.cells import Column, spell_number
from truestep.data.tables.dates import MONTHS, UnclearDates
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
    if (gaps := np.isnan(times[rows])).any():
        place = column.table.place(int(rows[gaps.argmax()]), column.name)
        raise UsageError(f"data.order_by: {place} is empty, so its split is unknown. Fix that row.")
    fractions = [float(f"0.{f[1]}") if f else 0.0 for f in map(FRACTION_OF_A_SECOND.search, words)]
    return times[rows] + np.array(fractions)[codes[rows]] / 86_400


def times_in(column: Column) -> np.ndarray | None:
    if column.is_text and (periods := _periods_in(column)) is not None:
        return periods
    if column.is_numeric():
        return column.numbers()
    if (shares := column.times()) is not None:
        return shares
    dates = column.dates()
    return dates[0] if dates else None


def _periods_in(column: Column) -> np.ndarray | None:
    for period in (one for one in PERIODS if one.fullmatch(column.first_word())):
        words, codes = column.words()
        if all(map(period.fullmatch, words)):
            found = filter(None, map(period.fullmatch, words))
            numbers = [100 * int(one["year"]) + _number_of(one["part"]) for one in found]
            return np.array([*numbers, np.nan])[codes]
    return None


def _number_of(part: str) -> int:
    return int(part) if part.isdigit() else MONTHS.index(part.lower()) + 1


def describe_order(
    column: Column, times: np.ndarray, rows: np.ndarray, cut: dict[str, np.ndarray]
) -> str:
    def spelled(position: int) -> str:
        cell = column.table.columns[column.name][int(rows[position])].as_py()
        return cell.strip() if isinstance(cell, str) else spell_number(cell)

    lasts = [f"{name} to {spelled(own[times[own].argmax()])}" for name, own in cut.items()]
    return f"split by {column.name}: {', '.join(lasts)}"


def caution_about_midnight(column: Column, times: np.ndarray, rows: np.ndarray) -> list[Caution]:
    steps = np.diff(times)
    if column.is_numeric() or column.times() is None or np.mean(steps >= 0) < 0.8:
        return []
    return [
        Caution(
            column.table.place(int(rows[drop + 1]), column.name),
            "The times of day begin again here, but data.order_by takes them for those of one day.",
            "If this is a later day, add the date to the column.",
        )
        for drop in np.flatnonzero(steps < -0.5)[:1]
    ]


def caution_about_overlap(column: Column, end_of_training: float) -> list[Caution]:
    """`column` is that of a file which the user gave for validation or test."""
    try:
        times = times_in(column)
    except UnclearDates:
        times = None
    if times is None:
        evidence = "Its times can't be read, so its rows may not come after training."
    elif count := np.count_nonzero(times < end_of_training):
        evidence = f"{count:,} of its rows come before the end of training, despite data.order_by."
    else:
        return []
    return [Caution(column.where, evidence, "Give a file of later rows.")]
