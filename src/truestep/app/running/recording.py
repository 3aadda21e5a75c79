"""What a job writes into its run folder, and when. Only the main rank writes more than its log."""

import logging
import secrets
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import asdict
from typing import Any

import torch

from truestep.app.building.assembly import distributed_mode
from truestep.app.building.own_code import uses_own_code
from truestep.app.building.setup import Setup
from truestep.app.config.checking import monitor_mode
from truestep.app.job import Job
from truestep.app.output import Output
from truestep.app.running.start import Start
from truestep.contracts import Observer
from truestep.engine.loop import Trainer
from truestep.runs.checkpoints import CheckpointFiles
from truestep.runs.files import made_if_used
from truestep.runs.folder import FORMAT_VERSION, RunFolder
from truestep.runs.lock import FolderLock
from truestep.runs.provenance import describe_start
from truestep.runs.writer import RunWriter

log = logging.getLogger(__name__)


class Recorder(Observer):
    def __init__(self, job: Job, output: Output, rank: int) -> None:
        self.folder = RunFolder(job.folder)
        self.files = CheckpointFiles(self.folder)
        self.machine: dict[str, Any] = {}  # all that decides float rounding, beside the config
        self._job, self._output, self._rank = job, output, rank
        self._writer = RunWriter(self.folder)
        self._lock = FolderLock(job.folder)
        self._earlier: tuple[dict[str, Any], dict[str, Any]] | None = None  # summary and record
        self._trainer: Trainer | None = None
        self._description: dict[str, Any] = {}
        self._stopped_at: float | None = None

    @contextmanager
    def claim(self) -> Iterator[None]:
        with made_if_used(self.folder.path), self._lock, closing(self._writer):
            yield

    def found(self, start: Start) -> None:
        """The folder is this job's to write."""
        self._earlier = start.summary, start.record

    def begin(self, setup: Setup, trainer: Trainer, start: Start) -> None:
        config = self._job.config
        self._trainer = trainer
        self.machine = {
            "device": setup.ranks.device.type,
            "precision": setup.precision,
            "ranks": setup.ranks.world_size,
            "distributed": distributed_mode(setup),
            "micro_batch_size": config.trainer.micro_batch_size,
            "threads": torch.get_num_threads(),
            "torch": str(torch.__version__),
        }
        self._description = {
            "config": config.plain(),
            **setup.data.spec.to_checkpoint(),
            "task_settings": setup.task_settings,
            "data": setup.data.fingerprint,
            "machine": self.machine,
            "from_python": self._job.from_python,
            "code_directory": str(self._job.directory) if uses_own_code(config) else None,
        }
        self._output.also_to(self.folder.log_file(self._rank))
        if self._rank:
            return
        self._lock.sign()
        trainer.checkpoints.after_save = self._write_progress
        self.start_clock(start.checkpoint["train_seconds"] if start.checkpoint else 0.0)
        step = trainer.history.step
        record = self._record(step, [asdict(change) for change in start.changes])
        record["data"] = {
            "sizes": {name: len(examples) for name, examples in setup.data.splits.items()},
            "fingerprint": setup.data.fingerprint,
            "task": setup.data.spec.task,
            "labels": setup.data.spec.labels if setup.data.spec.kind != "text" else None,
            "target": setup.data.spec.encoding.get("target"),
            "columns": setup.data.column_notes,
        }
        record["parameters"] = sum(p.numel() for p in trainer.model.bare.parameters())
        self._writer.begin(config.plain(), record, self.summary("running"))
        self._writer.drop_after(step - trainer.history.step_is_open)
        self.files.go_back_to(start.source, step if start.source else None, trainer.best.step)
        if setup.data.rows and not (start.source and self.folder.split_file.exists()):
            self._writer.write_split(setup.data.rows)

    def _record(self, step: int, changes: list[dict[str, Any]]) -> dict[str, Any]:
        job, earlier = self._job, self._earlier[1] if self._earlier else {}
        this = describe_start(job.command, job.directory) | {"step": step, "changes": changes}
        first = {"id": secrets.token_hex(6), "overrides": job.overrides, "starts": []} | earlier
        return first | {"starts": [*first["starts"], this | {"machine": self.machine}]}

    def start_clock(self, earlier_seconds: float) -> None:
        assert self._trainer is not None
        self._trainer.history.start_clock(earlier_seconds)

    def stop_clock(self) -> None:
        self._stopped_at = self._seconds()

    def _seconds(self) -> float:
        running = self._trainer.history.seconds if self._trainer else 0.0
        return running if self._stopped_at is None else self._stopped_at

    def describe(self) -> dict[str, Any]:
        """All in a checkpoint that isn't the state of a part."""
        assert self._trainer is not None
        progress = {"epoch": self._trainer.loader.epoch, "train_seconds": self._seconds()}
        return progress | self._description

    def on_record(self, record: Mapping[str, Any]) -> None:
        if not self._rank:
            self._writer.append(record)

    def log_the_rest(self) -> None:
        """The updates since the last line, which show how a run came to diverge."""
        assert self._trainer is not None
        history = self._trainer.history
        if history.unlogged_updates and self._writer.last_logged_step < history.step:
            record = history.close_step(self._trainer.loader.epoch, {}, with_training=True)
            for observer in self._trainer.observers:
                observer.on_record(record or {})

    def keep(self, name: str, details: dict[str, Any]) -> None:
        """Numbers for the report's pictures."""
        if not self._rank:
            self._writer.write_details(name, details)

    def summary(
        self, status: str, reason: str | None = None, test: dict[str, float] | None = None
    ) -> dict[str, Any]:
        trainer, config = self._trainer, self._job.config
        has_best = trainer is not None and trainer.best.step is not None
        return {
            "format_version": FORMAT_VERSION,
            "status": status,
            "reason": reason,
            "step": trainer.history.step if trainer else 0,
            "total_steps": trainer.pace.total_steps if trainer else None,
            "monitor": config.trainer.monitor,
            "monitor_mode": monitor_mode(config),
            "last": dict(trainer.history.latest) if trainer else {},
            "best": {"step": trainer.best.step, **trainer.best.scores}
            if trainer and has_best
            else {},
            "test": test or {},
            "device": self.machine.get("device"),
            "precision": self.machine.get("precision"),
            "world_size": self.machine.get("ranks"),
            "train_seconds": self._seconds(),
            "warnings": list(self._output.warnings),
        }

    def _write_progress(self) -> None:
        self._writer.write_summary(self.summary("running"))

    def end(self, status: str, reason: str | None, test: dict[str, float]) -> dict[str, Any]:
        summary = self.summary(status, reason, test)
        if not self._rank:
            if status != "interrupted":  # which is in a hurry
                self._write_report(summary)
            self._writer.write_summary(summary)  # last: a finished run is never written again
        return summary

    def _write_report(self, summary: dict[str, Any]) -> None:
        if self._job.config.report:
            from truestep.reports.run_page import write_run_page

            try:
                write_run_page(self.folder, summary, brief=self._job.sweep is not None)
            except Exception as error:
                log.warning(f"The report could not be written, but the run is whole: {error!r}")

    def fail(self, reason: str, *, is_mistake: bool) -> bool:
        """Whether it was recorded: a refused start leaves no trace, except in a sweep."""
        is_refusal = self._trainer is None and is_mistake and self._job.sweep is None
        if self._earlier is None or is_refusal:
            return False
        self._output.also_to(self.folder.log_file(self._rank))
        if self._rank:
            return False
        summary, earlier = self.summary("failed", reason), self._earlier[0]
        if self._trainer is not None:
            self._writer.write_summary(summary)
        elif not earlier:
            self._writer.begin(self._job.config.plain(), self._record(0, []), summary)
        elif earlier.get("status") not in ("finished", "diverged"):
            self._writer.write_summary(earlier | {"status": "failed", "reason": reason})
        return True

    def abandon(self, reason: str) -> None:
        self.fail(reason, is_mistake=False)
