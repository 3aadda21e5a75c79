"""Noticing a series in time that is split at random."""

import re
import shlex
from collections.abc import Collection

import numpy as np

from truestep.data.spec import Caution
from truestep.data.tables.cells import Column
from truestep.data.tables.dates import UnclearDates
from truestep.data.tables.ordering import times_in
from truestep.data.tables.reading import RawTable
from truestep.data.tables.spelling import name_key
from truestep.errors import UsageError
from truestep.utils.keys import quoted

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
