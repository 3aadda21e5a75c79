"""Deciding what a job does with its folder: begin, resume, or leave it as it is. Only reads."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from truestep.config.changes import Change, changes_between
from truestep.data.spec import DataSpec
from truestep.engine.loop import Trainer
from truestep.engine.ranks import Ranks
from truestep.errors import UsageError, listed
from truestep.keys import quoted
from truestep.options import OnResume
from truestep.run.job import Job
from truestep.storage.checkpoint_files import CheckpointFiles
from truestep.storage.run_folder import RunFolder


@dataclass
class Start:
    run: str  # the folder, as an override names it
    summary: dict[str, Any] = field(default_factory=dict)  # as the last start left it
    record: dict[str, Any] = field(default_factory=dict)
    is_over: bool = False  # finished or diverged, and nothing new is asked
    source: Path | None = None
    checkpoint: dict[str, Any] | None = None
    changes: list[Change] = field(default_factory=list)

    @property
    def stored_spec(self) -> DataSpec | None:
        return DataSpec.from_checkpoint(self.checkpoint) if self.checkpoint else None

    def earlier_threads(self, ranks: Ranks) -> int | None:
        machine = self.checkpoint["machine"] if self.checkpoint else {}
        return machine["threads"] if machine.get("ranks") == ranks.world_size else None

    def check_data(self, fingerprint: dict[str, str], ranks: Ranks) -> None:
        if any(other != fingerprint for other in ranks.gather(fingerprint)):
            raise UsageError("The ranks have read different data. Give every node the same files.")
        earlier = self.checkpoint["data"] if self.checkpoint else fingerprint
        if changed := [k for k in earlier | fingerprint if earlier.get(k) != fingerprint.get(k)]:
            raise UsageError(
                f"The data has changed since this run began ({listed(changed)}). Put the original "
                f"back, or start a new run from these weights with init_from={self.run}."
            )

    def restore(self, trainer: Trainer) -> None:
        """Load the checkpoint, if there is one. A change that no update would use is refused."""
        if self.checkpoint is None:
            return
        trainer.state.load_state_dict(self.checkpoint)
        step, total = trainer.history.step, trainer.total_steps
        applied = [change for change in self.changes if change.alters_experiment]
        if applied and step >= total:
            raise UsageError(
                f"{listed(applied)} would have no effect: the run has done {step:,} updates, "
                f"and its length would be {total:,}. Raise trainer.epochs or trainer.max_steps."
            )
        if applied and trainer.best.out_of_patience:
            raise UsageError(
                f"{listed(applied)} would have no effect: the run has stopped early. "
                "Raise trainer.patience, or set it to null."
            )

    def refuse_another_experiment(self) -> None:
        if refused := [change for change in self.changes if change.rule == OnResume.REFUSED]:
            raise UsageError(
                f"A run can't resume with {listed(refused)}: that is another experiment. "
                f"To start one from this run's weights, use init_from={self.run}."
            )


def plan_start(job: Job, files: CheckpointFiles) -> Start:
    folder, run = RunFolder(job.folder), quoted(str(job.shown))
    if not folder.holds_run():
        if files.last.exists() or (folder.metrics_file.exists() and not folder.record()):
            raise UsageError(f"{job.folder} holds results but no config.yaml. Choose another one.")
        return Start(run)
    start = Start(run, folder.summary(), folder.record())
    status = start.summary.get("status")
    start.changes = changes_between(folder.config(), job.config, job.incidental)
    if status == "failed" and not start.summary.get("step") and not files.last.exists():
        return Start(run)  # it never trained, so there is nothing to protect
    different = [change for change in start.changes if change.rule != OnResume.FREE]
    if different and not job.asked_to_resume:
        raise UsageError(
            f"{job.folder} holds a run with another config ({listed(different)}). "
            f"Choose another hydra.run.dir, or continue that run with resume={run}."
        )
    start.refuse_another_experiment()
    if status in ("finished", "diverged") and not any(c.alters_experiment for c in start.changes):
        start.is_over = True
    elif newest := files.newest():
        start.source, start.checkpoint = newest
        # config.yaml may have been edited, or be ahead of the checkpoint.
        start.changes = changes_between(start.checkpoint["config"], job.config, job.incidental)
        start.refuse_another_experiment()
    return start
