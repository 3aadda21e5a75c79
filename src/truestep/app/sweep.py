"""A sweep: every trial is checked first, known by its config, and run unless it is over."""

import hashlib
import json
import math
import pickle
import re
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig

from truestep.app.config.changes import is_free
from truestep.app.config.checking import check_launch, check_paths, monitor_mode
from truestep.app.config.composing import Composer
from truestep.app.config.schema import Config
from truestep.app.job import Job, is_launched, is_main_rank, nearby, program, world_size
from truestep.app.output import say
from truestep.app.trial import run_trial
from truestep.errors import UsageError
from truestep.keys import flatten, key_of, quoted, show
from truestep.reports.wording import counted, number
from truestep.runs.folder import RunFolder
from truestep.runs.lock import FolderLock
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


def run_sweep(
    composer: Composer, overrides: list[str], folder: Path, command: str, stop: StopRequest
) -> int:
    """Returns the exit status."""
    overrides = [*overrides, f"hydra.sweep.dir={quoted(str(folder))}"]
    master = composer.compose(overrides, RunMode.MULTIRUN)
    _refuse_misplaced_settings(master, overrides, folder)
    stated = [f"{key}={value}" for key, value in (master.hydra.sweeper.get("params") or {}).items()]
    with composer.explaining(overrides):
        by_key = {
            o.get_key_element(): o for o in composer.parse([*stated, *master.hydra.overrides.task])
        }
    swept = [key_of(key) for key, override in by_key.items() if override.is_sweep_override()]
    sweep = Sweep(composer, folder, swept, command, stop)
    _compose_each_trial_once(composer, master)

    jobs = []
    if master.hydra.sweeper._target_.endswith(".BasicSweeper"):
        with composer.explaining(overrides):
            (grid,) = BasicSweeper.split_arguments(list(by_key.values()), None)
        jobs = [_checked_trial(sweep, composer, master, *trial) for trial in enumerate(grid)]
        sweep.total = len({job.folder for job in jobs})
    with sweep.cleanup as stack:
        if is_main_rank():
            stack.enter_context(FolderLock(folder)).sign()
        sweep.plan(jobs)
        sweep.tell(
            f"truestep: {counted(sweep.total, 'trial') if sweep.total else 'a sweep'} in "
            f"{nearby(folder)}"
        )
        with suppress(SweepStopped):
            try:
                composer.hydra.multirun(composer.config_name, sweep, overrides)
            except HydraException as error:
                raise UsageError(str(error)) from error
        return _conclude(sweep, command, jobs)


def _refuse_misplaced_settings(master: DictConfig, overrides: list[str], folder: Path) -> None:
    if "hydra.run.dir" in map(key_of, overrides):
        raise UsageError("hydra.run.dir is a single run's folder. A sweep's is hydra.sweep.dir.")
    if RunFolder(folder).config_file.exists():
        raise UsageError(f"{folder} holds a single run. Choose another hydra.sweep.dir.")
    launcher = master.hydra.launcher._target_
    if world_size() > 1 and not launcher.endswith(".BasicLauncher"):
        raise UsageError(
            "Under torchrun the trials run in turn, on all ranks. Leave hydra/launcher out."
        )
    if launcher.endswith("truestep_launchers.Slurm"):
        from truestep.app.slurm import require_sbatch

        require_sbatch()


def _compose_each_trial_once(composer: Composer, master: DictConfig) -> None:
    """The check here, Hydra's sweeper and the launcher would each spend 0.1 s on every trial."""
    loader: Any = composer.hydra.config_loader
    compose = loader.load_sweep_config
    packed = cache(lambda overrides: pickle.dumps(compose(master, list(overrides))))
    loader.load_sweep_config = lambda master_config, sweep_overrides: pickle.loads(
        packed(tuple(sweep_overrides))
    )


def _checked_trial(
    sweep: Sweep, composer: Composer, master: DictConfig, index: int, trial: list[str]
) -> Job:
    if sweep.stop and world_size() == 1:
        raise KeyboardInterrupt
    try:
        with composer.explaining(trial):
            composed = composer.hydra.config_loader.load_sweep_config(master, trial)
        composed.hydra.job.id = composed.hydra.job.num = index
        job = sweep.job_from(composed)
        check_launch(job.config, _ranks_per_trial(master), launched=is_launched())
        check_paths(job.config)
    except UsageError as mistake:
        label = " ".join(override for override in trial if key_of(override) in sweep.swept)
        raise UsageError(
            f"{mistake}\nThat is in the trial {label or 'as typed'}; none was started."
        ) from None
    return job


def _ranks_per_trial(master: DictConfig) -> int:
    launcher = master.hydra.launcher
    return world_size() * launcher.get("nodes", 1) * launcher.get("tasks_per_node", 1)


def _conclude(sweep: Sweep, command: str, jobs: list[Job]) -> int:
    statuses = set(sweep.statuses.values())
    is_incomplete = "interrupted" in statuses or len(sweep.statuses) < (sweep.total or 1)
    if is_main_rank():
        if not sweep.stop:  # which is in a hurry
            from truestep.app.reporting import report_sweep

            report_sweep(sweep.folder, with_page=all(job.config.report for job in jobs))
        if is_incomplete:
            folder = f"hydra.sweep.dir={quoted(str(nearby(sweep.folder.path)))}"
            again = command if "hydra.sweep.dir=" in command else f"{command} {shlex.quote(folder)}"
            say(
                f"The sweep was interrupted, and its running trials are saved. To go on:\n  {again}"
            )
    return 75 if is_incomplete and sweep.stop else 1 if "failed" in statuses else 75 * is_incomplete
