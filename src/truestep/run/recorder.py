"""What a job writes into its run folder, and when. Other ranks than 0 write only their logs."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict
from typing import Any

from truestep.data.streams.splits import size_of
from truestep.distributed.ranks import Ranks, broadcast_outline
from truestep.engine.checkpoint import Checkpointer
from truestep.engine.history import Best, History
from truestep.engine.loop import Trainer
from truestep.errors import UsageError
from truestep.observer import Observer
from truestep.observers.loggers import GuardedLogger
from truestep.optim.mup_rates import scaling_table
from truestep.run.components import Objects
from truestep.run.given_objects import describe_all
from truestep.run.guarantees import Guarantees
from truestep.run.job import Job
from truestep.run.parent import Parent
from truestep.run.run_code import RunCode, code_of
from truestep.run.start import Start, decide_start, describe_machine
from truestep.storage.checkpoint_files import CheckpointFiles, read_checkpoint
from truestep.storage.code.discovery import refuse_changed_paths
from truestep.storage.code.importing import ignoring_edits
from truestep.storage.files import FolderLock, ReadFailed, WriteFailed, made_if_used
from truestep.storage.migrate import FORMAT_VERSION
from truestep.storage.provenance import describe_start, git_state, imported_packages
from truestep.storage.run_folder import RunFolder, RunWriter
from truestep.utils.concealing import conceal, hide
from truestep.utils.console import LogHandler, log
from truestep.utils.environment import is_main_rank, own_rank
from truestep.utils.signals import StopRequest


class Recorder(Observer):
    """Writes a job's run folder, and passes the run's records on to loggers and observers."""

    def __init__(self, job: Job, handler: LogHandler, users_observers: Sequence[Observer]) -> None:
        self.folder = RunFolder(job.folder)
        self.files = CheckpointFiles(self.folder)
        self.machine: dict[str, Any] = {}
        self.observers = list(users_observers) if is_main_rank() else []
        self._job, self._handler = job, handler
        self._writer = RunWriter(self.folder)
        self._lock = FolderLock(job.folder)
        self._start: Start | None = None  # set while the folder is this job's to write
        self._trainer: Trainer | None = None  # set once the run has begun
        self._guarantees: Guarantees | None = None
        self._code: RunCode | None = None  # on the main rank
        self._objects = describe_all(job.objects)  # before anything is done to them

    @contextmanager
    def claiming(self, ranks: Ranks) -> Iterator[Start]:
        """Lock the folder, and find out what is to be done in it."""
        with ExitStack() as claim:
            start = None
            if ranks.is_main:
                claim.enter_context(made_if_used(self.folder.path))
                claim.enter_context(self._lock)
                claim.enter_context(closing(self._writer))
                start = decide_start(self._job, self.files)
            start = broadcast_outline(start, ranks)
            assert start is not None
            start.complete(self._job.config)
            self._start = None if start.is_over else start
            try:
                yield start
            finally:
                self._start = None

    def read_code(self, cleanup: ExitStack, start: Start) -> None:
        """Take the snapshot of the user's code, before any of it is imported."""
        copy = self._job.code or code_of(self._job)
        if self._job.code is None:
            cleanup.enter_context(ignoring_edits(copy))
        elif not (self._start is None and self._job.sweep):  # a trial that is over runs nothing
            refuse_changed_paths(copy)
        if is_main_rank():
            self._code = RunCode(self._job, copy, start)

    def begin(
        self,
        trainer: Trainer,
        objects: Objects,
        guarantees: Guarantees,
        start: Start,
        stop: StopRequest,
        constructed: dict[str, str],
    ) -> Checkpointer:
        """Make the first writes to the folder, and return what writes its checkpoints.

        `constructed` has the digests of the weights that a trainable-only checkpoint may omit.
        """
        job, config, ranks = self._job, self._job.config, trainer.model.ranks
        self._trainer, data = trainer, objects.data
        self._guarantees = guarantees
        self.machine = describe_machine(config, trainer)
        self._handler.also_to(self.folder.log_file(ranks.rank))
        if ranks.is_main:
            self._write_beginning(trainer, objects, start, guarantees.for_record())
        metadata = {
            "config": config.plain(),
            **objects.plan.to_checkpoint(data.spec),
            **objects.scaling.to_checkpoint(),
            "task_settings": objects.task_settings,
            "steps_per_epoch": trainer.loader.sampler.batches_per_epoch,
            "total_steps": trainer.total_steps,
            "data": data.fingerprint,
            "machine": self.machine,
            "from_python": bool(job.objects),
            "code_directory": str(job.directory) if config.custom_options() else None,
        }
        weights = trainer.model.module.named_parameters(remove_duplicate=False)
        frozen = {name for name, weight in weights if not weight.requires_grad}
        checkpointer = Checkpointer(
            self.files if ranks.is_main else None,
            metadata,
            every_steps=config.checkpoint.every_steps,
            every_minutes=config.checkpoint.every_minutes,
            keep_every=config.checkpoint.keep_every,
            max_minutes=config.trainer.max_minutes,
            ranks=ranks,
            stop=stop,
            rebuildable={name: digest for name, digest in constructed.items() if name in frozen},
            after_save=lambda: self._writer.write_summary(self._build_summary("running")),
        )
        if start.parent:
            self._leave_parent(start.parent, trainer, checkpointer)
        return checkpointer

    def _leave_parent(self, parent: Parent, trainer: Trainer, checkpointer: Checkpointer) -> None:
        """Give a fork or a branch checkpoints of its own, so that it needs its parent no more."""
        best_step = trainer.best.step
        if is_main_rank() and parent.best and best_step != parent.step:
            best = read_checkpoint(parent.best)
            best["config"] = conceal(best["config"])  # an older run's holds its secrets
            # A branch's earlier updates are its own, as if it had run alone.
            self.files.adopt_best(best | checkpointer.metadata if parent.is_branch else best)
        checkpointer.save_last(trainer.state)
        if is_main_rank():
            self.files.go_back_to(self.files.last, parent.step, best_step)

    def _write_beginning(
        self, trainer: Trainer, objects: Objects, start: Start, limits: object
    ) -> None:
        """Write the config and run.json, and take the folder back to the first step to train."""
        self._lock.sign()
        step, data = trainer.history.step, objects.data
        record = self._record(start, step)
        record["limits"] = limits
        record["data"] = {
            "sizes": {name: size_of(examples) for name, examples in data.splits.items()},
            "fingerprint": data.fingerprint,
            "reading_version": data.spec.rules.version,
            "task": data.spec.task,
            "batch_size": trainer.loader.sampler.batch_size,
            "labels": data.spec.labels,
            "target": data.spec.encoding.get("target"),
            "columns": data.column_notes,
        }
        record["parameters"] = sum(p.numel() for p in trainer.model.module.parameters())
        if table := scaling_table(objects.scaling, trainer.optimizer, trainer.model):
            record["mup"] = table
        # Until a fork has a checkpoint of its own, there is nothing in its folder to protect.
        self._writer.claim(self._build_summary("running") | {"step": 0 if start.parent else step})
        record["starts"][-1]["code"] = self._code and self._code.keep()
        if self._objects:
            earlier = record.get("objects", []) if start.source else []
            record["objects"] = [*earlier[:1], self._objects]
        self._writer.begin(self._job.config.plain(), record)
        if start.parent:
            self._writer.inherit(start.parent.folder)
        self._writer.drop_after(step, is_open=trainer.history.step_is_open)
        logged_until = step - trainer.history.unlogged_updates
        if self._writer.last_logged_step < logged_until:
            log.warning(
                f"metrics.jsonl was deleted, left behind or cut short: it lacks the steps from "
                f"{self._writer.last_logged_step + 1:,} to {logged_until:,}. The weights are whole."
            )
        if start.source:
            self.files.go_back_to(start.source, step, trainer.best.step)
        if data.rows and not (start.source and self.folder.split_file.exists()):
            self._writer.write_split(data.rows)

    def _complete_record(self) -> None:
        """Add to run.json what was imported since the start, and what became of `fit`'s objects."""
        record = self.folder.record()
        if self._code and record.get("starts"):
            self._code.keep()
            record["starts"][-1]["packages"] = imported_packages()
            if self._objects:
                record["objects"] = [record["objects"][0], describe_all(self._job.objects)]
            self._writer.write_record(record)

    def _record(self, start: Start, step: int) -> dict[str, Any]:
        """Return the content of run.json, with this start added."""
        job = self._job
        changes = [] if start.parent else [change.plain() for change in start.changes]
        git = job.git if job.sweep else git_state()
        this_start = describe_start(job.command, job.directory, git)
        this_start |= {"step": step, "changes": changes, "machine": self.machine}
        record: dict[str, Any] = {
            "id": secrets.token_hex(6),
            "overrides": job.overrides,
            "starts": [],
        }
        record |= start.record
        if start.parent:
            record["fork"] = asdict(start.parent.fork(start.changes))
        elif step == 0 and not job.config.fork:  # a branch that starts over does so alone
            record.pop("fork", None)
        return record | job.kept_for_resume() | {"starts": [*record["starts"], this_start]}

    def attach(self, observers: list[Observer]) -> list[Observer]:
        """Return the run's observers: this recorder, the given ones, loggers and the user's."""
        self.observers = [self, *observers, *self._loggers(), *self.observers]
        return self.observers

    def _loggers(self) -> list[Observer]:
        job = self._job
        if not is_main_rank():
            return []
        sweep_name = job.sweep.name if job.sweep else None
        return job.config.logger.build(self.folder, job.label or job.folder.name, sweep_name)

    def on_record(self, record: Mapping[str, Any]) -> None:
        if is_main_rank():
            self._writer.append(record)

    def log_last_updates(self) -> None:
        """Log the updates since the last line, which show how a run came to diverge."""
        assert self._trainer is not None
        history = self._trainer.history
        if history.unlogged_updates and self._writer.last_logged_step < history.step:
            record = history.close_step(self._trainer.loader.sampler.epoch, {}, with_training=True)
            for observer in self.observers:
                observer.on_record(record or {})

    def write_details(self, name: str, details: dict[str, Any]) -> None:
        """Write numbers for the report's figures."""
        if is_main_rank():
            self._writer.write_details(name, details)

    def write_samples(self, step: int, samples: dict[str, Any]) -> None:
        self.write_details(f"samples/{step}", samples)
        for observer in self.observers:
            if isinstance(observer, GuardedLogger):
                observer.on_samples(step, samples)

    def _build_summary(self, status: str, reason: str | None = None) -> dict[str, Any]:
        trainer, settings = self._trainer, self._job.config.trainer
        history, best = (trainer.history, trainer.best) if trainer else (History(), Best())
        return {
            "format_version": FORMAT_VERSION,
            "status": status,
            "reason": reason and hide(reason),  # the user's exception may quote a secret
            "step": history.step,
            "total_steps": trainer.total_steps if trainer else None,
            **(_data_seen(trainer) if trainer else {}),
            "monitor": settings.monitor,
            "monitor_mode": settings.chosen_monitor_mode(),
            "last": dict(history.latest),
            "best": {} if best.step is None else {"step": best.step, **best.scores},
            "test": {},
            "first_loss": trainer.guard.first_loss if trainer else None,
            "spikes": list(trainer.spikes.steps) if trainer else [],
            "device": self.machine.get("device"),
            "precision": self.machine.get("precision"),
            "world_size": self.machine.get("ranks"),
            "train_seconds": history.seconds,
            "warnings": list(self._handler.warnings),
            **(self._guarantees.for_summary() if self._guarantees else {}),
        }

    def end(
        self, status: str, reason: str | None, test: dict[str, float] | None = None
    ) -> dict[str, Any]:
        """Write the report and the summary. Every rank must call this, and gets the summary."""
        assert self._trainer is not None
        if is_main_rank():
            self._complete_record()
        summary = self._build_summary(status, reason) | {"test": test or {}}
        if is_main_rank():
            # An interrupted run must exit soon, and drawing can take longer than a trial trains.
            if self._job.config.report and status != "interrupted" and self._job.sweep is None:
                self._write_report(summary)
            self._writer.write_summary(summary)  # last: a finished run is never written again
        summary = self._trainer.model.ranks.from_main(summary)
        self._end_observers(summary)
        return summary

    def _write_report(self, summary: dict[str, Any]) -> None:
        from truestep.reports.run_page import write_run_page  # matplotlib takes a while

        try:
            write_run_page(self.folder, summary)
        except (WriteFailed, ReadFailed, OSError):
            raise  # a resume writes it
        except Exception as error:
            log.warning(f"The report could not be drawn, but the run is whole: {error!r}")

    def _end_observers(self, summary: dict[str, Any]) -> None:
        while self.observers:  # each is told only once, even if another raises
            self.observers.pop(0).on_end(summary)

    def fail(self, reason: str, *, is_mistake: bool) -> None:
        """Record a failure. A UsageError before the run has begun is recorded only in a sweep."""
        has_begun = self._trainer is not None
        if has_begun or not is_mistake or self._job.sweep:
            with suppress(UsageError, OSError):  # a full disk can't take the reason either
                if self.write_failure(reason) and not has_begun:
                    self.observers += self._loggers()
        self._end_observers(self._build_summary("failed", reason))

    def write_failure(self, reason: str) -> bool:
        """Write a failure's reason, and return whether the folder was this job's to write."""
        if (start := self._start) is None:
            return False
        self._handler.also_to(self.folder.log_file(own_rank()))
        if not is_main_rank():
            return False
        summary = self._build_summary("failed", reason)
        if self._trainer is not None:
            self._writer.write_summary(summary)
            self._complete_record()
        elif not start.summary:
            self._writer.claim(summary)
            self._writer.begin(self._job.config.plain(), self._record(start, 0))
        elif start.summary.get("status") not in ("finished", "diverged"):
            self._writer.write_summary(start.summary | {"status": "failed", "reason": reason})
        return True


def _data_seen(trainer: Trainer) -> dict[str, int | None]:
    examples = trainer.loader.sampler.examples_before(trainer.history.step)
    each = trainer.tokens_per_example
    return {"examples": examples, "tokens": each and each * examples}
