"""A figure for a paper's column, as PDF, SVG or PNG, with its numbers in a CSV file."""

import csv
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from truestep.analysis.ranking import RATE
from truestep.analysis.study import Study
from truestep.errors import UsageError
from truestep.reports.formats import csv_text
from truestep.reports.page import drawing, key_to_labels, short
from truestep.reports.study_figures import PROGRESS, Plot, draw
from truestep.storage import files

COLUMN = 3.25, 2.5  # inches
STYLE: dict[Any, Any] = {
    "font.size": 8,
    "legend.fontsize": 7,
    "lines.linewidth": 1.1,
    "savefig.dpi": 300,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "svg.hashsalt": "truestep",  # so that the same numbers give the same file
}
WITHOUT_DATE = {".pdf": {"CreationDate": None}, ".svg": {"Date": None}, ".png": {}}
LEGEND_WIDTH = 46  # characters


def numbers_file(figure: Path) -> Path:
    """Return where a figure's numbers go. Raise if that would replace another kind of file."""
    path = figure.with_suffix(".csv")
    if path.exists():
        with path.open(encoding="utf-8", errors="replace") as file:
            header = next(csv.reader([file.readline(1000)]), [])
        if header[:1] + header[-2:] != ["line", "setting", "metric"]:
            raise UsageError(f"The figure's numbers would replace {path}. Choose another --out.")
    return path


def write_figure(study: Study, plot: Plot, path: Path) -> str:
    """Write the figure and its numbers. Return the key to any labels that its font lacks."""
    numbers = numbers_file(path)
    with drawing(None), matplotlib.rc_context(STYLE):
        figure = Figure(COLUMN)
        across = {**study.names.keys, **PROGRESS, RATE: "learning rate"}[plot.across]
        axes = figure.add_subplot(xlabel=short(across, 40), ylabel=short(plot.metric, 30))
        draw(axes, plot, LEGEND_WIDTH)
        if (labels := axes.get_legend_handles_labels()[1]) != [plot.metric]:
            columns = max(1, (LEGEND_WIDTH + 6) // (max(map(len, labels), default=0) + 5))
            figure.set_figheight(COLUMN[1] + 0.14 * (len(labels) // columns))
            figure.legend(loc="outside lower center", ncols=columns, columnspacing=1)
        with files.atomic_write(path) as file:
            suffix = path.suffix.lower()
            figure.savefig(file, format=suffix[1:], metadata=WITHOUT_DATE[suffix])
        files.write_text(numbers, csv_text(plot.rows()))
        return key_to_labels()
