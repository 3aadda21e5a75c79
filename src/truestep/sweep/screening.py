"""Checking a sweep's trials before the first starts, as far as that takes no model."""

from collections.abc import Sequence
from importlib.util import find_spec

from truestep.run import components
from truestep.run.job import Job
from truestep.sweep.trial import blaming
from truestep.user_code import importable_from


def screen(jobs: Sequence[Job], ranks: int, *, run_here: bool) -> None:
    for job in jobs:
        with blaming(job.label):
            job.config.check_launch(ranks)
            job.config.check_paths()
            _check_modules_exist(job)
    readable = [job for job in jobs if job.config.data.is_quick_to_read()]
    for job in sorted(readable, key=lambda job: repr(job.config.data)):  # so each is read once
        with blaming(job.label):
            data = components.load_data(job.config, cached=True)
            job.config.task.settings(data)
            components.training_plan(job.config, data)
    if not run_here:
        components.data_cache.clear()


def _check_modules_exist(job: Job) -> None:
    """Without importing them, which is the trial's business and may need a GPU."""
    with importable_from(job.directory):
        for group, option in job.config.custom_options().items():
            module = option.label.partition(".")[0]
            if not module.isidentifier() or find_spec(module) is None:
                option.locate(group)  # for its message
