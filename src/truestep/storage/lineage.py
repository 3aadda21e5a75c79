"""Where a run came from, and which keys changed on its way, as its run.json says."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truestep.utils.console import nearby

Changes = list[dict[str, Any]]  # each with its `key`, `old`, `new`, and the `step` of the change


@dataclass(frozen=True)
class Fork:
    """The entry `fork` of run.json: the checkpoint from which a run went on."""

    parent: str  # that run's folder, or the checkpoint if it lay in none
    parent_id: str | None  # which stays when the folder moves
    step: int
    changes: Changes  # the parent's until then, and the fork's own
    is_branch: bool  # a sweep shared these updates, which the run would have done the same way

    def describe(self, parent: str | None = None) -> str:
        kind = "branch" if self.is_branch else "fork"
        return f"a {kind} of {parent or nearby(Path(self.parent))} at step {self.step:,}"


def fork_in(record: Mapping[str, Any]) -> Fork | None:
    return Fork(**record["fork"]) if record.get("fork") else None


def changes_on_resume(record: Mapping[str, Any]) -> Changes:
    starts = record.get("starts", [])
    return [one | {"step": start["step"]} for start in starts for one in start.get("changes", [])]


def changes_in(record: Mapping[str, Any]) -> Changes:
    """Return all changes in the order of their time, beginning with those of its ancestors."""
    fork = fork_in(record)
    return [*(fork.changes if fork else ()), *changes_on_resume(record)]
