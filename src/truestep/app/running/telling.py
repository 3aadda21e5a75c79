"""The words at a run's start and end."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from truestep.app.building.assembly import distributed_mode
from truestep.app.building.setup import Setup
from truestep.app.job import Job, nearby
from truestep.app.output import table_text
from truestep.engine.loop import Trainer
from truestep.keys import show
from truestep.reports.wording import counted, metrics_rows
from truestep.runs.folder import RunFolder

log = logging.getLogger(__name__)


def tell_of_start(job: Job, setup: Setup, trainer: Trainer, *, with_columns: bool) -> None:
    config, ranks, data = job.config, setup.ranks, setup.data
    where = f"device {ranks.device}, {counted(torch.get_num_threads(), 'thread')}"
    if distributed_mode(setup) != "single":
        where += f" on each of {counted(ranks.world_size, 'rank')} ({distributed_mode(setup)})"
    parameters = sum(p.numel() for p in trainer.model.bare.parameters())
    trainable = sum(p.numel() for p in trainer.model.trainable.values())
    frozen = f" ({trainable:,} trainable)" if trainable < parameters else ""
    sizes = ", ".join(f"{len(examples):,} {name}" for name, examples in data.splits.items())
    task = "custom task" if config.task.name == "custom" else data.spec.task.replace("_", " ")
    total = trainer.pace.total_steps
    epochs = total / trainer.loader.stream.batches_per_epoch
    log.info(
        f"truestep: {job.shown}\n"
        f"  {where}, precision {setup.precision}\n"
        f"  model {_name(config.model)}, {parameters:,} parameters{frozen}\n"
        f"  {counted(total, 'update')} ({epochs:.4g} epoch{'s' * (epochs != 1)}, batch "
        f"{config.trainer.batch_size}), "
        f"{_name(config.optimizer)} at {config.optimizer.lr:g}, {config.scheduler.name}, "
        f"clip {show(config.trainer.clip_norm)}\n"
        f"  data {_name(config.data)}: {sizes}; {task}"
    )
    if with_columns and data.column_notes:
        # In a wide table, what was left out matters more than yet another number.
        notes = data.column_notes
        if len(notes) > 20:
            notes = sorted(notes, key=lambda note: not note[1].startswith(("target", "left out")))
        log.info(table_text(["column", "read as"], notes, most=20))


def _name(option: Any) -> str:
    return getattr(option, "code", None) or option.name


def warn_if_nothing_was_learnt(trainer: Trainer) -> None:
    first, last = trainer.guard.first_loss, trainer.history.latest["train/loss"]
    if trainer.history.step >= 100 and first is not None and last >= first - 0.02 * abs(first):
        log.warning(
            f"The training loss did not fall ({first:.3g} at first, {last:.3g} at the end). "
            "`truestep doctor`, with the same overrides, looks for the cause."
        )


def tell_of_end(job: Job, summary: Mapping[str, Any]) -> None:
    status, step = summary["status"], summary["step"]
    if status == "interrupted":
        log.info(
            f"Interrupted at step {step:,} ({summary['reason']}) and saved. To go on:\n"
            f"  {job.resume_command()}"
        )
        return
    if status == "diverged":
        log.info(f"Diverged. {summary['reason']}")
    else:
        took = f"Finished {counted(step, 'update')} in {summary['train_seconds']:.1f} s."
        log.info(f"{took} {summary['reason'] or ''}".rstrip())
        header, *rows = metrics_rows(summary)
        log.info(table_text(header, rows))
    _tell_where(job)


def tell_it_is_over(job: Job, summary: Mapping[str, Any]) -> None:
    reason = f" {summary['reason']}" if summary.get("reason") else ""
    log.info(
        f"{job.shown} has already {summary['status']}, at step {summary['step']:,}."
        f"{reason} Nothing was changed."
    )
    _tell_where(job)


def _tell_where(job: Job) -> None:
    report = RunFolder(job.folder).report_file
    log.info(f"Report: {nearby(report)}" if report.exists() else f"Run folder: {job.shown}")
