"""Pictures of what the model predicts."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from truestep.reports.curves import new_axes
from truestep.reports.page import COLOURS, HALF_WIDTH, short

MOST_NAMED_CLASSES = 30


def confusion_figure(counts: Sequence[Sequence[int]], labels: Sequence[str], split: str) -> Figure:
    matrix = np.array(counts)
    size = len(matrix)
    figure = Figure(HALF_WIDTH if size <= 6 else (HALF_WIDTH[0], 4.6) if size <= 12 else (9, 8))
    axes = figure.add_subplot(
        title=f"Confusion matrix ({split})", xlabel="predicted", ylabel="actual"
    )
    shares = matrix / np.maximum(1, matrix.sum(1, keepdims=True))
    figure.colorbar(
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), label="share of the actual class"
    )
    axes.grid(False)
    if size <= MOST_NAMED_CLASSES:
        names = [short(labels[i] if i < len(labels) else i) for i in range(size)]
        slant: dict[str, Any] = {"rotation": 40, "ha": "right"} if sum(map(len, names)) > 30 else {}
        axes.set_xticks(range(size), names, **slant)
        axes.set_yticks(range(size), names)
        for row, column in np.argwhere(matrix if size > 6 else np.ones_like(matrix)):
            colour = "white" if shares[row, column] > 0.55 else "black"
            style: dict[str, Any] = {"ha": "center", "va": "center", "size": 10 if size <= 6 else 7}
            axes.text(column, row, str(matrix[row, column]), color=colour, **style)
    return figure


def scatter_figure(details: Mapping[str, Any], target: str, split: str) -> Figure:
    name = short(target, 30)
    figure, axes = new_axes(
        f"Predicted against actual ({split})", f"predicted {name}", f"actual {name}"
    )
    actual, predicted = (np.array(details[key], dtype=float) for key in ("actual", "predicted"))
    axes.scatter(actual, predicted, s=12, alpha=0.6, linewidths=0, label="an example")
    ends = [np.nanmin(actual), np.nanmax(actual)]
    axes.plot(ends, ends, "--", color="#555555", linewidth=1, label="a perfect prediction")
    axes.legend()
    return figure


def regions_figure(
    plane: Mapping[str, Any], moments: Mapping[str, Mapping[str, Any]], labels: Sequence[str]
) -> Figure:
    """A panel for each moment. The colour is the likeliest class, and fades to white as the
    softmax nears an even guess."""
    columns = min(3, len(moments))
    rows = math.ceil(len(moments) / columns)
    figure = Figure((10.8, 3.3 * rows + 0.5))
    panels = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).ravel()
    palette = np.array([to_rgb(colour) for colour in COLOURS])
    (left, bottom), (right, top) = plane["corners"]
    points, even = np.array(plane["points"]), 1 / max(2, len(labels))
    for axes, (title, regions) in zip(panels, moments.items(), strict=False):
        sureness = np.clip((np.array(regions["percent"]) / 100 - even) / (1 - even), 0, 1)
        colours = palette[np.array(regions["winner"]) % len(palette)]
        image = 1 - 0.6 * sureness[..., None] * (1 - colours)
        extent = (left, right, bottom, top)
        axes.imshow(image, origin="lower", extent=extent, aspect="auto", interpolation="bilinear")
        dots = palette[np.array(plane["labels"]) % len(palette)]
        axes.scatter(*points.T, c=dots, s=9, edgecolors="white", linewidths=0.3)
        axes.set(
            title=title, xlabel=short(plane["axes"][0], 30), ylabel=short(plane["axes"][1], 30)
        )
        axes.grid(False)
        axes.label_outer()
    for unused in panels[len(moments) :]:
        unused.set_visible(False)
    names = [short(label) for label in labels[: len(COLOURS)]]
    keys = [
        Line2D([], [], color=colour, marker="o", linestyle="") for colour in COLOURS[: len(names)]
    ]
    figure.legend(keys, names, loc="outside lower center", ncols=min(5, len(names)))
    return figure
