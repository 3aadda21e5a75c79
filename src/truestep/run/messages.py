"""What a run prints at its start and at its end."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.optim import Optimizer

from truestep.config.schema import Change, Config
from truestep.data.spec import Data
from truestep.data.streams.splits import size_of
from truestep.distributed.fixed_order import FixedOrder
from truestep.distributed.replica import Replica
from truestep.doctor.preflight import Preflight
from truestep.engine.loop import Trainer
from truestep.engine.optimizers import optimizers_in
from truestep.errors import listed
from truestep.optim.mup_rates import scaling_table
from truestep.run.guarantees import Guarantees
from truestep.run.job import Job
from truestep.run.start import Start
from truestep.storage.run_folder import RunFolder
from truestep.task import overrides
from truestep.utils.console import (
    counted,
    describe_guarantees,
    describe_sizes,
    log,
    metrics_rows,
    nearby,
    table_text,
)
from truestep.utils.keys import LENGTH_KEYS, show

MOST_COLUMNS = 20
SHAPES_THE_SCHEDULE = (
    "optimizer.lr",
    "trainer.epochs",
    "trainer.batch_size",
    "scheduler.",
    *(f"trainer.{key}" for key in LENGTH_KEYS),
)


def print_start(
    job: Job,
    trainer: Trainer,
    start: Start,
    machine: dict[str, Any],
    checks: Preflight,
    guarantees: Guarantees,
) -> None:
    """Log the run's banner, how its columns were read, and the warnings of the checks."""
    data = guarantees.objects.data
    banner = [f"truestep: {job.shown}", *_banner_lines(job, trainer, data, machine), *checks.notes]
    log.info("\n  ".join([*banner, *_guarantee_lines(guarantees.for_summary())]))
    if data.column_notes and start.checkpoint is None:
        notes = data.column_notes
        if len(notes) > MOST_COLUMNS:  # what was left out matters more than yet another number
            notes = sorted(notes, key=lambda note: not note[1].startswith(("target", "left out")))
        log.info(table_text(["column", "read as"], notes, MOST_COLUMNS))
    if job.config.model.mup_base:
        table = scaling_table(guarantees.objects.scaling, trainer.optimizer, trainer.model)
        log.info(table_text(table[0], table[1:]) if table else "  muP: this is the base size")
    for warning in checks.warnings:
        log.warning(str(warning))
    guarantees.warn()
    if start.checkpoint or start.record:
        _print_restart(trainer, start, machine)


def _guarantee_lines(summary: Mapping[str, Any]) -> Iterator[str]:
    yield describe_guarantees(summary["guarantees"])
    if summary["cut"]:
        yield f"the cut is part of the experiment: {summary['cut']}"
    if summary["allowed"]:
        yield f"allowed: {listed(summary['allowed'])}"


def _print_restart(trainer: Trainer, start: Start, machine: dict[str, Any]) -> None:
    """Say where a run that was started before goes on, and what has changed since."""
    step, total = trainer.history.step, trainer.total_steps
    resuming = f"Resuming at step {step:,} of {total:,}."
    if start.parent:
        resuming = f"Going on from {nearby(start.parent.file)}, at step {step:,} of {total:,}."
    log.info(resuming if start.checkpoint else "This run has no checkpoint, so it starts over.")
    for change in start.changes:
        log.info(f"Changed {change}")
    if not start.checkpoint:
        return
    if any(change.key.startswith(SHAPES_THE_SCHEDULE) for change in start.changes):
        log.info(
            f"The schedule is recomputed for {total:,} updates, and goes on from step {step:,}. "
            f"The last rate was {trainer.history.lr:.3g}; the next is {trainer.schedule.lr:.3g}."
        )
    earlier = start.checkpoint["machine"]
    differences = [Change(k, earlier.get(k), v) for k, v in machine.items() if earlier.get(k) != v]
    if isinstance(trainer.model, FixedOrder) and earlier.get("distributed") != "fsdp":
        differences = [one for one in differences if one.key not in ("ranks", "distributed")]
    if differences:
        log.info(f"Float rounding may differ from an unbroken run's ({listed(differences)}).")


