"""The `report` command, and the end of a sweep. Nothing here imports torch."""

import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path

from truestep.analysis.findings import findings
from truestep.analysis.ranking import Ranking, write_sweep_table
from truestep.errors import UsageError
from truestep.storage.run_folder import RunFolder
from truestep.storage.runs import SweepFolder, Trial
from truestep.utils.console import metrics_rows, nearby, say, table_text
from truestep.utils.environment import expanded, is_main_rank, usable_cores

MOST_ROWS = 20


def report(folder: Path) -> None:
    folder = expanded(folder)
    sweep = SweepFolder(folder)
    if not RunFolder(folder).config_file.exists() and folder.is_dir():
        if not (trials := sweep.trials()):
            raise UsageError(f"{folder} holds neither a run (config.yaml) nor a sweep's trials.")
        readable = [trial for trial in trials if trial.record] or trials
        if not (sweep.plan_file.exists() or all(map(_is_of_a_sweep, readable))):
            raise UsageError(
                f"{nearby(folder)} is no sweep, so its runs make no grid. "
                "`truestep compare` compares them, and `truestep ls` lists them."
            )
        report_sweep(sweep)
        return
    from truestep.reports.run_page import write_run_page

    run = RunFolder.open(folder)
    summary = run.current_summary()
    write_run_page(run, summary)
    status, reason = summary["status"], summary.get("reason") or ""
    say(f"{status.capitalize()}, at step {summary['step']:,}. {reason}".rstrip())
    header, *rows = metrics_rows(summary)
    if rows:
        say(table_text(header, rows))
    say(f"Report: {nearby(run.report_file)}")


def _is_of_a_sweep(trial: Trial) -> bool:
    """For a sweep that has lost its sweep.json."""
    command = trial.first_start.get("command", "")
    return not {"-m", "--multirun", "hydra.mode=MULTIRUN"}.isdisjoint(command.split())


def report_sweep(folder: SweepFolder, *, with_page: bool = True) -> None:
    ranking = Ranking(folder)
    sentences = findings(ranking)
    write_sweep_table(ranking)
    header, *rows = ranking.rows()
    say(f"\n{table_text(header, rows, MOST_ROWS)}\n")
    for sentence in sentences:
        say(f"- {sentence}")
    if command := ranking.rerun_command():
        say(f"To run the best setting again:\n  {command}")
    if with_page and ranking.best:
        leader = shlex.quote(str(nearby(ranking.best.finished[0].folder.path)))
        say(f"To draw the page of its first trial:\n  truestep report {leader}")
    if with_page:
        from truestep.reports.sweep_page import write_sweep_page

        write_sweep_page(ranking, sentences)
    say(f"Report: {nearby(folder.report_file if with_page else folder.table_file)}")


@contextmanager
def waiting_report(folder: SweepFolder, *, with_page: bool) -> Iterator[Callable[[], None]]:
    """Gives the function that reports the sweep."""
    report_here = partial(report_sweep, folder, with_page=with_page)
    if not (with_page and is_main_rank()) or usable_cores() == 1 or "matplotlib" in sys.modules:
        yield report_here
        return
    with subprocess.Popen(
        [sys.executable, "-m", __name__, str(folder.path)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        encoding="utf-8",
        env=os.environ | {"PYTHONIOENCODING": "utf-8"},
        start_new_session=True,  # a Ctrl-C is for the trials; it leaves when its input ends
    ) as process:

        def report() -> None:
            text, _ = process.communicate("now")
            if process.returncode:
                report_here()  # which shows what is wrong
            else:
                say(text.removesuffix("\n"))

        try:
            yield report
        finally:
            process.kill()


if __name__ == "__main__":
    for name in ("scipy.stats", "truestep.reports.sweep_page", "matplotlib.backends.backend_agg"):
        import_module(name)
    if sys.stdin.read():
        report_sweep(SweepFolder(Path(sys.argv[1])))
        os._exit(0)  # the sweep is waiting, and all is written
