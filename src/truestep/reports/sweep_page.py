"""A sweep's report.html."""

from urllib.parse import quote

from truestep.formatting import number
from truestep.keys import show
from truestep.reports import curves, sweep_figures
from truestep.reports.page import Gallery, drawing, write_page
from truestep.reports.ranking import CLIP, Ranking
from truestep.storage.runs import Trial


def write_sweep_page(ranking: Ranking, findings: list[str]) -> None:
    with drawing(ranking.folder.path) as gallery:
        has_results = any(setting.finished or setting.diverged for setting in ranking.settings)
        if has_results and ranking.has_monitor:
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
    if across and any(trial.value(CLIP) is not None for trial in ranking.trials):
        caption = f"Where most updates are clipped, the limit acts as a smaller rate.{rest}"
        gallery.add("clipped_updates", sweep_figures.clipped_map(ranking, across, down), caption)
    if across:
        caption = f"The mean and the standard deviation over seeds.{rest}"
        gallery.add("metric", sweep_figures.score_lines(ranking, across, down), caption)
    for index, key in enumerate((key for key in fixed if len(ranking.values_of(key)) > 1), start=2):
        caption = "The other keys are as in the leading setting."
        gallery.add(f"metric_{index}", sweep_figures.score_lines(ranking, key, None), caption)
    leading = {s.label: s.finished for s in ranking.ranked[: sweep_figures.MOST_CURVES]}
    if figure := curves.validation_figure(leading, ranking.monitor):
        gallery.add("validation_curves", figure, f"The leading settings. {curves.ABOUT_VALIDATION}")
    caption = "One seed of each setting; the leading ones are in colour."
    gallery.add("training_curves", sweep_figures.training_curves(ranking), caption)
