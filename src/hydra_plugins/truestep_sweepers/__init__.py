"""hydra/sweeper=basic, halving and search. The work is in `truestep.sweep`."""

from pathlib import Path
from typing import Any

from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from omegaconf import OmegaConf


class Grid(Sweeper):
    """It stands in for Hydra's basic sweeper, which would compose each trial twice more."""

    def __init__(self, **_settings: Any) -> None:
        """They were read and checked before the sweep's folder was made."""

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self.task_function, self.config = task_function, config
        self.launcher = Plugins.instance().instantiate_launcher(
            hydra_context=hydra_context, task_function=task_function, config=config
        )

    def sweep(self, arguments: list[str]) -> None:
        assert self.config is not None
        Path(self.config.hydra.sweep.dir).mkdir(parents=True, exist_ok=True)
        OmegaConf.save(self.config, Path(self.config.hydra.sweep.dir, "multirun.yaml"))
        self.task_function.conduct()


class Halving(Grid):
    pass


class Search(Grid):
    pass
