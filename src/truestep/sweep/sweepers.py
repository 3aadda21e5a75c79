"""Setting a sweep up for its sweeper, before its folder is made. What needs torch comes late."""

import sys
from functools import partial

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig

from truestep.config.compose import Composer
from truestep.errors import UsageError
from truestep.run.job import Job
from truestep.sweep.coordinator import Sweep
from truestep.sweep.grid import checked_jobs, grid_of, run_grid
from truestep.utils.environment import importing_for_good
from truestep.utils.formatting import counted

OWN_SWEEPERS = "hydra_plugins.truestep_sweepers"


def prepare_sweeper(
    sweep: Sweep, composer: Composer, master: DictConfig, overrides: list[Override]
) -> tuple[list[Job], str]:
    """Returns the jobs that can be checked ahead, and the sweep's size in words."""
    node = master.hydra.sweeper
    if node._target_ == f"{OWN_SWEEPERS}.Search":
        return _prepare_search(sweep, composer, master, overrides)
    is_halving = node._target_ == f"{OWN_SWEEPERS}.Halving"
    if not (is_halving or node._target_.endswith(".BasicSweeper")):
        return [], "a sweep"
    jobs = checked_jobs(sweep, master, grid_of(composer, overrides))
    size = counted(len({job.folder for job in jobs}), "trial")
    if is_halving:
        from truestep.config.sweeper_settings import HalvingSettings, sweeper_settings
        from truestep.sweep.halving import run_halving

        _refuse_unranked(jobs, "halving")
        sweep.conduct = partial(run_halving, sweep, jobs, sweeper_settings(HalvingSettings, node))
        return jobs, f"halving a grid of {size}"
    if node.max_batch_size is not None and node.max_batch_size < 1:
        raise UsageError("hydra.sweeper.max_batch_size must be above 0, or null.")
    sweep.conduct = partial(run_grid, sweep, jobs, node.max_batch_size)
    return jobs, size


def _prepare_search(
    sweep: Sweep, composer: Composer, master: DictConfig, overrides: list[Override]
) -> tuple[list[Job], str]:
    with importing_for_good("torch" not in sys.modules):
        from truestep.config.sweeper_settings import SearchSettings, sweeper_settings
        from truestep.sweep.search import Search

    settings = sweeper_settings(SearchSettings, master.hydra.sweeper)
    search = Search(sweep, composer, master, overrides, settings)
    jobs = search.sample_jobs()
    _refuse_unranked(jobs, "search")
    sweep.conduct = search.run
    return jobs, f"a search with {counted(settings.trials, 'trial')}"


def _refuse_unranked(jobs: list[Job], sweeper: str) -> None:
    trainers = [job.config.trainer for job in jobs]
    monitors = {(trainer.monitor, trainer.chosen_monitor_mode()) for trainer in trainers}
    if len(monitors) > 1 or trainers[0].monitor is None:
        raise UsageError(
            f"hydra/sweeper={sweeper} stops trials by their score, "
            "so all need the same trainer.monitor, and not null."
        )
