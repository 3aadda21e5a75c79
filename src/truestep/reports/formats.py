"""Writing a comparison for a terminal, or as Markdown, LaTeX, CSV or JSON."""

import csv
import html
import io
import math
import re
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from truestep.analysis.comparison import Comparison
from truestep.analysis.differences import shown_key
from truestep.analysis.findings import all_findings, findings
from truestep.analysis.ranking import BUDGETS, Ranking
from truestep.analysis.settings import Setting
from truestep.analysis.significance import estimate
from truestep.reports.latex import as_latex
from truestep.reports.tables import Table, comparison_table, effects_table
from truestep.storage.files import strict_json
from truestep.utils.console import as_cell, table_text


def csv_text(rows: Iterable[Iterable[Any]], line_end: str = "\n") -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator=line_end).writerows(map(as_cell, row) for row in rows)
    return text.getvalue()


def as_text(table: Table) -> str:
    return table_text(table.header, table.rows, len(table.rows))


def _for_a_terminal(comparison: Comparison, pivot: str | None) -> str:
    table = comparison_table(comparison, pivot)
    lines = [as_text(table), "", *(f"- {one}" for one in [*all_findings(comparison), table.legend])]
    if effects := effects_table(comparison):
        lines += ["", as_text(effects), effects.legend]
    return "\n".join(lines)


def _escape_markdown(text: str) -> str:
    text = " ".join(text.split())
    return html.escape(re.sub(r"([\\`*_\[\]|~$])", r"\\\1", text), quote=False)


def _as_markdown(comparison: Comparison, pivot: str | None) -> str:
    table = comparison_table(comparison, pivot)
    header, *rows = (list(map(_escape_markdown, row)) for row in [table.header, *table.rows])
    for row, column in table.bold:
        rows[row][column] = rows[row][column] and f"**{rows[row][column]}**"
    rule = ["---"] * table.labels + ["---:"] * (len(header) - table.labels)
    lines = [f"| {' | '.join(row)} |" for row in [header, rule, *rows]]
    notes = map(_escape_markdown, [*all_findings(comparison), table.legend])
    return "\n".join([*lines, "", *(f"- {note}" for note in notes)])


def _as_latex(comparison: Comparison, pivot: str | None) -> str:
    table = comparison_table(comparison, pivot)
    return as_latex(table, [*all_findings(comparison), table.legend])


def _facts(setting: Setting) -> dict[str, Any]:
    amounts = {"last": setting.last} | {measure: setting.budget(measure) for measure in BUDGETS}
    known = {name: None if math.isnan(amount) else amount for name, amount in amounts.items()}
    return {"ruined": len(setting.ruined), **known}


def _as_csv(comparison: Comparison, pivot: str | None) -> str:
    if pivot:
        table = comparison_table(comparison, pivot)
        return csv_text([table.header, *table.rows]).rstrip("\n")
    others = [metric for metric in comparison.columns if metric != comparison.metric]
    rows = []
    for ranking in comparison.rankings:
        for setting in ranking.settings:
            row = {"name": setting.name, **estimate(setting.scores(comparison.metric))}
            row["metric"] = comparison.metric
            for metric in others:
                row |= {f"{metric} {key}": v for key, v in estimate(setting.scores(metric)).items()}
            row |= {"diverged": setting.diverged, "winner": setting is ranking.winner}
            rows.append(row | {"contender": setting in ranking.contenders} | _facts(setting))
    return csv_text([list(rows[0]), *(row.values() for row in rows)]).rstrip("\n")


def _ranking_as_json(comparison: Comparison, ranking: Ranking) -> dict[str, Any]:
    settings = [
        {"name": setting.name, **estimate(setting.scores(comparison.metric))}
        | {"diverged": setting.diverged, **_facts(setting), "values": setting.values}
        | ({"folds": setting.fold_count} if setting.folds else {})
        | {"metrics": {metric: estimate(setting.scores(metric)) for metric in comparison.columns}}
        | {"runs": [run.name for run in setting.finished]}
        for setting in ranking.settings
    ]
    return {
        "settings": settings,
        "winner": ranking.winner and ranking.winner.name,
        "contenders": [setting.name for setting in ranking.contenders],
        "effects": list(map(asdict, ranking.effects)),
        "best_rate": ranking.best_rate and asdict(ranking.best_rate),
        "notes": findings(comparison, ranking),
    }


def _as_json(comparison: Comparison, _pivot: str | None) -> str:
    about: dict[str, Any] = {"metric": comparison.metric, "chosen_by": comparison.monitor}
    about["score"] = comparison.scorer.rule
    groups = [_ranking_as_json(comparison, ranking) for ranking in comparison.rankings]
    if comparison.by:
        for group, ranking in zip(groups, comparison.rankings, strict=True):
            group["by"] = {shown_key(key): value for key, value in ranking.condition.items()}
        about["settings"] = [setting for group in groups for setting in group["settings"]]
        contenders = [name for group in groups for name in group["contenders"]]
        about |= {"winner": None, "contenders": contenders, "groups": groups}
    else:
        about |= groups[0]
    return strict_json(about | {"notes": all_findings(comparison)}, indent=2)


WRITERS = {
    "table": _for_a_terminal,
    "markdown": _as_markdown,
    "latex": _as_latex,
    "csv": _as_csv,
    "json": _as_json,
}
