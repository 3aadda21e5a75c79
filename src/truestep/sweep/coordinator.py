"""A sweep's trials: each is known by its config, and run unless it is over."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, read_write

from truestep.config.compose import Composer, typed_overrides, unresolved
from truestep.config.hydra_internals import expand_grid
from truestep.config.interpolation import escaped
from truestep.errors import UsageError
from truestep.run.hydra_job import make_job, objective
from truestep.run.job import Job
from truestep.storage.code.code_copy import CodeCopy
from truestep.storage.provenance import git_state
from truestep.storage.run_folder import RunFolder
from truestep.storage.runs import SweepFolder
from truestep.sweep.sweep_code import with_unforeseen
from truestep.sweep.trial import TrialLines, TrialNames, blaming, has_come_so_far, run_trial
from truestep.utils.console import say
from truestep.utils.environment import is_main_rank, program, world_size
from truestep.utils.keys import flatten, key_of, show
from truestep.utils.signals import StopRequest

log = logging.getLogger(__name__)

Runner = Callable[[Sequence[Job], StopRequest], Iterator[tuple[Job, dict[str, Any]]]]


class SweepStopped(BaseException):
    """Not an Exception, which Hydra's launcher would take for one trial's failure."""


class Sweep:
    """Hydra's task function for a sweep. truestep's own plugins use its other methods."""

    def __init__(
        self, composer: Composer, folder: Path, swept: list[str], command: str, stop: StopRequest
    ) -> None:
        self.folder = SweepFolder(folder)
        self.swept = swept
        self.stop = stop
        self.statuses: dict[Path, str] = {}
        self.cleanup = ExitStack()  # for what a launcher keeps between batches
        self.callbacks: Any = None  # Hydra's, for the trials that run in this process
        self.code: CodeCopy | None = None  # which all trials run
        self.runner: Runner = self.in_turn  # a launcher puts its own here
        self.conduct: Callable[[], None] = lambda: None  # what truestep's sweepers do
        self.early_stopping: dict[str, Any] = {}  # what the report must know of it
        self.lines = TrialLines()
        self._composer, self._command = composer, command
        self._names = TrialNames(self.folder)
        self._jobs: dict[tuple[Any, ...], Job] = {}
        self._asked_for: set[Path] = set()
        self._git = git_state()
        self._largest_batch = 1
        self._has_users_names = False  # of the trials' folders

    @property
    def is_whole(self) -> bool:
        """Whether every trial that was to run has an outcome. One that SLURM cancels has none."""
        return bool(self.statuses) and self._asked_for <= self.statuses.keys()

    def __call__(self, composed: DictConfig) -> float:
        return self.launch([composed])[0]

    def launch(self, configs: Sequence[DictConfig]) -> list[float]:
        """For another sweeper than truestep's: each monitored metric, or the worst value."""
        jobs = [self.job_from(composed) for composed in configs]
        summaries = self.run(jobs)
        return [objective(job, summaries[job.folder]) for job in jobs]

    def run(self, jobs: Sequence[Job], pause_at: float | None = None) -> dict[Path, dict[str, Any]]:
        """To their end, or to this share of their updates. Returns their summaries by folder."""
        from truestep.distributed.process_group import as_on_main_rank

        if self._has_users_names:
            from truestep.sweep.screening import refuse_shared_folders

            refuse_shared_folders(jobs)
        self.plan(jobs)
        distinct = list({job.folder: job for job in jobs}.values())
        self._asked_for |= {job.folder for job in distinct}
        # So that a trial has the same cores, and with them the same bits, whichever are left to do.
        self._largest_batch = max(self._largest_batch, len(distinct))
        summaries, to_run = {}, []
        earlier = as_on_main_rank([RunFolder(job.folder).summary() for job in distinct])
        # As under Hydra's own launcher, callbacks hear of each trial of a grid.
        revisits = self.callbacks and self.callbacks.callbacks and not self.early_stopping
        for job, summary in zip(distinct, earlier, strict=True):
            if has_come_so_far(summary, pause_at) and not revisits:
                summaries[job.folder] = self._noted(job, summary | {"skipped": True})
            else:
                job.pause_at, job.beside = pause_at, self._largest_batch
                to_run.append(job)
        for job, summary in self.runner(to_run, self.stop):
            summaries[job.folder] = self._noted(job, summary)
        self._leave_if_stopped()
        return summaries

    def in_turn(
        self, jobs: Sequence[Job], stop: StopRequest
    ) -> Iterator[tuple[Job, dict[str, Any]]]:
        for job in jobs:
            self._leave_if_stopped()
            job.callbacks = self.callbacks
            yield job, run_trial(job, stop)

    def announce(self, total: int, text: str | None = None) -> None:
        """Begin a round of trials."""
        self.lines = TrialLines(total)
        if text and is_main_rank():
            say(text)

    def checked_job(self, master: DictConfig, number: int, overrides: list[str]) -> Job:
        if self.stop and world_size() == 1:
            raise KeyboardInterrupt
        with self._composer.explaining(overrides):
            composed = self._composer.hydra.config_loader.load_sweep_config(master, overrides)
        composed.hydra.job.id = composed.hydra.job.num = number
        return self.job_from(composed)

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
            name = self._names.of(config, values, expressions)
        else:
            self._has_users_names = True
        if Path(name).is_absolute() or not Path(name).parts:
            raise UsageError(f"hydra.sweep.subdir gives {name!r}, which is no folder in the sweep.")
        with read_write(composed.hydra):
            composed.hydra.sweep.subdir = escaped(name)
        return make_job(
            self._composer,
            composed,
            self.folder.path / name,
            known=None if "${" in str(written) else config,
            overrides=overrides,
            sweep=self.folder.path,
            label=" ".join(f"{key}={value}" for key, value in values.items()),
            command=self._command,
            code=self.code,
            git=self._git,
        )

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
        if is_main_rank():
            trials = {str(job.folder.relative_to(self.folder.path)): job.overrides for job in jobs}
            about = {"program": program(), "flags": self._composer.flags}
            self.folder.add_to_plan(trials, self.swept, **about, early_stopping=self.early_stopping)

    def _leave_if_stopped(self) -> None:
        if self.stop.agreed or (self.stop and world_size() == 1):
            raise SweepStopped

    def _noted(self, job: Job, summary: dict[str, Any]) -> dict[str, Any]:
        self.statuses[job.folder] = summary["status"]
        self.lines.show(job, summary)
        if not summary.get("skipped"):
            self._take_in_unforeseen(job)
        return summary


