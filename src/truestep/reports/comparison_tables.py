"""A comparison as text: for a terminal, Markdown, LaTeX, CSV or JSON."""

import csv
import io
import math
import re
from collections.abc import Callable
from typing import Any

from truestep.analysis.comparison import Comparison, Variant
from truestep.storage.files import strict_json
from truestep.utils.console import as_cell, table_text

LEGEND = "Means over the runs, ± half of a 95% interval."
LAST_LATIN = 0x17F
LATEX_NAMES = {"\\": "textbackslash", "~": "textasciitilde", "^": "textasciicircum"}
LATEX_NAMES |= {"<": "textless", ">": "textgreater", "|": "textbar"}


def rows_of(comparison: Comparison) -> list[list[str]]:
    """With a header."""
    rows = [["setting", "runs", *comparison.columns]]
    decimals = [_decimals(comparison, metric) for metric in comparison.columns]
    for setting in comparison.settings:
        count = setting.describe_runs(comparison.criterion)
        estimates = map(setting.estimate, comparison.columns)
        rows.append([setting.name, count, *map(_spelled, estimates, decimals)])
    return rows


def _decimals(comparison: Comparison, metric: str) -> int:
    """The same down a column: four digits of its smallest mean."""
    means = [setting.estimate(metric)["mean"] for setting in comparison.settings]
    smallest = min((abs(mean) for mean in means if mean), default=1.0)
    return min(10, max(0, 3 - math.floor(math.log10(smallest))))


def _spelled(estimate: dict[str, Any], decimals: int) -> str:
    if estimate["mean"] is None:
        return "–"
    if estimate["high"] is None:
        return f"{estimate['mean']:.{decimals}f}"
    return f"{estimate['mean']:.{decimals}f} ± {estimate['high'] - estimate['mean']:.{decimals}f}"


def _for_terminal(comparison: Comparison) -> str:
    header, *rows = rows_of(comparison)
    notes = [f"- {note}" for note in [*comparison.notes, LEGEND]]
    return "\n".join([table_text(header, rows, len(rows)), "", *notes])


def _marked_rows(
    comparison: Comparison, escaped: Callable[[str], str], bold: str
) -> list[list[str]]:
    rows = [[escaped(" ".join(cell.split())) for cell in row] for row in rows_of(comparison)]
    for setting, row in zip(comparison.settings, rows[1:], strict=True):
        if setting is comparison.winner:
            row[0] = bold.replace("TEXT", row[0])
    return rows


def _markdown_text(text: str) -> str:
    escaped = re.sub(r"([\\`*_\[\]|~$])", r"\\\1", text)
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _as_markdown(comparison: Comparison) -> str:
    header, *rows = _marked_rows(comparison, _markdown_text, "**TEXT**")
    rule = ["---"] + ["---:"] * (len(header) - 1)
    lines = [f"| {' | '.join(row)} |" for row in [header, rule, *rows]]
    notes = [_markdown_text(" ".join(note.split())) for note in [*comparison.notes, LEGEND]]
    return "\n".join([*lines, "", *(f"- {note}" for note in notes)])


def _latex_text(text: str) -> str:
    def spelled(found: re.Match[str]) -> str:
        character = found[0]
        if character in LATEX_NAMES:
            return f"\\{LATEX_NAMES[character]}{{}}"
        if character in "&%$#_{}":
            return f"\\{character}"
        return {"±": r"$\pm$", "–": "--"}.get(character, f"{character}{{}}")

    # An empty group keeps -- and `` from becoming one sign.
    escaped = re.sub(r"[\\~^<>|&%$#_{}±–]|-(?=-)|[`'!?,](?=[`',])", spelled, text)
    return f"${escaped[0]}${escaped[1:]}" if re.match(r"-\d", escaped) else escaped


def _as_latex(comparison: Comparison) -> str:
    """It needs no package."""
    header, *rows = _marked_rows(comparison, _latex_text, r"\textbf{TEXT}")
    # In braces, since a row that begins with [ or * would belong to the line break before it.
    head, *body = (" & ".join([f"{{{row[0]}}}", *row[1:]]) + r" \\" for row in [header, *rows])
    opening = rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}"
    table = [opening, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"]
    notes = [_latex_text(" ".join(note.split())) for note in comparison.notes]
    if any(ord(character) > LAST_LATIN for character in "".join(table)):
        notes.append("A name here is beyond pdfLaTeX. Use LuaLaTeX or XeLaTeX, with a font for it.")
    return "\n".join([*(f"% {note}" for note in [*notes, _latex_text(LEGEND)]), *table])


def _entry(comparison: Comparison, setting: Variant) -> dict[str, Any]:
    return {"name": setting.name, **setting.estimate(comparison.metric)}


def _as_csv(comparison: Comparison) -> str:
    others = [metric for metric in comparison.columns if metric != comparison.metric]
    rows = []
    for setting in comparison.settings:
        row = _entry(comparison, setting) | {"metric": comparison.metric}
        for metric in others:
            row |= {f"{metric} {key}": value for key, value in setting.estimate(metric).items()}
        rows.append(row | {"diverged": setting.diverged, "winner": setting is comparison.winner})
    lines = [list(rows[0]), *(row.values() for row in rows)]
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(map(as_cell, r) for r in lines)
    return text.getvalue().rstrip("\n")


def _as_json(comparison: Comparison) -> str:
    settings = [
        _entry(comparison, setting)
        | {"diverged": setting.diverged, "values": setting.values}
        | ({"folds": setting.folds.count(setting.runs)} if setting.folds else {})
        | {"metrics": {metric: setting.estimate(metric) for metric in comparison.columns}}
        | {"runs": [run.name for run in setting.runs]}
        for setting in comparison.settings
    ]
    about = {"metric": comparison.metric, "chosen_by": comparison.criterion}
    winner = comparison.winner.name if comparison.winner else None
    return strict_json(
        about | {"settings": settings, "winner": winner, "notes": comparison.notes}, 2
    )


WRITERS = {
    "table": _for_terminal,
    "markdown": _as_markdown,
    "latex": _as_latex,
    "csv": _as_csv,
    "json": _as_json,
}
