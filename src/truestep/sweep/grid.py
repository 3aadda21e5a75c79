"""Every combination of the swept values, as Hydra's basic sweeper runs them."""

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig

from truestep.config.compose import Composer
from truestep.config.hydra_internals import expand_grid
from truestep.errors import UsageError
from truestep.run.job import Job
from truestep.sweep.coordinator import Sweep
from truestep.sweep.trial import blaming
from truestep.utils.console import say
from truestep.utils.environment import is_main_rank
from truestep.utils.keys import key_of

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
