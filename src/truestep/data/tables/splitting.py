"""The column of time that data.order_by splits a table by."""

import re
import shlex
from collections.abc import Collection

import numpy as np

from truestep.data.spec import Caution
from truestep.data.tables.cells import Column, spell_number
from truestep.data.tables.dates import MONTHS, UnclearDates
from truestep.data.tables.dialect import name_key, word_key
from truestep.data.tables.reading import RawTable
from truestep.errors import UsageError
from truestep.utils.keys import quoted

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


TIME_NAME = re.compile(
    r"(^|_)(t|ts|time|timestamp|date|datetime|day|week|month|year|hour|step|period|tick|frame)(_|$)"
)
FEWEST_MOMENTS = 30
ALIKE, VERY_ALIKE = 0.5, 0.8  # correlations between neighbours


def caution_about_series(
    table: RawTable, targets: np.ndarray, rows: np.ndarray, target_names: Collection[str]
) -> list[Caution]:
    """`targets` are those of the `rows`. A neighbour in time that is alike gives one away."""
    values = targets.reshape(len(rows), -1)[:, 0]
    is_amount = values.dtype.kind == "f"
    if not is_amount:
        values = (values == np.bincount(values).argmax()).astype(float)
    columns = [Column(table, name) for name in table.columns if name not in target_names]
    for column in columns:
        if (likeness := _likeness_in_time(column, values, rows)) > ALIKE:
            evidence = (
                f"In the order of {column.name}, neighbouring targets correlate by {likeness:.2f}"
            )
            return [
                _caution(evidence, f"Set {shlex.quote(f'data.order_by={quoted(column.name)}')}.")
            ]
    if is_amount and _wanders(values) and not any(_is_sorted_by(one, rows) for one in columns):
        evidence = f"The targets of neighbouring rows correlate by {_likeness(values):.2f}"
        return [_caution(evidence, "Name the column of time in data.order_by, or add one.")]
    return []


def _caution(evidence: str, fix: str) -> Caution:
    return Caution(
        "the split",
        f"The rows look like a series in time, but are split at random. {evidence}, "
        "so the scores will be better than on later data.",
        fix,
    )


def _likeness_in_time(column: Column, values: np.ndarray, rows: np.ndarray) -> float:
    is_named_so = TIME_NAME.search(name_key(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", column.name)))
    if not (column.is_text or is_named_so):
        return 0.0
    try:
        if column.is_numeric() and not is_named_so:
            return 0.0
        times = times_in(column)
    except UnclearDates:
        return _likeness(values)
    except UsageError:  # which fitting the column will tell, unless it is dropped
        return 0.0
    if times is None or column.times() is not None:
        return 0.0
    known = ~np.isnan(times[rows])
    times, values = times[rows][known], values[known]
    is_in_order = np.mean(np.diff(times) >= 0) > 0.9 if len(times) > 1 else False
    # In no order, a number such as a trip's time is likelier a cause than a moment.
    if column.is_numeric() and not (is_in_order or re.search("stamp|date", column.name.lower())):
        return 0.0
    _, moment, counts = np.unique(times, return_inverse=True, return_counts=True)
    by_moment = _likeness(np.bincount(moment, values) / counts)
    has_moments = is_in_order and len(counts) >= FEWEST_MOMENTS
    return max(by_moment, _likeness(values) if has_moments else 0.0)


def _likeness(values: np.ndarray) -> float:
    if len(values) < FEWEST_MOMENTS or not (variance := values.var()):
        return 0.0
    centred = values - values.mean()
    return float((centred[1:] * centred[:-1]).mean() / variance)


def _wanders(values: np.ndarray) -> bool:
    """Unlike a table that is sorted by its target, or by a category that explains it."""
    steps = np.diff(values)
    if _likeness(values) < VERY_ALIKE or steps.min() >= 0 or steps.max() <= 0:
        return False
    return bool(np.median(np.abs(steps)) < 0.6 * np.median(np.abs(values[8:] - values[:-8])))


def _is_sorted_by(column: Column, rows: np.ndarray) -> bool:
    """By a measured input, as a curve's points are. A counter says nothing."""
    if column.is_text:
        return False
    steps = np.diff(column.table.columns[column.name].to_numpy()[rows].astype(float))
    return bool((steps > 0).all() or (steps < 0).all()) and not (steps == 1).all()


def groups_in(column: Column) -> np.ndarray:
    """A number for each row. A row without a group is alone, under a negative one."""
    words, codes = column.words()
    if column.table.conventions.is_mended:
        first: dict[str, int] = {}
        alike = [first.setdefault(word_key(word), code) for code, word in enumerate(words)]
        codes = np.array([*alike, -1])[codes]
    return np.where(codes >= 0, codes, -1 - np.arange(len(codes)))


def caution_about_lone_rows(column: Column, groups: np.ndarray, rows: np.ndarray) -> list[Caution]:
    if not len(lone := rows[groups < 0]):
        return []
    return [
        Caution(
            column.table.place(int(lone[0]), column.name),
            f"Rows without a group: {len(lone):,}. Each may land in any split.",
            "If they belong to one, write it in each row. Merged cells fill only their first.",
        )
    ]
