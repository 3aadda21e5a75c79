"""Pictures of a sweep."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib import colors
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from truestep.analysis.ranking import CLIP, RATE, Ranking, Setting, is_number
from truestep.reports import curves
from truestep.reports.page import COLOURS, FULL_WIDTH, HALF_WIDTH, short
from truestep.utils.formatting import counted, number
from truestep.utils.keys import show

MOST_CURVES = 8
DIVERGED_TEXT, DIVERGED_CURVE, OTHER_CURVE = "#b3261e", "#eba9a3", "#cccccc"


def main_keys(ranking: Ranking) -> list[str]:
    """The one or two keys that the pictures show: the rate and the clip limit, where swept."""
    varied = [key for key in ranking.keys if len(ranking.values_of(key)) > 1]
    return sorted(varied, key=lambda key: (key != RATE, key != CLIP))[:2]


def _last_part(key: str) -> str:
    return key.rpartition(".")[2]


def _value_label(key: str, value: Any) -> str:
    return "off" if key == CLIP and value is None else short(show(value))


def brief_label(setting: Setting) -> str:
    pairs = [f"{_last_part(key)}={_value_label(key, v)}" for key, v in setting.values.items()]
    return " ".join(pairs) or setting.label


def _is_wide(means: list[float]) -> bool:
    return bool(means) and min(means) > 0 and max(means) > 10 * min(means)


def score_map(ranking: Ranking, across: str, down: str) -> Figure:
    means = [s.mean for s in ranking.through_best(across, down) if s.is_ranked]
    scale = colors.LogNorm() if _is_wide(means) else colors.Normalize()
    palette = "viridis_r" if ranking.mode == "min" else "viridis"
    figure = _heat_map(
        ranking, across, down, lambda s: s.mean, number, scale, palette, ranking.monitor
    )
    figure.axes[0].set_title(f"Best {ranking.monitor}, mean over seeds")
    return figure


def clipped_map(ranking: Ranking, across: str, down: str | None) -> Figure:
    scale, label = colors.Normalize(0, 1), "share of updates"
    figure = _heat_map(
        ranking, across, down, lambda s: s.clipped_share, "{:.0%}".format, scale, "Blues", label
    )
    figure.axes[0].set_title("Updates that were clipped")
    return figure


def _heat_map(
    ranking: Ranking,
    across: str,
    down: str | None,
    measure: Callable[[Setting], float],
    spell: Callable[[float], str],
    scale: colors.Normalize,
    palette: str,
    label: str,
) -> Figure:
    columns, rows = ranking.values_of(across), ranking.values_of(down) if down else [None]
    cells = {
        (rows.index(s.values[down]) if down else 0, columns.index(s.values[across])): s
        for s in ranking.through_best(across, down or across)
    }
    grid = np.full((len(rows), len(columns)), np.nan)
    for position, setting in cells.items():
        grid[position] = measure(setting) if setting.is_ranked else np.nan
    width = FULL_WIDTH if len(columns) > 4 else HALF_WIDTH
    figure = Figure((width, 1.5 + 0.55 * max(2, len(rows))))
    axes = figure.add_subplot(xlabel=across, ylabel=down or "", facecolor="#f3f3f3")
    image = axes.imshow(grid, cmap=palette, norm=scale, aspect="auto")
    if np.isfinite(grid).any():
        bar = figure.colorbar(image, label=label, format="{x:g}", pad=0.02)
        bar.minorticks_off()
    axes.grid(False)
    axes.set_xticks(range(len(columns)), [_value_label(across, value) for value in columns])
    axes.set_yticks(range(len(rows)), [_value_label(down, value) if down else "" for value in rows])
    style: dict[str, Any] = {"ha": "center", "va": "center", "size": 9 if len(columns) < 12 else 6}
    for (row, column), setting in cells.items():
        if setting.diverged:
            corner = (column - 0.5, row - 0.5)
            hatching = Rectangle(corner, 1, 1, facecolor="#fde7e4", edgecolor="white", hatch="//")
            axes.add_patch(hatching)
            text = f"diverged\n{setting.diverged} of {len(setting.trials)}"
            axes.text(column, row, text, color=DIVERGED_TEXT, **style)
        elif math.isnan(value := grid[row, column]):
            axes.text(column, row, _why_unranked(setting), color="#666666", **style)
        else:
            is_dark = np.dot(image.cmap(image.norm(value))[:3], (0.3, 0.6, 0.1)) < 0.55
            text = f"{spell(value)}\nbest" if setting is ranking.best else spell(value)
            axes.text(column, row, text, color="white" if is_dark else "black", **style)
    return figure


def _why_unranked(setting: Setting) -> str:
    if setting.stopped:
        return f"stopped\nat {setting.progress:.0%}"
    if setting.finished:
        return f"{number(setting.mean)}\n{counted(len(setting.finished), 'seed')} only"
    return "no result"


def score_lines(ranking: Ranking, across: str, lines: str | None) -> Figure:
    figure, axes = curves.new_axes(f"{ranking.monitor} against {across}", ranking.monitor, across)
    values = ranking.values_of(across)
    is_numeric = all(map(is_number, values))
    place = (lambda value: value) if is_numeric else values.index
    settings = ranking.through_best(across, lines or across)
    for index, line in enumerate(ranking.values_of(lines) if lines else [None]):
        own = [s for s in settings if not lines or s.values[lines] == line]
        own.sort(key=lambda setting: place(setting.values[across]))
        colour = COLOURS[index % len(COLOURS)]
        label = f"{_last_part(lines)} {_value_label(lines, line)}" if lines else "mean ± spread"
        axes.errorbar(
            [place(s.values[across]) for s in own],
            [s.mean if s.is_ranked else math.nan for s in own],
            [0 if math.isnan(s.spread) else s.spread for s in own],
            color=colour,
            marker="o",
            markersize=4,
            capsize=2,
            linestyle="-" if is_numeric else "",
            label=label,
        )
        broken = [place(s.values[across]) for s in own if s.diverged]
        heights = [0.97 - 0.04 * index] * len(broken)
        axes.plot(broken, heights, "x", color=colour, transform=axes.get_xaxis_transform())
    if any(setting.diverged for setting in settings):
        axes.plot([], [], "x", color="#555555", label="diverged")
    if not is_numeric:
        axes.set_xticks(range(len(values)), [_value_label(across, value) for value in values])
    elif min(values) > 0 and (across == RATE or max(values) >= 8 * min(values)):
        curves.plain_log_scale(axes, "x")
        axes.set_xlim(min(values) / 1.5, max(values) * 1.5)
    means = [setting.mean for setting in settings if setting.is_ranked]
    if _is_wide(means):
        curves.plain_log_scale(axes)
        axes.set_ylim(min(means) / 2, max(means) * 4)
    figure.legend(loc="outside lower center", ncols=4, fontsize=8, columnspacing=1)
    return figure


def training_curves(ranking: Ranking) -> Figure:
    figure, axes = curves.new_axes("Training loss", "loss")
    figure.set_size_inches(FULL_WIDTH, 4.2)
    ceilings = []
    for place, setting in reversed(list(enumerate(ranking.settings[:100]))):
        trial = next((t for t in setting.trials if t.status == "diverged"), setting.trials[0])
        if not (curve := curves.read_curves(trial.folder.metrics()).get("train/loss")):
            continue
        ceilings.append(curve.points[1][0] if setting.diverged else curve.points[1].max())
        if setting.is_ranked and place < MOST_CURVES:
            label = f"{place + 1}. {short(brief_label(setting), 44)}"
            curves.draw(axes, curve, color=COLOURS[place], label=label, marker="")
        else:
            colour = DIVERGED_CURVE if setting.diverged else OTHER_CURVE
            curves.draw(axes, curve, color=colour, linewidth=0.8, marker="", zorder=1)
    handles, labels = (items[::-1] for items in axes.get_legend_handles_labels())
    others = {}
    if len(ranking.ranked) > MOST_CURVES:
        others["other settings"] = OTHER_CURVE
    if any(setting.diverged for setting in ranking.settings):
        others["diverged"] = DIVERGED_CURVE
    handles += [axes.plot([], [], color=colour)[0] for colour in others.values()]
    lowest, highest = axes.yaxis.get_data_interval()
    curves.log_scale_if_wide(axes)
    if ceilings and lowest > 0 and highest > (ceiling := 30 * float(np.median(ceilings))):
        axes.set_ylim(lowest / 1.5, ceiling)  # an explosion would flatten all the rest
    figure.legend(handles, [*labels, *others], loc="outside right upper", fontsize=8)
    return figure
