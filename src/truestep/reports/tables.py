"""The tables of sweeps and comparisons: for a terminal, or as Markdown, LaTeX, CSV or JSON."""

import csv
import html
import io
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from truestep.analysis.comparison import Comparison
from truestep.analysis.ranking import Ranking
from truestep.analysis.settings import Setting
from truestep.analysis.significance import estimate
from truestep.storage.files import strict_json
from truestep.storage.runs import is_number
from truestep.utils.console import as_cell, counted, number, table_text
from truestep.utils.keys import show

LEGEND = "Means over the runs, ± half of a 95% interval."
LAST_LATIN = 0x17F
LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$", "–": "--"}
LATEX |= {character: f"\\{character}" for character in "&%$#_{}"}


def ranking_rows(ranking: Ranking, test_keys: Sequence[str] = ()) -> list[list[str]]:
    """Return a header and a row for each setting, with the means of these test metrics."""
    folds = ["folds"] if ranking.folds else []
    rows = [["rank", *ranking.keys, ranking.monitor, "spread", "seeds", *folds, *test_keys, "note"]]
    for place, setting in enumerate(ranking.settings, start=1):
        rank = str(place) if place <= len(ranking.ranked) else "–"
        scores = [number(setting.mean), number(setting.spread), str(len(setting.results))]
        scores += [str(setting.fold_count)] if folds else []
        scores += [number(estimate(setting.scores(key))["mean"]) for key in test_keys]
        rows.append([rank, *map(show, setting.values.values()), *scores, _status_note(setting)])
    return rows


def _status_note(setting: Setting) -> str:
    if setting.stopped and len(setting.trials) == 1:
        return f"stopped at step {setting.stopped[0].summary['step']:,}"
    others = Counter(trial.status for trial in setting.trials if trial.status != "finished")
    if not others and not setting.is_ranked and setting.scored:
        return "got no more seeds" if setting.results else "lacks folds"
    return ", ".join(f"{count} {status}" for status, count in others.items())


def trials_csv(ranking: Ranking) -> str:
    """Return the content of sweep.csv, which has a row for each trial."""
    keys, test_keys = ranking.columns, ranking.test_keys
    metrics = dict.fromkeys(key for trial in ranking.trials for key in trial.best if key != "step")
    rows: list[list[Any]] = [["run", *keys, "status", "reason", *metrics, "best_step", *test_keys]]
    for trial in ranking.trials:
        values = [value if is_number(value) else show(value) for value in map(trial.value, keys)]
        scores = [*map(trial.best.get, [*metrics, "step"]), *map(trial.test.get, test_keys)]
        rows.append([trial.name, *values, trial.status, trial.summary.get("reason"), *scores])
    return _csv_text(rows, "\r\n")


def _csv_text(rows: Iterable[Iterable[Any]], line_end: str) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator=line_end).writerows(map(as_cell, row) for row in rows)
    return text.getvalue()


def comparison_rows(comparison: Comparison) -> list[list[str]]:
    """Return a header and a row for each setting."""
    columns = [_estimates_column(comparison.settings, metric) for metric in comparison.columns]
    rows = [["setting", "runs", *comparison.columns]]
    for setting, *cells in zip(comparison.settings, *columns, strict=True):
        count = str(len(setting.finished))
        if setting.fold_count:
            count = f"{len(setting.results)} ({counted(setting.fold_count, 'fold')})"
        diverged = f" and {setting.diverged} diverged" if setting.diverged else ""
        rows.append([setting.name, count + diverged, *cells])
    return rows


def _estimates_column(settings: list[Setting], metric: str) -> list[str]:
    """Format each mean and interval, with the decimals that give the smallest mean four digits."""
    estimates = [estimate(setting.scores(metric)) for setting in settings]
    smallest = min((abs(one["mean"]) for one in estimates if one["mean"]), default=1.0)
    decimals = min(10, max(0, 3 - math.floor(math.log10(smallest))))
    cells = []
    for one in estimates:
        half = "" if one["high"] is None else f" ± {one['high'] - one['mean']:.{decimals}f}"
        cells.append("–" if one["mean"] is None else f"{one['mean']:.{decimals}f}{half}")
    return cells


