"""Finding runs and a sweep's trials, and reading what tables show of them. Needs no torch."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np

from truestep.errors import UsageError
from truestep.storage.files import write_json
from truestep.storage.lineage import fork_in
from truestep.storage.migrate import FORMAT_VERSION, data_seen, with_added_keys
from truestep.storage.run_folder import RunFolder, first_start, read_versioned
from truestep.utils.concealing import MASK, conceal_override, masked
from truestep.utils.console import nearby
from truestep.utils.keys import OWN_KEYS, flatten, is_validation, key_of, quoted, show

# A DataLoader's part of the fingerprint. Runs that differ only in it have the same data.
ORDER = "its order"
SEED_KEYS = ("seed", "data.split_seed")
# A later start of a sweep may set these otherwise, and they still don't count as swept.
OPERATIONAL = (
    "report",
    "code",
    "logger",
    "checkpoint",
    "trainer.max_minutes",
    "data._own",
    "sweep.",
)


def replicate_keys(has_folds: bool) -> tuple[str, ...]:
    """Return the keys in which the runs of one setting differ."""
    # Without `data.folds`, `data.fold` is an argument of the user's dataset.
    return (*SEED_KEYS, "data.fold") if has_folds else SEED_KEYS


@dataclass
class Curve:
    """The finite values of one key in metrics.jsonl."""

    steps: np.ndarray
    values: np.ndarray
    ends_in_nan: bool = False


def curves_in(lines: Iterable[Mapping[str, Any]]) -> dict[str, Curve]:
    """Return the curves of the losses, the validation metrics and the clipping."""
    logged = defaultdict(list)
    for line in lines:
        for key, value in line.items():
            is_wanted = key in ("train/loss", "clip_fraction") or is_validation(key)
            if is_wanted and (value is None or is_number(value)):
                logged[key].append((line["step"], value))
    curves = {}
    for key, points in logged.items():
        steps, values = np.array(points, float).T
        if (is_finite := np.isfinite(values)).any():
            curves[key] = Curve(steps[is_finite], values[is_finite], not is_finite[-1])
    return curves


@dataclass(eq=False)
class Trial:
    """A run as it is read from its folder, whether or not it belongs to a sweep."""

    name: str  # its folder, relative to the sweep's or as its user would type it
    folder: RunFolder
    overrides: list[str]
    summary: dict[str, Any]
    config: dict[str, Any]  # by dotted key; empty if the trial hasn't started
    record: dict[str, Any]  # run.json

    def __post_init__(self) -> None:
        summary = self.summary
        self.status: str = summary["status"]
        self.best: dict[str, Any] = summary.get("best") or {}  # the best step, with its scores
        self.test: dict[str, Any] = summary.get("test") or {}
        total = summary.get("total_steps")
        self.progress = summary["step"] / total if total else 0.0  # the share of its updates
        self.first_start, self.fork = first_start(self.record), fork_in(self.record)
        sources = self.record.get("data", {}).get("fingerprint") or {}
        self.fingerprint = {name: one for name, one in sources.items() if name != ORDER} or None
        self.typed_values = {key_of(one): one.partition("=")[2] for one in self.overrides}
        self.has_folds = self.value("data.folds") is not None
        self.fold = self.value("data.fold") if self.has_folds else None
        # What tells it from the other runs of its setting.
        self.replicate = tuple(self.value(key) for key in replicate_keys(self.has_folds))
        self.seeds = self.replicate[: len(SEED_KEYS)]  # which its other folds share

    def score(self, metric: str) -> float | None:
        """Return a validation or test score of the best checkpoint, if it is a finite number."""
        value = (self.best | self.test).get(metric)
        return value if is_number(value) and math.isfinite(value) else None

    @cached_property
    def curves(self) -> dict[str, Curve]:
        return curves_in(self.folder.metrics())

    def steps_of(self, key: str) -> list[int]:
        return self.curves[key].steps.astype(int).tolist() if key in self.curves else []

    def logged(self, key: str) -> dict[int, float]:
        """Return one of the curves, by step."""
        values = self.curves[key].values.tolist() if key in self.curves else []
        return dict(zip(self.steps_of(key), values, strict=True))

    def last(self, metric: str) -> float | None:
        """Return a metric's last logged value, if that is a number."""
        curve = self.curves.get(metric)
        return float(curve.values[-1]) if curve and not curve.ends_in_nan else None

    @cached_property
    def budget(self) -> dict[str, float]:
        """The examples and tokens that it has seen, and its model's parameters."""
        found = {"parameters": self.record.get("parameters")}
        found |= data_seen(self.summary, self.record, self.config)
        return {measure: amount for measure, amount in found.items() if amount}

    def value(self, key: str) -> Any:
        """Return the value of a command-line key. For a group, that is the option's name."""
        if key in self.config and self.config[key] != {}:
            return self.config[key]
        typed = self.typed_values.get(key)
        return parsed_value(typed) if typed is not None else self.config.get(f"{key}.name")

    def as_typed(self, key: str) -> str:
        """Return a key's value as text, or the interpolation by which it follows another key."""
        typed = _unescaped(self.typed_values.get(key, ""))
        if re.fullmatch(r"data\.\w*path", key) and typed and "${" not in typed:
            # As typed, since the config has it as seen from where the checkout was.
            return os.path.abspath(str(parsed_value(typed)))  # noqa: PTH100
        follows = "${" in typed and "${oc.env:" not in typed
        return masked(typed if follows else show(self.value(key)))

    def rerun_overrides(self) -> list[str]:
        """Return its overrides for a single run, which has no number in a sweep."""
        overrides = []
        for override in self.overrides:
            if re.search(r"\$\{hydra:job\.(num|id)\}", _unescaped(override)):
                value = self.value(key_of(override))
                text = quoted(value) if isinstance(value, str) else show(value)
                override = f"{override.partition('=')[0]}={text}"
            overrides.append(override)
        own = [one for one in overrides if key_of(one) != "code"]
        return [one for one in own if not key_of(one).startswith(("hydra", "sweep."))]


