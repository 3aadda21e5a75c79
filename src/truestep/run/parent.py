"""The checkpoint of another run, from which a fork or a branch goes on. It is only ever read."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truestep.config.schema import Change
from truestep.storage.checkpoint_files import CheckpointFiles, run_around
from truestep.storage.code.code_copy import CodeCopy, copy_at_step
from truestep.storage.lineage import Fork, changes_in
from truestep.storage.run_folder import RunFolder

NO_LIMITS: dict[str, Any] = {"causes": [], "cuts": None, "reasons": {}}  # of a lone checkpoint


@dataclass(frozen=True)
class Parent:
    """A checkpoint, with what its run folder adds to it."""

    file: Path
    step: int
    folder: RunFolder
    record: dict[str, Any]
    summary: dict[str, Any]
    best: Path | None  # the file of its best checkpoint at that step, if that is still there
    lacks_best: bool
    is_branch: bool

    @classmethod
    def of(cls, file: Path, checkpoint: dict[str, Any], *, is_branch: bool = False) -> "Parent":
        step, best_step = checkpoint["step"], checkpoint["best_state_dict"]["step"]
        folder = run_around(file)
        best = CheckpointFiles(folder).best_of(file, step, best_step) if best_step else None
        lacks_best = bool(best_step and not best)
        record = folder.record() or {"limits": NO_LIMITS}
        return cls(file, step, folder, record, folder.summary(), best, lacks_best, is_branch)

    def code(self) -> CodeCopy | None:
        return copy_at_step(self.folder.path, self.step)

    def fork(self, changes: Sequence[Change]) -> Fork:
        """Describe a run that goes on from here with these changes."""
        earlier = [change for change in changes_in(self.record) if change["step"] < self.step]
        own = [change.plain() | {"step": self.step} for change in changes]
        return Fork(
            str(self.folder.path), self.record.get("id"), self.step, earlier + own, self.is_branch
        )
