"""The `ls` command. Nothing here imports torch."""

import sys
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml

from truestep.analysis.settings import differing_keys, is_free, shown_key
from truestep.errors import UsageError, did_you_mean, listed
from truestep.storage.files import strict_json
from truestep.storage.runs import Trial, parsed_value, runs_under
from truestep.utils.console import counted, number, say, table_text
from truestep.utils.environment import expanded
from truestep.utils.keys import show

MOST_KEYS, LONGEST_VALUE = 8, 30
UNITS = {"d": 86400, "h": 3600, "min": 60, "s": 1}


def ls(words: list[str], json: bool) -> None:
    folders = [word for word in words if "=" not in word or Path(word).is_dir()]
    default = "outputs" if Path("outputs").is_dir() else "."
    runs = [run for folder in folders or [default] for run in runs_under(expanded(folder))]
    for run in runs:
        if not run.config:  # it is damaged, and no filter would show it
            say(" ".join(f"Warning: {run.summary.get('reason')}".split()), sys.stderr)
    chosen = _filtered(runs, [word for word in words if word not in folders])
    chosen.sort(key=_start_time)
    keys = sorted(differing_keys([run for run in chosen if run.config]), key=_column_order)
    entries = [_entry(run, keys) for run in chosen]
    if json:
        say(strict_json(entries))
    elif chosen:
        _print_table(entries, list(map(shown_key, keys)))
    elif runs:
        say(f"None of {counted(len(runs), 'run')} matches.")
    else:
        say(f"There is no run in {listed(folders or [default])}.")


def _column_order(key: str) -> tuple[bool, bool]:
    return is_free(key), not key.endswith((".name", "._target_", ".lr", "seed"))


def _filtered(runs: list[Trial], filters: list[str]) -> list[Trial]:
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


def _entry(run: Trial, keys: list[str]) -> dict[str, Any]:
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
    say(table_text(["run", "status", title, "age", *keys[:MOST_KEYS]], rows, len(rows)))
    if len(keys) > MOST_KEYS:
        say(f"They also differ in {listed(keys[MOST_KEYS:])}; see --json.")


def _short(value: Any) -> str:
    text = show(value)
    return text if len(text) <= LONGEST_VALUE else "…" + text[1 - LONGEST_VALUE :]


def _age(seconds: int) -> str:
    seconds = max(1, seconds)
    return next(f"{seconds // size} {unit}" for unit, size in UNITS.items() if seconds >= size)
