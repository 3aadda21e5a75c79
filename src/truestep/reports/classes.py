"""Scores for each class: a table, what to make of few examples, and precision against recall."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from truestep.errors import listed
from truestep.reports.curves import new_axes
from truestep.reports.page import COLOURS, HALF_WIDTH, short
from truestep.utils.formatting import number

Entry = Mapping[str, Any]
FEW = 30  # examples, with which a recall near a half is known to within about 0.17
Z = 1.96


def _name(entry: Entry, labels: Sequence[str]) -> str:
    return labels[entry["class"]] if entry["class"] < len(labels) else str(entry["class"])


def wilson_interval(right: int, count: int) -> tuple[float, float]:
    """Of a share, at 95%."""
    middle = (right + Z**2 / 2) / (count + Z**2)
    half = Z * math.sqrt(right * (count - right) / count + Z**2 / 4) / (count + Z**2)
    return max(0.0, middle - half), min(1.0, middle + half)


def class_rows(entries: Sequence[Entry], labels: Sequence[str]) -> list[list[str]]:
    """With a header."""
    header = ["class", "examples", "precision", "recall", "its 95% interval", "F1"]
    rows = [[*header, "average precision", ""]]
    for entry in entries:
        actual, guessed, right = entry["actual"], entry["guessed"], entry["right"]
        shares = [(right, guessed), (right, actual), (2 * right, actual + guessed)]
        precision, recall, f1 = (number(part / whole if whole else None) for part, whole in shares)
        interval = "{:.2f} to {:.2f}".format(*wilson_interval(right, actual)) if actual else "–"
        scores = [precision, recall, interval, f1, number(entry.get("average_precision"))]
        note = "too few examples" if actual < FEW else ""
        rows.append([_name(entry, labels), f"{actual:,}", *scores, note])
    return rows


def remarks(final: Mapping[str, Any], labels: Sequence[str], split: str) -> list[str]:
    entries, sentences = final["classes"], []
    if few := [f"{_name(one, labels)} ({one['actual']})" for one in entries if one["actual"] < FEW]:
        sentences.append(
            f"With fewer than {FEW} {split} examples, a class has too few for its scores to mean "
            f"much: {listed(few)}."
        )
    if final["class_count"] > len(entries):
        sentences.append(f"These are the {len(entries)} classes with the most mistakes.")
    return sentences


def precision_recall_figure(entries: Sequence[Entry], labels: Sequence[str], split: str) -> Figure:
    """Of many classes, the rarest: there precision tells what accuracy hides."""
    figure, axes = new_axes(f"Precision against recall ({split})", "precision", "recall")
    figure.set_size_inches(HALF_WIDTH, 4.6)
    rarest = sorted(entries, key=lambda entry: entry["actual"])[: len(COLOURS)]
    for entry in sorted(rarest, key=lambda entry: entry["class"]):
        label = f"{short(_name(entry, labels))} ({entry['average_precision']:.2f})"
        recall, precision = [0, *entry["recall"]], [entry["precision"][0], *entry["precision"]]
        axes.step(recall, precision, where="pre", label=label, linewidth=1.3)
    axes.set(xlim=(0, 1.02), ylim=(0, 1.03))
    figure.legend(handles=axes.lines, loc="outside lower center", ncols=3, fontsize=8)
    return figure
