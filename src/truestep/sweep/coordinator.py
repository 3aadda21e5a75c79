"""The `Sweep`, which makes a job of each trial's overrides, and runs those that aren't over."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, read_write

from truestep.config.compose import Composer, typed_overrides, unresolved
from truestep.config.interpolation import escaped
from truestep.config.saved import SavedConfig, for_defaults, typed_path
from truestep.errors import UsageError
from truestep.run.hydra_job import make_job, objective
from truestep.run.job import Job
from truestep.storage.code.code_copy import CodeCopy, warn_of_uncopied
from truestep.storage.migrate import racing_rule
from truestep.storage.provenance import git_state
from truestep.storage.run_folder import RunFolder
from truestep.storage.runs import SweepFolder
from truestep.sweep.axes import Axes
from truestep.sweep.trial import (
    EarlierTrials,
    Outcomes,
    TrialLines,
    TrialNames,
    has_reached,
    naming_trial,
    refuse_shared_folders,
    run_trial,
    say_once,
    with_unforeseen_modules,
)
from truestep.utils.environment import is_main_rank, program, world_size
from truestep.utils.keys import flatten, key_of, show
from truestep.utils.signals import StopRequest

OWN_SWEEPERS = "hydra_plugins.truestep_sweepers"
MANY_TRIALS = 100  # which take a while to check

Runner = Callable[[Sequence[Job], StopRequest], Outcomes]
Summaries = dict[Path, dict[str, Any]]  # by the trial's folder


class SweepStopped(BaseException):
    """The sweep must end now. Hydra would take an Exception for one trial's failure."""


class Submitted(BaseException):
    """The next round is in SLURM's queue, and a job that follows it will carry the sweep on."""