def _banner_lines(job: Job, trainer: Trainer, data: Data, machine: dict[str, Any]) -> list[str]:
    config, model = job.config, trainer.model
    place = f"device {model.ranks.device}, {counted(machine['threads'], 'thread')}"
    if machine["distributed"] != "single":
        place += f" on each of {counted(machine['ranks'], 'rank')} ({machine['distributed']})"
    parameters = sum(p.numel() for p in model.module.parameters())
    trainable = sum(p.numel() for p in model.trainable.values())
    frozen = f" ({trainable:,} trainable)" if trainable < parameters else ""
    sampler = trainer.loader.sampler
    length = f"batch {sampler.batch_size}"
    if sampler.batches_per_epoch:
        whole = sampler.epoch_at(trainer.total_steps - 1)
        first, following = sampler.start_of(whole), sampler.start_of(whole + 1)
        epochs = whole + (trainer.total_steps - first) / (following - first)
        length = f"1 epoch, {length}" if epochs == 1 else f"{epochs:.4g} epochs, {length}"
    updates = f"{counted(trainer.total_steps, 'update')} ({length})"
    optimizer, rate = config.optimizer.label, config.optimizer.rate()
    if config.optimizer.is_recipe():
        recipes = optimizers_in(trainer.optimizer)
        optimizer = " and ".join(_describe_recipe(one, model) for one in recipes)
    else:
        optimizer += f" at {rate:g}"
    if trainer.closure_use:
        optimizer += " with a closure"
    if trainer.schedule_free:
        optimizer += " with train() and eval()"
    if config.trainer.virtual_ranks:
        place += f", {counted(config.trainer.virtual_ranks, 'virtual rank')}"
    sizes = describe_sizes({name: size_of(examples) for name, examples in data.splits.items()})
    task = data.spec.task.replace("_", " ")
    if config.task.name in ("custom", "model_loss"):
        task = f"task {config.task.label}"
    schedule = config.scheduler.label
    if config.scheduler.has_own_scheduler():
        names = dict.fromkeys(type(one).__name__ for one in trainer.schedule.schedulers)
        schedule = f"{' and '.join(names)} after each {trainer.schedule.interval}"
    types = {str(p.dtype).removeprefix("torch.") for p in model.trainable.values()} - {"float32"}
    weights = f", weights in {' and '.join(sorted(types))}" if types else ""
    clipping = "no clipping" if trainer.clip_norm is None else f"clip {show(trainer.clip_norm)}"
    return [
        f"{place}, precision {machine['precision']}{weights}",
        f"model {config.model.label}, {parameters:,} parameters{frozen}",
        f"{updates}, {optimizer}, {schedule}, {clipping}",
        f"data {config.data.label}: {sizes}; {task}",
        *data.notes,
        *_virtual_rank_lines(config, trainer, machine),
    ]


def _virtual_rank_lines(config: Config, trainer: Trainer, machine: dict[str, Any]) -> Iterator[str]:
    """Say what it takes for a run on another number of ranks to be bit-identical."""
    if not config.trainer.virtual_ranks:
        return
    if trainer.model.is_sharded:
        yield "under fsdp, other numbers of ranks agree only within rounding"
    elif machine["device"] == "cpu" and config.trainer.threads == "auto":
        yield f"bit-identical on other numbers of ranks with trainer.threads={machine['threads']}"
    elif machine["device"] != "cpu" and not config.trainer.deterministic:
        yield "bit-identical on other numbers of ranks only with trainer.deterministic=true"


def _describe_recipe(optimizer: Optimizer, model: Replica) -> str:
    """Name an optimizer that the user's code has built, with its groups' rates."""
    rates = (group.get("initial_lr", group.get("lr")) for group in optimizer.param_groups)
    shown = dict.fromkeys(f"{float(rate):g}" for rate in rates if rate is not None)
    name = type(model.local_optimizer(optimizer)).__name__
    return f"{name} at {listed(list(shown), 3)}" if shown else name


def early_stop_reason(trainer: Trainer) -> str | None:
    best = trainer.best
    if not best.out_of_patience:
        return None
    return f"Stopped early: {best.monitor} did not improve in {best.patience} evaluations."


def warn_if_nothing_was_learnt(trainer: Trainer) -> None:
    first, last = trainer.guard.first_loss, trainer.history.latest["train/loss"]
    if overrides(trainer.task, "phases"):  # adversarial losses needn't fall
        return
    if trainer.history.step >= 100 and first is not None and last >= first - 0.02 * abs(first):
        log.warning(
            f"The training loss did not fall ({first:.3g} at first, {last:.3g} at the end). "
            "`truestep doctor`, with the same overrides, looks for the cause."
        )


def print_end(job: Job, summary: Mapping[str, Any]) -> None:
    status, step = summary["status"], summary["step"]
    if status == "interrupted":
        log.info(
            f"Interrupted at step {step:,} ({summary['reason']}) and saved. To go on:\n"
            f"  {job.resume_command()}"
        )
        return
    if status in ("diverged", "stopped"):
        log.info(f"{status.capitalize()}. {summary['reason']}")
    else:
        took = f"Finished {counted(step, 'update')} in {summary['train_seconds']:.1f} s."
        log.info(f"{took} {summary['reason'] or ''}".rstrip())
        header, *rows = metrics_rows(summary)
        log.info(table_text(header, rows))
    if spikes := summary["spikes"]:
        at = f"step {spikes[0]}" if len(spikes) == 1 else f"steps {listed(spikes)}"
        log.info(f"The loss or the gradient spiked at {at}. The report names the examples.")
    _print_folder(job)


def print_already_over(job: Job, summary: Mapping[str, Any]) -> None:
    """Say that the folder's run has finished or diverged earlier."""
    reason = f" {summary['reason']}" if summary.get("reason") else ""
    log.info(
        f"{job.shown} has already {summary['status']}, at step {summary['step']:,}."
        f"{reason} Nothing was changed."
    )
    _print_folder(job)


def _print_folder(job: Job) -> None:
    report = RunFolder(job.folder).report_file
    log.info(
        f"Report: {job.shown / report.name}" if report.exists() else f"Run folder: {job.shown}"
    )
