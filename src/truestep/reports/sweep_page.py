"""A sweep's report.html."""

import re
from urllib.parse import quote

from truestep.analysis.ranking import Ranking
from truestep.reports import curves, sweep_figures
from truestep.reports.page import Gallery, drawing, write_page
from truestep.storage.runs import Trial
from truestep.utils.console import number
from truestep.utils.keys import show

PICTURES = r"heat_map|clipped_updates|(metric|against)(_\d+)?|stops|budget|validation_curves"


def write_sweep_page(ranking: Ranking, findings: list[str]) -> None:
    for path in ranking.folder.path.glob("*.png"):  # an earlier page may have had other ones
        if re.fullmatch(PICTURES, path.stem):
            path.unlink()
    with drawing(ranking.folder.path) as gallery:
        has_results = any(setting.finished or setting.diverged for setting in ranking.settings)
        if ranking.is_cut_short and ranking.has_monitor:
            _add_pictures_of_stops(gallery, ranking)
        elif has_results and ranking.has_monitor:
            _add_pictures(gallery, ranking)
    test_keys = ranking.test_keys
    write_page(
        ranking.folder.report_file,
        "sweep.html",
        title=ranking.folder.path.name,
        ranking=ranking,
        findings=findings,
        pictures=gallery.pictures,
        trials=[_row(ranking, trial, test_keys) for trial in ranking.trials],
    )


def _row(ranking: Ranking, trial: Trial, test_keys: list[str]) -> dict[str, object]:
    pages = [path for path in (trial.folder.report_file, trial.folder.log_file(0)) if path.exists()]
    return {
        "name": trial.name,
        "link": quote(f"{trial.name}/{pages[0].name}") if pages else None,
        "swept": [show(trial.value(key)) for key in ranking.columns],
        "status": trial.status,
        "scores": [number((trial.best | trial.test).get(k)) for k in (ranking.monitor, *test_keys)],
        "reason": trial.summary.get("reason") or "",
    }


def _add_pictures(gallery: Gallery, ranking: Ranking) -> None:
    keys = sweep_figures.main_keys(ranking)
    fixed = {key: value for key, value in ranking.settings[0].values.items() if key not in keys}
    pairs = ", ".join(f"{key}={show(value)}" for key, value in fixed.items())
    rest = f" At {pairs}." if fixed else ""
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
    for index, key in enumerate((key for key in fixed if len(ranking.values_of(key)) > 1), start=2):
        caption = "The other keys are as in the leading setting."
        gallery.add(f"metric_{index}", sweep_figures.score_lines(ranking, key, None), caption)
    _add_validation_curves(gallery, ranking)
    caption = "One seed of each setting; the leading ones are in colour."
    gallery.add("training_curves", sweep_figures.training_curves(ranking), caption)


def _add_validation_curves(gallery: Gallery, ranking: Ranking) -> None:
    leading = {
        f"{place}. {sweep_figures.brief_label(setting)}": setting.finished
        for place, setting in enumerate(ranking.ranked[: sweep_figures.MOST_CURVES], start=1)
    }
    if figure := curves.validation_figure(leading, ranking.monitor):
        gallery.add("validation_curves", figure, f"The leading settings. {curves.ABOUT_VALIDATION}")


def _add_pictures_of_stops(gallery: Gallery, ranking: Ranking) -> None:
    keys = [key for key in ranking.keys if len(ranking.values_of(key)) > 1]
    if ranking.is_search:
        caption = "A stopped trial stands at its score so far, which says little about its end."
        for index, key in enumerate(keys, start=1):
            gallery.add(f"against_{index}", sweep_figures.trials_against(ranking, key), caption)
        caption = (
            "On the first seed. A trial's updates count in the order in which it was proposed."
        )
        if any(setting.finished for setting in ranking.settings):
            gallery.add("budget", sweep_figures.budget_figure(ranking), caption)
    elif len(keys) == 2:
        figure = sweep_figures.score_map(ranking, *sweep_figures.main_keys(ranking))
        gallery.add("heat_map", figure, "Only settings that ran on all seeds are in colour.")
    caption = "The first seed of each setting. Scores that exploded are drawn at the top."
    if any(setting.finished or setting.stopped for setting in ranking.settings):
        gallery.add("stops", sweep_figures.stops_figure(ranking), caption)
    _add_validation_curves(gallery, ranking)
