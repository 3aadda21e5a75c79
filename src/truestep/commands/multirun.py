"""`--multirun`: checking every trial, handing the sweep to Hydra, and giving the answer."""

import shlex
from contextlib import suppress
from pathlib import Path

from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig

from truestep.commands.report import report_sweep
from truestep.config.compose import Composer
from truestep.config.hydra_internals import cache_trial_configs, expand_grid
from truestep.console import say
from truestep.environment import is_main_rank, world_size
from truestep.errors import UsageError
from truestep.formatting import counted, nearby
from truestep.keys import key_of, quoted
from truestep.run.job import EXIT_STATUS, Job
from truestep.signals import StopRequest
from truestep.storage.lock import FolderLock
from truestep.storage.run_folder import RunFolder
from truestep.sweep.coordinator import Sweep, SweepStopped
from truestep.sweep.trial import blaming


def multirun(
    composer: Composer, overrides: list[str], folder: Path, command: str, stop: StopRequest
) -> int:
    """Returns the exit status."""
    overrides = [*overrides, f"hydra.sweep.dir={quoted(str(folder))}"]
    master = composer.compose(overrides, RunMode.MULTIRUN)
    _refuse_misplaced_settings(master, overrides, folder)
    stated = [f"{key}={value}" for key, value in (master.hydra.sweeper.get("params") or {}).items()]
    with composer.explaining(overrides):
        parsed = composer.parse([*stated, *master.hydra.overrides.task])
    by_key = {override.get_key_element(): override for override in parsed}
    swept = [key_of(key) for key, override in by_key.items() if override.is_sweep_override()]
    sweep = Sweep(composer, folder, swept, command, stop)
    cache_trial_configs(composer.hydra, master)

    jobs = []
    if master.hydra.sweeper._target_.endswith(".BasicSweeper"):
        with composer.explaining(overrides):
            grid = expand_grid(list(by_key.values()))
        jobs = [_checked_trial(sweep, composer, master, *trial) for trial in enumerate(grid)]
        is_basic = master.hydra.launcher._target_.endswith(".BasicLauncher")
        from truestep.sweep.screening import screen  # it needs torch, unlike a mistyped key

        screen(jobs, _ranks_per_trial(master), run_here=is_basic)
        sweep.total = len({job.folder for job in jobs})
    with sweep.cleanup as stack:
        if is_main_rank():
            stack.enter_context(FolderLock(folder)).sign()
        sweep.plan(jobs)
        if is_main_rank():
            size = counted(sweep.total, "trial") if sweep.total else "a sweep"
            say(f"truestep: {size} in {nearby(folder)}")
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
        from truestep.sweep.slurm import require_sbatch

        require_sbatch()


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
    if is_main_rank() and not sweep.stop:  # which is in a hurry
        report_sweep(sweep.folder, with_page=all(job.config.report for job in jobs))
    if is_main_rank() and is_incomplete:
        if "hydra.sweep.dir=" not in command:
            folder = quoted(str(nearby(sweep.folder.path)))
            command += " " + shlex.quote(f"hydra.sweep.dir={folder}")
        say(f"The sweep was interrupted, and its running trials are saved. To go on:\n  {command}")
    if "failed" in statuses and not (is_incomplete and sweep.stop):
        return EXIT_STATUS["failed"]
    return EXIT_STATUS["interrupted" if is_incomplete else "finished"]
