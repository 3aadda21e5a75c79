"""The commands that read results: `ls`, `compare` and `report`. Nothing here imports torch."""

import shlex
import sys
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml

from truestep.analysis.comparison import Comparison
from truestep.analysis.ranking import Ranking, findings
from truestep.analysis.settings import differing_keys, is_free, shown_key
from truestep.errors import UsageError, did_you_mean, listed
from truestep.reports.tables import WRITERS, ranking_rows, trials_csv
from truestep.storage.files import output_file, strict_json, write_text
from truestep.storage.run_folder import RunFolder
from truestep.storage.runs import SweepFolder, Trial, parsed_value, runs_under
from truestep.utils.console import answer, counted, metrics_rows, nearby, number, say, table_text
from truestep.utils.environment import expanded
from truestep.utils.keys import show

BY_SUFFIX = {".txt": "table", ".md": "markdown", ".tex": "latex", ".csv": "csv", ".json": "json"}
MOST_ROWS = 20
MOST_KEYS, LONGEST_VALUE = 8, 30
UNITS = {"d": 86400, "h": 3600, "min": 60, "s": 1}


def ls(words: list[str], json: bool) -> None:
    folders = [word for word in words if "=" not in word or Path(word).is_dir()]
    default = "outputs" if Path("outputs").is_dir() else "."
    runs = [run for folder in folders or [default] for run in runs_under(expanded(folder))]
    for run in runs:
        if not run.config:  # it is damaged, and no filter would show it
            say(" ".join(f"Warning: {run.summary.get('reason')}".split()), sys.stderr)
    chosen = _matching_runs(runs, [word for word in words if word not in folders])
    chosen.sort(key=_start_time)
    keys = sorted(differing_keys([run for run in chosen if run.config]), key=_column_order)
    entries = [_json_entry(run, keys) for run in chosen]
    if json:
        answer(strict_json(entries))
    elif chosen:
        _print_table(entries, list(map(shown_key, keys)))
    elif runs:
        answer(f"None of {counted(len(runs), 'run')} matches.")
    else:
        answer(f"There is no run in {listed(folders or [default])}.")


def _column_order(key: str) -> tuple[bool, bool]:
    return is_free(key), not key.endswith((".name", "._target_", ".lr", "seed"))


def _matching_runs(runs: list[Trial], filters: list[str]) -> list[Trial]:
    everything = {key for run in runs for key in run.config}
    known = {"status", *map(shown_key, everything)}
    chosen = list(runs)
    for key, _, wanted in (word.lstrip("+").partition("=") for word in filters):
        if runs and key not in known | everything:
            raise UsageError(f"No run here has the key {key}.{did_you_mean(key, known)}")
        values = _alternatives(wanted)
        chosen = [run for run in chosen if _matches(run, key, values)]
    return chosen


def _matches(run: Trial, key: str, wanted: list[Any]) -> bool:
    value = run.status if key == "status" else run.config.get(key, run.config.get(f"{key}.name"))
    return any(one == value and isinstance(one, bool) == isinstance(value, bool) for one in wanted)


def _alternatives(text: str) -> list[Any]:
    """Return the values that a filter accepts: either of `a,b`, and a path as it was typed."""
    if text.startswith("["):
        with suppress(yaml.YAMLError):
            return [[parsed_value(show(item)) for item in yaml.safe_load(text)]]
    words = [text, *text.split(",")]
    paths = [str(Path(word).absolute()) for word in words]
    return [*words, *map(parsed_value, words), *paths]


def _start_time(run: Trial) -> float:
    with suppress(LookupError, TypeError, ValueError):
        return datetime.fromisoformat(run.first_start["time"]).timestamp()
    return run.folder.config_file.stat().st_mtime


def _json_entry(run: Trial, keys: list[str]) -> dict[str, Any]:
    monitor = run.summary.get("monitor", "val/loss")
    return {
        "folder": run.name,
        "status": run.status,
        "reason": run.summary.get("reason"),
        "step": run.summary.get("step"),
        "monitor": monitor,
        "score": run.best.get(monitor),
        "age_seconds": round(time.time() - _start_time(run)),
        "differs": {shown_key(key): run.config[key] for key in keys if key in run.config},
    }


def _print_table(entries: list[dict[str, Any]], keys: list[str]) -> None:
    monitors = {entry["monitor"] for entry in entries} - {None}
    rows = []
    for entry in entries:
        score = number(entry["score"])
        if len(monitors) > 1 and entry["score"] is not None:
            score += f" {entry['monitor']}"
        values = [_short(entry["differs"].get(key, "")) for key in keys[:MOST_KEYS]]
        rows.append([entry["folder"], entry["status"], score, _age(entry["age_seconds"]), *values])
    title = monitors.pop() if len(monitors) == 1 else "score"
    answer(table_text(["run", "status", title, "age", *keys[:MOST_KEYS]], rows, len(rows)))
    if len(keys) > MOST_KEYS:
        answer(f"They also differ in {listed(keys[MOST_KEYS:])}; see --json.")


def _short(value: Any) -> str:
    text = show(value)
    return text if len(text) <= LONGEST_VALUE else "…" + text[1 - LONGEST_VALUE :]


def _age(seconds: int) -> str:
    seconds = max(1, seconds)
    return next(f"{seconds // size} {unit}" for unit, size in UNITS.items() if seconds >= size)


def compare(folders: list[Path], metric: str | None, format: str | None, out: Path | None) -> None:
    comparison = Comparison(_runs_in(folders), metric)
    if out is not None:
        _write_comparison(comparison, output_file(out), format)
        answer(f"{WRITERS['table'](comparison)}\nWrote {nearby(expanded(out))}.")
        return
    answer(WRITERS[format or "table"](comparison))
    if format == "csv" and comparison.notes:  # which a CSV file has no room for
        say("\n".join(comparison.notes), sys.stderr)


def _runs_in(folders: list[Path]) -> list[Trial]:
    found: dict[Path, Trial] = {}
    for folder in folders:
        if not (runs := list(runs_under(expanded(folder)))):
            raise UsageError(f"{folder} holds no run.")
        found |= {run.folder.path.resolve(): run for run in runs}
    return list(found.values())


def _write_comparison(comparison: Comparison, out: Path, format: str | None) -> None:
    if any(run.folder.path.resolve() == out.resolve().parent for run in comparison.runs):
        raise UsageError(f"--out {out} lies in a run's folder, among its own files.")
    if out.suffix.lower() in (".html", ".htm"):
        from truestep.reports.study_pages import write_comparison_page

        write_comparison_page(comparison, out)
    elif format := format or BY_SUFFIX.get(out.suffix.lower()):
        write_text(out, WRITERS[format](comparison) + "\n")
    else:
        raise UsageError(f"--out must end in .html, {', '.join(BY_SUFFIX)}, or have a --format.")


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
    answer(f"{status.capitalize()}, at step {summary['step']:,}. {reason}".rstrip())
    header, *rows = metrics_rows(summary)
    if rows:
        answer(table_text(header, rows))
    answer(f"Report: {nearby(run.report_file)}")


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
