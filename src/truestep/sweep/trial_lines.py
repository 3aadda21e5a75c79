"""The line that a sweep prints as each trial ends."""

import time
from typing import Any

from truestep.run.job import Job
from truestep.storage.run_folder import RunFolder
from truestep.utils.console import say
from truestep.utils.environment import is_main_rank
from truestep.utils.formatting import nearby, number


class TrialLines:
    """For one round of trials. A sweeper that chooses as it goes has no `total`."""

    def __init__(self, total: int | None = None) -> None:
        self._total = total
        self._began = time.monotonic()
        self._done = self._trained = 0

    def show(self, job: Job, summary: dict[str, Any]) -> None:
        self._done += 1
        status = "paused" if summary["status"] == "stopped" else summary["status"]
        if summary.get("skipped"):
            status += " earlier"
        else:
            self._trained += 1
        if is_main_rank():
            say(f"{self._progress()} {job.label}  {status}, {_outcome(job, summary)}")

    def _progress(self) -> str:
        if self._total is None:
            return f"[{self._done}]"
        count = f"{self._done:>{len(str(self._total))}}/{self._total}"
        if not self._trained:
            return f"[{count}]"
        each = (time.monotonic() - self._began) / self._trained
        minutes, seconds = divmod(round(each * (self._total - self._done)), 60)
        return f"[{count}, {minutes}:{seconds:02} left]"


def _outcome(job: Job, summary: dict[str, Any]) -> str:
    if summary["status"] == "finished" and (monitor := job.config.trainer.monitor):
        return f"{monitor} {number((summary.get('best') or {}).get(monitor))}"
    if summary["status"] == "failed":
        log = nearby(RunFolder(job.folder).log_file(summary.get("failed_rank", 0)))
        return f"{str(summary['reason']).splitlines()[0][:200]}  (see {log})"
    if summary["status"] == "stopped":
        return str(summary["reason"]).replace("At", "at", 1).removesuffix(".")
    return f"at step {summary.get('step', 0):,}"
