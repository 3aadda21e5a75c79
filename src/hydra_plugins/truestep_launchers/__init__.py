"""hydra/launcher=basic, parallel and slurm. Each tells the `Sweep` how to run its trials.

Hydra loads launchers from this namespace only, and imports it in every Hydra program on the
machine. So the work is in `truestep.sweep`, which is imported late.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from hydra_plugins.hydra_submitit_launcher import submitit_launcher
from hydra_plugins.hydra_submitit_launcher.config import SlurmQueueConf


class InTurn(Launcher):
    """The stand-in for Hydra's basic launcher."""

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self.sweep = task_function
        self.sweep.callbacks = hydra_context.callbacks

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> list[JobReturn]:
        trials = [list(overrides) for overrides in job_overrides]
        scores = self.sweep.launch(trials, initial_job_idx)
        return [
            JobReturn(overrides, status=JobStatus.COMPLETED, _return_value=score)
            for overrides, score in zip(trials, scores, strict=True)
        ]


class Parallel(InTurn):
    def __init__(self, workers: int | str) -> None:
        self._count = workers

    def setup(self, *, task_function: Any, **_: Any) -> None:
        from truestep.sweep.local import WorkerPool

        self.sweep, workers = task_function, WorkerPool(self._count)
        self.sweep.cleanup.callback(workers.close)
        self.sweep.runner = workers.run


@dataclass
class SlurmSettings(SlurmQueueConf):
    wait: bool = True
    coordinator: dict[str, Any] = field(default_factory=dict)


# A group outside hydra/ would show in the --help of every Hydra program.
ConfigStore.instance().store("slurm_settings", SlurmSettings, "hydra/truestep", "hydra.launcher")


class Slurm(InTurn, submitit_launcher.SlurmLauncher):
    """Inherits only its settings from Hydra's submitit launcher, which waits for ever on a
    cluster without accounting, and whose tasks don't save before they are requeued."""

    def setup(self, *, task_function: Any, **_: Any) -> None:
        from truestep.sweep.detached import Detached
        from truestep.sweep.slurm import run_array

        self.sweep = sweep = task_function
        if self.params.get("wait", True):
            sweep.runner = partial(run_array, self.params)
        else:
            sweep.runner = Detached(self.params, sweep.folder, sweep.argv).run