def _as_table(comparison: Comparison) -> str:
    header, *rows = comparison_rows(comparison)
    notes = [f"- {note}" for note in [*comparison.notes, LEGEND]]
    return "\n".join([table_text(header, rows, len(rows)), "", *notes])


def _marked_rows(
    comparison: Comparison, escaped: Callable[[str], str], bold: str
) -> list[list[str]]:
    """Return the escaped rows, with the winner's name in place of TEXT in `bold`."""
    rows = [
        [escaped(" ".join(cell.split())) for cell in row] for row in comparison_rows(comparison)
    ]
    for setting, row in zip(comparison.settings, rows[1:], strict=True):
        if setting is comparison.winner:
            row[0] = bold.replace("TEXT", row[0])
    return rows


def _escape_markdown(text: str) -> str:
    return html.escape(re.sub(r"([\\`*_\[\]|~$])", r"\\\1", text), quote=False)


def _as_markdown(comparison: Comparison) -> str:
    header, *rows = _marked_rows(comparison, _escape_markdown, "**TEXT**")
    rule = ["---"] + ["---:"] * (len(header) - 1)
    lines = [f"| {' | '.join(row)} |" for row in [header, rule, *rows]]
    notes = [_escape_markdown(" ".join(note.split())) for note in [*comparison.notes, LEGEND]]
    return "\n".join([*lines, "", *(f"- {note}" for note in notes)])


def _escape_latex(text: str) -> str:
    # An empty group keeps -- and `` from becoming one sign.
    special = r"[\\~^<>|&%$#_{}±–]|-(?=-)|[`'!?,](?=[`',])"
    escaped = re.sub(special, lambda found: LATEX.get(found[0], found[0] + "{}"), text)
    return f"${escaped[0]}${escaped[1:]}" if re.match(r"-\d", escaped) else escaped


def _as_latex(comparison: Comparison) -> str:
    """Return a `tabular` that needs no package, with the notes as comments."""
    header, *rows = _marked_rows(comparison, _escape_latex, r"\textbf{TEXT}")
    # In braces, since a row that begins with [ or * would belong to the line break before it.
    head, *body = (" & ".join([f"{{{row[0]}}}", *row[1:]]) + r" \\" for row in [header, *rows])
    opening = rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}"
    table = [opening, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"]
    notes = [_escape_latex(" ".join(note.split())) for note in comparison.notes]
    if any(ord(character) > LAST_LATIN for character in "".join(table)):
        notes.append("A name here is beyond pdfLaTeX. Use LuaLaTeX or XeLaTeX, with a font for it.")
    return "\n".join([*(f"% {note}" for note in [*notes, _escape_latex(LEGEND)]), *table])


def _as_csv(comparison: Comparison) -> str:
    others = [metric for metric in comparison.columns if metric != comparison.metric]
    rows = []
    for setting in comparison.settings:
        row = {"name": setting.name, **estimate(setting.scores(comparison.metric))}
        row["metric"] = comparison.metric
        for metric in others:
            row |= {f"{metric} {key}": v for key, v in estimate(setting.scores(metric)).items()}
        rows.append(row | {"diverged": setting.diverged, "winner": setting is comparison.winner})
    return _csv_text([list(rows[0]), *(row.values() for row in rows)], "\n").rstrip("\n")


def _as_json(comparison: Comparison) -> str:
    settings = [
        {"name": setting.name, **estimate(setting.scores(comparison.metric))}
        | {"diverged": setting.diverged, "values": setting.values}
        | ({"folds": setting.fold_count} if setting.folds else {})
        | {"metrics": {metric: estimate(setting.scores(metric)) for metric in comparison.columns}}
        | {"runs": [run.name for run in setting.finished]}
        for setting in comparison.settings
    ]
    about: dict[str, Any] = {"metric": comparison.metric, "chosen_by": comparison.monitor}
    winner = comparison.winner.name if comparison.winner else None
    about |= {"settings": settings, "winner": winner, "notes": comparison.notes}
    return strict_json(about, indent=2)


WRITERS = {
    "table": _as_table,
    "markdown": _as_markdown,
    "latex": _as_latex,
    "csv": _as_csv,
    "json": _as_json,
}
