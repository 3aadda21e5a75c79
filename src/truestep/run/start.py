"""Deciding, without a write, what a job does with its folder: begin, fork, resume, or nothing."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from truestep.adapters.plan import Plan
from truestep.config.schema import Change, Config, changes_between
from truestep.data.spec import DataSpec
from truestep.distributed.ranks import Ranks
from truestep.engine.loop import Trainer
from truestep.errors import UsageError, listed, reason_for
from truestep.run.components import load_data
from truestep.run.given_objects import describe_all, refuse_other_objects
from truestep.run.job import Job
from truestep.run.parent import Parent
from truestep.storage.checkpoint_files import (
    CheckpointFiles,
    checkpoint_to_fork,
    read_run_checkpoint,
)
from truestep.storage.migrate import ReadingRules, earlier_defaults, reading_rules
from truestep.storage.run_folder import RunFolder, files_with_own_names, refuse_foreign_files
from truestep.utils.console import log, nearby
from truestep.utils.keys import quoted
from truestep.utils.options import OnResume


def differing_sources(first: Mapping[str, str], second: Mapping[str, str]) -> list[str]:
    """Name the sources in which two fingerprints of the data differ."""
    return [key for key in {**first, **second} if first.get(key) != second.get(key)]


def describe_machine(config: Config, trainer: Trainer) -> dict[str, Any]:
    """Return all that decides float rounding, beside the config."""
    ranks = trainer.model.ranks
    return {
        "device": ranks.device.type,
        "precision": trainer.precision.name,
        "ranks": ranks.world_size,
        "distributed": config.distributed.mode(ranks.world_size),
        "micro_batch_size": config.trainer.micro_batch_size,
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
    }


@dataclass
class Start:
    """What a job found in its folder."""

    run: str  # the folder, as an override names it
    summary: dict[str, Any] = field(default_factory=dict)  # as the last start left it
    record: dict[str, Any] = field(default_factory=dict)
    is_over: bool = False  # finished or diverged, and nothing new is asked
    source: Path | None = None  # the file of the checkpoint, if that is the run's own
    parent: Parent | None = None  # or else, where it is from
    checkpoint: dict[str, Any] | None = None
    changes: list[Change] = field(default_factory=list)
    earlier_defaults: dict[str, float] = field(default_factory=dict)  # of `optimizer`

    def complete(self, config: Config) -> None:
        """Give keys that the command leaves open the defaults with which the run began."""
        for key, value in self.earlier_defaults.items():
            if getattr(config.optimizer, key) is None:
                setattr(config.optimizer, key, value)

    @property
    def stored_spec(self) -> DataSpec | None:
        if self.checkpoint is None:
            return None
        spec = DataSpec.from_checkpoint(self.checkpoint)
        for change in (change for change in self.changes if change.key == "trainer.batch_size"):
            ended = [change.old, self.checkpoint["step"]]
            spec.earlier_batch_sizes = [*spec.earlier_batch_sizes, ended]
        return spec

    @property
    def stored_plan(self) -> Plan | None:
        return Plan.from_checkpoint(self.checkpoint) if self.checkpoint else None

    def earlier_threads(self, config: Config, ranks: Ranks) -> int | None:
        """Return the threads of the last start, where keeping them keeps its rounding."""
        machine = self.checkpoint["machine"] if self.checkpoint else {}
        is_alike = config.trainer.virtual_ranks or machine.get("ranks") == ranks.world_size
        return machine.get("threads") if is_alike else None

    def check_data(self, fingerprint: dict[str, str], ranks: Ranks) -> None:
        """Raise if the ranks have read different data, or other data than the checkpoint's."""
        if any(other != fingerprint for other in ranks.gather(fingerprint)):
            raise UsageError(
                "The ranks have read different data. Give every node the same files, and don't "
                "split a dataset or a stream by rank: truestep shares out each batch."
            )
        earlier = self.checkpoint["data"] if self.checkpoint else fingerprint
        self.refuse_changed_data(differing_sources(earlier, fingerprint))

    def refuse_changed_data(self, changed: list[str]) -> None:
        if changed:
            raise UsageError(
                f"The data has changed since this run began ({listed(changed)}). Put the original "
                "back, choose another folder, or start a new run from these weights with "
                f"init_from={self.run}."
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
        """Raise if a key has changed that no resumed run, or no fork, may change."""
        if refused := [change for change in self.changes if change.rule == OnResume.REFUSED]:
            raise UsageError(
                f"A run can't {'fork' if self.parent else 'resume'} with {listed(refused)}: that "
                f"is another experiment. To start one from its weights, use init_from={self.run}."
            )
        needs_fork = [change for change in self.changes if change.rule == OnResume.ON_FORK]
        if needs_fork and not self.parent:
            raise UsageError(
                f"A run can't resume with {listed(needs_fork)}: that is another experiment. "
                f"fork={self.run} goes on with it as a new run, and init_from takes the weights."
            )


def decide_start(job: Job, files: CheckpointFiles) -> Start:
    """Decide how the job starts, or that it is over. Raise if it is another experiment."""
    start = _start_in_own_folder(job, files)
    if job.config.fork and not (start.is_over or start.checkpoint):
        _fork(job, start, checkpoint_to_fork(Path(job.config.fork)))
    if job.objects and (start.is_over or start.checkpoint):
        known = (start.parent or start).record.get("objects", [])
        refuse_other_objects(describe_all(job.objects), known, job, is_over=start.is_over)
    return start


def _fork(job: Job, start: Start, file: Path) -> None:
    """Make a start go on from another run's checkpoint."""
    start.checkpoint = checkpoint = read_run_checkpoint(file)
    start.parent, start.run = Parent.of(file, checkpoint), quoted(str(nearby(file)))
    saved = start.parent.folder.with_moved_paths(checkpoint["config"]) | {"fork": job.config.fork}
    start.changes = changes_between(saved, job.config, job.incidental)
    start.refuse_another_experiment()
    if start.parent.lacks_best:
        best = checkpoint["best_state_dict"]
        log.warning(
            f"The best checkpoint until then, of step {best['step']:,}, is not beside "
            f"{file.name}. The fork chooses its best among its own evaluations."
        )
        best |= {"step": None, "scores": {}}


def _start_in_own_folder(job: Job, files: CheckpointFiles) -> Start:
    folder, run = RunFolder(job.folder), quoted(str(job.shown))
    if not (folder.is_truesteps() or (folder.holds_run() and files.last.exists())):
        key = "folder" if job.objects else "hydra.run.dir"
        refuse_foreign_files(job.folder, files_with_own_names(job.folder), key)
    if not folder.holds_run():
        if folder.has_trained():
            raise UsageError(f"{job.folder} holds results but no config.yaml. Choose another one.")
        return Start(run)
    start = Start(run, folder.summary(), folder.record())
    status = start.summary.get("status")
    if folder.has_trained():
        start.earlier_defaults = earlier_defaults(start.record, folder.config())
        start.complete(job.config)
    start.changes = changes_between(
        folder.with_moved_paths(folder.config()), job.config, job.incidental
    )
    if status == "failed" and not folder.has_trained():
        return Start(run)  # it never trained, so there is nothing to protect
    harmless = OnResume.MOVED if job.sweep else OnResume.FREE  # a sweep has compared the data
    different = [change for change in start.changes if change.rule > harmless]
    if different and not job.asked_to_resume:
        fix = f"Choose another hydra.run.dir, or continue that run with resume={run}."
        raise UsageError(
            f"{job.folder} holds a run with another config ({listed(different)}). "
            f"{'Choose another folder.' if job.objects else fix}"
        )
    start.refuse_another_experiment()
    if status in ("finished", "diverged") and not any(c.alters_experiment for c in start.changes):
        start.is_over = True
    elif status == "finished" and not (files.last.exists() or files.previous.exists()):
        raise UsageError(
            f"{job.shown} has finished, but {files.last.name} is gone, so it can't go on from its "
            f"end. Start a new run from its best weights, if they are there, with init_from={run}."
        )
    elif newest := files.newest():
        start.source, start.checkpoint = newest
        # config.yaml may have been edited, or be ahead of the checkpoint.
        start.changes = changes_between(start.checkpoint["config"], job.config, job.incidental)
        start.refuse_another_experiment()
    return start


def changed_data(config: Config, run: Path) -> list[str]:
    """Name the data sources that have changed since a run ended. Missing data is not compared."""
    folder = RunFolder(run)
    last = CheckpointFiles(folder).last
    about = folder.record().get("data", {})
    is_there = all(Path(path).exists() for path in config.data.paths().values())
    if not (is_there and "fingerprint" in about):
        return []
    rules = reading_rules(about["reading_version"])
    if not last.exists() and rules != ReadingRules():  # only a checkpoint can ask for other rules
        return []
    try:
        stored = DataSpec.from_checkpoint(read_run_checkpoint(last)) if last.exists() else None
        return differing_sources(about["fingerprint"], load_data(config, stored).fingerprint)
    except Exception as error:  # the user's own code may raise anything
        log.warning(f"The data can't be compared with that of {nearby(run)}: {reason_for(error)}")
        return []
