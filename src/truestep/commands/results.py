"""The commands that read results: `ls`, `compare` and `report`. Nothing here imports torch."""

import math
import shlex
import sys
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml

from truestep.analysis.comparison import Comparison
from truestep.analysis.differences import differing_keys, is_free, parents_of, shown_key
from truestep.analysis.findings import all_findings, findings, general_findings
from truestep.analysis.scores import Rule
from truestep.analysis.study import find_key
from truestep.analysis.sweep_study import SweepStudy
from truestep.analysis.transfer import large_run_commands
from truestep.errors import UsageError, did_you_mean, listed
from truestep.reports.formats import WRITERS, as_text, csv_text
from truestep.reports.tables import effects_table, ranking_rows, trial_rows
from truestep.storage.files import output_file, strict_json, write_text
from truestep.storage.run_folder import RunFolder
from truestep.storage.runs import SweepFolder, Trial, parsed_value, runs_under
from truestep.utils.console import answer, counted, metrics_rows, nearby, number, say, table_text
from truestep.utils.environment import expanded
from truestep.utils.keys import show

BY_SUFFIX = {".txt": "table", ".md": "markdown", ".tex": "latex", ".csv": "csv", ".json": "json"}
FIGURES, PAGES = (".pdf", ".svg", ".png"), (".html", ".htm")
MOST_ROWS = 20
MOST_KEYS, LONGEST_VALUE = 8, 30
UNITS = {"d": 86400, "h": 3600, "min": 60, "s": 1}


def ls(words: list[str], json: bool) -> None:
    folders, filters = _folders_and_filters(words)
    default = "outputs" if Path("outputs").is_dir() else "."
    tops = map(expanded, folders or [default])
    runs = [run for top in tops for run in runs_under(top, with_waiting=True)]
    for run in runs:
        if not run.config and run.status != "waiting":  # it is damaged, and no filter would show it
            say(" ".join(f"Warning: {run.summary.get('reason')}".split()), sys.stderr)
    chosen = _matching_runs(runs, filters)
    chosen.sort(key=_start_time)
    keys = sorted(_keys_to_show(chosen), key=_column_order)
    parents = parents_of(runs)
    entries = [_json_entry(run, keys, parents.get(run)) for run in chosen]
    if json:
        answer(strict_json(entries))
    elif chosen:
        _print_table(entries, list(map(shown_key, keys)))
    elif runs:
        answer(f"None of {counted(len(runs), 'run')} matches.")
    else:
        answer(f"There is no run in {listed(folders or [default])}.")


def _folders_and_filters(words: list[str]) -> tuple[list[str], list[str]]:
    folders = [word for word in words if "=" not in word or Path(word).is_dir()]
    return folders, [word for word in words if word not in folders]


def _keys_to_show(runs: list[Trial]) -> list[str]:
    """Return the keys in which the runs differ. Of those that wait, only the typed are known."""
    started = [run for run in runs if run.config and run.status != "waiting"]
    waiting = [run for run in runs if run.status == "waiting"]
    typed = dict.fromkeys(key for run in waiting for key in run.config)
    differing = [key for key in typed if len({show(run.value(key)) for run in runs}) > 1]
    return list(dict.fromkeys([*differing_keys(started), *differing]))


def _column_order(key: str) -> tuple[bool, bool]:
    return is_free(key), not key.endswith((".name", "._target_", ".lr", "seed"))


def _matching_runs(runs: list[Trial], filters: list[str]) -> list[Trial]:
    everything = {key for run in runs for key in run.config}
    known = {"status", *map(shown_key, everything)}
    chosen = list(runs)
    for key, _, wanted in (word.lstrip("+").partition("=") for word in filters):
        key = key if key in known else find_key(key, sorted(everything)) or key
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
    with suppress(FileNotFoundError):
        return run.folder.config_file.stat().st_mtime
    return math.inf  # it is still waiting


def _latest_step(run: Trial) -> int:
    """Return how far a run is. While it trains, its metrics are ahead of its summary."""
    lines = run.folder.metrics() if run.status == "running" else ()
    return max([run.summary.get("step") or 0, *(line["step"] for line in lines)])


def _json_entry(run: Trial, keys: list[str], parent: str | None) -> dict[str, Any]:
    monitor = run.summary.get("monitor", "val/loss")
    return {
        "folder": run.name,
        "status": run.status,
        "reason": run.summary.get("reason"),
        "step": _latest_step(run),
        "total_steps": run.summary.get("total_steps"),
        "monitor": monitor,
        "score": run.best.get(monitor),
        "age_seconds": round(max(0, time.time() - _start_time(run))),
        "fork": run.fork and {"parent": parent, "step": run.fork.step},
        "differs": {shown_key(key): run.config[key] for key in keys if key in run.config},
    }


def _print_table(entries: list[dict[str, Any]], keys: list[str]) -> None:
    monitors = {entry["monitor"] for entry in entries} - {None}
    rows, has_forks = [], any(entry["fork"] for entry in entries)
    has_unfinished = any(entry["status"] != "finished" for entry in entries)
    for entry in entries:
        score = number(entry["score"])
        if len(monitors) > 1 and entry["score"] is not None:
            score += f" {entry['monitor']}"
        values = [_short(entry["differs"].get(key, "")) for key in keys[:MOST_KEYS]]
        if fork := entry["fork"]:
            values.append(f"{fork['parent']} at step {fork['step']:,}")
        state = [entry["status"], *[_progress(entry)] * has_unfinished]
        rows.append([entry["folder"], *state, score, _age(entry["age_seconds"]), *values])
    title = monitors.pop() if len(monitors) == 1 else "score"
    header = ["run", "status", *["step"] * has_unfinished, title, "age", *keys[:MOST_KEYS]]
    header += ["forked from"] * has_forks
    answer(table_text(header, rows, len(rows)))
    if len(keys) > MOST_KEYS:
        answer(f"They also differ in {listed(keys[MOST_KEYS:])}; see --json.")


