"""A sweep's trials: each is known by its config, and run unless it is over."""

import hashlib
import json
import logging
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig, read_write

from truestep.config.compose import Composer, typed_overrides, unresolved
from truestep.config.interpolation import escaped
from truestep.console import say
from truestep.environment import is_main_rank, program, world_size
from truestep.errors import UsageError
from truestep.formatting import nearby, number
from truestep.keys import flatten, key_of, show
from truestep.options import OnResume
from truestep.run.job import Job
from truestep.signals import StopRequest
from truestep.snapshot.code_copy import CodeCopy
from truestep.storage.files import read_json
from truestep.storage.run_folder import RunFolder, first_start
from truestep.storage.sweep_folder import SweepFolder
from truestep.sweep.hydra_job import make_job, objective
from truestep.sweep.sweep_code import with_unforeseen
from truestep.sweep.trial import run_trial

if TYPE_CHECKING:
    from truestep.config.schema import Config

log = logging.getLogger(__name__)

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
        self.callbacks: Any = None  # Hydra's, for the trials that run in this process
        self.code: CodeCopy | None = None  # which all trials run
        self._composer, self._command = composer, command
        self._names = {name.rpartition("-")[2]: name for name in self.folder.plan()["trials"]}
        records = [RunFolder(folder / name) for name in self.folder.plan()["trials"]]
        began = {first_start(read_json(run.record_file)).get("directory", "") for run in records}
        self._earlier_directories = sorted(began - {"", str(Path.cwd())})
        self._jobs: dict[tuple[Any, ...], Job] = {}
        self._started, self._trained = time.monotonic(), 0

    def __call__(self, composed: DictConfig) -> float:
        job = self.job_from(composed)
        job.callbacks = self.callbacks
        self.plan([job])
        self.leave_if_stopped()
        return self.record_result(job, run_trial(job, self.stop))

    def launch(self, configs: Sequence[DictConfig], run: Runner) -> list[float]:
        """Trials that run in other processes: `run` yields each with its summary as it ends."""
        jobs = [self.job_from(composed) for composed in configs]
        self.plan(jobs)
        scores, to_run = {}, []
        for job in {job.folder: job for job in jobs}.values():
            summary = RunFolder(job.folder).summary()
            if summary.get("status") in ("finished", "diverged"):
                scores[job.folder] = self.record_result(job, summary | {"skipped": True})
            else:
                to_run.append(job)
        for job, summary in run(to_run, self.stop):
            scores[job.folder] = self.record_result(job, summary)
        self.leave_if_stopped()
        return [scores[job.folder] for job in jobs]

    def job_from(self, composed: DictConfig) -> Job:
        """It is made when the trial is checked, and asked for again by the launcher."""
        key = (composed.hydra.job.num, *typed_overrides(composed))
        if key not in self._jobs:
            self._jobs[key] = self._new_job(composed)
        return self._jobs[key]

    def _new_job(self, composed: DictConfig) -> Job:
        # A trial's name comes from its config, which may in turn name its folder.
        config, incidental = self._composer.settled(composed, self.folder.path)
        overrides, written = typed_overrides(composed), unresolved(composed)
        expressions = {key: written.get(key) for key in incidental}
        flat = flatten(config.plain()) | expressions
        typed = {key_of(override): override.partition("=")[2] for override in overrides}
        values = {key: show(flat[key]) if key in flat else typed.get(key) for key in self.swept}
        with self._composer.explaining([]):
            name = str(composed.hydra.sweep.subdir)
        if name == ".":
            name = self._name(config, values, expressions)
        if Path(name).is_absolute() or not Path(name).parts:
            raise UsageError(f"hydra.sweep.subdir gives {name!r}, which is no folder in the sweep.")
        with read_write(composed.hydra):
            composed.hydra.sweep.subdir = escaped(name)
        return make_job(
            self._composer,
            composed,
            self.folder.path / name,
            overrides=overrides,
            sweep=self.folder.path,
            label=" ".join(f"{key}={value}" for key, value in values.items()),
            command=self._command,
            code=self.code,
        )

    def _name(self, config: "Config", values: dict[str, Any], expressions: dict[str, Any]) -> str:
        """Its swept values for people, and a digest of its config by which it is found again.

        Keys that follow the folder or the clock count by their `expressions`.
        """
        # Without defaults, so that a key that a later release adds renames no trial.
        flat = flatten(config.model_dump(by_alias=True, exclude_defaults=True))
        identity = {}
        for key, value in flat.items():
            is_swept = key in values or key.partition(".")[0] in values
            if value != {} and (is_swept or config.on_resume(key) != OnResume.FREE):
                identity[key] = value
        if name := self._names.get(_digest(identity)):  # older sweeps counted all keys by value
            return name
        movable = [key for key in identity if config.on_resume(key) == OnResume.MOVED]
        for directory in self._earlier_directories:  # the checkout has moved, with its data
            then = {key: _as_seen_from(directory, identity[key]) for key in movable}
            if name := self._names.get(_digest(identity | then | expressions)):
                return name
        digest = _digest(identity | expressions)
        words = "_".join(f"{key.rpartition('.')[2]}-{value}" for key, value in values.items())
        readable = re.sub(r"[^A-Za-z0-9_.-]+", "_", words)[:LONGEST_NAME] or "trial"
        return self._names.setdefault(digest, f"{readable}-{digest}")

    def use_code(self, code: CodeCopy) -> None:
        self.code = code
        for job in self._jobs.values():
            job.code = replace(code, unused=job.code.unused) if job.code else code

    def _take_in_unforeseen(self, job: Job) -> None:
        """So that the trials which are yet to start run the same version of such a module."""
        from truestep.run.run_code import about_unforeseen

        if self.code is None or (code := with_unforeseen(self.code, job.folder)) is self.code:
            return
        if is_main_rank():
            log.warning(about_unforeseen(sorted(code.files.keys() - self.code.files.keys())))
            code.write(code.folder or self.folder.path)
        self.use_code(code)

    def plan(self, jobs: Sequence[Job]) -> None:
        trials = {str(job.folder.relative_to(self.folder.path)): job.overrides for job in jobs}
        if is_main_rank() and not trials.items() <= self.folder.plan()["trials"].items():
            self.folder.add_to_plan(
                trials, self.swept, program=program(), flags=self._composer.flags
            )

    def leave_if_stopped(self) -> None:
        if self.stop.agreed or (self.stop and world_size() == 1):
            raise SweepStopped

    def record_result(self, job: Job, summary: dict[str, Any]) -> float:
        """Show a trial's line. Returns its monitored metric, or the worst value if it has none."""
        status = self.statuses[job.folder] = summary["status"]
        if summary.get("skipped"):
            status += " earlier"
        else:
            self._trained += 1
            self._take_in_unforeseen(job)
        if is_main_rank():
            say(f"{self._progress()} {job.label}  {status}, {_outcome(job, summary)}")
        return objective(job, summary)

    def _progress(self) -> str:
        done = len(self.statuses)
        if self.total is None:
            return f"[{done}]"
        left = (time.monotonic() - self._started) / max(1, self._trained) * (self.total - done)
        minutes, seconds = divmod(round(left), 60)
        return f"[{done:>{len(str(self.total))}}/{self.total}, {minutes}:{seconds:02} left]"


def _as_seen_from(directory: str, path: Any) -> Any:
    is_here = isinstance(path, str) and Path(path).is_relative_to(Path.cwd())
    return str(directory / Path(path).relative_to(Path.cwd())) if is_here else path


def _digest(identity: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:8]


def _outcome(job: Job, summary: dict[str, Any]) -> str:
    if summary["status"] == "finished" and (monitor := job.config.trainer.monitor):
        return f"{monitor} {number((summary.get('best') or {}).get(monitor))}"
    if summary["status"] == "failed":
        log = nearby(RunFolder(job.folder).log_file(summary.get("failed_rank", 0)))
        return f"{str(summary['reason']).splitlines()[0][:200]}  (see {log})"
    return f"at step {summary.get('step', 0):,}"
