"""sweep.csv."""

import csv
import io
from typing import Any

from truestep.keys import show
from truestep.reports.ranking import Ranking, is_number
from truestep.storage.files import write_text


def write_sweep_table(ranking: Ranking) -> None:
    keys = dict.fromkeys(key for trial in ranking.trials for key in trial.best)
    metrics = [key for key in keys if key != "step"]
    rows: list[list[Any]] = [["run", *ranking.columns, "status", "reason", *metrics, "best_step"]]
    for trial in ranking.trials:
        values = [trial.value(key) for key in ranking.columns]
        values = [v if is_number(v) else show(v) for v in values]
        outcome = [trial.status, trial.summary.get("reason")]
        rows.append([trial.name, *values, *outcome, *map(trial.best.get, [*metrics, "step"])])
    csv.writer(text := io.StringIO()).writerows([map(_as_text, row) for row in rows])
    write_text(ranking.folder.table_file, text.getvalue())


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(cell, str):
        return cell
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    return f"'{cell}" if is_formula else cell
