"""Finding runs, and reading what tables show of them. Needs no torch."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from truestep.errors import UsageError
from truestep.storage.files import write_json
from truestep.storage.migrate import FORMAT_VERSION
from truestep.storage.run_folder import RunFolder, first_start, read_versioned
from truestep.utils.console import nearby
from truestep.utils.keys import OWN_KEYS, flatten, key_of, quoted, show

SEED_KEYS = ("seed", "data.split_seed")


def replicate_keys(has_folds: bool) -> tuple[str, ...]:
    """Runs that differ only in these are one setting. A lone `data.fold` is a user's argument."""
    return (*SEED_KEYS, "data.fold") if has_folds else SEED_KEYS


@dataclass
class Trial:
    name: str  # its folder, relative to the sweep's or as its user would type it
    folder: RunFolder
    overrides: list[str]
    summary: dict[str, Any]
    config: dict[str, Any]  # by dotted key; empty if the trial hasn't started
    record: dict[str, Any] = field(default_factory=dict)

    @property
    def status(self) -> str:
        return self.summary["status"]

    @property
    def best(self) -> dict[str, Any]:
        """The step and the scores of its best checkpoint; empty if there is none."""
        return self.summary.get("best") or {}

    @property
    def test(self) -> dict[str, Any]:
        return self.summary.get("test") or {}

    @property
    def replicate(self) -> tuple[Any, ...]:
        """What tells it from the other runs of its setting."""
        return tuple(self.value(key) for key in replicate_keys(self.has_folds))

    @property
    def has_folds(self) -> bool:
        return self.value("data.folds") is not None

    @property
    def first_start(self) -> dict[str, Any]:
        return first_start(self.record)

    @property
    def fingerprint(self) -> dict[str, str] | None:
        return self.record.get("data", {}).get("fingerprint")

    def value(self, key: str) -> Any:
        """Of a key as on the command line. For a group, that is the option's name."""
        if key in self.config and self.config[key] != {}:
            return self.config[key]
        typed = [override for override in self.overrides if key_of(override) == key]
        return (
            parsed_value(typed[-1].partition("=")[2]) if typed else self.config.get(f"{key}.name")
        )

    def setting(self, key: str) -> str:
        """The value, or the interpolation by which it only follows another key or the folder."""
        typed = {key_of(override): _unescaped(override) for override in self.overrides}.get(key, "")
        if re.fullmatch(r"data\.\w*path", key) and typed and "${" not in typed:
            # As typed, since the config has it as seen from where the checkout was.
            return os.path.abspath(str(parsed_value(typed.partition("=")[2])))  # noqa: PTH100
        follows = "${" in typed and "${oc.env:" not in typed
        return typed.partition("=")[2] if follows else show(self.value(key))

    def rerun_overrides(self) -> list[str]:
        """For a single run, which has no number in a sweep."""
        overrides = []
        for override in self.overrides:
            if re.search(r"\$\{hydra:job\.(num|id)\}", _unescaped(override)):
                value = self.value(key_of(override))
                text = quoted(value) if isinstance(value, str) else show(value)
                override = f"{override.partition('=')[0]}={text}"
            overrides.append(override)
        return [o for o in overrides if not key_of(o).startswith("hydra") and key_of(o) != "code"]


def _unescaped(override: str) -> str:
    return override.replace("\\", "")  # Hydra's sweeper writes ${seed} as $\{seed\}


def parsed_value(text: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return {"null": None, "true": True, "false": False}.get(text.lower(), text.strip("'\""))


def read_trial(name: str, folder: RunFolder, overrides: list[str] | None = None) -> Trial:
    """A folder that is damaged counts as failed."""
    try:
        record, summary = folder.record(), folder.current_summary()
        config = flatten(folder.settings()) if folder.config_file.is_file() else {}
        config.pop(f"data.{OWN_KEYS}", None)
    except UsageError as problem:
        record, config, summary = {}, {}, {"status": "failed", "reason": str(problem)}
    return Trial(name, folder, overrides or record.get("overrides", []), summary, config, record)


def runs_under(top: Path) -> Iterator[Trial]:
    """At any depth, or `top` itself. Other programs write a config.yaml too."""
    if not top.is_dir():
        raise UsageError(f"{top} is not a folder." if top.exists() else f"{top} does not exist.")
    seen = set()
    for path, folders, names in os.walk(top, followlinks=True):
        is_run = "config.yaml" in names and not {"summary.json", "run.json"}.isdisjoint(names)
        is_new = (real := os.path.realpath(path)) not in seen
        seen.add(real)
        visible = [name for name in sorted(folders) if not name.startswith(".")]
        folders[:] = visible if is_new and not is_run else []
        if is_run and is_new:
            yield read_trial(str(nearby(Path(path))), RunFolder(Path(path)))


class SweepFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.plan_file = path / "sweep.json"
        self.table_file = path / "sweep.csv"
        self.report_file = path / "report.html"

    def plan(self) -> dict[str, Any]:
        plan = read_versioned(self.plan_file)
        return {"program": "truestep train", "flags": [], "swept": [], "trials": {}} | plan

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
        """The planned ones, and any other run in the folder. Damage to one spares the rest."""
        planned = self.plan()["trials"]
        found = sorted(file.parent.name for file in self.path.glob("*/config.yaml"))
        names = dict.fromkeys([*planned, *found])
        return [read_trial(name, RunFolder(self.path / name), planned.get(name)) for name in names]

    def swept_keys(self, trials: list[Trial]) -> list[str]:
        """Also keys that differ only because the sweep was started again with another value."""
        typed = dict.fromkeys(key_of(override) for trial in trials for override in trial.overrides)
        differing = [key for key in typed if len({trial.setting(key) for trial in trials}) > 1]
        operational = ("report", "code", "logger", "checkpoint", "trainer.max_minutes", "data._own")
        differing = [key for key in differing if not key.startswith(operational)]
        return list(dict.fromkeys([*self.plan()["swept"], *differing]))
