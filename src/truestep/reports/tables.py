"""The tables of sweeps and comparisons, as cells of text. `formats.py` writes them out."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from truestep.analysis.comparison import Comparison
from truestep.analysis.ranking import unequal_budgets
from truestep.analysis.settings import Setting, by_keys, follows, in_their_order
from truestep.analysis.significance import estimate
from truestep.analysis.study import Study, own_values
from truestep.analysis.sweep_study import SweepStudy
from truestep.storage.runs import is_number
from truestep.utils.console import counted, number
from truestep.utils.keys import show

MOST_KEY_COLUMNS = 4  # with more keys, one column names the setting
RULES = {
    "auto": "where each setting's curve ends or was clearly best",
    "best": "at each run's best evaluation",
    "last": "at each run's last evaluation",
}


@dataclass
class Table:
    header: list[str]
    rows: list[list[str]]
    labels: int  # the first columns, which name a row
    legend: str = ""
    bold: set[tuple[int, int]] = field(default_factory=set)  # by row and column


def ranking_rows(study: SweepStudy, test_keys: Sequence[str] = ()) -> list[list[str]]:
    """Return a header and a row for each setting, with the means of these test metrics."""
    folds, keys = ["folds"] if study.folds else [], study.keys[len(study.by) :]
    scores = [study.monitor, "spread", "last", "seeds", *folds, *study.budgets, *test_keys]
    rows = [[*study.by, "rank", *keys, *scores, "note"]]
    for ranking in study.rankings:
        for place, setting in enumerate(ranking.settings, start=1):
            values = list(map(show, setting.values.values()))
            values.insert(len(study.by), str(place) if setting.is_ranked else "–")
            cells = [*map(number, (setting.mean, setting.spread, setting.last))]
            cells += [str(len(setting.results)), *([str(setting.fold_count)] if folds else [])]
            cells += [_amount(setting, measure) for measure in study.budgets]
            cells += [number(estimate(setting.scores(key))["mean"]) for key in test_keys]
            rows.append([*values, *cells, _status_note(setting)])
    return rows


def _amount(setting: Setting, measure: str) -> str:
    return "–" if math.isnan(amount := setting.budget(measure)) else f"{amount:,.0f}"


def _status_note(setting: Setting) -> str:
    if setting.stopped and len(setting.trials) == 1:
        return f"stopped at step {setting.stopped[0].summary['step']:,}"
    others = Counter(trial.status for trial in setting.trials if trial.status != "finished")
    others += Counter(ruined=len(setting.ruined))
    if not others and setting.scored and (setting.lacks_seeds or not setting.results):
        return "got no more seeds" if setting.results else "lacks folds"
    return ", ".join(f"{count} {status}" for status, count in others.items())


def trial_rows(study: SweepStudy) -> list[list[Any]]:
    """Return the content of sweep.csv, which has a row for each trial."""
    keys, test_keys = study.columns, study.test_keys
    metrics = dict.fromkeys(key for trial in study.runs for key in trial.best if key != "step")
    header = ["run", *keys, "status", "reason", *metrics, "best_step", *test_keys]
    rows: list[list[Any]] = [[*header, "score", "last", "examples", "parameters"]]
    for trial in study.runs:
        values = [value if is_number(value) else show(value) for value in map(trial.value, keys)]
        scores = [*map(trial.best.get, [*metrics, "step"]), *map(trial.test.get, test_keys)]
        scores += [study.score_of(trial), trial.last(study.monitor)]
        scores += map(trial.budget.get, ("examples", "parameters"))
        rows.append([trial.name, *values, trial.status, study.remark_on(trial), *scores])
    return rows


def effects_table(study: Study) -> Table | None:
    names, rows = study.names, []
    for ranking in study.rankings:
        for effect in ranking.effects:
            won = f"{effect.won} of {effect.pairs}"
            won += f" ({effect.broken} with a broken run)" if effect.broken else ""
            interval = (
                "–" if effect.low is None else f"{number(effect.low)} to {number(effect.high)}"
            )
            values = [names.label(effect.better), names.label(effect.worse)]
            condition = [names.value(*pair) for pair in ranking.condition.items()]
            rows.append([*condition, *values, won, number(effect.median), interval])
    header = [*(names.keys[key] for key in study.by), "value", "against", "wins matched pairs"]
    legend = (
        "A matched pair is two runs that agree in all other keys and the seed. "
        f"The lead in {study.monitor} is of the pairs in which neither broke."
    )
    header += ["median lead", "95% interval"]
    return Table(header, rows, len(study.by) + 2, legend) if rows else None


def comparison_table(comparison: Comparison, pivot: str | None = None) -> Table:
    """Return a row for each setting or, with a `pivot`, a column for each value of that key."""
    legend = f"Means over the runs, ± half of a 95% interval, {RULES[comparison.scorer.rule]}."
    if any(
        metric.startswith("test/")
        for metric in ([comparison.metric] if pivot else comparison.columns)
    ):
        legend += " Test scores are those of the best checkpoint."
    table = _pivoted(comparison, pivot) if pivot else _by_setting(comparison)
    if any(_star(comparison, setting) for setting in comparison.settings):
        legend += " * may still be the best."
    table.legend = f"{legend} {table.legend}".strip()
    return table


def _labels(study: Study, keys: list[str], settings: Sequence[Setting]) -> list[list[str]]:
    """Return a header, and the cells that name each setting by these keys."""
    names = study.names
    values = [{k: v for k, v in own_values(setting).items() if k in keys} for setting in settings]
    if not 0 < len(keys) <= MOST_KEY_COLUMNS:
        return [["setting"], *([names.label(own) or "all runs"] for own in values)]
    cells = ([names.value(key, own[key]) if key in own else "" for key in keys] for own in values)
    return [[names.keys[key] for key in keys], *cells]


def _by_setting(study: Comparison) -> Table:
    settings, last = study.settings, [] if study.scorer.rule == "last" else ["last"]
    header, *rows = _labels(study, study.keys, settings)
    table = Table([*header, "runs"], rows, len(header))
    for row, setting in zip(rows, settings, strict=True):
        count = str(len(setting.finished))
        if setting.fold_count:
            count = f"{len(setting.results)} ({counted(setting.fold_count, 'fold')})"
        count += f", {len(setting.ruined)} ruined" if setting.ruined else ""
        row.append(count + (f" and {setting.diverged} diverged" if setting.diverged else ""))
    for metric in study.columns:
        as_text, decides = _formatter(settings, metric), metric == study.monitor
        table.header += [metric, *last * decides]
        for row, setting in zip(rows, settings, strict=True):
            row.append(_estimate(setting, metric, as_text) + _star(study, setting) * decides)
            row += [as_text(setting.last) for _ in last * decides]
    table.header += study.budgets
    winners = [ranking.winner for ranking in study.rankings]
    for place, (row, setting) in enumerate(zip(rows, settings, strict=True)):
        row += [_amount(setting, measure) for measure in study.budgets]
        if setting in winners:
            table.bold |= {(place, column) for column in range(table.labels)}
    return table


def _pivoted(study: Comparison, pivot: str) -> Table:
    with_pivot = [key for key in study.keys if follows(study.settings, key, pivot)]
    keys = [key for key in study.keys if key not in with_pivot]
    lines, columns = (
        [own for _, own in in_their_order(study.settings, some)] for some in (keys, [pivot])
    )
    header, *rows = _labels(study, keys, [line[0] for line in lines])
    titles = [_title(study, column[0], pivot, with_pivot) for column in columns]
    table = Table([*header, *titles], rows, len(header))
    # A budget stands with its column or its row where that settles it, and else in each cell.
    of_columns = [one for one in study.budgets if _is_even(one, columns)]
    of_rows = [one for one in study.budgets if one not in of_columns and _is_even(one, lines)]
    of_cells = [one for one in study.budgets if one not in (*of_columns, *of_rows)]
    as_text = _formatter(study.settings, study.metric)
    winners = [ranking.winner for ranking in study.rankings]
    for place, (row, line) in enumerate(zip(rows, lines, strict=True)):
        for column in columns:
            setting = next((one for one in line if one in column), None)
            if setting and setting in winners:
                table.bold.add((place, len(row)))
            row.append(_cell(study, setting, as_text, of_cells) if setting else "")
        row += [_amount(_first_finished(line), measure) for measure in of_rows]
    table.header += of_rows
    for measure in of_columns:
        amounts = [_amount(_first_finished(column), measure) for column in columns]
        rows.append([measure, *[""] * (table.labels - 1), *amounts, *[""] * len(of_rows)])
    counts = sorted({len(setting.results) for setting in study.settings if not setting.is_broken})
    runs = " to ".join(map(str, dict.fromkeys(counts[:1] + counts[-1:]))) or "0"
    table.legend = f"A cell is {study.metric} over {runs} run{'s' * (runs != '1')}."
    if any("(last" in cell for row in rows for cell in row[table.labels :]):
        table.legend += " Where that is from before the end, the last value follows."
    return table


def _title(study: Study, setting: Setting, pivot: str, with_pivot: list[str]) -> str:
    """Name a column by the pivot's value, and by those of the keys that move with it."""
    varying = [key for key in with_pivot if len(by_keys(study.settings, [key])) > 1]
    own = {key: value for key, value in own_values(setting).items() if key in varying}
    return study.names.label({pivot: setting.values[pivot]} | own)


