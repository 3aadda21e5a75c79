"""The pages about many runs: a sweep's report.html, and a comparison's."""

import re
from pathlib import Path

from truestep.analysis.comparison import Comparison
from truestep.analysis.ranking import Ranking
from truestep.analysis.settings import CODE, as_overrides, shown_key
from truestep.reports import sweep_figures
from truestep.reports.curves import validation_figure
from truestep.reports.page import COLOURS, Gallery, drawing
from truestep.reports.tables import LEGEND, comparison_rows, ranking_rows
from truestep.storage.code.code_copy import CodeCopy, latest_copy
from truestep.storage.provenance import unified_diff
from truestep.storage.runs import Trial
from truestep.utils.keys import show

SWEEP_FIGURES = r"heat_map|clipped_updates|(metric|against)(_\d+)?|stops|budget|validation_curves"
ABOUT_VALIDATION = "A thin line is a run, and a thick one the mean over a setting's runs."


def write_sweep_page(ranking: Ranking, findings: list[str]) -> None:
    for path in ranking.folder.path.glob("*.png"):  # an earlier page may have had other ones
        if re.fullmatch(SWEEP_FIGURES, path.stem):
            path.unlink()
    with drawing(ranking.folder.path) as gallery:
        has_results = any(setting.scored or setting.diverged for setting in ranking.settings)
        if ranking.has_monitor and ranking.is_cut_short:
            _add_early_stopping_figures(gallery, ranking)
        elif ranking.has_monitor and has_results:
            _add_grid_figures(gallery, ranking)
    gallery.write_page(
        ranking.folder.report_file,
        "sweep.html",
        title=ranking.folder.path.name,
        ranking=ranking,
        rows=ranking_rows(ranking, ranking.test_keys),
        findings=findings,
    )


def _add_grid_figures(gallery: Gallery, ranking: Ranking) -> None:
    keys = sweep_figures.main_keys(ranking)
    fixed = {key: value for key, value in ranking.settings[0].values.items() if key not in keys}
    rest = f" At {as_overrides(fixed, ', ')}." if fixed else ""
    across, down = [*keys, None, None][:2]
    if across and down:
        caption = f"A setting with a diverged seed is marked, and can't be best.{rest}"
        gallery.add("heat_map", sweep_figures.score_map(ranking, across, down), caption)
    if across and any(setting.clipped_share >= 0.005 for setting in ranking.ranked):
        caption = f"Where most updates are clipped, the limit acts as a smaller rate.{rest}"
        gallery.add("clipped_updates", sweep_figures.clipped_map(ranking, across, down), caption)
    if across:
        caption = f"The mean and the standard deviation over seeds.{rest}"
        gallery.add("metric", sweep_figures.score_lines(ranking, across, down), caption)
    for index, key in enumerate((key for key in ranking.varied_keys if key in fixed), start=2):
        caption = "The other keys are as in the leading setting."
        gallery.add(f"metric_{index}", sweep_figures.score_lines(ranking, key, None), caption)
    _add_validation_curves(gallery, ranking)
    caption = "One seed of each setting; the leading ones are in colour."
    gallery.add("training_curves", sweep_figures.training_curves(ranking), caption)


def _add_early_stopping_figures(gallery: Gallery, ranking: Ranking) -> None:
    if ranking.is_search:
        caption = "A stopped trial stands at its score so far, which says little about its end."
        for index, key in enumerate(ranking.varied_keys, start=1):
            gallery.add(f"against_{index}", sweep_figures.trials_against(ranking, key), caption)
        about = "On the first seed. A trial's updates count in the order in which it was proposed."
        if any(setting.scored for setting in ranking.settings):
            gallery.add("budget", sweep_figures.budget_figure(ranking), about)
    elif len(ranking.varied_keys) == 2:
        figure = sweep_figures.score_map(ranking, *sweep_figures.main_keys(ranking))
        gallery.add("heat_map", figure, "Only settings that ran on all seeds are in colour.")
    caption = "The first seed of each setting. Scores that exploded are drawn at the top."
    if any(setting.scored or setting.stopped for setting in ranking.settings):
        gallery.add("stops", sweep_figures.stops_figure(ranking), caption)
    _add_validation_curves(gallery, ranking)


def _add_validation_curves(gallery: Gallery, ranking: Ranking) -> None:
    leading = {
        f"{place}. {sweep_figures.brief_label(setting)}": setting.scored
        for place, setting in enumerate(ranking.ranked[: sweep_figures.MOST_CURVES], start=1)
    }
    if figure := validation_figure(leading, ranking.monitor):
        gallery.add("validation_curves", figure, f"The leading settings. {ABOUT_VALIDATION}")


def write_comparison_page(comparison: Comparison, path: Path) -> None:
    settings = comparison.settings
    first = f"The first {len(COLOURS)} settings. " if len(settings) > len(COLOURS) else ""
    with drawing(None) as gallery:
        for metric in dict.fromkeys([comparison.monitor, "val/loss"]):
            if figure := validation_figure({s.name: s.finished for s in settings}, metric):
                gallery.add(metric, figure, first + ABOUT_VALIDATION)
    gallery.write_page(
        path,
        "comparison.html",
        title="Comparison",
        comparison=comparison,
        rows=comparison_rows(comparison),
        legend=LEGEND,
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
