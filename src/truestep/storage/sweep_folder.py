"""A sweep folder: its plan, and its trials as far as they have come. Needs no torch."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from truestep.keys import key_of
from truestep.storage.files import write_json
from truestep.storage.run_folder import FORMAT_VERSION, RunFolder, read_versioned
from truestep.storage.runs import Trial, read_trial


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
