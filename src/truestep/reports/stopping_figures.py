"""Pictures of a sweep whose sweeper stopped trials early."""

import math
import statistics
from itertools import accumulate
from typing import Any

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from truestep.analysis.ranking import Ranking, is_number
from truestep.reports import curves
from truestep.reports.page import COLOURS, FULL_WIDTH, short
from truestep.reports.sweep_figures import DIVERGED_TEXT
from truestep.storage.runs import Trial
from truestep.utils.keys import show

MOST_TRIALS = 200
STYLES: dict[str, dict[str, Any]] = {
    "finished": {"color": COLOURS[0], "marker": "o"},
    "stopped": {"color": "#888888", "marker": "o", "markerfacecolor": "white"},
    "diverged": {"color": DIVERGED_TEXT, "marker": "x"},
}


def _scores(trial: Trial, monitor: str) -> dict[int, float]:
    """By step: those that it logged, and those at its pauses."""
    lines = {line["step"]: line for line in trial.folder.metrics()}
    for step, scores in trial.folder.step_details("pauses").items():
        lines[step] = lines.get(step, {}) | scores
    return {
        step: lines[step][monitor] for step in sorted(lines) if is_number(lines[step].get(monitor))
    }


def _fit_scale(axes: Axes, ranking: Ranking) -> None:
    if ranking.mode == "min":
        curves.log_scale_if_wide(axes)


def _ceiling(ranking: Ranking) -> float:
    """Higher scores are drawn there, since one explosion would flatten all the rest."""
    firsts = [s.trials[0] for s in ranking.settings[:MOST_TRIALS]]
    worst = [max(scores.values()) for one in firsts if (scores := _scores(one, ranking.monitor))]
    typical = statistics.median_low(worst) if worst and ranking.mode == "min" else 0
    return 5 * typical if typical > 0 else math.inf


def stops_figure(ranking: Ranking) -> Figure:
    figure, axes = curves.new_axes("Where each setting was stopped", ranking.monitor)
    figure.set_size_inches(FULL_WIDTH, 4.2)
    shown, ceiling = set(), _ceiling(ranking)
    for setting in reversed(ranking.settings[:MOST_TRIALS]):
        trial = setting.trials[0]
        if trial.status in STYLES and (scores := _scores(trial, ranking.monitor)):
            label = None if trial.status in shown else trial.status
            shown.add(trial.status)
            style = {"markevery": [-1], "linewidth": 1, "label": label, **STYLES[trial.status]}
            axes.plot(list(scores), [min(score, ceiling) for score in scores.values()], **style)
    _fit_scale(axes, ranking)
    figure.legend(loc="outside lower center", ncols=3, fontsize=8)
    return figure


def trials_against(ranking: Ranking, key: str) -> Figure:
    figure, axes = curves.new_axes(f"Trials against {key}", ranking.monitor, key)
    values = ranking.values_of(key)
    is_numeric = all(map(is_number, values))
    ceiling = _ceiling(ranking)
    best_of = min if ranking.mode == "min" else max
    for status, style in STYLES.items():
        pairs = [
            (s.values[key], t) for s in ranking.settings for t in s.trials if t.status == status
        ]
        places = [value if is_numeric else values.index(value) for value, _ in pairs]
        heights = [
            best_of(_scores(t, ranking.monitor).values(), default=math.nan) for _, t in pairs
        ]
        heights = [min(height, ceiling) for height in heights]
        if status == "diverged":  # which has no score, and stands at the top
            style = style | {"transform": axes.get_xaxis_transform()}
            heights = [0.97] * len(pairs)
        if pairs:
            axes.plot(places, heights, linestyle="", markersize=5, label=status, **style)
    if not is_numeric:
        axes.set_xticks(range(len(values)), [short(show(value)) for value in values])
    elif min(values) > 0 and max(values) >= 20 * min(values):
        curves.plain_log_scale(axes, "x")
        axes.set_xlim(min(values) / 1.5, max(values) * 1.5)
    elif all(isinstance(value, int) for value in values):
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    _fit_scale(axes, ranking)
    figure.legend(loc="outside lower center", ncols=3, fontsize=8)
    return figure


def budget_figure(ranking: Ranking) -> Figure:
    """On the first seed alone, so that the finalists' further draws don't pass for progress."""
    figure, axes = curves.new_axes(
        "Best score against the budget", ranking.monitor, "updates spent"
    )
    firsts = {setting.trials[0].name for setting in ranking.settings}
    spent = list(accumulate(trial.summary["step"] for trial in ranking.trials))
    points = [
        (updates, trial.best[ranking.monitor])
        for updates, trial in zip(spent, ranking.trials, strict=True)
        if trial.name in firsts
        and trial.status == "finished"
        and is_number(trial.best.get(ranking.monitor))
    ]
    if points:
        places, scores = zip(*points, strict=True)
        best = list(accumulate(scores, min if ranking.mode == "min" else max))
        axes.step([*places, spent[-1]], [*best, best[-1]], where="post", label="best so far")
        axes.plot(places, scores, "o", markersize=4, color=COLOURS[1], label="a finished trial")
        axes.set_xlim(left=0)
        axes.legend()
    _fit_scale(axes, ranking)
    return figure
