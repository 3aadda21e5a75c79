"""The figures of a sweep."""

import math
import statistics
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from matplotlib import colors
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from truestep.analysis.ranking import CLIP, RATE, Ranking
from truestep.analysis.settings import Setting
from truestep.reports import curves
from truestep.reports.page import COLOURS, FULL_WIDTH, HALF_WIDTH, SMALL, WIDE, short
from truestep.reports.study_figures import (
    PROGRESS,
    Plot,
    draw,
    position,
    scale_key_axis,
    spans_a_decade,
    value_label,
)
from truestep.storage.runs import Trial, is_number
from truestep.utils.console import counted, number

MOST_CURVES = 8
DIVERGED_TEXT, DIVERGED_CURVE, OTHER_CURVE = "#b3261e", "#eba9a3", "#cccccc"
MOST_TRIALS = 200
STYLES: dict[str, dict[str, Any]] = {
    "finished": {"color": COLOURS[0], "marker": "o"},
    "stopped": {"color": "#888888", "marker": "o", "markerfacecolor": "white"},
    "diverged": {"color": DIVERGED_TEXT, "marker": "x"},
}


def main_keys(ranking: Ranking) -> list[str]:
    """Return the one or two keys that figures show: the rate and the clip limit, where swept."""
    return sorted(ranking.keys, key=lambda key: (key != RATE, key != CLIP))[:2]


def score_map(ranking: Ranking, across: str, down: str) -> Figure:
    means = [s.mean for s in ranking.through_best(across, down) if s.is_ranked]
    scale = colors.LogNorm() if spans_a_decade(means) else colors.Normalize()
    shades = {"norm": scale, "cmap": "viridis_r" if ranking.scorer.mode == "min" else "viridis"}
    titles = f"{ranking.scorer.monitor}, mean over seeds", ranking.scorer.monitor
    return _heat_map(ranking, across, down, lambda s: s.mean, number, shades, *titles)


def clipped_map(ranking: Ranking, across: str, down: str | None) -> Figure:
    shades, percent = {"norm": colors.Normalize(0, 1), "cmap": "Blues"}, "{:.0%}".format
    titles = "Updates that were clipped", "share of updates"
    return _heat_map(ranking, across, down, lambda s: s.clipped_share, percent, shades, *titles)


def _heat_map(
    ranking: Ranking,
    across: str,
    down: str | None,
    measure: Callable[[Setting], float],
    as_text: Callable[[float], str],
    shades: dict[str, Any],
    title: str,
    bar_label: str,
) -> Figure:
    """Draw a measure of the settings over two keys, with the other keys as in the best one."""
    columns, rows = ranking.values_of(across), ranking.values_of(down) if down else [None]
    cells = {
        (rows.index(s.values[down]) if down else 0, columns.index(s.values[across])): s
        for s in ranking.through_best(across, down)
    }
    grid = np.full((len(rows), len(columns)), np.nan)
    for cell, setting in cells.items():
        grid[cell] = measure(setting) if setting.is_ranked else np.nan
    width = FULL_WIDTH if len(columns) > 4 else HALF_WIDTH
    figure = Figure((width, 1.5 + 0.55 * max(2, len(rows))))
    axes = figure.add_subplot(title=title, xlabel=across, ylabel=down or "", facecolor="#f3f3f3")
    image = axes.imshow(grid, aspect="auto", **shades)
    if np.isfinite(grid).any():
        figure.colorbar(image, label=bar_label, format="{x:g}", pad=0.02).minorticks_off()
    axes.grid(False)
    axes.set_xticks(range(len(columns)), [value_label(across, value) for value in columns])
    axes.set_yticks(range(len(rows)), [value_label(down, value) if down else "" for value in rows])
    style: dict[str, Any] = {"ha": "center", "va": "center", "size": 9 if len(columns) < 12 else 6}
    for (row, column), setting in cells.items():
        if setting.is_broken:
            corner = (column - 0.5, row - 0.5)
            hatching = Rectangle(corner, 1, 1, facecolor="#fde7e4", edgecolor="white", hatch="//")
            axes.add_patch(hatching)
            text = "diverged" if setting.diverged else "ruined"
            text += f"\n{setting.diverged or len(setting.ruined)} of {len(setting.trials)}"
            axes.text(column, row, text, color=DIVERGED_TEXT, **style)
        elif math.isnan(value := grid[row, column]):
            axes.text(column, row, _unranked_text(setting), color="#666666", **style)
        else:
            is_dark = np.dot(image.cmap(image.norm(value))[:3], (0.3, 0.6, 0.1)) < 0.55
            text = f"{as_text(value)}\nbest" if setting is ranking.best else as_text(value)
            axes.text(column, row, text, color="white" if is_dark else "black", **style)
    return figure


def _unranked_text(setting: Setting) -> str:
    if setting.stopped:
        return f"stopped\nat {setting.progress:.0%}"
    if setting.scored:
        return f"{number(setting.mean)}\n{counted(len(setting.scored), 'seed')} only"
    return "no result"


def plot_figure(plot: Plot) -> Figure:
    """Draw a plot at the size of the page."""
    is_progress = plot.across in PROGRESS
    title = f"{plot.metric} {'during training' if is_progress else f'against {plot.across}'}"
    across, size = PROGRESS.get(plot.across, plot.across), WIDE if is_progress else SMALL
    figure, axes = curves.new_axes(title, plot.metric, across, size)
    draw(axes, plot)
    figure.legend(loc="outside lower center", ncols=3, fontsize=8, columnspacing=1)
    return figure


