"""One run, top to bottom."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch

from truestep.data.spec import Data
from truestep.doctor.guesses import describe_guesses
from truestep.doctor.preflight import warn_if_loss_is_too_good
from truestep.doctor.replay import explain
from truestep.engine.loop import Trainer
from truestep.errors import Diverged, Interrupted, Paused
from truestep.observer import Observer
from truestep.observers.progress import progress_display
from truestep.observers.samples import Samples, snapshots_for
from truestep.run import components, messages
from truestep.run.finish import end_paused, step_to_pause_at, test_best_checkpoint
from truestep.run.job import Job
from truestep.run.loaders import largest_evaluation_micro_batch
from truestep.run.recorder import Recorder
from truestep.run.session import open_session
from truestep.run.shared_checks import examined
from truestep.run.start import changed_data
from truestep.utils import randomness
from truestep.utils.devices import choose_threads
from truestep.utils.signals import StopRequest


def run_job(
    job: Job, stop: StopRequest, users_observers: Sequence[Observer] = ()
) -> dict[str, Any]:
    """Returns the run's summary, on every rank. A failure is recorded, and raised."""
    config = job.config
    with open_session(job, stop, users_observers) as (ranks, start, recorder, cleanup):
        resuming = start.checkpoint is not None
        recorder.read_code(cleanup, goes_on=resuming or start.is_over)
        if start.is_over:
            if job.sweep is None:  # which has looked once for all its trials
                start.refuse_changed_data(changed_data(config, job.folder))
            messages.print_already_over(job, start.summary)
            return start.summary | {"skipped": True}

        data = components.load_data(config, start.stored_spec, cached=job.sweep is not None)
        start.check_data(data.fingerprint, ranks)
        data = config.debug.restrict(data, config.trainer.batch_size, config.seed)
        task_settings = config.task.settings(data)

        constructed = components.constructed_weights(config, data.spec, ranks)
        randomness.seed_all(config.seed, ranks.device)
        model = config.model.build(data.spec)
        task = config.task.build(data.spec, task_settings)
        probe = components.prepare(config, data, model, task, ranks, cleanup, resuming=resuming)
        data = probe.data  # cast to the model's type, if need be
        guesses = describe_guesses(probe, config.trainer.checks)
        warnings, size = examined(job, probe, ranks)
        data.spec.widest_output = size.widest_output
        work = size.work if ranks.device.type == "cpu" else None
        torch.set_num_threads(_threads(job, work, start.earlier_threads(ranks)))
        typical_loss = 0.0 if resuming else components.typical_loss(config, probe)

        replica = components.replicate(config, probe, ranks, cleanup)
        optimizer = config.optimizer.build(replica)
        trainer = components.build_trainer(
            config, data, replica, task, optimizer, cleanup, stop, typical_loss
        )
        start.restore(trainer)
        pause_step = step_to_pause_at(job, trainer, warnings)

        # Nothing can refuse the start any more, so the folder is written from here on.
        checkpointer = recorder.begin(trainer, data, task_settings, start, stop, constructed)
        checkpointer.pause_step = pause_step
        messages.print_start(job, trainer, data, start, recorder.machine, guesses, warnings)
        start.checkpoint = None  # as large as the model and the optimizer together
        observers = recorder.attach(_observers(job, trainer, data, recorder, cleanup))

        try:
            trainer.run(checkpointer, observers)
            test = test_best_checkpoint(config, trainer, data, checkpointer, recorder)
        except Paused:
            summary = end_paused(trainer, recorder)
        except Interrupted as interruption:
            summary = recorder.end("interrupted", str(interruption))
        except Diverged as divergence:
            recorder.log_last_updates()
            summary = recorder.end("diverged", explain(trainer, divergence, data.locate))
        else:
            messages.warn_if_nothing_was_learnt(trainer)
            if config.trainer.checks and ranks.world_size == 1:
                warn_if_loss_is_too_good(probe)
            summary = recorder.end("finished", messages.early_stop_reason(trainer), test)
        messages.print_end(job, summary)
        return summary


def _threads(job: Job, work: int | None, earlier: int | None) -> int:
    threads = job.config.trainer.threads
    return choose_threads(work, job.cores, earlier) if threads == "auto" else threads


def _observers(
    job: Job, trainer: Trainer, data: Data, recorder: Recorder, cleanup: ExitStack
) -> list[Observer]:
    config, ranks = job.config, trainer.model.ranks
    on_terminal = ranks.is_main and job.sweep is None
    observers = [progress_display(config.trainer.monitor, on_terminal)]
    if config.report:  # on every rank, since a sharded model needs all of them for a forward pass
        largest_micro_batch = largest_evaluation_micro_batch(config, data.spec, ranks)
        observers += snapshots_for(trainer, data, largest_micro_batch, recorder.write_details)
    if (samples := trainer.hooks.samples) and (config.report or config.logger.name != "local"):
        every = config.trainer.sample_every
        observers.append(Samples(trainer, samples, every, recorder.write_samples))
    return observers + config.debug.build(trainer, job.folder, recorder.write_details, cleanup)
