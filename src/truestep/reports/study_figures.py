"""The two figures that answer a study: the score against a key, and curves during training.

Each is first made as numbers, which a CSV file can hold, and is then drawn from those alone.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from truestep.analysis.ranking import CLIP, RATE, Ranking
from truestep.analysis.settings import Setting, in_order, in_their_order, mean_of, values_of
from truestep.analysis.significance import estimate
from truestep.analysis.study import Study
from truestep.errors import UsageError
from truestep.reports import curves
from truestep.reports.page import COLOURS, short
from truestep.storage.lineage import changes_in
from truestep.storage.runs import Trial, is_number
from truestep.utils.keys import show

PROGRESS = {"step": "update", "examples": "examples seen", "tokens": "tokens seen"}
DASHES = ("-", "--", ":", "-.")  # once the colours run out
TRUNK = "#333333"
MOST_BANDS = 4  # more would hide the curves
MARKERS = "os^Dv<>ph*"  # so that lines can be told apart in black and white


class Point(NamedTuple):
    line: str
    x: Any
    mean: float | None  # None for a setting that broke
    low: float | None  # of a 95% interval
    high: float | None
    count: int  # type: ignore[assignment]
    setting: str


@dataclass
class Plot:
    across: str  # a key, or one of PROGRESS
    metric: str
    points: list[Point]
    best_rates: dict[str, float] = field(default_factory=dict)  # fitted, by line
    has_forks: bool = False  # so that curves may begin alike

    def lines(self) -> dict[str, list[Point]]:
        names = dict.fromkeys(point.line for point in self.points)
        return {name: [point for point in self.points if point.line == name] for name in names}

    def rows(self) -> list[list[Any]]:
        """Return a header and all numbers."""
        rows: list[list[Any]] = [["line", self.across, *Point._fields[2:], "metric"]]
        for point in self.points:
            place = point.x if is_number(point.x) else show(point.x)
            rows.append([point.line, place, *point[2:], self.metric])
        for line, rate in self.best_rates.items():
            rows.append([line, rate, None, None, None, None, "fitted best rate", self.metric])
        return rows


def score_plot(
    study: Study, settings: Sequence[Setting], across: str, lines: Sequence[str], metric: str
) -> Plot:
    """Plot the score against a key, with a line for each value of `lines`. Others are tuned."""
    plot = Plot(across, metric, [])
    for values, own in in_their_order(settings, lines):
        line, ranking = (
            study.names.label(values) or metric,
            Ranking(values, own, study.scorer, study.is_cut_short),
        )
        for setting in ranking.tuned(across):
            one = estimate({} if setting.is_broken else setting.scores(metric))
            if setting.is_broken or (one["count"] and not setting.lacks_seeds):
                numbers = one["mean"], one["low"], one["high"], one["count"]
                plot.points.append(Point(line, setting.values[across], *numbers, setting.name))
        if across == RATE and ranking.best_rate:
            plot.best_rates[line] = ranking.best_rate.value
    return plot


def usual_progress(study: Study) -> str:
    """Return what to draw curves against: updates, unless those hold different amounts of data."""
    for measure in ("tokens", "examples"):
        each = [_per_update(run, measure) for s in study.settings for run in s.finished]
        if each and all(each):
            return measure if max(each) > 1.1 * min(each) else "step"
    return "step"


def _per_update(run: Trial, measure: str) -> float:
    return 1 if measure == "step" else run.budget.get(measure, 0) / (run.summary["step"] or 1)


def _seen_by(run: Trial, steps: np.ndarray, measure: str) -> np.ndarray:
    """Return the updates, examples or tokens until each step. A fork may have resized batches."""
    resized = [one for one in changes_in(run.record) if one["key"] == "trainer.batch_size"]
    if measure == "step" or not resized:
        return steps * _per_update(run, measure)
    ends = [0, *(one["step"] for one in resized), run.summary["step"]]
    sizes = [0, *(one["old"] for one in resized), resized[-1]["new"]]
    seen = np.cumsum(np.diff(ends, prepend=0) * sizes)
    return np.interp(steps, ends, seen * run.budget.get(measure, 0) / seen[-1])


def progress_plot(lines: dict[str, Setting], across: str, metric: str) -> Plot:
    """Plot each setting's mean curve, as far as its shortest run goes."""
    has_forks = any(run.fork for setting in lines.values() for run in setting.finished)
    plot = Plot(across, metric, [], has_forks=has_forks)
    for line, setting in lines.items():
        runs = [run for run in setting.finished if metric in run.curves]
        if not runs:
            continue
        if not mean_of(_per_update(run, across) for run in runs):
            raise UsageError(f"--x {across}: {runs[0].name} doesn't count {across}.")
        steps = min((run.curves[metric].steps for run in runs), key=lambda own: own[-1])
        steps = steps[:: -math.ceil(len(steps) / curves.MOST_POINTS)][::-1]
        values = [np.interp(steps, r.curves[metric].steps, r.curves[metric].values) for r in runs]
        places = np.mean([_seen_by(run, steps, across) for run in runs], axis=0).tolist()
        for place, column in zip(places, np.transpose(values).tolist(), strict=True):
            one = estimate(dict(enumerate(column)))
            numbers = one["mean"], one["low"], one["high"], one["count"]
            plot.points.append(Point(line, round(place), *numbers, setting.name))
    return plot


