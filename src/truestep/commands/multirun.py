"""`--multirun`: checking every trial, handing the sweep to Hydra, and reporting the result."""

import shlex
import shutil
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from truestep.commands.results import report_sweep
from truestep.config.compose import Composer, typed_overrides, unresolved
from truestep.config.hydra_internals import cache_trial_configs
from truestep.config.interpolation import escaped
from truestep.config.mistakes import other_launcher
from truestep.config.saved import for_defaults, is_typed
from truestep.errors import UsageError
from truestep.run.job import EXIT_STATUS, Job
from truestep.storage.code.code_copy import saved_options
from truestep.storage.files import FolderLock
from truestep.storage.run_folder import (
    RunFolder,
    files_with_own_names,
    is_truesteps,
    refuse_foreign_files,
)
from truestep.storage.runs import SweepFolder
from truestep.sweep.coordinator import OWN_SWEEPERS, Submitted, Sweep, SweepStopped
from truestep.utils.concealing import key_of_typed, typed_in
from truestep.utils.console import counted, nearby, say
from truestep.utils.environment import (
    importing_without_gc,
    is_main_rank,
    python_arguments,
    world_size,
)
from truestep.utils.keys import OWN_KEYS, key_of, quoted
from truestep.utils.signals import StopRequest

OWN_LAUNCHERS = "hydra_plugins.truestep_launchers"


def multirun(
    composer: Composer,
    overrides: list[str],
    folder: Path,
    argv: Sequence[str],
    command: str,
    stop: StopRequest,
) -> int:
    """Run a sweep, and return the exit status."""
    directory = quoted(escaped(str(folder)))
    overrides = [*overrides, f"hydra.sweep.dir={directory}", "hydra.mode=MULTIRUN"]
    master = _master_config(composer, overrides)
    _refuse_misplaced_settings(master, overrides, folder)
    if master.get("code") == "saved":
        composer.prefer(saved_options(folder))
        master = _master_config(composer, overrides)
    if all_folds := _folds_override(master):
        overrides.append(all_folds)
        master = _master_config(composer, overrides)
    is_basic = master.hydra.launcher._target_.endswith(".BasicLauncher")
    if is_basic:  # which would give Hydra's job the sweep's folder instead of the trial's
        overrides.append(f"hydra.launcher._target_={OWN_LAUNCHERS}.InTurn")
    sweep = Sweep(composer, master, folder, command, stop)
    sweep.argv = [*python_arguments(), *argv, f"hydra.sweep.dir={directory}"]
    # A trial's overrides leave out Hydra's, but the command that runs it again needs these.
    composer.flags += [o for o in overrides if key_of(o).startswith(("hydra.search", "hydra.job."))]
    cache_trial_configs(composer.hydra, master)

    if master.hydra.sweeper._target_.endswith(".BasicSweeper"):
        overrides.append(f"hydra.sweeper._target_={OWN_SWEEPERS}.Grid")
    jobs, size = _prepare_sweeper(sweep)
    if master.hydra.launcher._target_ == f"{OWN_LAUNCHERS}.Slurm":
        _refuse_typed_secrets([*typed_in(overrides), *(n for job in jobs for n in job.secrets)])
    _refuse_anothers_folder(sweep.folder)
    if sweep.folder.jobs_file.exists():
        from truestep.sweep.detached import refuse_while_queued  # submitit takes a while

        refuse_while_queued(sweep.folder)
    from truestep.sweep.screening import screen  # which needs torch

    with sweep.cleanup as stack:
        code = screen(sweep, jobs, run_here=is_basic)
        if is_main_rank():
            stack.enter_context(FolderLock(folder)).sign()
            sweep.folder.add_to_plan({}, ())  # which marks the folder as truestep's
            code.write(code.folder or folder)
            say(f"truestep: {size} in {nearby(folder)}")
        is_cut_short = False
        try:
            composer.hydra.multirun(composer.config_name, sweep, for_defaults(overrides))  # type: ignore[arg-type]
        except Submitted:
            return 0
        except (SweepStopped, KeyboardInterrupt):  # the latter while a search proposes
            is_cut_short = True
        except HydraException as error:
            raise UsageError(str(error)) from error
        if is_main_rank() and not stop:  # after a signal there may be no time for a report
            report_sweep(sweep.folder, with_page=all(job.config.report for job in jobs))
        return _conclude(sweep, command, is_cut_short=is_cut_short)


def _master_config(composer: Composer, overrides: list[str]) -> DictConfig:
    """Compose what all trials share. Its Hydra node lists all overrides, also those of forks."""
    master = composer.compose(for_defaults(overrides), RunMode.MULTIRUN)
    if is_typed(overrides, "fork"):
        master.hydra.overrides.task = [o for o in overrides if not key_of(o).startswith("hydra")]
    return master


def _refuse_typed_secrets(names: list[str]) -> None:
    for key in map(key_of_typed, names):
        raise UsageError(
            f"{key} is a secret, which a SLURM job could only get through a file. "
            f"Give it as '+{key}=${{oc.env:NAME}}', with the secret in the variable NAME."
        )


def _refuse_anothers_folder(folder: SweepFolder) -> None:
    """Raise if it holds another program's files. No rank may write before rank 0 has looked."""
    from truestep.distributed.process_group import as_on_main_rank  # which needs torch

    has_runs = (trial.folder.is_truesteps() for trial in folder.trials())
    is_ours = is_truesteps(folder.plan_file) or any(has_runs)
    foreign = as_on_main_rank([] if is_ours else files_with_own_names(folder.path))
    refuse_foreign_files(folder.path, foreign, "hydra.sweep.dir")


