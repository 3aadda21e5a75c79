"""Pictures of the instruments: layer statistics, the profile and the range test."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from truestep.reports.curves import log_scale_if_wide, new_axes, plain_log_scale
from truestep.reports.page import COLOURS, FULL_WIDTH, drawing, short

PANELS = {
    "mean": "Activation mean",
    "spread": "Activation spread",
    "dead_share": "Share of dead units",
    "output_gradient_norm": "Gradient norm at the output",
    "gradient_norm": "Gradient norm of the weights",
    "update_ratio": "Update-to-weight ratio",
}
MOST_LAYERS = 24


def layers_figure(samples: Mapping[int, Mapping[str, Mapping[str, float | None]]]) -> Figure:
    names = list(dict.fromkeys(name for layers in samples.values() for name in layers))
    shown = np.unique(np.linspace(0, len(names) - 1, MOST_LAYERS).round().astype(int))
    names = [names[index] for index in shown]
    figure = Figure((FULL_WIDTH, 7.5))
    panels = figure.subplots(3, 2, sharex=True).ravel()
    colours = colormaps["turbo"](np.linspace(0.05, 0.95, len(names)))
    style = {"linewidth": 1.2, "marker": ".", "markersize": 2}
    for axes, (key, title) in zip(panels, PANELS.items(), strict=True):
        for name, colour in zip(names, colours, strict=True):
            values = np.array([layers.get(name, {}).get(key) for layers in samples.values()], float)
            if key.endswith(("norm", "ratio")):
                values[values <= 0] = np.nan
            axes.plot(list(samples), values, color=colour, label=short(name, 32), **style)
        axes.set(title=title, xlabel="update" if axes.get_subplotspec().is_last_row() else "")
        log_scale_if_wide(axes)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper", fontsize=8)
    return figure


def profile_figure(shares: Mapping[str, float]) -> Figure:
    figure, axes = new_axes("Where an update's time goes", "", "share of the time (%)")
    bars = axes.barh(list(shares), [100 * share for share in shares.values()], color=COLOURS[0])
    axes.bar_label(bars, fmt="{:.0f}%", padding=3)
    axes.invert_yaxis()
    return figure


def draw_range_test(folder: Path, rates: Any, losses: Any, suggestion: float | None) -> Path:
    with drawing(folder) as gallery:
        title = "Learning-rate range test"
        figure, axes = new_axes(title, "training loss, smoothed", "learning rate")
        axes.plot(rates, losses, label="loss")
        if suggestion is not None:
            label = f"suggested: {suggestion:g}"
            axes.axvline(suggestion, color=COLOURS[4], linestyle="--", label=label)
        plain_log_scale(axes, "x")
        span = max(losses[0] - min(losses), 0.05 * abs(losses[0]))
        axes.set_ylim(min(losses) - 0.1 * span, losses[0] + 0.6 * span)
        axes.legend()
        gallery.add("lr_find", figure, "")
    return folder / "lr_find.png"
