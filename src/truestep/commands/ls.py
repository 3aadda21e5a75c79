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
    for run in (run for run in runs if not run.config):  # which no filter would show
        say(" ".join(f"Warning: {run.summary.get('reason')}".split()), sys.stderr)
    chosen = _filtered(runs, [word for word in words if word not in folders])
    chosen.sort(key=_began)
    keys = sorted(differing_keys([run for run in chosen if run.config]), key=_prominence)
    if json:
        say(strict_json([_entry(run, keys) for run in chosen]))
    elif chosen:
        _print_table(chosen, keys)
    elif runs:
        say(f"None of {counted(len(runs), 'run')} matches.")
    else:
        say(f"There is no run in {listed(folders or [default])}.")


def _prominence(key: str) -> tuple[bool, bool]:
    return is_free(key), not key.endswith((".name", "._target_", ".lr", "seed"))


def _filtered(runs: list[Trial], filters: list[str]) -> list[Trial]:
    known = {"status", *map(shown_key, everything := {key for run in runs for key in run.config})}
    chosen = list(runs)
    for key, _, wanted in (word.lstrip("+").partition("=") for word in filters):
        if runs and key not in known | everything:
            raise UsageError(f"No run here has the key {key}.{did_you_mean(key, known)}")
        values = _alternatives(wanted)
        chosen = [run for run in chosen if any(_equal(_value(run, key), one) for one in values)]
    return chosen


def _alternatives(text: str) -> list[Any]:
    """`a,b` is either, as in a sweep. A path may be typed as it was for the run."""
    if text.startswith("["):
        with suppress(yaml.YAMLError):
            return [[parsed_value(show(item)) for item in yaml.safe_load(text)]]
    words = [text, *text.split(",")]
    paths = [str(Path(word).absolute()) for word in words]
    return [*words, *map(parsed_value, words), *paths]


def _value(run: Trial, key: str) -> Any:
    return run.status if key == "status" else run.config.get(key, run.config.get(f"{key}.name"))


def _equal(first: Any, second: Any) -> bool:
    return first == second and isinstance(first, bool) == isinstance(second, bool)


def _began(run: Trial) -> float:
    with suppress(LookupError, TypeError, ValueError):
        return datetime.fromisoformat(run.first_start["time"]).timestamp()
    return run.folder.config_file.stat().st_mtime


def _score(run: Trial) -> tuple[str | None, Any]:
    monitor = run.summary.get("monitor", "val/loss")
    return monitor, run.best.get(monitor)


def _entry(run: Trial, keys: list[str]) -> dict[str, Any]:
    monitor, score = _score(run)
    return {
        "folder": run.name,
        "status": run.status,
        "reason": run.summary.get("reason"),
        "step": run.summary.get("step"),
        "monitor": monitor,
        "score": score,
        "age_seconds": round(time.time() - _began(run)),
        "differs": {shown_key(key): run.config[key] for key in keys if key in run.config},
    }


def _print_table(runs: list[Trial], keys: list[str]) -> None:
    monitors = {_score(run)[0] for run in runs} - {None}
    rows = []
    for run in runs:
        monitor, score = _score(run)
        which = f" {monitor}" if len(monitors) > 1 and score is not None else ""
        values = [_short(run.config[key]) if key in run.config else "" for key in keys[:MOST_KEYS]]
        rows.append([run.name, run.status, number(score) + which, _age(_began(run)), *values])
    title = str(monitors.pop()) if len(monitors) == 1 else "score"
    header = ["run", "status", title, "age", *map(shown_key, keys[:MOST_KEYS])]
    say(table_text(header, rows, len(rows)))
    if len(keys) > MOST_KEYS:
        say(f"They also differ in {listed(list(map(shown_key, keys[MOST_KEYS:])))}; see --json.")


def _short(value: Any) -> str:
    text = show(value)
    return text if len(text) <= LONGEST_VALUE else "…" + text[1 - LONGEST_VALUE :]


def _age(began: float) -> str:
    seconds = max(1.0, time.time() - began)
    return next(f"{seconds // size:.0f} {unit}" for unit, size in UNITS.items() if seconds >= size)