def _folds_override(master: DictConfig) -> str | None:
    """Return the override that sweeps over the folds, if there are some and none is chosen."""
    written = unresolved(master)
    swept = [*typed_overrides(master), *(master.hydra.sweeper.get("params") or ())]
    is_chosen = written.get("data.fold") is not None or "data.fold" in map(key_of, swept)
    is_custom = "data._target_" in written
    if is_chosen or (is_custom and "folds" not in written.get(f"data.{OWN_KEYS}", ())):
        return None
    folds = OmegaConf.select(master, "data.folds", throw_on_resolution_failure=False)
    if type(folds) is not int or folds < 2:
        return None
    return f"{'++' if is_custom else ''}data.fold={','.join(map(str, range(folds)))}"


def _refuse_misplaced_settings(master: DictConfig, overrides: list[str], folder: Path) -> None:
    if any(key_of(override) == "code" and "," in override for override in overrides):
        raise UsageError("code= can't be swept: a sweep runs one copy of the code.")
    if "hydra.run.dir" in map(key_of, overrides):
        raise UsageError("hydra.run.dir is a single run's folder. A sweep's is hydra.sweep.dir.")
    if RunFolder(folder).config_file.exists():
        raise UsageError(f"{folder} holds a single run. Choose another hydra.sweep.dir.")
    launcher = master.hydra.launcher._target_
    if not launcher.endswith(".BasicLauncher") and not launcher.startswith(OWN_LAUNCHERS):
        raise other_launcher(master.hydra.runtime.choices.get("hydra/launcher") or launcher)
    if world_size() > 1 and not launcher.endswith(".BasicLauncher"):
        raise UsageError(
            "Under torchrun the trials run in turn, on all ranks. Leave hydra/launcher out."
        )
    if launcher == f"{OWN_LAUNCHERS}.Slurm" and shutil.which("sbatch") is None:
        raise UsageError(
            "hydra/launcher=slurm needs sbatch, which is not on the PATH. Submit from the "
            "cluster's login node, or use hydra/launcher=parallel on this machine."
        )


def _prepare_sweeper(sweep: Sweep) -> tuple[list[Job], str]:
    """Set `sweep.conduct`. Return the jobs that can be checked ahead, and the size in words."""
    node = sweep.master.hydra.sweeper
    if node._target_ == f"{OWN_SWEEPERS}.Search":
        with importing_without_gc("torch" not in sys.modules):
            from truestep.sweep.search import Search

        search = Search(sweep)
        jobs = search.sample_jobs()
        _refuse_unranked(jobs, "search")
        sweep.conduct = search.run
        each = " for each condition" if sweep.axes.by else ""
        return jobs, f"a search with {counted(search.settings.trials, 'trial')}{each}"
    is_halving = node._target_ == f"{OWN_SWEEPERS}.Halving"
    is_branching = node._target_ == f"{OWN_SWEEPERS}.Branching"
    if not (is_halving or is_branching or node._target_.endswith(".BasicSweeper")):
        own = "hydra/sweeper=basic, branching, halving or search"
        if sweep.axes.zip or is_typed(typed_overrides(sweep.master), "fork"):
            key = "sweep.zip" if sweep.axes.zip else "fork="
            raise UsageError(f"{key} needs {own}.")
        if not sweep.master.hydra.launcher.get("wait", True):  # its rounds can't be replayed
            raise UsageError(f"hydra.launcher.wait=false needs {own}.")
        return [], "a sweep"
    jobs = sweep.jobs_for(sweep.grid_of(sweep.overrides))
    size = counted(len({job.folder for job in jobs}), "trial")
    if is_halving:
        from truestep.sweep.halving import HalvingSettings, run_halving, sweeper_settings

        _refuse_unranked(jobs, "halving")
        sweep.conduct = partial(run_halving, sweep, jobs, sweeper_settings(HalvingSettings, node))
        return jobs, f"halving a grid of {size}"
    if is_branching:
        from truestep.sweep.branching import run_branching

        sweep.conduct = partial(run_branching, sweep, jobs)
        return jobs, f"branching a grid of {size}"
    if node.max_batch_size is not None and node.max_batch_size < 1:
        raise UsageError("hydra.sweeper.max_batch_size must be above 0, or null.")
    sweep.conduct = partial(sweep.run_grid, jobs, node.max_batch_size)
    return jobs, size


def _refuse_unranked(jobs: list[Job], sweeper: str) -> None:
    trainers = [job.config.trainer for job in jobs]
    monitors = {(trainer.monitor, trainer.chosen_monitor_mode()) for trainer in trainers}
    if len(monitors) > 1 or trainers[0].monitor is None:
        raise UsageError(
            f"hydra/sweeper={sweeper} stops trials by their score, "
            "so all need the same trainer.monitor, and not null."
        )


def _conclude(sweep: Sweep, command: str, *, is_cut_short: bool) -> int:
    """Say how to go on if the sweep is incomplete, and return the exit status."""
    statuses = set(sweep.statuses.values())
    is_incomplete = is_cut_short or not statuses or not statuses.isdisjoint(["interrupted", None])
    if is_main_rank() and is_incomplete:
        if "hydra.sweep.dir=" not in command:
            folder = quoted(str(nearby(sweep.folder.path)))
            command += " " + shlex.quote(f"hydra.sweep.dir={folder}")
        say(f"The sweep was interrupted, and its running trials are saved. To go on:\n  {command}")
    if "failed" in statuses and not (is_incomplete and sweep.stop):
        return EXIT_STATUS["failed"]
    return EXIT_STATUS["interrupted" if is_incomplete else "finished"]
