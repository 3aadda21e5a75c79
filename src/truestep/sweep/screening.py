"""What is settled before a sweep's first trial: its configs, its data, and the code to run."""

import re
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from truestep.analysis.differences import asked_data
from truestep.config.compose import typed_overrides, unresolved
from truestep.config.schema import Config, parse_config
from truestep.doctor.data_checks import source_cautions
from truestep.errors import UsageError, listed
from truestep.run import components, guarantees
from truestep.run.finish import NO_VALIDATION
from truestep.run.hydra_job import as_in_job
from truestep.run.job import Job
from truestep.run.start import changed_data
from truestep.storage.code.code_copy import (
    CodeCopy,
    config_files,
    latest_copy,
    next_copy_in,
    saved_code,
)
from truestep.storage.code.discovery import (
    changed_in_truestep,
    changed_modules,
    collect,
    dotted_names,
    refuse_changed_paths,
)
from truestep.storage.code.importing import importing_from_copy
from truestep.storage.run_folder import RunFolder
from truestep.storage.runs import SweepFolder
from truestep.sweep.coordinator import OWN_SWEEPERS, Sweep
from truestep.sweep.trial import naming_trial, refuse_shared_folders, with_unforeseen_modules
from truestep.utils.console import nearby
from truestep.utils.environment import world_size
from truestep.utils.keys import flatten
from truestep.utils.user_code import importable_from


def screen(sweep: Sweep, jobs: Sequence[Job], *, run_here: bool) -> CodeCopy:
    """Choose the code that the trials run, import from it from now on, and check them with it."""
    code = _choose_code(sweep, jobs)
    sweep.use_code(code)
    _mark_unused_files(code, jobs)
    sweep.cleanup.enter_context(importing_from_copy(code))
    # The next sweep may have other code or data.
    sweep.cleanup.callback(components.plan_cache.clear)
    sweep.cleanup.callback(guarantees.verdict_cache.clear)
    if sweep.has_users_names:
        refuse_shared_folders(jobs)
    _refuse_changed_data(sweep.folder, jobs)
    _check_trials(sweep.master.hydra, jobs)
    if not run_here:
        components.data_cache.clear()
    return code


def _check_trials(hydra: DictConfig, jobs: Sequence[Job]) -> None:
    """Raise if a trial has a mistake that shows without a model."""
    ranks = world_size() * hydra.launcher.get("nodes", 1) * hydra.launcher.get("tasks_per_node", 1)
    stops_early = hydra.sweeper._target_ in (f"{OWN_SWEEPERS}.Halving", f"{OWN_SWEEPERS}.Search")
    for job in jobs:
        with naming_trial(job.label), importable_from(job.directory):
            job.config.check_launch(ranks)
            job.config.check_paths()
            # A user's modules are found, but not imported, which may need a GPU.
            for group, option in job.config.custom_options().items():
                module = option.label.partition(".")[0]
                if not module.isidentifier() or find_spec(module) is None:
                    option.locate(group)  # which raises
    readable = [job for job in jobs if job.config.data.is_quick_to_read()]
    for job in sorted(readable, key=lambda job: repr(job.config.data)):  # so each is read once
        with naming_trial(job.label):
            data = components.load_data(job.config, cached=True)
            if stops_early and not data.validation_sets():
                raise UsageError(NO_VALIDATION)
            if not RunFolder(job.folder).has_trained():
                components.refuse_findings(source_cautions(data), job.config)
            job.config.task.settings(data)
            components.schedule_inputs(job.config, data)


