"""Checking a sweep's trials before the first starts, as far as that takes no model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from truestep.app.building.own_code import importable_from, locate
from truestep.app.config.checking import check_launch, check_paths
from truestep.app.config.schema import GROUPS, Config, Custom, FileData
from truestep.app.job import Job, is_launched
from truestep.errors import UsageError

LARGEST_FILE = 2**30  # to read here, which may be a cluster's login node


@contextmanager
def blaming(label: str) -> Iterator[None]:
    try:
        yield
    except UsageError as mistake:
        trial = label or "as typed"
        raise UsageError(f"{mistake}\nThat is in the trial {trial}; none was started.") from None


def screen(jobs: Sequence[Job], ranks: int, *, run_here: bool) -> None:
    for job in jobs:
        with blaming(job.label):
            check_launch(job.config, ranks, launched=is_launched())
            check_paths(job.config)
            _check_modules_exist(job)
    # Sorted, so that each set of data is read once.
    if with_data := sorted(filter(_depends_on_data, jobs), key=lambda job: repr(job.config.data)):
        from truestep.app.building import build  # the first import of torch

        for job in with_data:
            with blaming(job.label):
                _check_against_data(job.config)
        if not run_here:
            build.forget_data()


def _check_modules_exist(job: Job) -> None:
    """Without importing them, which is the trial's business and may need a GPU."""
    with importable_from(job.directory):
        for group in GROUPS:
            option = getattr(job.config, group)
            if isinstance(option, Custom) and option.code:
                module = option.code.partition(".")[0]
                if not module.isidentifier() or find_spec(module) is None:
                    locate(option.code, f"{group}._target_")  # for its message


def _depends_on_data(job: Job) -> bool:
    data = job.config.data
    if isinstance(data, FileData):
        path = Path(str(data.path))
        files = path.rglob("*") if path.is_dir() else [path]
        return data.name != "images" and sum(f.stat().st_size for f in files) <= LARGEST_FILE
    has_typed_warmup = getattr(job.config.scheduler, "warmup_steps", 0) not in (0, "auto")
    return has_typed_warmup and not isinstance(data, Custom)


def _check_against_data(config: Config) -> None:
    from truestep.app.building import build, setup
    from truestep.engine.schedule import check_warmup

    data = build.load_data(config, build.Given(), keep=True)
    build.task_settings(config, data)
    if isinstance(warmup := getattr(config.scheduler, "warmup_steps", None), int):
        check_warmup(warmup, setup.total_steps(config, data))