def _unescaped(override: str) -> str:
    return override.replace("\\", "")  # Hydra's sweeper writes ${seed} as $\{seed\}


def is_number(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float)


def parsed_value(text: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return {"null": None, "true": True, "false": False}.get(text.lower(), text.strip("'\""))


def read_trial(name: str, folder: RunFolder, overrides: list[str] | None = None) -> Trial:
    """Read a run's folder. One that is damaged counts as failed."""
    try:
        record, summary = folder.record(), folder.current_summary()
        config = flatten(folder.config(whole=False)) if folder.config_file.is_file() else {}
        config.pop(f"data.{OWN_KEYS}", None)
        config = with_added_keys(config)
        config = _without_secrets(config, folder)
    except UsageError as problem:
        record, config, summary = {}, {}, {"status": "failed", "reason": str(problem)}
    return Trial(name, folder, overrides or record.get("overrides", []), summary, config, record)


def _without_secrets(config: dict[str, Any], folder: RunFolder) -> dict[str, Any]:
    """Make runs alike that differ only in their secrets, unless a sweep has varied those."""
    secret = [key for key, value in config.items() if isinstance(value, str) and "${" in value]
    swept = SweepFolder(folder.path.parent).plan()["swept"] if secret else ()
    config = config | {key: masked(config[key]) for key in secret if key not in swept}
    return {key: value for key, value in config.items() if value != MASK}


def runs_under(top: Path, *, with_waiting: bool = False) -> Iterator[Trial]:
    """Yield the runs at any depth under `top`, or `top` itself if it is one.

    `with_waiting` adds the trials that a sweep has submitted without waiting for them.
    """
    if not top.is_dir():
        raise UsageError(f"{top} is not a folder." if top.exists() else f"{top} does not exist.")
    seen = set()
    for path, folders, names in os.walk(top, followlinks=True):
        # Other programs write a config.yaml too.
        is_run = "config.yaml" in names and not {"summary.json", "run.json"}.isdisjoint(names)
        real = os.path.realpath(path)
        is_new = real not in seen
        seen.add(real)
        visible = [name for name in sorted(folders) if not name.startswith(".")]
        folders[:] = visible if is_new and not is_run else []
        if is_run and is_new:
            yield read_trial(str(nearby(Path(path))), RunFolder(Path(path)))
        elif with_waiting and is_new and (sweep := SweepFolder(Path(path))).jobs_file.exists():
            yield from sweep.waiting_trials()


class SweepFolder:
    """Reads a sweep's plan and trials, and adds to the plan."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.plan_file = path / "sweep.json"
        self.jobs_file = path / "slurm.json"  # of a sweep that isn't waited for
        self.table_file = path / "sweep.csv"
        self.report_file = path / "report.html"

    def plan(self) -> dict[str, Any]:
        """Return sweep.json: the swept keys, and each trial's overrides by its folder's name."""
        plan = read_versioned(self.plan_file)
        plan = {"program": "truestep train", "flags": [], "swept": [], "trials": {}} | plan
        for overrides in (plan["flags"], *plan["trials"].values()):  # an older sweep has secrets
            overrides[:] = map(conceal_override, overrides)
        return plan

    def add_to_plan(
        self, trials: Mapping[str, list[str]], swept: Iterable[str], **notes: Any
    ) -> None:
        plan = {**(before := self.plan()), **notes, "format_version": FORMAT_VERSION}
        plan["swept"] = list(dict.fromkeys([*plan["swept"], *swept]))
        # A grid that is completed gets its own order, whichever trials ran first.
        completes = before.get("early_stopping") and not plan.get("early_stopping")
        plan["trials"] = {**(trials if completes else {}), **plan["trials"], **trials}
        if plan != before:
            write_json(self.plan_file, plan)

    def trials(self) -> list[Trial]:
        """Read the planned trials, and any other run in the folder."""
        planned = self.plan()["trials"]
        found = sorted(file.parent.name for file in self.path.glob("*/config.yaml"))
        names = dict.fromkeys([*planned, *found])
        return [read_trial(name, RunFolder(self.path / name), planned.get(name)) for name in names]

    def waiting_trials(self) -> Iterator[Trial]:
        """Yield the planned trials that haven't started. Their config is only what was typed."""
        with suppress(UsageError):  # a plan that can't be read hides no other run
            for name, overrides in self.plan()["trials"].items():
                if not (folder := RunFolder(self.path / name)).config_file.exists():
                    trial = read_trial(str(nearby(folder.path)), folder, overrides)
                    trial.config = {key: trial.value(key) for key in trial.typed_values}
                    yield trial

    def swept_keys(self, trials: list[Trial]) -> list[str]:
        """Return the swept keys, and those that a later start of the sweep set otherwise."""
        typed = dict.fromkeys(key for trial in trials for key in trial.typed_values)
        differing = [key for key in typed if len({trial.as_typed(key) for trial in trials}) > 1]
        differing = [key for key in differing if not key.startswith(OPERATIONAL)]
        return list(dict.fromkeys([*self.plan()["swept"], *differing]))
