"""Deciding what a job does with its folder: begin, resume, or leave it as it is. Only reads."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from truestep.app.config.changes import Change, changes_between
from truestep.app.job import Job, nearby
from truestep.engine.loop import Trainer
from truestep.errors import UsageError, listed
from truestep.keys import quoted
from truestep.runs.checkpoints import CheckpointFiles
from truestep.runs.folder import RunFolder

log = logging.getLogger(__name__)

SHAPES_THE_SCHEDULE = ("optimizer.lr", "trainer.epochs", "trainer.max_steps", "scheduler.")


@dataclass
class Start:
    summary: dict[str, Any] = field(default_factory=dict)  # as the last start left it
    record: dict[str, Any] = field(default_factory=dict)
    is_over: bool = False  # finished or diverged, and nothing new is asked
    source: Path | None = None
    checkpoint: dict[str, Any] | None = None
    changes: list[Change] = field(default_factory=list)


def plan_start(job: Job, files: CheckpointFiles) -> Start:
    folder = RunFolder(job.folder)
    if not folder.holds_run():
        if files.last.exists() or (folder.metrics_file.exists() and not folder.record()):
            raise UsageError(
                f"{job.folder} holds results but no config.yaml. Choose another folder."
            )
        return Start()
    start = Start(folder.summary(), folder.record())
    status = start.summary.get("status")
    start.changes = changes_between(folder.config(), job.config)
    if status == "failed" and not start.summary.get("step") and not files.last.exists():
        return Start()  # it never trained, so there is nothing to protect
    _refuse_changes(job, start.changes)
    if status in ("finished", "diverged") and all(c.is_free or c.is_move for c in start.changes):
        start.is_over = True
    elif newest := files.newest():
        start.source, start.checkpoint = newest
        # config.yaml may have been edited, or be ahead of the checkpoint.
        start.changes = changes_between(start.checkpoint["config"], job.config)
        _refuse_changes(job, [change for change in start.changes if not change.can_be_applied])
    return start


def _refuse_changes(job: Job, changes: list[Change]) -> None:
    run = quoted(str(nearby(job.folder)))
    if not job.asked_to_resume and (different := [c for c in changes if not c.is_free]):
        raise UsageError(
            f"{job.folder} holds a run with another config ({listed(different)}). Choose another "
            f"hydra.run.dir, or continue that run with resume={run}."
        )
    if refused := [change for change in changes if not change.can_be_applied]:
        raise UsageError(
            f"A run can't resume with {listed(refused)}: that is another experiment. "
            f"To start one from this run's weights, use init_from={run}."
        )


def check_data_is_unchanged(earlier: dict[str, str], now: dict[str, str], folder: Path) -> None:
    if changed := [key for key in earlier | now if earlier.get(key) != now.get(key)]:
        raise UsageError(
            f"The data has changed since this run began ({listed(changed)}). Put the original "
            "back, "
            f"or start a new run from these weights with init_from={quoted(str(nearby(folder)))}."
        )


def check_work_is_left(start: Start, trainer: Trainer) -> None:
    """A change that no update would ever use is refused, not ignored."""
    step, total = trainer.history.step, trainer.pace.total_steps
    applied = [change for change in start.changes if not (change.is_free or change.is_move)]
    if applied and step >= total:
        raise UsageError(
            f"{listed(applied)} would have no effect: the run has done {step:,} updates, and its "
            f"length would be {total:,}. Raise trainer.epochs or trainer.max_steps."
        )
    if applied and trainer.best.out_of_patience:
        raise UsageError(
            f"{listed(applied)} would have no effect: the run has stopped early. "
            "Raise trainer.patience, or set it to null."
        )


def tell_of_resume(start: Start, trainer: Trainer, machine: dict[str, Any]) -> None:
    step = trainer.history.step
    if start.checkpoint is None:
        log.info("This run has no checkpoint, so it starts over.")
    else:
        log.info(f"Resuming at step {step:,} of {trainer.pace.total_steps:,}.")
    for change in start.changes:
        log.info(f"Changed {change}")
    if start.checkpoint is None:
        return
    if any(change.key.startswith(SHAPES_THE_SCHEDULE) for change in start.changes):
        log.info(
            f"The schedule is laid out anew over {trainer.pace.total_steps:,} updates and goes on "
            f"from step {step:,}: the last rate was {trainer.history.lr:.3g}, the next is "
            f"{trainer.schedule.lr:.3g}."
        )
    earlier = start.checkpoint["machine"]
    if differences := [
        Change(k, earlier.get(k), v) for k, v in machine.items() if earlier.get(k) != v
    ]:
        log.info(f"Float rounding may differ from an unbroken run's ({listed(differences)}).")
