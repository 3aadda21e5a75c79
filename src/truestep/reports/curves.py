"""Figures of values over the updates, and the axes that all figures use."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from truestep.reports.page import COLOURS, FULL_WIDTH, SMALL, drawing, short

MOST_POINTS = 500
LAYER_PANELS = {
    "mean": "Activation mean",
    "spread": "Activation spread",
    "dead_share": "Share of dead units",
    "output_gradient_norm": "Gradient norm at the output",
    "gradient_norm": "Gradient norm of the weights",
    "update_ratio": "Update-to-weight ratio",
}
MOST_LAYERS = 24


@dataclass
class Curve:
    """At most MOST_POINTS means of neighbouring values, however long the run was."""

    _bins: list[list[float]] = field(default_factory=list)  # sums of steps and values, and a count
    _per_bin: int = 1

    def add(self, step: float, value: float) -> None:
        if not self._bins or self._bins[-1][2] >= self._per_bin:
            if len(self._bins) == MOST_POINTS:
                self._bins = np.reshape(self._bins, (-1, 2, 3)).sum(1).tolist()
                self._per_bin *= 2
            self._bins.append([0.0, 0.0, 0])
        self._bins[-1] = [a + b for a, b in zip(self._bins[-1], (step, value, 1), strict=True)]

    @property
    def points(self) -> tuple[np.ndarray, np.ndarray]:
        steps, values, counts = np.transpose(self._bins)
        return steps / counts, values / counts


Curves = dict[str, Curve]  # by their key in metrics.jsonl


def read_curves(records: Iterable[Mapping[str, Any]]) -> Curves:
    curves: Curves = {}
    for record in records:
        for key, value in record.items():
            if isinstance(value, int | float) and key not in ("step", "epoch"):
                curves.setdefault(key, Curve()).add(record["step"], value)
    return curves


def new_axes(
    title: str, y_label: str, x_label: str = "update", size: tuple[float, float] = SMALL
) -> tuple[Figure, Axes]:
    figure = Figure(size)
    title, x_label, y_label = short(title, 60), short(x_label, 60), short(y_label, 40)
    axes = figure.add_subplot(title=title, xlabel=x_label, ylabel=y_label)
    if x_label == "update":
        axes.xaxis.set_major_locator(ticker.MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    return figure, axes


def plain_log_scale(axes: Axes, axis: str = "y") -> None:
    """Make an axis logarithmic, with plain numbers: powers of ten need math text, which is off."""
    axes.set(**{f"{axis}scale": "log"})
    line = axes.xaxis if axis == "x" else axes.yaxis
    low, high = line.get_data_interval()
    if 0 < low < high < 100 * low:
        line.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    line.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    line.set_minor_formatter(ticker.NullFormatter())


def log_scale_if_wide(axes: Axes) -> None:
    low, high = axes.yaxis.get_data_interval()
    if low > 0 and high > 20 * low:
        plain_log_scale(axes)


def draw(axes: Axes, curve: Curve, **style: Any) -> None:
    steps, values = curve.points
    style.setdefault("marker", "o" if len(steps) <= 40 else "")
    axes.plot(steps, values, markersize=3, **style)


class Marks(NamedTuple):
    """The steps of a run that its curves point out."""

    best: int | None
    fork: int | None
    spikes: list[int]


def _add_legend(axes: Axes, marks: Marks) -> None:
    """Add the marks, and then the legend."""
    if marks.best is not None:
        label = f"best checkpoint (step {marks.best:,})"
        axes.axvline(marks.best, color="#777777", linestyle=":", label=label)
    if marks.fork:
        label = f"the parent's updates (until {marks.fork:,})"
        axes.axvspan(0, marks.fork, color="#000000", alpha=0.06, linewidth=0, label=label)
    if marks.spikes:
        style: dict[str, Any] = {"color": COLOURS[4], "transform": axes.get_xaxis_transform()}
        axes.plot(marks.spikes, [0.98] * len(marks.spikes), "v", label="spike", **style)
    axes.legend()


def loss_figure(curves: Curves, marks: Marks, name: str = "loss") -> Figure:
    figure, axes = new_axes("Loss" if name == "loss" else f"Loss: {short(name, 40)}", short(name))
    splits = [key.partition("/")[0] for key in curves if key.partition("/")[2] == name]
    for split in sorted(splits, key=lambda split: split != "train")[: len(COLOURS)]:
        label = {"train": "training", "val": "validation"}.get(split, split)
        draw(axes, curves[f"{split}/{name}"], label=short(label, 30))
    _add_legend(axes, marks)
    log_scale_if_wide(axes)
    return figure


def metrics_figure(curves: Curves, keys: list[str], marks: Marks) -> Figure:
    names = [key.partition("/")[2] for key in keys]
    figure, axes = new_axes("Validation metrics", ", ".join(names))
    for key, style in zip(keys, ("-", "--", "-."), strict=False):  # they may lie on each other
        draw(axes, curves[key], label=short(key, 40), linestyle=style)
    _add_legend(axes, Marks(marks.best, None, []))  # more would cover its three curves
    return figure


def rate_figure(curves: Curves) -> Figure:
    figure, axes = new_axes("Learning rate", "learning rate")
    draw(axes, curves["lr"])
    axes.set_ylim(bottom=0)
    return figure


def gradient_figure(curves: Curves, limits: list[tuple[int, Any]]) -> Figure:
    """Draw the norm, and each clip limit of `limits` from the step at which it began."""
    figure, axes = new_axes("Gradient norm before clipping", "global L2 norm")
    draw(axes, curves["grad_norm"], label="norm")
    ends = [step for step, _ in limits[1:]] + [curves["grad_norm"].points[0][-1]]
    for (start, limit), end in zip(limits, ends, strict=True):
        if isinstance(limit, int | float):
            label = f"clip limit {limit:g}"
            axes.plot([start, end], [limit, limit], "--", color=COLOURS[4], label=label)
    if "clip_norm" in curves:
        style = {"color": COLOURS[4], "linestyle": "--", "marker": ""}
        draw(axes, curves["clip_norm"], label="clip limit (auto)", **style)
    log_scale_if_wide(axes)
    axes.legend()
    return figure


def layers_figure(samples: Mapping[int, Mapping[str, Mapping[str, float | None]]]) -> Figure:
    names = list(dict.fromkeys(name for layers in samples.values() for name in layers))
    shown = np.unique(np.linspace(0, len(names) - 1, MOST_LAYERS).round().astype(int))
    names = [names[index] for index in shown]
    figure = Figure((FULL_WIDTH, 7.5))
    panels = figure.subplots(3, 2, sharex=True).ravel()
    colours = colormaps["turbo"](np.linspace(0.05, 0.95, len(names)))
    style = {"linewidth": 1.2, "marker": ".", "markersize": 2}
    for axes, (key, title) in zip(panels, LAYER_PANELS.items(), strict=True):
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
    """Save the figure of `truestep lr-find`, and return its path."""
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


def draw_coordinates(folder: Path, key: str, layers: Sequence[Mapping[str, Any]]) -> Path:
    """Save the figure of `truestep coord-check`, and return its path."""
    wrong = [layer for layer in layers if layer["fault"]]
    colours = colormaps["viridis"](np.linspace(0, 0.9, len(layers)))
    with drawing(folder) as gallery:
        figure = Figure((FULL_WIDTH, 4.2))
        titles = {"outputs": "Each layer's output", "changes": "Its change in the first updates"}
        for axes, (sizes, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
            for layer, colour in zip(layers, colours, strict=True):
                is_named = len(layers) <= MOST_LAYERS or layer in (
                    layers[0],
                    layers[-1],
                    *wrong[:1],
                )
                style = {"color": colour, "linestyle": "--" if layer["fault"] else "-"}
                label = short(layer["name"], 44) if is_named else None
                values = [size or np.nan for size in layer[sizes]]
                axes.plot(layer["widths"], values, marker=".", label=label, **style)
            axes.set(title=title, xlabel=short(key, 40), ylabel="root mean square")
            plain_log_scale(axes, "x")
            axes.set_xticks(layers[0]["widths"])
            plain_log_scale(axes)
        about = "dashed: wrongly scaled" if wrong else None
        figure.legend(
            *axes.get_legend_handles_labels(), loc="outside right upper", fontsize=7, title=about
        )
        gallery.add("coord_check", figure, "")
    return folder / "coord_check.png"