def _is_even(measure: str, groups: list[list[Setting]]) -> bool:
    return not any(measure in unequal_budgets(group) for group in groups)


def _first_finished(settings: list[Setting]) -> Setting:
    return max(settings, key=lambda setting: bool(setting.finished))


def _cell(
    study: Comparison, setting: Setting, as_text: Callable[[float], str], budgets: list[str]
) -> str:
    if setting.is_broken:
        how = "diverged" if setting.diverged else "ruined"
        return f"{setting.diverged or len(setting.ruined)} of {len(setting.trials)} {how}"
    remarks = [f"{_amount(setting, measure)} {measure}" for measure in budgets]
    if setting.is_scored_early and study.metric == study.monitor:
        remarks.insert(0, f"last {as_text(setting.last)}")
    text = _estimate(setting, study.metric, as_text) + _star(study, setting)
    return f"{text} ({', '.join(remarks)})" if remarks else text


def _star(study: Study, setting: Setting) -> str:
    """Mark a contender, where the seeds can tell some settings apart and there is no winner."""
    ranking = next(ranking for ranking in study.rankings if setting in ranking.settings)
    is_open = ranking.verdict and ranking.verdict.knows_noise and not ranking.winner
    return "*" if is_open and setting in ranking.contenders else ""


def _formatter(settings: list[Setting], metric: str) -> Callable[[float], str]:
    """Return what writes a number with the decimals that give the smallest mean four digits."""
    means = (estimate(setting.scores(metric))["mean"] for setting in settings)
    smallest = min((abs(mean) for mean in means if mean), default=1.0)
    decimals = min(10, max(0, 3 - math.floor(math.log10(smallest))))
    return lambda value: f"{value:.{decimals}f}" if abs(value) < 1e9 else number(value)


def _estimate(setting: Setting, metric: str, as_text: Callable[[float], str]) -> str:
    one = estimate(setting.scores(metric))
    half = "" if one["high"] is None else f" ± {as_text(one['high'] - one['mean'])}"
    return "–" if one["mean"] is None else as_text(one["mean"]) + half