def main_plot(study: Study, metric: str, across: str | None, pivot: str | None) -> Plot:
    """Plot against the key that was asked for, else the rate or another number, else progress."""
    lines = list(dict.fromkeys([*study.by, *filter(None, [pivot])]))
    free = [
        key for key in study.keys if key not in lines and len(values_of(study.settings, key)) > 1
    ]
    if across is None:
        numeric = [key for key in free if sum(map(is_number, values_of(study.settings, key))) > 1]
        across = RATE if RATE in numeric else next(iter(numeric), usual_progress(study))
    if across in PROGRESS:
        shown = [r.settings[0] for r in study.rankings] if study.by else study.settings
        named = {study.names.label(s.values) or metric: s for s in shown}
        return progress_plot(named, across, study.monitor if metric.startswith("test/") else metric)
    others = [key for key in free if key != across]
    if not lines and across == RATE:  # to tune a model's size away would show only the largest
        lines = study.rankings[0].scaling_keys
    if not lines and len(others) == 1 and len(values_of(study.settings, others[0])) <= len(COLOURS):
        lines = others
    return score_plot(
        study, study.settings, across, [key for key in lines if key != across], metric
    )


def value_label(key: str, value: Any) -> str:
    return "off" if key == CLIP and value is None else short(show(value))


def position(value: Any, values: list[Any]) -> float:
    return value if all(map(is_number, values)) else values.index(value)


def scale_key_axis(axes: Axes, key: str, values: list[Any], log_ratio: float) -> None:
    """Fit the x axis to a key's values. It is logarithmic if they span this ratio."""
    if not all(map(is_number, values)):
        labels = [value_label(key, value) for value in values]
        slanted = (
            {"rotation": 35, "ha": "right"} if len(labels) * max(map(len, labels)) > 40 else {}
        )
        axes.set_xticks(range(len(values)), labels, **slanted)  # type: ignore[arg-type]
    elif min(values) > 0 and max(values) >= log_ratio * min(values):
        curves.plain_log_scale(axes, "x")
        axes.set_xlim(min(values) / 1.5, max(values) * 1.5)
    elif len(values) <= 5:
        axes.set_xticks(values, [f"{value:g}" for value in values])
    elif all(isinstance(value, int) for value in values):
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))


def spans_a_decade(means: list[float]) -> bool:
    return bool(means) and min(means) > 0 and max(means) > 10 * min(means)