def training_curves(ranking: Ranking) -> Figure:
    figure, axes = curves.new_axes("Training loss", "loss", size=WIDE)
    ceilings = []
    for place, setting in enumerate(ranking.settings[:100]):
        trial = next((t for t in setting.trials if t.status == "diverged"), None)
        trial = trial or next(iter(setting.ruined), setting.trials[0])
        if not (curve := curves.read_curves(trial.folder.metrics()).get("train/loss")):
            continue
        ceilings.append(curve.points[1][0] if setting.diverged else curve.points[1].max())
        if setting.is_ranked and place < MOST_CURVES:
            label = f"{place + 1}. {short(setting.label, 44)}"
            curves.draw(
                axes, curve, color=COLOURS[place], label=label, marker="", zorder=99 - place
            )
        else:
            colour = DIVERGED_CURVE if setting.is_broken else OTHER_CURVE
            curves.draw(axes, curve, color=colour, linewidth=0.8, marker="", zorder=1)
    if len(ranking.ranked) > MOST_CURVES:
        axes.plot([], [], color=OTHER_CURVE, label="other settings")
    if any(setting.is_broken for setting in ranking.settings):
        axes.plot([], [], color=DIVERGED_CURVE, label="diverged or ruined")
    lowest, highest = axes.yaxis.get_data_interval()
    curves.log_scale_if_wide(axes)
    if ceilings and lowest > 0 and highest > (ceiling := 30 * float(np.median(ceilings))):
        axes.set_ylim(lowest / 1.5, ceiling)  # an explosion would flatten all the rest
    figure.legend(loc="outside right upper", fontsize=8)
    return figure


def _scores_by_step(trial: Trial, monitor: str) -> dict[int, float]:
    """Return the scores that a trial logged, and those at its pauses."""
    pauses = trial.folder.step_details("pauses")
    scores = trial.logged(monitor) | {step: one.get(monitor) for step, one in pauses.items()}
    return {step: score for step, score in sorted(scores.items()) if is_number(score)}


def _score_so_far(setting: Setting, trial: Trial) -> float:
    if (score := setting.score_of(trial)) is not None:
        return score
    return [math.nan, *_scores_by_step(trial, setting.scorer.monitor).values()][-1]


def _scale_score_axis(axes: Axes, ranking: Ranking) -> None:
    if ranking.scorer.mode == "min":
        curves.log_scale_if_wide(axes)


def _ceiling(ranking: Ranking) -> float:
    """Return the height at which to draw higher scores, which would flatten all the rest."""
    firsts = [s.trials[0] for s in ranking.settings[:MOST_TRIALS]]
    worst = [
        max(scores.values())
        for one in firsts
        if (scores := _scores_by_step(one, ranking.scorer.monitor))
    ]
    typical = statistics.median_low(worst) if worst and ranking.scorer.mode == "min" else 0
    return 5 * typical if typical > 0 else math.inf


def stops_figure(ranking: Ranking) -> Figure:
    """Draw each setting's scores on its first seed, up to where it ended."""
    figure, axes = curves.new_axes(
        "Where each setting was stopped", ranking.scorer.monitor, size=WIDE
    )
    ceiling = _ceiling(ranking)
    for setting in reversed(ranking.settings[:MOST_TRIALS]):
        trial = setting.trials[0]
        if trial.status in STYLES and (scores := _scores_by_step(trial, ranking.scorer.monitor)):
            label = None if trial.status in axes.get_legend_handles_labels()[1] else trial.status
            style = {"markevery": [-1], "linewidth": 1, "label": label, **STYLES[trial.status]}
            axes.plot(list(scores), [min(score, ceiling) for score in scores.values()], **style)
    _scale_score_axis(axes, ranking)
    figure.legend(loc="outside lower center", ncols=3, fontsize=8)
    return figure


def trials_against(ranking: Ranking, key: str) -> Figure:
    """Draw each trial's score against one swept key."""
    figure, axes = curves.new_axes(f"Trials against {key}", ranking.scorer.monitor, key)
    values = ranking.values_of(key)
    ceiling = _ceiling(ranking)
    for status, style in STYLES.items():
        trials = {t: s for s in ranking.settings for t in s.trials if t.status == status}
        places = [position(setting.values[key], values) for setting in trials.values()]
        heights = [min(_score_so_far(setting, trial), ceiling) for trial, setting in trials.items()]
        if status == "diverged":  # which has no score, and stands at the top
            style = style | {"transform": axes.get_xaxis_transform()}
            heights = [0.97] * len(trials)
        if trials:
            axes.plot(places, heights, linestyle="", markersize=5, label=status, **style)
    scale_key_axis(axes, key, values, log_ratio=20)
    _scale_score_axis(axes, ranking)
    figure.legend(loc="outside lower center", ncols=3, fontsize=8)
    return figure


def budget_figure(ranking: Ranking, trials: Sequence[Trial]) -> Figure:
    """Draw the best score so far, on the first seed alone: further seeds are no progress."""
    title = "Best score against the budget"
    figure, axes = curves.new_axes(title, ranking.scorer.monitor, "updates spent")
    firsts = {s.trials[0]: s for s in ranking.settings if s.trials[0] in s.scored}
    trials = [trial for trial in trials if any(trial in s.trials for s in ranking.settings)]
    spent = list(accumulate(trial.summary["step"] for trial in trials))
    points = [
        (updates, _score_so_far(firsts[trial], trial))
        for updates, trial in zip(spent, trials, strict=True)
        if trial in firsts
    ]
    if points:
        places, scores = zip(*points, strict=True)
        best = list(accumulate(scores, min if ranking.scorer.mode == "min" else max))
        axes.step([*places, spent[-1]], [*best, best[-1]], where="post", label="best so far")
        axes.plot(places, scores, "o", markersize=4, color=COLOURS[1], label="a finished trial")
        axes.set_xlim(left=0)
        axes.legend()
    _scale_score_axis(axes, ranking)
    return figure