def _progress(entry: dict[str, Any]) -> str:
    return f"{entry['step']:,}/{entry['total_steps']:,}" if entry["total_steps"] else ""


def _short(value: Any) -> str:
    text = show(value)
    return text if len(text) <= LONGEST_VALUE else "…" + text[1 - LONGEST_VALUE :]


def _age(seconds: int) -> str:
    ages = (f"{seconds // size} {unit}" for unit, size in UNITS.items() if seconds >= size)
    return next(ages, "0 s")


def compare(
    words: list[str],
    metric: str | None,
    by: list[str] | None,
    score: Rule | None,
    pivot: str | None,
    x: str | None,
    format: str | None,
    out: list[Path] | None,
) -> None:
    folders, filters = _folders_and_filters(words)
    if not (runs := _matching_runs(found := _runs_in(folders), filters)):
        raise UsageError(f"None of {counted(len(found), 'run')} matches {' '.join(filters)}.")
    conditions = by and [key for keys in by for key in keys.strip("[]").split(",") if key]
    comparison = Comparison(runs, metric, conditions, score)
    pivot = pivot and comparison.key_named(pivot, "--pivot")
    x = x if x in (None, "step", "examples", "tokens") else comparison.key_named(x, "--x")
    if not out:
        answer(WRITERS[format or "table"](comparison, pivot))
        if format == "csv" and (notes := all_findings(comparison)):  # which CSV has no room for
            say("\n".join(notes), sys.stderr)
        return
    files = list(map(output_file, out))
    _refuse_outputs(files, found, format)
    written = [_write_comparison(comparison, file, format, pivot, x) for file in files]
    answer("\n".join([WRITERS["table"](comparison, pivot), *written]))


def _runs_in(folders: list[str]) -> list[Trial]:
    if not folders:
        raise UsageError("Name the runs to compare, or a folder of them, before any filter.")
    found: dict[Path, Trial] = {}
    for folder in folders:
        if not (runs := list(runs_under(expanded(folder)))):
            raise UsageError(f"{folder} holds no run.")
        found |= {run.folder.path.resolve(): run for run in runs}
    return list(found.values())


def _refuse_outputs(files: list[Path], runs: list[Trial], format: str | None) -> None:
    """Raise before anything is written, if one of the files can't be."""
    for out in files:
        suffix = out.suffix.lower()
        if any(run.folder.path.resolve() == out.resolve().parent for run in runs):
            raise UsageError(f"--out {out} lies in a run's folder, among its own files.")
        if not (format or suffix in (*FIGURES, *PAGES, *BY_SUFFIX)):
            known = ", ".join([*FIGURES, ".html", *BY_SUFFIX])
            raise UsageError(f"--out must end in {known}, or have a --format.")
        if suffix in FIGURES:
            from truestep.reports.paper_figure import numbers_file  # matplotlib takes a while

            if (numbers := numbers_file(out)) in files:
                raise UsageError(f"{numbers} gets the figure's numbers. Choose another --out.")


def _write_comparison(
    comparison: Comparison, out: Path, format: str | None, pivot: str | None, x: str | None
) -> str:
    """Write one file, and return the line that says so."""
    if (suffix := out.suffix.lower()) in FIGURES:
        from truestep.reports.paper_figure import write_figure
        from truestep.reports.study_figures import main_plot

        key = write_figure(comparison, main_plot(comparison, comparison.metric, x, pivot), out)
        numbers = nearby(out.with_suffix(".csv"))
        return f"Wrote {nearby(out)}, with its numbers in {numbers}. {key}".rstrip()
    if suffix in PAGES:
        from truestep.reports.study_pages import write_comparison_page

        write_comparison_page(comparison, out, x, pivot)
    else:
        write_text(out, WRITERS[format or BY_SUFFIX[suffix]](comparison, pivot) + "\n")
    return f"Wrote {nearby(out)}."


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
    study = SweepStudy(folder)
    write_text(folder.table_file, csv_text(trial_rows(study), "\r\n"))
    header, *rows = ranking_rows(study)
    for ranking in study.rankings:
        own, rows = rows[: len(ranking.settings)], rows[len(ranking.settings) :]
        say(f"\n{table_text(header, own, MOST_ROWS)}")
        _say_each(findings(study, ranking))
    _say_each(general_findings(study))
    if effects := effects_table(study):
        say(f"\n{as_text(effects)}\n{effects.legend}\n")
    if bests := [ranking.best for ranking in study.rankings if ranking.best]:
        which = "settings" if len(bests) > 1 else "setting"
        say("\n  ".join([f"To run the best {which} again:", *map(study.rerun_command, bests)]))
    if commands := large_run_commands(study):
        say("\n  ".join(["For the large run, with your own size in place of this one:", *commands]))
    if with_page and len(bests) == 1:
        leader = shlex.quote(str(nearby(bests[0].scored[0].folder.path)))
        say(f"To draw the page of its first trial:\n  truestep report {leader}")
    if with_page:
        from truestep.reports.study_pages import write_sweep_page

        write_sweep_page(study)
    say(f"Report: {nearby(folder.report_file if with_page else folder.table_file)}")


def _say_each(sentences: list[str]) -> None:
    if sentences:
        say("".join(f"\n- {sentence}" for sentence in sentences))
