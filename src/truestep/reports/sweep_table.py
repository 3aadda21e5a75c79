"""sweep.csv."""

import csv
import io
from typing import Any

from truestep.keys import show
from truestep.reports.ranking import Ranking
from truestep.storage.files import write_text


def write_sweep_table(ranking: Ranking) -> None:
    bests = [trial.summary.get("best") or {} for trial in ranking.trials]
    metrics = list(dict.fromkeys(key for best in bests for key in best if key != "step"))
    rows: list[list[Any]] = [["run", *ranking.columns, "status", "reason", *metrics, "best_step"]]
    for trial, best in zip(ranking.trials, bests, strict=True):
        values = [trial.value(key) for key in ranking.columns]
        values = [v if type(v) in (int, float) else show(v) for v in values]
        outcome = [trial.status, trial.summary.get("reason")]
        rows.append([trial.name, *values, *outcome, *map(best.get, [*metrics, "step"])])
    csv.writer(text := io.StringIO()).writerows([map(_as_text, row) for row in rows])
    write_text(ranking.folder.table_file, text.getvalue())


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return (
        f"'{cell}" if is_formula or (isinstance(cell, str) and cell[:1] in ("\t", "\r")) else cell
    )
