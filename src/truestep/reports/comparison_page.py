"""A comparison as one page."""

import os
from pathlib import Path
from urllib.parse import quote

from truestep.analysis.comparison import Comparison, Variant
from truestep.analysis.settings import CODE, shown_key
from truestep.reports import curves
from truestep.reports.comparison_tables import LEGEND, rows_of
from truestep.reports.page import COLOURS, drawing, write_page
from truestep.storage.code.code_copy import CodeCopy, latest_copy
from truestep.storage.provenance import unified_diff
from truestep.storage.runs import Trial
from truestep.utils.keys import show


def write_comparison_page(comparison: Comparison, path: Path) -> None:
    settings = comparison.settings
    with drawing(None) as gallery:
        for metric in dict.fromkeys([comparison.criterion, "val/loss"]):
            if figure := curves.validation_figure({s.name: s.runs for s in settings}, metric):
                first = f"The first {len(COLOURS)} settings. " * (len(settings) > len(COLOURS))
                gallery.add(metric, figure, first + curves.ABOUT_VALIDATION)
    write_page(
        path,
        "comparison.html",
        title="Comparison",
        rows=rows_of(comparison),
        notes=comparison.notes,
        legend=LEGEND,
        pictures=gallery.pictures,
        config=_config_rows(comparison),
        code=_code_differences(settings),
        runs={s.name: {run.name: _link(run, path) for run in s.runs} for s in settings},
    )


def _config_rows(comparison: Comparison) -> list[list[str]]:
    keys = comparison.keys
    rows = [[show(setting.values[key]) for key in keys] for setting in comparison.settings]
    return [list(map(shown_key, keys)), *rows] if keys else []


def _link(run: Trial, page: Path) -> str | None:
    report = run.folder.report_file
    return f"./{quote(os.path.relpath(report, page.parent))}" if report.exists() else None


def _code_differences(settings: list[Variant]) -> dict[str, str]:
    """From the first version of the code to each other one."""
    examples: dict[str, Trial] = {}
    for run in (run for setting in settings for run in setting.runs if CODE in run.config):
        examples.setdefault(run.config[CODE], run)
    copies = [(key, run, latest_copy(run.folder.path)) for key, run in sorted(examples.items())]
    known = [(f"{letter} ({run.name})", copy) for letter, run, copy in copies if copy]
    return {f"From {known[0][0]} to {name}": _diff(known[0][1], copy) for name, copy in known[1:]}


def _diff(first: CodeCopy, second: CodeCopy) -> str:
    diffs = [
        unified_diff(name, first.files[name].content, second.files[name].content)
        for name in first.differing_files(second)
    ]
    if first.own.meanings != second.own.meanings:
        for which, copy in (("first", first), ("second", second)):
            diffs.append(f"Edits to truestep in the {which}:\n{copy.own.diff or 'none'}\n")
    return "".join(diffs)
