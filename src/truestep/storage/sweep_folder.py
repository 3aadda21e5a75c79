"""A sweep folder: its plan, and its trials as far as they have come. Needs no torch."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truestep.errors import UsageError
from truestep.keys import flatten, key_of, quoted, show
from truestep.storage.files import write_json
from truestep.storage.run_folder import FORMAT_VERSION, RunFolder, read_versioned


@dataclass
class Trial:
    name: str  # its folder, relative to the sweep's
    folder: RunFolder
    overrides: list[str]
    summary: dict[str, Any]
    config: dict[str, Any]  # by dotted key; empty if the trial hasn't started

    @property
    def status(self) -> str:
        return self.summary["status"]

    @property
    def best(self) -> dict[str, Any]:
        """The step and the scores of its best checkpoint; empty if there is none."""
        return self.summary.get("best") or {}

    def value(self, key: str) -> Any:
        """Of a key as on the command line. For a group, that is the option's name."""
        if key in self.config and self.config[key] != {}:
            return self.config[key]
        typed = [override for override in self.overrides if key_of(override) == key]
        return _parsed(typed[-1].partition("=")[2]) if typed else self.config.get(f"{key}.name")

    def setting(self, key: str) -> str:
        """The value, or the interpolation by which it only follows another key or the folder."""
        typed = {key_of(override): _unescaped(override) for override in self.overrides}.get(key, "")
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
        return [override for override in overrides if not key_of(override).startswith("hydra")]


def _unescaped(override: str) -> str:
    return override.replace("\\", "")  # Hydra's sweeper writes ${seed} as $\{seed\}


def _parsed(text: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return {"null": None, "true": True, "false": False}.get(text.lower(), text.strip("'\""))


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
        plan = {**self.plan(), **notes, "format_version": FORMAT_VERSION}
        plan["swept"] = list(dict.fromkeys([*plan["swept"], *swept]))
        plan["trials"] = plan["trials"] | dict(trials)
        write_json(self.plan_file, plan)

    def trials(self) -> list[Trial]:
        """The planned ones, and any other run in the folder. Damage to one spares the rest."""
        planned = self.plan()["trials"]
        found = sorted(file.parent.name for file in self.path.glob("*/config.yaml"))
        return [self._trial(name, planned.get(name)) for name in dict.fromkeys([*planned, *found])]

    def _trial(self, name: str, overrides: list[str] | None) -> Trial:
        folder = RunFolder(self.path / name)
        try:
            overrides = overrides or folder.record().get("overrides", [])
            config = flatten(folder.config()) if folder.holds_run() else {}
            summary = folder.current_summary()
        except UsageError as problem:
            config, summary = {}, {"status": "failed", "reason": str(problem)}
        return Trial(name, folder, overrides or [], summary, config)

    def swept_keys(self, trials: list[Trial]) -> list[str]:
        """Also keys that differ only because the sweep was started again with another value."""
        typed = dict.fromkeys(key_of(override) for trial in trials for override in trial.overrides)
        differing = [key for key in typed if len({trial.setting(key) for trial in trials}) > 1]
        operational = ("report", "logger", "checkpoint", "trainer.max_minutes")
        differing = [key for key in differing if not key.startswith(operational)]
        return list(dict.fromkeys([*self.plan()["swept"], *differing]))
