"""hydra/sweeper=basic, branching, halving and search. The work is in `truestep.sweep`."""

from typing import Any

from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from omegaconf import OmegaConf


class Grid(Sweeper):
    """The stand-in for Hydra's basic sweeper, which would compose each trial twice more."""

    def __init__(self, **_settings: Any) -> None:
        """Ignore the settings, which were read before the sweep's folder was made."""

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self._sweep = task_function
        self.launcher = Plugins.instance().instantiate_launcher(
            hydra_context=hydra_context, task_function=task_function, config=config
        )
        self._sweep.folder.path.mkdir(parents=True, exist_ok=True)
        OmegaConf.save(config, self._sweep.folder.path / "multirun.yaml")

    def sweep(self, arguments: list[str]) -> None:
        self._sweep.conduct()


class Branching(Grid):
    """The `_target_` by which `commands.multirun` chooses branching."""


class Halving(Grid):
    """The `_target_` by which `commands.multirun` chooses halving."""


class Search(Grid):
    """The `_target_` by which `commands.multirun` chooses the search."""
