"""Finding a table whose rows are a series in time, which a random split would leak."""

import re
import shlex
from collections.abc import Collection

import numpy as np

from truestep.data.spec import Caution
from truestep.data.tables.cells import Column, UnclearDates
from truestep.data.tables.dialect import name_key
from truestep.data.tables.features import is_compared
from truestep.data.tables.reading import RawTable
from truestep.data.tables.splitting import times_in
from truestep.errors import UsageError
from truestep.utils.keys import quoted

TIME_NAME = re.compile(
    r"(^|_)(t|ts|time|timestamp|date|datetime|day|week|month|year|hour|step|period|tick|frame)(_|$)"
)
FEWEST_MOMENTS = 30
CORRELATED, VERY_CORRELATED = 0.5, 0.8  # of neighbouring targets
MOST_CATEGORIES, MOST_INPUTS, MOST_FITTED = 20, 100, 20_000  # for a linear fit to the target


def caution_about_series(
    table: RawTable, targets: np.ndarray, rows: np.ndarray, target_names: Collection[str]
) -> list[Caution]:
    """Find `targets` that follow the time. Where the inputs don't explain that, it is a leak."""
    first = targets.reshape(len(rows), -1)[:, 0]
    is_amount = first.dtype.kind == "f"
    values = first if is_amount else (first == np.bincount(first).argmax()).astype(float)
    columns = [Column(table, name) for name in table.columns if name not in target_names]
    for column in columns:
        if (r := _correlation_in_time(column, values, rows)) <= CORRELATED:
            continue
        rests = _unexplained(first, [one for one in columns if one is not column], rows)
        is_leak = min(_correlation_in_time(column, rest, rows) for rest in rests) > CORRELATED
        in_order = _in_order_of(column, first, rows)
        if is_amount:
            is_leak = is_leak or _drifts(in_order)
        elif np.count_nonzero(np.diff(in_order)) <= len(np.unique(first)):
            is_leak = False  # one class was collected after the other
        evidence = f"In the order of {column.name}, neighbouring targets correlate by {r:.2f}."
        override = shlex.quote(f"data.order_by={quoted(column.name)}")
        return [_series_caution(evidence, f"Set {override}.", is_leak=is_leak)]
    if is_amount and _drifts(values) and not any(_is_sorted_by(one, rows) for one in columns):
        evidence = f"The targets of neighbouring rows correlate by {_autocorrelation(values):.2f}."
        # The points of a grid drift too, and splitting those at random is usual.
        is_leak = not any(_is_an_axis(column, rows) for column in columns)
        fix = "Name the column of time in data.order_by, or add one."
        return [_series_caution(evidence, fix, is_leak=is_leak)]
    return []


def _series_caution(evidence: str, fix: str, *, is_leak: bool) -> Caution:
    if is_leak:
        what = f"The rows are a series in time, but would be split at random. {evidence}"
        effect = "So the scores would be far better than on later data."
        return Caution("the split", f"{what} {effect}", fix, "random_split")
    effect = (
        "The split is random, so the scores hold for rows like these, and maybe not later ones."
    )
    return Caution("the split", f"{evidence} {effect}", f"To score on later rows: {fix}")


def _unexplained(targets: np.ndarray, columns: list[Column], rows: np.ndarray) -> np.ndarray:
    """Return what a linear fit to the inputs leaves of an amount, or of each class, as rows."""
    inputs = [np.ones(len(rows))]
    for column in columns:
        if _is_named_as_a_time(column) or len(inputs) > MOST_INPUTS or not is_compared(column):
            continue
        if column.is_numeric():
            inputs.append(np.nan_to_num(column.numbers()[rows]))
        elif column.distinct_count() <= MOST_CATEGORIES:
            words, codes = column.words()
            inputs += [codes[rows] == code for code in range(len(words))]
    x, y = np.stack(inputs, 1), targets[:, None]
    if targets.dtype.kind != "f":
        y = (y == np.unique(targets)[:MOST_CATEGORIES]).astype(float)
    stride = len(x) // MOST_FITTED + 1
    return (y - x @ np.linalg.lstsq(x[::stride], y[::stride], rcond=None)[0]).T


def _in_order_of(column: Column, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    try:
        times = times_in(column)
    except UnclearDates:
        times = None
    return values if times is None else values[np.argsort(times[rows], kind="stable")]


def _is_named_as_a_time(column: Column) -> bool:
    return bool(TIME_NAME.search(name_key(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", column.name))))


def _is_an_axis(column: Column, rows: np.ndarray) -> bool:
    """Return whether a measured input rises or falls in long stretches, again and again."""
    if column.is_text or _is_named_as_a_time(column):
        return False
    values = column.numbers()[rows]
    steps = np.sign(np.diff(values))
    return len(np.unique(values)) <= len(values) / 4 and abs(steps.mean()) > 0.5


def _correlation_in_time(column: Column, values: np.ndarray, rows: np.ndarray) -> float:
    """Return the autocorrelation of `values` in a column's order, or 0 if it holds no times."""
    is_named_so = _is_named_as_a_time(column)
    if not (column.is_text or is_named_so):
        return 0.0
    try:
        if column.is_numeric() and not is_named_so:
            return 0.0
        times = times_in(column)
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
