"""One trial of a sweep, wherever it runs. Its failure is a result, not the sweep's end."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from truestep.errors import AnotherRankFailed, UsageError, reason_for
from truestep.run.hydra_job import run_hydra_job
from truestep.run.job import Job
from truestep.storage.migrate import FORMAT_VERSION
from truestep.storage.run_folder import RunFolder, RunWriter, pause_step
from truestep.utils.signals import StopRequest


@contextmanager
def blaming(label: str) -> Iterator[None]:
    try:
        yield
    except UsageError as mistake:
        trial = label or "as typed"
        raise UsageError(f"{mistake}\nThat is in the trial {trial}; none was started.") from None


@cache
def _freeze_the_libraries() -> None:
    """They are what is left after a first trial, and take the collector 0.2 s to look through."""
    gc.freeze()


def run_trial(job: Job, stop: StopRequest) -> dict[str, Any]:
    """The trial's summary."""
    try:
        return run_hydra_job(job, stop)
    except Exception as error:
        rank = error.rank if isinstance(error, AnotherRankFailed) else 0
        return {"status": "failed", "reason": reason_for(error), "failed_rank": rank}
    finally:
        gc.collect()  # models and figures are full of cycles, and the next trial needs the room
        _freeze_the_libraries()


def has_come_so_far(summary: dict[str, Any], pause_at: float | None) -> bool:
    if summary.get("status") == "stopped" and pause_at is not None:
        return summary["step"] >= pause_step(pause_at, summary["total_steps"])
    return summary.get("status") in ("finished", "diverged")


def has_outcome(job: Job, summary: dict[str, Any]) -> bool:
    """Of this start. An earlier pause is none."""
    is_cut_short = summary.get("status") in ("failed", "interrupted")
    return is_cut_short or has_come_so_far(summary, job.pause_at)


def record_lost(job: Job, reason: str) -> dict[str, Any]:
    """The summary of a trial whose process has ended. If it left no outcome, it has failed."""
    folder = RunFolder(job.folder)
    summary = folder.summary()
    if not has_outcome(job, summary):
        empty = {"format_version": FORMAT_VERSION, "step": 0, "last": {}, "best": {}, "test": {}}
        summary = empty | summary | {"status": "failed", "reason": reason}
        RunWriter(folder).write_summary(summary)
        with folder.log_file(0).open("a", encoding="utf-8") as log:
            print(reason, file=log)
    return summary
