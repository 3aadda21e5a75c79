"""Checking a sweep's trials before the first starts, as far as that takes no model."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from truestep.analysis.settings import asked_data
from truestep.config.schema import Config, changes_between, parse_config
from truestep.errors import UsageError, listed
from truestep.run import components
from truestep.run.finish import NO_VALIDATION
from truestep.run.hydra_job import as_in_job
from truestep.run.job import Job
from truestep.run.start import changed_data
from truestep.storage.run_folder import RunFolder
from truestep.storage.runs import SweepFolder
from truestep.sweep.trial import blaming
from truestep.utils.keys import flatten
from truestep.utils.options import OnResume
from truestep.utils.user_code import importable_from


def screen(jobs: Sequence[Job], ranks: int, *, run_here: bool, needs_validation: bool) -> None:
    for job in jobs:
        with blaming(job.label):
            job.config.check_launch(ranks)
            job.config.check_paths()
            _check_modules_exist(job)
    readable = [job for job in jobs if job.config.data.is_quick_to_read()]
    for job in sorted(readable, key=lambda job: repr(job.config.data)):  # so each is read once
        with blaming(job.label):
            data = components.load_data(job.config, cached=True)
            if needs_validation and not data.validation_sets():
                raise UsageError(NO_VALIDATION)
            job.config.task.settings(data)
            components.training_plan(job.config, data)
    if not run_here:
        components.data_cache.clear()


def refuse_shared_folders(jobs: Sequence[Job]) -> None:
    """With a `hydra.sweep.subdir` of the user's, two configs may get the same folder."""
    holders: dict[Path, dict[str, Any]] = {}
    for job in jobs:
        folder = RunFolder(job.folder)
        if job.folder not in holders:
            has_trained = folder.holds_run() and folder.summary().get("step")
            holders[job.folder] = folder.config() if has_trained else job.config.plain()
        changes = changes_between(holders[job.folder], job.config, job.incidental)
        if different := [change for change in changes if change.rule != OnResume.FREE]:
            raise UsageError(
                f"hydra.sweep.subdir gives {job.shown} to two configs ({listed(different)}). "
                "Leave it out, or name folders by their values: ${hydra.job.override_dirname}."
            )


def refuse_changed_data(folder: SweepFolder, jobs: Sequence[Job]) -> None:
    """New trials are ranked beside the earlier ones, so one of those is asked for each source."""
    unasked = {_data_of(job.config, job.directory): job for job in jobs}
    for trial in folder.trials():
        if not (unasked and trial.config and trial.folder.has_trained()):
            continue
        began = trial.first_start.get("directory", "")
        earlier = parse_config(trial.folder.config())
        jobs_of_it = [unasked.pop(_data_of(earlier, place), None) for place in (began, Path.cwd())]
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


def _check_modules_exist(job: Job) -> None:
    """Without importing them, which is the trial's business and may need a GPU."""
    with importable_from(job.directory):
        for group, option in job.config.custom_options().items():
            module = option.label.partition(".")[0]
            if not module.isidentifier() or find_spec(module) is None:
                option.locate(group)  # for its message
