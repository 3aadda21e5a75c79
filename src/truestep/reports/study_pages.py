"""The pages about many runs: a sweep's report.html, and a comparison's."""

import re
from pathlib import Path
from typing import Any

from truestep.analysis.comparison import Comparison
from truestep.analysis.differences import CODE, shown_key
from truestep.analysis.findings import all_findings
from truestep.analysis.ranking import RATE, Ranking
from truestep.analysis.settings import as_overrides
from truestep.analysis.sweep_study import SweepStudy
from truestep.analysis.transfer import large_run_commands
from truestep.reports import sweep_figures
from truestep.reports.page import COLOURS, Gallery, drawing
from truestep.reports.study_figures import (
    PROGRESS,
    Plot,
    main_plot,
    progress_plot,
    score_plot,
    usual_progress,
)
from truestep.reports.tables import RULES, comparison_table, effects_table, ranking_rows
from truestep.storage.code.code_copy import CodeCopy, latest_copy
from truestep.storage.provenance import unified_diff
from truestep.storage.runs import Trial
from truestep.utils.keys import show

SWEEP_FIGURES = (
    r"(heat_map|clipped_updates|metric|against|stops|budget|(validation|training)_curves)(_\d+)?"
)
MEANS = "Means over the runs; any bars or bands are 95% intervals."


def write_sweep_page(study: SweepStudy) -> None:
    for path in study.folder.path.glob("*.png"):  # an earlier page may have had other ones
        if re.fullmatch(SWEEP_FIGURES, path.stem):
            path.unlink()
    with drawing(study.folder.path) as gallery:
        rankings = study.rankings if study.scorer.mode else []
        if study.by and rankings and not study.is_search:
            caption = f"Each condition, with the other keys tuned. {MEANS}"
            _add_plot(gallery, main_plot(study, study.monitor, None, None), caption)
        for ranking in rankings:
            if study.is_cut_short:
                _add_early_stopping_figures(gallery, study, ranking)
            elif any(setting.scored or setting.diverged for setting in ranking.settings):
                _add_grid_figures(gallery, study, ranking)
    gallery.write_page(
        study.folder.report_file,
        "sweep.html",
        title=study.folder.path.name,
        study=study,
        rule=RULES[study.scorer.rule],
        rows=ranking_rows(study, study.test_keys),
        effects=effects_table(study),
        findings=all_findings(study),
        large_runs=large_run_commands(study),
    )


def _add_plot(gallery: Gallery, plot: Plot, caption: str) -> None:
    if plot.points:
        name = "validation_curves" if plot.across in PROGRESS else "metric"
        gallery.add(name, sweep_figures.plot_figure(plot), caption)


def _where(values: dict[str, Any]) -> str:
    return f" At {as_overrides(values, ', ')}." if values else ""


def _add_grid_figures(gallery: Gallery, study: SweepStudy, ranking: Ranking) -> None:
    keys = sweep_figures.main_keys(ranking)
    fixed = {key: value for key, value in ranking.settings[0].values.items() if key not in keys}
    rest, condition = _where(fixed), _where(ranking.condition)
    across, down = [*keys, None, None][:2]
    if across and down:
        caption = f"A setting with a diverged or ruined run is marked, and can't be best.{rest}"
        gallery.add("heat_map", sweep_figures.score_map(ranking, across, down), caption)
    if across and any(setting.clipped_share >= 0.005 for setting in ranking.ranked):
        caption = f"The share of updates whose gradient was above the limit.{rest}"
        gallery.add("clipped_updates", sweep_figures.clipped_map(ranking, across, down), caption)
    if across and (down or not study.by):
        plot = score_plot(study, ranking.through_best(*keys), across, keys[1:], study.monitor)
        _add_plot(gallery, plot, MEANS + rest)
    for key in (key for key in ranking.keys if key in fixed):
        x, lines = (RATE, [key]) if across == RATE and key in ranking.scaling_keys else (key, [])
        plot = score_plot(study, ranking.settings, x, lines, study.monitor)
        _add_plot(gallery, plot, f"With the other keys tuned. {MEANS}{condition}")
    _add_validation_curves(gallery, study, ranking)
    caption = f"One seed of each setting; the leading ones are in colour.{condition}"
    gallery.add("training_curves", sweep_figures.training_curves(ranking), caption)


def _add_early_stopping_figures(gallery: Gallery, study: SweepStudy, ranking: Ranking) -> None:
    condition = _where(ranking.condition)
    if study.is_search:
        caption = "A stopped trial stands at its score so far, which says little about its end."
        for key in ranking.keys:
            gallery.add("against", sweep_figures.trials_against(ranking, key), caption + condition)
        about = "On the first seed. A trial's updates count in the order in which it was proposed."
        if any(setting.scored for setting in ranking.settings):
            gallery.add(
                "budget", sweep_figures.budget_figure(ranking, study.runs), about + condition
            )
    elif len(ranking.keys) == 2:
        figure = sweep_figures.score_map(ranking, *sweep_figures.main_keys(ranking))
        caption = "Only settings that ran on all seeds are in colour."
        gallery.add("heat_map", figure, caption + condition)
    caption = "The first seed of each setting. Scores that exploded are drawn at the top."
    if any(setting.scored or setting.stopped for setting in ranking.settings):
        gallery.add("stops", sweep_figures.stops_figure(ranking), caption + condition)
    _add_validation_curves(gallery, study, ranking)


def _add_validation_curves(gallery: Gallery, study: SweepStudy, ranking: Ranking) -> None:
    leading = enumerate(ranking.ranked[: sweep_figures.MOST_CURVES], start=1)
    lines = {f"{place}. {setting.label}": setting for place, setting in leading}
    plot = progress_plot(lines, usual_progress(study), study.monitor)
    _add_plot(gallery, plot, f"The leading settings. {MEANS}{_where(ranking.condition)}")


def write_comparison_page(
    comparison: Comparison, path: Path, across: str | None, pivot: str | None
) -> None:
    settings = comparison.settings
    progress = across if across in PROGRESS else usual_progress(comparison)
    with drawing(None) as gallery:
        if (plot := main_plot(comparison, comparison.metric, across, pivot)).across not in PROGRESS:
            _add_plot(gallery, plot, f"With any other keys tuned. {MEANS}")
        for ranking in comparison.rankings:
            lines = {setting.label: setting for setting in ranking.settings[: len(COLOURS)]}
            first = f"The first {len(lines)} settings. " * (len(ranking.settings) > len(lines))
            for metric in dict.fromkeys([comparison.monitor, "val/loss"]):
                caption = first + MEANS + _where(ranking.condition)
                _add_plot(gallery, progress_plot(lines, progress, metric), caption)
    gallery.write_page(
        path,
        "comparison.html",
        title="Comparison",
        comparison=comparison,
        scores=comparison_table(comparison, pivot),
        effects=effects_table(comparison),
        findings=all_findings(comparison),
        config=[map(shown_key, comparison.keys), *(map(show, s.values.values()) for s in settings)],
        code=_code_differences([run for setting in settings for run in setting.finished]),
    )


def _code_differences(runs: list[Trial]) -> dict[str, str]:
    """Return the diffs from the first version of the code to each other one, by their titles."""
    examples = {run.config[CODE]: run for run in reversed(runs) if CODE in run.config}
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