def draw(axes: Axes, plot: Plot, longest_label: int = 60) -> None:
    """Draw the lines, with their intervals. The means alone set the range."""
    places = sorted({show(point.x): point.x for point in plot.points}.values(), key=in_order)
    lines = plot.lines()
    if plot.has_forks:
        lines = _draw_trunks(axes, lines)
    for index, (line, points) in enumerate(lines.items()):
        style: dict[str, Any] = {"color": COLOURS[index % len(COLOURS)]}
        style["label"] = short(line, longest_label)
        means, lows, highs = np.array([point[2:5] for point in points], float).T
        if plot.across in PROGRESS:
            steps = [point.x for point in points]
            style["linestyle"] = DASHES[index // len(COLOURS) % len(DASHES)]
            axes.plot(steps, means, marker="o" if len(steps) <= 20 else "", markersize=2.5, **style)
            if len(lines) <= MOST_BANDS:
                axes.fill_between(steps, lows, highs, color=style["color"], alpha=0.15, linewidth=0)
            continue
        across = np.array([position(point.x, places) for point in points])
        style |= {"marker": MARKERS[index % len(MARKERS)]}
        style |= {"linestyle": "-" if all(map(is_number, places)) else ""}
        axes.errorbar(
            across, means, highs - means, markersize=3.5, elinewidth=0.6, capsize=1.5, **style
        )
        on_edge: dict[str, Any] = {"color": style["color"], "transform": axes.get_xaxis_transform()}
        broken = across[np.isnan(means)]
        axes.plot(broken, [0.97 - 0.04 * index] * len(broken), "x", **on_edge)
        if line in plot.best_rates:
            axes.plot(
                plot.best_rates[line], 0.02, "|", markersize=8, markeredgewidth=1.5, **on_edge
            )
    if any(point.mean is None for point in plot.points):
        axes.errorbar([], [], fmt="x", color="#555555", label="diverged or ruined")
    if plot.best_rates:
        axes.errorbar([], [], fmt="|", markersize=8, color="#555555", label="fitted best rate")
    if plot.across in PROGRESS:
        axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True))
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    else:
        scale_key_axis(axes, plot.across, places, log_ratio=1 if plot.across == RATE else 8)
    _scale_to_means(axes, [point for point in plot.points if point.mean is not None])


def _draw_trunks(axes: Axes, lines: dict[str, list[Point]]) -> dict[str, list[Point]]:
    """Draw once what curves have in common, and return each from where it parts from all others."""
    own, trunks = {}, set()
    for name, points in lines.items():
        others = (other for key, other in lines.items() if key != name)
        shared = max((_shared_length(points, other) for other in others), default=0)
        own[name] = points[max(0, shared - 1) :]
        trunks |= set(pairwise((point.x, point.mean) for point in points[:shared]))
    if trunks:
        segments: Any = list(trunks)
        axes.add_collection(LineCollection(segments, colors=TRUNK, label="shared trunk"))
    return own


def _shared_length(first: list[Point], second: list[Point]) -> int:
    """Count the first curve's points up to the last one at which both were still alike."""
    theirs, length = {point.x: point.mean for point in second}, 0
    for count, point in enumerate(first, start=1):
        if point.x in theirs:
            if point.mean != theirs[point.x]:
                break
            length = count
    return length


def _scale_to_means(axes: Axes, points: list[Point]) -> None:
    """Keep the wide interval of a bad setting from flattening all the rest."""
    means = [point.mean or 0.0 for point in points]
    if spans_a_decade(means):
        curves.plain_log_scale(axes)
        axes.set_ylim(min(means) / 2, max(means) * 3)
    elif means and (span := max(means) - min(means)):
        low, high = axes.get_ylim()
        widths = [point.high - point.low for point in points if point.high and point.low]
        margin = max(0.2 * span, 0.6 * float(np.median(widths or [0])))
        axes.set_ylim(max(low, min(means) - margin), min(high, max(means) + margin))