def _refuse_changed_data(folder: SweepFolder, jobs: Sequence[Job]) -> None:
    """Raise if a data source has changed since an earlier trial read it."""
    unchecked = {_data_of(job.config, job.directory): job for job in jobs}
    for trial in folder.trials():
        if not (unchecked and trial.config and trial.folder.has_trained()):
            continue
        began = trial.first_start.get("directory", "")
        earlier = parse_config(trial.folder.config())
        jobs_of_it = [
            unchecked.pop(_data_of(earlier, place), None) for place in (began, Path.cwd())
        ]
        if job := next(filter(None, jobs_of_it), None):
            with (
                as_in_job(job.config.plain(), job.hydra, trial.folder.path),
                importable_from(job.directory),
            ):
                changed = changed_data(job.config, trial.folder.path)
            if changed:
                raise UsageError(
                    f"The data has changed since this sweep began ({listed(changed)}), so new "
                    "trials can't be ranked beside the old. Put the original back, or choose "
                    "another hydra.sweep.dir."
                )


def _data_of(config: Config, directory: str | Path) -> str:
    return asked_data(flatten(config.plain()), directory)


def _current_code(master: DictConfig, jobs: Sequence[Job]) -> CodeCopy:
    """Collect the modules and config files that the trials lead to, as they are now."""
    hydra: Any = OmegaConf.to_container(master.hydra)
    values = [hydra["callbacks"], *(job.config.plain() for job in jobs)]
    if not jobs:  # a sweeper that chooses as it goes
        typed = [re.split(r"[^\w.]+", o.partition("=")[2]) for o in typed_overrides(master)]
        values += [list(unresolved(master).values()), typed]
    code = collect(dotted_names(values))
    by_choices = {repr(job.hydra["runtime"]["choices"]): job.hydra for job in jobs}
    for node in [hydra, *by_choices.values()]:
        code = code.extended(config_files(node))
    return code


def _choose_code(sweep: Sweep, jobs: Sequence[Job]) -> CodeCopy:
    """Return the one copy of the code that all trials run: the sweep's saved one, or today's."""
    folder, asked = sweep.folder, sweep.master.get("code")
    trials = [folder.path / name for name in folder.plan()["trials"]]
    has_results = any(RunFolder(trial).has_trained() for trial in trials)
    with importable_from(Path.cwd()):
        current = replace(_current_code(sweep.master, jobs), folder=next_copy_in(folder.path))
        if (saved := latest_copy(folder.path)) is None:
            if asked == "saved" and has_results:
                raise UsageError(f"code=saved, but {nearby(folder.path)} has no copy of its code.")
            if asked == "saved" and jobs and jobs[0].config.fork:
                parent = sweep.saved_config(Path(jobs[0].config.fork))
                theirs = saved_code(parent.run.path, parent.step)
                return replace(theirs.extended(current), folder=current.folder)
            return current
        for trial in trials:
            saved = with_unforeseen_modules(saved, trial)
        changed = changed_modules(saved)
    changed += [name for name in saved.differing_files(current) if not name.endswith(".py")]
    edited = changed_in_truestep(saved)
    if asked == "saved" and edited:
        raise UsageError(
            f"code=saved can't undo the edits to truestep's own source ({listed(edited)}). "
            f"Put back what {saved.folder} records, or accept them with code=current."
        )
    if asked == "saved" or not (changed or edited):
        refuse_changed_paths(saved)
        return saved.extended(current)
    if asked is None and has_results:
        raise UsageError(
            f"The code has changed since this sweep began: {listed(changed + edited)}. Add\n"
            "  code=saved    to run the new trials with the sweep's copy, or\n"
            "  code=current  to run them with today's code, as settings of their own."
        )
    return current


def _mark_unused_files(code: CodeCopy, jobs: Sequence[Job]) -> None:
    """Mark the files that only other trials need, so that an edit there doesn't count for it."""
    needs: dict[str, set[str]] = {}
    kinds = []
    with importable_from(Path.cwd()):
        for job in jobs:
            names = list(dotted_names(job.config.plain()))
            kind = repr([names, job.hydra["runtime"]["choices"]])
            kinds.append(kind)
            if kind not in needs:
                needs[kind] = {*collect(names).files, *config_files(job.hydra).files}
    for job, kind in zip(jobs, kinds, strict=True):
        job.code = replace(code, unused=frozenset().union(*needs.values()) - needs[kind])
