"""`--multirun`: checking every trial, handing the sweep to Hydra, and giving the answer."""

import pickle
import shlex
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig

from truestep.app.config.composing import Composer
from truestep.app.job import Job, is_main_rank, nearby, world_size
from truestep.app.output import say
from truestep.app.sweeping.screening import blaming, screen
from truestep.app.sweeping.sweep import Sweep, SweepStopped
from truestep.errors import UsageError
from truestep.keys import key_of, quoted
from truestep.reports.wording import counted
from truestep.runs.folder import RunFolder
from truestep.runs.lock import FolderLock
from truestep.signals import StopRequest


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
        is_basic = master.hydra.launcher._target_.endswith(".BasicLauncher")
        screen(jobs, _ranks_per_trial(master), run_here=is_basic)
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
        from truestep.app.sweeping.slurm import require_sbatch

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
    with blaming(" ".join(override for override in trial if key_of(override) in sweep.swept)):
        with composer.explaining(trial):
            composed = composer.hydra.config_loader.load_sweep_config(master, trial)
        composed.hydra.job.id = composed.hydra.job.num = index
        return sweep.job_from(composed)


def _ranks_per_trial(master: DictConfig) -> int:
    launcher = master.hydra.launcher
    return world_size() * launcher.get("nodes", 1) * launcher.get("tasks_per_node", 1)


def _conclude(sweep: Sweep, command: str, jobs: list[Job]) -> int:
    statuses = set(sweep.statuses.values())
    is_incomplete = "interrupted" in statuses or len(sweep.statuses) < (sweep.total or 1)
    if is_main_rank():
        if not sweep.stop:  # which is in a hurry
            from truestep.app.commands.reporting import report_sweep

            report_sweep(sweep.folder, with_page=all(job.config.report for job in jobs))
        if is_incomplete:
            folder = f"hydra.sweep.dir={quoted(str(nearby(sweep.folder.path)))}"
            again = command if "hydra.sweep.dir=" in command else f"{command} {shlex.quote(folder)}"
            say(
                f"The sweep was interrupted, and its running trials are saved. To go on:\n  {again}"
            )
    return 75 if is_incomplete and sweep.stop else 1 if "failed" in statuses else 75 * is_incomplete
