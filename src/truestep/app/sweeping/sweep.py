"""A sweep's trials: each is known by its config, and run unless it is over."""

import hashlib
import json
import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from truestep.app.config.changes import is_free
from truestep.app.config.checking import monitor_mode
from truestep.app.config.composing import Composer
from truestep.app.config.schema import Config
from truestep.app.job import Job, is_main_rank, nearby, program, world_size
from truestep.app.output import say
from truestep.app.sweeping.trial import run_trial
from truestep.keys import flatten, key_of, show
from truestep.reports.wording import number
from truestep.runs.folder import RunFolder
from truestep.runs.sweep import SweepFolder
from truestep.signals import StopRequest

LONGEST_NAME = 120
Runner = Callable[[Sequence[Job], StopRequest], Iterator[tuple[Job, dict[str, Any]]]]


class SweepStopped(BaseException):
    """Not an Exception, which Hydra's launcher would take for one trial's failure."""


class Sweep:
    """Hydra's task function for a sweep. truestep's own launchers use its other methods."""

    def __init__(
        self, composer: Composer, folder: Path, swept: list[str], command: str, stop: StopRequest
    ) -> None:
        self.folder = SweepFolder(folder)
        self.swept = swept
        self.stop = stop
        self.total: int | None = None  # unknown under a sweeper that chooses as it goes
        self.statuses: dict[Path, str] = {}
        self.cleanup = ExitStack()  # for what a launcher keeps between batches
        self._composer, self._command = composer, command
        self._names = {name.rpartition("-")[2]: name for name in self.folder.plan()["trials"]}
        self._started, self._trained = time.monotonic(), 0

    def __call__(self, task_config: DictConfig) -> float:
        hydra = HydraConfig.get()
        overrides, subdir = list(hydra.overrides.task), hydra.sweep.subdir
        job = self.job_for(self._composer.checked(task_config), overrides, subdir)
        self.plan([job])
        self.leave_if_stopped()
        return self.finished(job, run_trial(job, self.stop))

    def launch(self, configs: Sequence[DictConfig], run: Runner) -> list[float]:
        """Trials that run in other processes: `run` yields each with its summary as it ends."""
        jobs = [self.job_from(composed) for composed in configs]
        self.plan(jobs)
        scores, to_run = {}, []
        for job in {job.folder: job for job in jobs}.values():
            summary = RunFolder(job.folder).summary()
            if summary.get("status") in ("finished", "diverged"):
                scores[job.folder] = self.finished(job, summary | {"skipped": True})
            else:
                to_run.append(job)
        for job, summary in run(to_run, self.stop):
            scores[job.folder] = self.finished(job, summary)
        self.leave_if_stopped()
        return [scores[job.folder] for job in jobs]

    def job_from(self, composed: DictConfig) -> Job:
        config = self._composer.checked(composed)
        return self.job_for(
            config, list(composed.hydra.overrides.task), composed.hydra.sweep.subdir
        )

    def job_for(self, config: Config, overrides: list[str], subdir: object) -> Job:
        flat = flatten(config.plain())
        typed = {key_of(override): override.partition("=")[2] for override in overrides}
        values = {key: show(flat[key]) if key in flat else typed.get(key) for key in self.swept}
        name = str(subdir) if str(subdir) != "." else self._name(config, values)
        label = " ".join(f"{key}={value}" for key, value in values.items())
        folder = self.folder.path
        return Job(
            config, folder / name, overrides, sweep=folder, label=label, command=self._command
        )

    def _name(self, config: Config, values: dict[str, Any]) -> str:
        """Its swept values for people, and a digest of its config by which it is found again."""
        # Without defaults, so that a key that a later release adds renames no trial.
        flat = flatten(config.model_dump(by_alias=True, exclude_defaults=True))
        identity = {
            key: value
            for key, value in flat.items()
            if value != {} and (not is_free(key, value) or {key, key.split(".")[0]} & set(values))
        }
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:8]
        words = "_".join(f"{key.rpartition('.')[2]}-{value}" for key, value in values.items())
        readable = re.sub(r"[^A-Za-z0-9_.-]+", "_", words)[:LONGEST_NAME] or "trial"
        return self._names.setdefault(digest, f"{readable}-{digest}")

    def plan(self, jobs: Sequence[Job]) -> None:
        trials = {str(job.folder.relative_to(self.folder.path)): job.overrides for job in jobs}
        if is_main_rank() and not trials.items() <= self.folder.plan()["trials"].items():
            self.folder.add_to_plan(
                trials, self.swept, program=program(), flags=self._composer.flags
            )

    def leave_if_stopped(self) -> None:
        if self.stop.agreed or (self.stop and world_size() == 1):
            raise SweepStopped

    def finished(self, job: Job, summary: dict[str, Any]) -> float:
        """Show a trial's line. Returns its monitored metric, or the worst value if it has none."""
        status, monitor = summary["status"], job.config.trainer.monitor
        score = (summary.get("best") or {}).get(monitor) if status == "finished" else None
        self.statuses[job.folder] = status
        self._trained += not summary.get("skipped")
        outcome = (
            f"{monitor} {number(score)}"
            if status == "finished"
            else f"at step {summary.get('step', 0):,}"
        )
        if status == "failed":
            log = nearby(RunFolder(job.folder).log_file(summary.get("failed_rank", 0)))
            outcome = f"{str(summary['reason']).splitlines()[0][:200]}  (see {log})"
        self.tell(
            f"{self._progress()} {job.label}  {status}{' earlier' * bool(summary.get('skipped'))}, "
            f"{outcome}"
        )
        worst = math.inf if monitor_mode(job.config) == "min" else -math.inf
        return worst if score is None or math.isnan(score) else score

    def _progress(self) -> str:
        done = len(self.statuses)
        if self.total is None:
            return f"[{done}]"
        left = (time.monotonic() - self._started) / max(1, self._trained) * (self.total - done)
        minutes, seconds = divmod(round(left), 60)
        return f"[{done:>{len(str(self.total))}}/{self.total}, {minutes}:{seconds:02} left]"

    def tell(self, text: str) -> None:
        if is_main_rank():
            say(text)