class Sweep:
    """A sweep's trials. Hydra hands it to truestep's plugins in place of a task function."""

    def __init__(
        self, composer: Composer, master: DictConfig, folder: Path, command: str, stop: StopRequest
    ) -> None:
        self.composer, self.master = composer, master
        stated = [f"{key}={v}" for key, v in (master.hydra.sweeper.get("params") or {}).items()]
        with composer.explaining([]):
            parsed = composer.parse([*stated, *typed_overrides(master)])
        by_key = {override.get_key_element(): override for override in parsed}  # the last counts
        self.overrides = list(by_key.values())
        self._swept = [key_of(key) for key, one in by_key.items() if one.is_sweep_override()]
        with composer.explaining([]):
            self.axes = Axes(master, self.overrides)
        self.folder = SweepFolder(folder)
        self.racing_rule = racing_rule(self.folder.plan(), self.axes.score)
        self.stop = stop
        self.statuses: dict[Path, str | None] = {}  # None while a trial has no outcome
        self.cleanup = ExitStack()  # for what a launcher keeps between batches
        self.callbacks: Any = None  # Hydra's, for the trials that run in this process
        self.runner: Runner = self._run_in_turn  # a launcher puts its own here
        self.conduct: Callable[[], None] = lambda: None  # runs all trials; the sweeper calls it
        self.early_stopping: dict[str, Any] = {}  # the sweeper's facts for the report
        self.has_users_names = False  # hydra.sweep.subdir names the trials' folders
        self.argv: list[str] = []  # with which Python runs this sweep again
        self._command = command
        self._code: CodeCopy | None = None  # which all trials run
        self._jobs: list[Job] = []
        self.lines = TrialLines()
        self._earlier = EarlierTrials(self.folder)
        self._names = TrialNames(self._earlier)
        self._git = git_state()
        self._largest_batch = 1
        self.saved_config = cache(SavedConfig.to_fork)

    def announce(self, jobs: list[Job], batch_size: int | None = None) -> None:
        """Make known all trials of a grid, of which at most so many will start together."""
        count = len({job.folder for job in jobs})
        self.lines = TrialLines(count)
        self._largest_batch = min(count, batch_size or count)
        self._add_to_plan(jobs)

    def run_grid(self, jobs: list[Job], batch_size: int | None) -> None:
        self.announce(jobs, batch_size)
        size = batch_size or len(jobs)
        for first in range(0, len(jobs), size):
            self.run(jobs[first : first + size])

    def launch(self, trials: list[list[str]], first_number: int) -> list[float]:
        """Run the trials of another sweeper than truestep's, and return their objectives."""
        jobs = [self.job_for(*numbered) for numbered in enumerate(trials, start=first_number)]
        summaries = self.run(jobs)
        return [objective(job, summaries[job.folder]) for job in jobs]

    def run(self, jobs: Sequence[Job], pause_at: float | None = None) -> Summaries:
        """Run trials to their end, or to this share of their updates. Return their summaries."""
        from truestep.distributed.process_group import as_on_main_rank  # which needs torch

        if self.has_users_names:
            refuse_shared_folders(jobs)
        self._add_to_plan(jobs)
        distinct = list({job.folder: job for job in jobs}.values())
        self.statuses = dict.fromkeys(job.folder for job in distinct) | self.statuses
        # A trial gets the same cores, and so stays bit-identical, whichever others are left to do.
        self._largest_batch = max(self._largest_batch, len(distinct))
        summaries, to_run = {}, []
        earlier = as_on_main_rank([RunFolder(job.folder).summary() for job in distinct])
        # As under Hydra's own launcher, callbacks hear of each trial of a grid.
        revisits = self.callbacks and self.callbacks.callbacks and not self.early_stopping
        for job, summary in zip(distinct, earlier, strict=True):
            if has_reached(summary, pause_at) and not revisits:
                summaries[job.folder] = self._record_outcome(job, summary | {"skipped": True})
            else:
                job.pause_at, job.beside = pause_at, self._largest_batch
                to_run.append(job)
        for job, summary in self.runner(to_run, self.stop):
            summaries[job.folder] = self._record_outcome(job, summary)
        self._raise_if_stopped()
        return summaries

    def run_round(self, jobs: Sequence[Job], pause_at: float | None = None) -> Summaries:
        """Run trials on whose outcome later ones depend. End the sweep if one has none."""
        summaries = self.run(jobs, pause_at)
        statuses = [summary["status"] for summary in summaries.values()]
        if "interrupted" in statuses or len(statuses) < len({job.folder for job in jobs}):
            raise SweepStopped  # by trainer.max_minutes or by SLURM
        return summaries

    def _run_in_turn(self, jobs: Sequence[Job], stop: StopRequest) -> Outcomes:
        for done, job in enumerate(jobs, start=1):
            self._raise_if_stopped()
            summary = run_trial(replace(job, callbacks=self.callbacks), stop)
            yield job, summary
            if summary.get("ruined_device"):
                self._move_to_a_worker()
                yield from self.runner(jobs[done:], stop)
                return

    def _move_to_a_worker(self) -> None:
        """Run all further trials in a new process, since this one can't use its GPU any more."""
        from truestep.sweep.local import WorkerPool  # which needs torch

        if world_size() > 1:
            say_once("That has ruined a rank's GPU context, so the other trials need a new start.")
            raise SweepStopped
        self.cleanup.callback((worker := WorkerPool(1, shares_out_gpus=False)).close)
        self.runner = worker.run

    def grid_of(self, overrides: list[Override]) -> list[list[str]]:
        """Return the overrides of each trial of a grid."""
        for override in overrides:
            if override.is_interval_sweep():
                raise UsageError(
                    f"{override.input_line} has no values for a grid. List some, "
                    "or let hydra/sweeper=search choose them."
                )
            if override.is_sweep_override() and not list(override.sweep_string_iterator()):
                raise UsageError(
                    f"{override.input_line} gives no values, so there is no trial. "
                    "A range leaves out its end, and a glob must match an option."
                )
        with self.composer.explaining([]):
            return self.axes.expand(overrides)

    def jobs_for(self, trials: list[list[str]]) -> list[Job]:
        """Return each trial's job, or raise for the first whose config has a mistake."""
        if len(trials) >= MANY_TRIALS:
            say_once(f"Checking {len(trials):,} trials.")
        jobs = []
        for number, trial in enumerate(trials):
            with naming_trial(" ".join(one for one in trial if key_of(one) in self._swept)):
                jobs.append(self.job_for(number, trial))
        return jobs

    def job_for(self, number: int, overrides: list[str]) -> Job:
        """Compose and check one trial's config, and name its folder."""
        if self.stop and world_size() == 1:
            raise KeyboardInterrupt
        with self.composer.explaining(overrides):
            composed = self._compose(overrides)
            if further := self._earlier.overrides_for(composed.get("optimizer") or {}):
                return self.job_for(number, [*overrides, *further])
        composed.hydra.job.id = composed.hydra.job.num = number
        # A trial's name comes from its config, which may in turn name its folder.
        config, incidental = self.composer.typed_config(composed, self.folder.path)
        overrides, written = typed_overrides(composed), unresolved(composed)
        expressions = {key: written.get(key) for key in incidental}
        flat = flatten(config.plain()) | expressions
        typed = {key_of(override): override.partition("=")[2] for override in overrides}
        values = {key: show(flat[key]) if key in flat else typed.get(key) for key in self._swept}
        with self.composer.explaining([]):
            name = str(composed.hydra.sweep.subdir)
        if name == ".":
            name = self._names.name_of(config, values, expressions)
        else:
            self.has_users_names = True
        if Path(name).is_absolute() or not Path(name).parts:
            raise UsageError(f"hydra.sweep.subdir gives {name!r}, which is no folder in the sweep.")
        with read_write(composed.hydra):
            composed.hydra.sweep.subdir = escaped(name)
        job = make_job(
            self.composer,
            composed,
            self.folder.path / name,
            known=None if "${" in str(written) else config,
            overrides=overrides,
            sweep=self.folder.path,
            label=" ".join(f"{key}={value}" for key, value in values.items()),
            command=self._command,
            code=self._code,
            git=self._git,
            reading_rules=self._earlier.reading_rules,
        )
        self._jobs.append(job)
        return job

    def _compose(self, overrides: list[str]) -> DictConfig:
        loader = self.composer.hydra.config_loader
        composed = loader.load_sweep_config(self.master, for_defaults(overrides))
        if parent := typed_path(self.composer, overrides, "fork"):
            forked = self.saved_config(parent).compose(self.composer, overrides)
            forked.hydra = composed.hydra
            forked.hydra.overrides.task = overrides
            return forked
        return composed

    def use_code(self, code: CodeCopy) -> None:
        """Make every trial run this copy of the code, also those whose jobs exist already."""
        self._code = code
        for job in self._jobs:
            job.code = replace(code, unused=job.code.unused) if job.code else code

    def _adopt_unforeseen_modules(self, job: Job) -> None:
        """Add modules that this trial revealed to the copy, so that later trials run the same."""
        assert self._code is not None
        code = with_unforeseen_modules(self._code, job.folder)
        if code is self._code:
            return
        warn_of_uncopied(sorted(code.files.keys() - self._code.files.keys()))
        if is_main_rank():
            code.write(code.folder or self.folder.path)
        self.use_code(code)

    def _add_to_plan(self, jobs: Sequence[Job]) -> None:
        if is_main_rank():
            trials = {job.name_in_sweep: job.overrides for job in jobs}
            about: dict[str, Any] = {"program": program(), "flags": self.composer.flags}
            about |= {"by": self.axes.by, "score": self.axes.score}
            about["early_stopping"] = self.early_stopping
            self.folder.add_to_plan(trials, self._swept, **about)

    def _raise_if_stopped(self) -> None:
        if self.stop.agreed or (self.stop and world_size() == 1):
            raise SweepStopped

    def _record_outcome(self, job: Job, summary: dict[str, Any]) -> dict[str, Any]:
        self.statuses[job.folder] = summary["status"]
        self.lines.show(job, summary)
        if not summary.get("skipped"):
            self._adopt_unforeseen_modules(job)
        return summary
