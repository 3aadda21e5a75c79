"""Figures and tables of what the model predicts."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from truestep.errors import listed
from truestep.reports.curves import new_axes
from truestep.reports.page import COLOURS, FULL_WIDTH, TALL, short
from truestep.utils.console import number

MOST_NAMED_CLASSES = 30
Entry = Mapping[str, Any]  # one class's counts and curve
FEW = 30  # with this many examples, a recall near a half is known to within about 0.17
Z = 1.96  # for a 95% interval


def confusion_figure(counts: Sequence[Sequence[int]], labels: Sequence[str], split: str) -> Figure:
    matrix = np.array(counts)
    size = len(matrix)
    is_small = size <= 6
    figure, axes = new_axes(f"Confusion matrix ({split})", "actual", "predicted")
    if not is_small:
        figure.set_size_inches((9, 8) if size > 12 else TALL)
    shares = matrix / np.maximum(1, matrix.sum(1, keepdims=True))
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    figure.colorbar(image, label="share of the actual class")
    axes.grid(False)
    if size <= MOST_NAMED_CLASSES:
        names = [short(_class_name(i, labels)) for i in range(size)]
        slant: dict[str, Any] = {"rotation": 40, "ha": "right"} if sum(map(len, names)) > 30 else {}
        axes.set_xticks(range(size), names, **slant)
        axes.set_yticks(range(size), names)
        style: dict[str, Any] = {"ha": "center", "va": "center", "size": 10 if is_small else 7}
        for row, column in np.argwhere(np.ones_like(matrix) if is_small else matrix):
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(column, row, str(matrix[row, column]), color=colour, **style)
    return figure


def scatter_figure(details: Mapping[str, Any], target: str, split: str) -> Figure:
    name = short(target, 30)
    title = f"Predicted against actual ({split})"
    figure, axes = new_axes(title, f"predicted {name}", f"actual {name}")
    actual, predicted = (np.array(details[key], dtype=float) for key in ("actual", "predicted"))
    axes.scatter(actual, predicted, s=12, alpha=0.6, linewidths=0, label="an example")
    ends = [np.nanmin(actual), np.nanmax(actual)]
    axes.plot(ends, ends, "--", color="#555555", linewidth=1, label="a perfect prediction")
    axes.legend()
    return figure


def regions_figure(
    plane: Mapping[str, Any], moments: Mapping[str, Mapping[str, Any]], labels: Sequence[str]
) -> Figure:
    """Draw the likeliest class at each moment, fading to white as it nears an even guess."""
    columns = min(3, len(moments))
    rows = math.ceil(len(moments) / columns)
    figure = Figure((FULL_WIDTH, 3.3 * rows + 0.5))
    panels = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).ravel()
    palette = np.array([to_rgb(colour) for colour in COLOURS])
    (left, bottom), (right, top) = plane["corners"]
    points, even = np.array(plane["points"]), 1 / max(2, len(labels))
    x_label, y_label = (short(name, 30) for name in plane["axes"][:2])
    for axes, (title, regions) in zip(panels, moments.items(), strict=False):
        confidence = np.clip((np.array(regions["percent"]) / 100 - even) / (1 - even), 0, 1)
        colours = palette[np.array(regions["winner"]) % len(palette)]
        image = 1 - 0.6 * confidence[..., None] * (1 - colours)
        extent = (left, right, bottom, top)
        axes.imshow(image, origin="lower", extent=extent, aspect="auto", interpolation="bilinear")
        dots = palette[np.array(plane["labels"]) % len(palette)]
        axes.scatter(*points.T, c=dots, s=9, edgecolors="white", linewidths=0.3)
        axes.set(title=title, xlabel=x_label, ylabel=y_label)
        axes.grid(False)
        axes.label_outer()
    for unused in panels[len(moments) :]:
        unused.set_visible(False)
    names = [short(label) for label in labels[: len(COLOURS)]]
    used = COLOURS[: len(names)]
    handles = [Line2D([], [], color=colour, marker="o", linestyle="") for colour in used]
    figure.legend(handles, names, loc="outside lower center", ncols=min(5, len(names)))
    return figure


def _class_name(index: int, labels: Sequence[str]) -> str:
    return labels[index] if index < len(labels) else str(index)


def _wilson_interval(right: int, count: int) -> tuple[float, float]:
    middle = (right + Z**2 / 2) / (count + Z**2)
    half = Z * math.sqrt(right * (count - right) / count + Z**2 / 4) / (count + Z**2)
    return max(0.0, middle - half), min(1.0, middle + half)


def class_rows(entries: Sequence[Entry], labels: Sequence[str]) -> list[list[str]]:
    """Return a header and a row of scores for each class."""
    header = ["class", "examples", "precision", "recall", "its 95% interval", "F1"]
    rows = [[*header, "average precision", ""]]
    for entry in entries:
        actual, guessed, right = entry["actual"], entry["guessed"], entry["right"]
        shares = [(right, guessed), (right, actual), (2 * right, actual + guessed)]
        precision, recall, f1 = (number(part / whole if whole else None) for part, whole in shares)
        interval = "{:.2f} to {:.2f}".format(*_wilson_interval(right, actual)) if actual else "–"
        scores = [precision, recall, interval, f1, number(entry.get("average_precision"))]
        note = "too few examples" if actual < FEW else ""
        rows.append([_class_name(entry["class"], labels), f"{actual:,}", *scores, note])
    return rows


def class_remarks(final: Mapping[str, Any], labels: Sequence[str], split: str) -> Iterator[str]:
    """Yield what a reader of the table of classes must know."""
    entries = final["classes"]
    few = [
        f"{_class_name(e['class'], labels)} ({e['actual']})" for e in entries if e["actual"] < FEW
    ]
    if few:
        yield (
            f"With fewer than {FEW} {split} examples, a class has too few for its scores to mean "
            f"much: {listed(few)}."
        )
    if final["class_count"] > len(entries):
        yield f"These are the {len(entries)} classes with the most mistakes."


def precision_recall_figure(entries: Sequence[Entry], labels: Sequence[str], split: str) -> Figure:
    """Draw the rarest classes' curves: there precision tells what accuracy hides."""
    figure, axes = new_axes(f"Precision against recall ({split})", "precision", "recall", TALL)
    rarest = sorted(entries, key=lambda entry: entry["actual"])[: len(COLOURS)]
    for entry in sorted(rarest, key=lambda entry: entry["class"]):
        label = f"{short(_class_name(entry['class'], labels))} ({entry['average_precision']:.2f})"
        recall, precision = [0, *entry["recall"]], [entry["precision"][0], *entry["precision"]]
        axes.step(recall, precision, where="pre", label=label, linewidth=1.3)
    axes.set(xlim=(0, 1.02), ylim=(0, 1.03))
    figure.legend(handles=axes.lines, loc="outside lower center", ncols=3, fontsize=8)
    return figure
