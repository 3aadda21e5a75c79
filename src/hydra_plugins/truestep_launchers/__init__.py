"""hydra/launcher=basic, parallel and slurm. Hydra loads launchers from this namespace only, and
imports it in every Hydra program on the machine, so the work is in `truestep.sweep`, imported late.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from hydra_plugins.hydra_submitit_launcher import submitit_launcher
from omegaconf import open_dict


def _launch(launcher: Any, batch: Sequence[Sequence[str]], first: int) -> list[JobReturn]:
    return _results(batch, launcher.task_function.launch(_configs(launcher, batch, first)))


def _configs(launcher: Any, batch: Sequence[Sequence[str]], first: int) -> list[Any]:
    configs = []
    for number, overrides in enumerate(batch, start=first):
        loader = launcher.hydra_context.config_loader
        configs.append(loader.load_sweep_config(launcher.config, list(overrides)))
        with open_dict(configs[-1]):
            configs[-1].hydra.job.id = configs[-1].hydra.job.num = number
    return configs


def _results(batch: Sequence[Sequence[str]], scores: Sequence[float]) -> list[JobReturn]:
    results = [JobReturn(overrides=list(trial), status=JobStatus.COMPLETED) for trial in batch]
    for result, score in zip(results, scores, strict=True):
        result.return_value = score
    return results


class InTurn(Launcher):
    """It stands in for Hydra's basic launcher."""

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self.hydra_context, self.task_function, self.config = hydra_context, task_function, config
        task_function.callbacks = hydra_context.callbacks

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> list[JobReturn]:
        return _launch(self, job_overrides, initial_job_idx)


class Parallel(Launcher):
    def __init__(self, workers: int | str) -> None:
        self._count = workers

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        from truestep.sweep.local import WorkerPool

        self.hydra_context, self.task_function, self.config = hydra_context, task_function, config
        workers = WorkerPool(self._count)
        task_function.cleanup.callback(workers.close)
        task_function.runner = workers.run

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> list[JobReturn]:
        return _launch(self, job_overrides, initial_job_idx)


class Slurm(submitit_launcher.SlurmLauncher):
    """Hydra's submitit launcher with its settings. That one's way of waiting never ends on a
    cluster without accounting, and its tasks don't save before they are requeued."""

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        from truestep.sweep.slurm import run_array

        super().setup(hydra_context=hydra_context, task_function=task_function, config=config)
        task_function.runner = partial(run_array, self.params)

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> list[JobReturn]:
        return _launch(self, job_overrides, initial_job_idx)
