"""Choosing a run's observers."""

from contextlib import ExitStack

from truestep.app.building.setup import Setup, largest_evaluation_pass
from truestep.app.config.schema import Layers, Option, Profile, Wandb
from truestep.app.job import Job
from truestep.app.running.recording import Recorder
from truestep.contracts import Observer
from truestep.engine.loop import Trainer
from truestep.observers.guard import Guarded
from truestep.observers.layers import LayerStatistics
from truestep.observers.profiler import Profiler
from truestep.observers.progress import progress_display
from truestep.observers.snapshots import snapshots_for


def observers_for(
    job: Job, setup: Setup, trainer: Trainer, recorder: Recorder, cleanup: ExitStack
) -> list[Observer]:
    config = job.config
    on_terminal = setup.ranks.is_main and job.sweep is None
    observers: list[Observer] = [recorder, progress_display(config.trainer.monitor, on_terminal)]
    if config.report:  # on every rank, since a sharded model needs all of them for a forward pass
        largest_pass = largest_evaluation_pass(config, setup.ranks)
        observers += snapshots_for(trainer, setup.data, largest_pass, recorder.keep)
    if isinstance(config.debug, Layers):
        observers.append(LayerStatistics(trainer, config.debug.samples, recorder.keep, cleanup))
    if isinstance(config.debug, Profile) and setup.ranks.is_main:
        folder = job.folder / "profile"
        observers.append(Profiler(trainer, config.debug.updates, folder, recorder.keep, cleanup))
    return observers + (loggers_for(job, recorder) if setup.ranks.is_main else [])


def loggers_for(job: Job, recorder: Recorder) -> list[Observer]:
    option, folder = job.config.logger, recorder.folder
    if isinstance(option, Wandb):
        from truestep.observers.wandb import WandbLogger

        settings = option.beyond(Option)
        settings["group"] = option.group or (job.sweep and job.sweep.name)
        name = job.label or folder.path.name
        return [Guarded("wandb", lambda: WandbLogger(folder, job.config.plain(), name, **settings))]
    if option.name == "tensorboard":
        from truestep.observers.tensorboard import TensorBoardLogger

        return [Guarded("TensorBoard", lambda: TensorBoardLogger(folder))]
    return []
