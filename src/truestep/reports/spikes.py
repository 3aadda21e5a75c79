"""A run's spikes on its page, each with the command that goes on from before it."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from truestep.storage.run_folder import RunFolder, first_start
from truestep.utils.console import nearby
from truestep.utils.keys import quoted


@dataclass
class Burst:
    """A spike that was skipped, or else one with those that directly followed it."""

    first: dict[str, Any]  # as details/spikes has it
    last_step: int
    command: str


def bursts_in(folder: RunFolder, summary: Mapping[str, Any]) -> list[Burst]:
    checkpoints = folder.kept_checkpoints()
    best = folder.checkpoints / "best.pt"
    if (best_step := (summary.get("best") or {}).get("step")) and best.exists():
        checkpoints.setdefault(best_step, best)
    is_from_fit = first_start(folder.record()).get("command") == "truestep.fit"
    bursts: list[Burst] = []
    for step, spike in folder.step_details("spikes").items():
        follows = bursts and bursts[-1].last_step == step - 1
        if follows and not (spike["is_skipped"] or bursts[-1].first["is_skipped"]):
            bursts[-1].last_step = step
            continue
        before = max((one for one in checkpoints if one < step), default=None)
        fork = None if before is None else str(nearby(checkpoints[before]))
        command = _call(fork, spike) if is_from_fit else _command(folder, fork, spike)
        bursts.append(Burst(spike, step, command))
    return bursts


def _command(folder: RunFolder, fork: str | None, spike: Mapping[str, Any]) -> str:
    """Return the command that takes the other way at a spike: it skips it, or it doesn't."""
    start = ["train", f"fork={quoted(fork)}"] if fork else ["rerun", str(nearby(folder.path))]
    skips = "false" if spike["is_skipped"] else "true"
    return shlex.join(["truestep", *start, f"trainer.skip_spikes={skips}"])


def _call(fork: str | None, spike: Mapping[str, Any]) -> str:
    settings = ({"fork": fork} if fork else {}) | {"trainer.skip_spikes": not spike["is_skipped"]}
    return f"truestep.fit(…, settings={settings!r})"
