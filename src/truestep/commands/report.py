"""The `report` command, and the end of a sweep. Nothing here imports torch."""

import shlex
from pathlib import Path

from truestep.analysis.findings import findings
from truestep.analysis.ranking import Ranking
from truestep.errors import UsageError
from truestep.reports.tables import ranking_rows, trials_csv
from truestep.storage.files import write_text
from truestep.storage.run_folder import RunFolder
from truestep.storage.runs import SweepFolder, Trial
from truestep.utils.console import metrics_rows, nearby, say, table_text
from truestep.utils.environment import expanded

MOST_ROWS = 20


def report(folder: Path) -> None:
    folder = expanded(folder)
    if RunFolder(folder).config_file.exists() or not folder.is_dir():
        _report_run(RunFolder.open(folder))
        return
    sweep = SweepFolder(folder)
    if not (trials := sweep.trials()):
        raise UsageError(f"{folder} holds neither a run (config.yaml) nor a sweep's trials.")
    readable = [trial for trial in trials if trial.record] or trials
    if not (sweep.plan_file.exists() or all(map(_began_in_a_sweep, readable))):
        raise UsageError(
            f"{nearby(folder)} is no sweep, so its runs make no grid. "
            "`truestep compare` compares them, and `truestep ls` lists them."
        )
    report_sweep(sweep)


def _report_run(run: RunFolder) -> None:
    from truestep.reports.run_page import write_run_page  # matplotlib takes a while

    summary = run.current_summary()
    write_run_page(run, summary)
    status, reason = summary["status"], summary.get("reason") or ""
    say(f"{status.capitalize()}, at step {summary['step']:,}. {reason}".rstrip())
    header, *rows = metrics_rows(summary)
    if rows:
        say(table_text(header, rows))
    say(f"Report: {nearby(run.report_file)}")


def _began_in_a_sweep(trial: Trial) -> bool:
    command = trial.first_start.get("command", "")
    return not {"-m", "--multirun", "hydra.mode=MULTIRUN"}.isdisjoint(command.split())


def report_sweep(folder: SweepFolder, *, with_page: bool = True) -> None:
    """Print a sweep's ranking and findings, and write its sweep.csv and its page."""
    ranking = Ranking(folder)
    sentences = findings(ranking)
    write_text(folder.table_file, trials_csv(ranking))
    header, *rows = ranking_rows(ranking)
    say(f"\n{table_text(header, rows, MOST_ROWS)}\n")
    for sentence in sentences:
        say(f"- {sentence}")
    if command := ranking.rerun_command():
        say(f"To run the best setting again:\n  {command}")
    if with_page and ranking.best:
        leader = shlex.quote(str(nearby(ranking.best.scored[0].folder.path)))
        say(f"To draw the page of its first trial:\n  truestep report {leader}")
    if with_page:
        from truestep.reports.study_pages import write_sweep_page

        write_sweep_page(ranking, sentences)
    say(f"Report: {nearby(folder.report_file if with_page else folder.table_file)}")
