"""The columns of time or groups that split a table, and warnings about leaks between splits."""

import re
import shlex
from collections.abc import Collection, Iterator

import numpy as np

from truestep.data.spec import Caution
from truestep.data.tables.cells import MONTHS, Column, UnclearDates, number_as_text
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
TIME_NAME = re.compile(
    r"(^|_)(t|ts|time|timestamp|date|datetime|day|week|month|year|hour|step|period|tick|frame)(_|$)"
)
FEWEST_MOMENTS = 30
CORRELATED, VERY_CORRELATED = 0.5, 0.8  # of neighbouring targets


def times_to_split_by(column: Column, rows: np.ndarray) -> np.ndarray:
    """Return the times of `rows` as numbers, or raise if the column can't order them."""
    try:
        times = _times_in(column)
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


def _times_in(column: Column) -> np.ndarray | None:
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
        )


def caution_about_overlap(column: Column, end_of_training: float) -> Iterator[Caution]:
    """Warn if the time column of a validation or test file has rows before training's end."""
    try:
        times = _times_in(column)
    except UnclearDates:
        times = None
    fix = "Give a file of later rows."
    if times is None:
        evidence = "Its times can't be read, so its rows may not come after training."
        yield Caution(column.where, evidence, fix)
    elif count := np.count_nonzero(times < end_of_training):
        evidence = f"{count:,} of its rows come before the end of training, despite data.order_by."
        yield Caution(column.where, evidence, fix)


def caution_about_series(
    table: RawTable, targets: np.ndarray, rows: np.ndarray, target_names: Collection[str]
) -> list[Caution]:
    """Warn if the `targets` of the `rows` look like a time series, which a random split leaks."""
    values = targets.reshape(len(rows), -1)[:, 0]
    is_amount = values.dtype.kind == "f"
    if not is_amount:
        values = (values == np.bincount(values).argmax()).astype(float)
    columns = [Column(table, name) for name in table.columns if name not in target_names]
    for column in columns:
        if (r := _correlation_in_time(column, values, rows)) > CORRELATED:
            evidence = f"In the order of {column.name}, neighbouring targets correlate by {r:.2f}"
            override = shlex.quote(f"data.order_by={quoted(column.name)}")
            return [_series_caution(evidence, f"Set {override}.")]
    if is_amount and _drifts(values) and not any(_is_sorted_by(one, rows) for one in columns):
        evidence = f"The targets of neighbouring rows correlate by {_autocorrelation(values):.2f}"
        return [_series_caution(evidence, "Name the column of time in data.order_by, or add one.")]
    return []


def _series_caution(evidence: str, fix: str) -> Caution:
    return Caution(
        "the split",
        f"The rows look like a series in time, but are split at random. {evidence}, "
        "so the scores will be better than on later data.",
        fix,
    )


def _correlation_in_time(column: Column, values: np.ndarray, rows: np.ndarray) -> float:
    """Return the autocorrelation of `values` in a column's order, or 0 if it holds no times."""
    is_named_so = TIME_NAME.search(name_key(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", column.name)))
    if not (column.is_text or is_named_so):
        return 0.0
    try:
        if column.is_numeric() and not is_named_so:
            return 0.0
        times = _times_in(column)
    except UnclearDates:
        return _autocorrelation(values)
    except UsageError:  # fitting the column reports this, unless it is dropped
        return 0.0
    if times is None or column.times() is not None:
        return 0.0
    known = ~np.isnan(times[rows])
    times, values = times[rows][known], values[known]
    is_in_order = np.mean(np.diff(times) >= 0) > 0.9 if len(times) > 1 else False
    # An unsorted number, such as a trip's time, is likelier a duration than a moment.
    if column.is_numeric() and not (is_in_order or re.search("stamp|date", column.name.lower())):
        return 0.0
    _, moment, counts = np.unique(times, return_inverse=True, return_counts=True)
    by_moment = _autocorrelation(np.bincount(moment, values) / counts)
    has_moments = is_in_order and len(counts) >= FEWEST_MOMENTS
    return max(by_moment, _autocorrelation(values) if has_moments else 0.0)


def _autocorrelation(values: np.ndarray) -> float:
    if len(values) < FEWEST_MOMENTS or not (variance := values.var()):
        return 0.0
    centred = values - values.mean()
    return float((centred[1:] * centred[:-1]).mean() / variance)


def _drifts(values: np.ndarray) -> bool:
    """Return whether values drift like a series, unlike sorted targets or blocks of a category."""
    steps = np.diff(values)
    if _autocorrelation(values) < VERY_CORRELATED or steps.min() >= 0 or steps.max() <= 0:
        return False
    return bool(np.median(np.abs(steps)) < 0.6 * np.median(np.abs(values[8:] - values[:-8])))


def _is_sorted_by(column: Column, rows: np.ndarray) -> bool:
    """Return whether a measured input sorts the rows, as on a curve. A counter doesn't count."""
    if column.is_text:
        return False
    steps = np.diff(column.table.columns[column.name].to_numpy()[rows].astype(float))
    return bool((steps > 0).all() or (steps < 0).all()) and not (steps == 1).all()


def groups_in(column: Column) -> np.ndarray:
    """Return each row's group number. A row without a group gets a negative one of its own."""
    words, codes = column.words()
    if column.table.conventions.rules.normalises_groups:
        first: dict[str, int] = {}
        alike = [first.setdefault(word_key(word), code) for code, word in enumerate(words)]
        codes = np.array([*alike, -1])[codes]
    return np.where(codes >= 0, codes, -1 - np.arange(len(codes)))


def caution_about_lone_rows(column: Column, lone_rows: np.ndarray) -> Iterator[Caution]:
    if len(lone_rows):
        yield Caution(
            column.table.place(int(lone_rows[0]), column.name),
            f"Rows without a group: {len(lone_rows):,}. Each may land in any split.",
            "If they belong to one, write it in each row. Merged cells fill only their first.",
        )
