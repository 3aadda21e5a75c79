"""The `compare` command. Nothing here imports torch."""

import sys
from pathlib import Path

from truestep.analysis.comparison import Comparison
from truestep.errors import UsageError
from truestep.reports.tables import WRITERS
from truestep.storage.files import output_file, write_text
from truestep.storage.runs import Trial, runs_under
from truestep.utils.console import nearby, say
from truestep.utils.environment import expanded

BY_SUFFIX = {".txt": "table", ".md": "markdown", ".tex": "latex", ".csv": "csv", ".json": "json"}


def compare(folders: list[Path], metric: str | None, format: str | None, out: Path | None) -> None:
    comparison = Comparison(_runs_in(folders), metric)
    if out is not None:
        _write(comparison, output_file(out, ""), format)
        say(f"{WRITERS['table'](comparison)}\nWrote {nearby(expanded(out))}.")
        return
    say(WRITERS[format or "table"](comparison))
    if format == "csv" and comparison.notes:  # which a CSV file has no room for
        say("\n".join(comparison.notes), sys.stderr)


def _runs_in(folders: list[Path]) -> list[Trial]:
    found: dict[Path, Trial] = {}
    for folder in folders:
        if not (runs := list(runs_under(expanded(folder)))):
            raise UsageError(f"{folder} holds no run.")
        found |= {run.folder.path.resolve(): run for run in runs}
    return list(found.values())


def _write(comparison: Comparison, out: Path, format: str | None) -> None:
    if any(run.folder.path.resolve() == out.resolve().parent for run in comparison.runs):
        raise UsageError(f"--out {out} lies in a run's folder, among its own files.")
    if out.suffix.lower() in (".html", ".htm"):
        from truestep.reports.study_pages import write_comparison_page

        write_comparison_page(comparison, out)
    elif format := format or BY_SUFFIX.get(out.suffix.lower()):
        write_text(out, WRITERS[format](comparison) + "\n")
    else:
        raise UsageError(f"--out must end in .html, {', '.join(BY_SUFFIX)}, or have a --format.")
