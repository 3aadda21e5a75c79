"""A run's spikes on its page, each with the command that goes on from before it."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truestep.storage.lineage import fork_in
from truestep.storage.run_folder import RunFolder, began_in_fit
from truestep.utils.console import nearby
from truestep.utils.keys import quoted


@dataclass
class Burst:
    """A spike that was skipped, or else one with those that directly followed it."""

    first: dict[str, Any]  # as details/spikes has it
    last_step: int
    command: str | None


def bursts_in(folder: RunFolder, summary: Mapping[str, Any]) -> list[Burst]:
    bursts: list[Burst] = []
    restarts = Restarts(folder, summary)
    for step, spike in folder.step_details("spikes").items():
        follows = bursts and bursts[-1].last_step == step - 1
        if follows and not (spike["is_skipped"] or bursts[-1].first["is_skipped"]):
            bursts[-1].last_step = step
            continue
        bursts.append(Burst(spike, step, restarts.before(step, spike)))
    return bursts


class Restarts:
    """The checkpoints from which a run, or the parent of a fork, can start again."""

    def __init__(self, folder: RunFolder, summary: Mapping[str, Any]) -> None:
        self._folder, self._record = folder, folder.record()
        self._checkpoints = folder.kept_checkpoints()
        best = folder.checkpoints / "best.pt"
        if (best_step := (summary.get("best") or {}).get("step")) and best.exists():
            self._checkpoints.setdefault(best_step, best)
        self._of_parent: Restarts | None = None

    def before(self, step: int, spike: Mapping[str, Any]) -> str | None:
        """Return what starts a run before the spike. One from before a fork needs the parent."""
        if (origin := fork_in(self._record)) and not origin.is_branch and step <= origin.step:
            parent = RunFolder(Path(origin.parent))
            if self._of_parent is None and parent.holds_run():
                self._of_parent = Restarts(parent, parent.summary())
            return self._of_parent.before(step, spike) if self._of_parent else None
        latest = max((one for one in self._checkpoints if one < step), default=None)
        fork = None if latest is None else str(nearby(self._checkpoints[latest]))
        if began_in_fit(self._record):
            return _call(fork, spike)
        return _command(self._folder, fork, spike)


def _command(folder: RunFolder, fork: str | None, spike: Mapping[str, Any]) -> str:
    """Return the command that takes the other way at a spike: it skips it, or it doesn't."""
    start = ["train", f"fork={quoted(fork)}"] if fork else ["rerun", str(nearby(folder.path))]
    skips = "false" if spike["is_skipped"] else "true"
    return shlex.join(["truestep", *start, f"trainer.skip_spikes={skips}"])


def _call(fork: str | None, spike: Mapping[str, Any]) -> str:
    settings = ({"fork": fork} if fork else {}) | {"trainer.skip_spikes": not spike["is_skipped"]}
    return f"truestep.fit(…, settings={settings!r})"