MANY_TRIALS = 100  # which take a while to check


def grid_of(composer: Composer, overrides: list[Override]) -> list[list[str]]:
    sweeps = [override for override in overrides if override.is_sweep_override()]
    for override in sweeps:
        if override.is_interval_sweep():
            raise UsageError(
                f"{override.input_line} has no values for a grid. List some, "
                "or let hydra/sweeper=search choose them."
            )
        if not list(override.sweep_string_iterator()):
            raise UsageError(
                f"{override.input_line} gives no values, so there is no trial. "
                "A range leaves out its end, and a glob must match an option."
            )
    with composer.explaining([]):
        return expand_grid(overrides)


def checked_jobs(sweep: Sweep, master: DictConfig, trials: list[list[str]]) -> list[Job]:
    if len(trials) >= MANY_TRIALS and is_main_rank():
        say(f"Checking {len(trials):,} trials.")
    jobs = []
    for number, trial in enumerate(trials):
        with blaming(" ".join(override for override in trial if key_of(override) in sweep.swept)):
            jobs.append(sweep.checked_job(master, number, trial))
    return jobs


def run_grid(sweep: Sweep, jobs: list[Job], batch_size: int | None) -> None:
    sweep.announce(len({job.folder for job in jobs}))
    sweep.plan(jobs)
    for first in range(0, len(jobs), size := batch_size or len(jobs)):
        sweep.run(jobs[first : first + size])
