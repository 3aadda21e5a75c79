"""One run, top to bottom."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from truestep.doctor.data_checks import source_cautions
from truestep.doctor.preflight import refuse_a_loss_that_is_too_good
from truestep.doctor.replay import explain
from truestep.engine.loop import Trainer
from truestep.errors import Diverged, Interrupted, Paused
from truestep.observer import Observer
from truestep.observers.progress import progress_display
from truestep.observers.samples import Samples, snapshots_for
from truestep.observers.spike_notes import SpikeNotes
from truestep.run import components, messages
from truestep.run.assembly import build_trainer, set_threads
from truestep.run.branch import Branch
from truestep.run.components import Objects
from truestep.run.finish import end_paused, step_to_pause_at, test_best_checkpoint
from truestep.run.guarantees import Guarantees, rehearse
from truestep.run.job import Job
from truestep.run.loaders import largest_evaluation_micro_batch
from truestep.run.overruled_keys import refuse_overruled_keys
from truestep.run.recorder import Recorder
from truestep.run.session import open_session
from truestep.run.start import changed_data
from truestep.task import overrides
from truestep.utils.signals import StopRequest


def run_job(
    job: Job, stop: StopRequest, users_observers: Sequence[Observer] = ()
) -> dict[str, Any]:
    """Do a run, and return its summary on every rank. A failure is recorded, and raised."""
    config, is_trial = job.config, job.sweep is not None
    with open_session(job, stop, users_observers) as (ranks, start, recorder, cleanup):
        resuming = start.checkpoint is not None
        recorder.read_code(cleanup, start)
        if start.is_over:
            if not is_trial:  # a sweep has looked once for all its trials
                start.refuse_changed_data(changed_data(config, job.folder))
            messages.print_already_over(job, start.summary)
            return start.summary | {"skipped": True}

        # Build the objects, infer how they fit together, and check them.
        data = components.load_data(config, start.stored_spec, job.reading_rules, cached=is_trial)
        start.check_data(data.fingerprint, ranks)
        if not resuming:  # a run that has begun goes on as it was allowed to
            components.refuse_findings(source_cautions(data), config)
        constructed = components.constructed_weights(config, data.spec, ranks)
        objects = components.build_objects(config, data, ranks, cleanup, start.checkpoint)
        plan, checks = components.plan_and_check(objects, start.stored_plan, cached=is_trial)
        if not resuming:
            components.refuse_findings(checks.warnings, config)
        objects = objects.following(plan)
        refuse_overruled_keys(job, objects)
        set_threads(objects, job.cores, start.earlier_threads(config, ranks))

        # Rehearse the guarantees, and find out under which rules the run can keep them.
        verdict = rehearse(objects, cached=is_trial)
        if verdict.undoes_each_batch and not resuming:
            objects = objects.following(replace(plan, undoes_each_batch=True))
        guarantees = Guarantees(objects, verdict, start)
        guarantees.refuse_before_training()

        # Put the trainer together, and load the checkpoint if there is one.
        typical_loss = 0.0 if resuming else components.typical_loss(objects)
        trainer = build_trainer(objects, cleanup, stop, typical_loss)
        branch = Branch(job, trainer, guarantees) if job.family else None
        if branch:
            branch.leave_trunk()
        start.restore(trainer)
        guarantees.apply_to(trainer)
        pause_step = step_to_pause_at(job, trainer, guarantees.resumes_exactly)

        # Nothing can refuse the start any more, so the folder is written from here on.
        checkpointer = recorder.begin(trainer, objects, guarantees, start, stop, constructed)
        checkpointer.pause_step = pause_step
        if branch:
            checkpointer.branch_points = branch.points
            recorder.write_details("branches", branch.details())
        messages.print_start(job, trainer, start, recorder.machine, checks, guarantees)
        start.checkpoint = None  # as large as the model and the optimizer together
        observers = recorder.attach(_observers(job, trainer, objects, recorder, cleanup))

        try:
            objects.data.own_state.rewind()
            trainer.run(checkpointer, observers)
            test = test_best_checkpoint(objects, trainer, checkpointer, recorder)
        except Paused:
            summary = end_paused(trainer, recorder)
        except Interrupted as interruption:
            summary = recorder.end("interrupted", str(interruption))
        except Diverged as divergence:
            recorder.log_last_updates()
            summary = recorder.end("diverged", explain(trainer, divergence, objects.data.locate))
        else:
            messages.warn_if_nothing_was_learnt(trainer)
            if config.trainer.checks and ranks.world_size == 1:
                refuse_a_loss_that_is_too_good(objects.probe(ranks.device), guarantees.allowed)
            summary = recorder.end("finished", messages.early_stop_reason(trainer), test)
        messages.print_end(job, summary)
        return summary


def _observers(
    job: Job, trainer: Trainer, objects: Objects, recorder: Recorder, cleanup: ExitStack
) -> list[Observer]:
    """Build the progress display, the report's snapshots and samples, and any instruments."""
    config, ranks = job.config, trainer.model.ranks
    on_terminal = ranks.is_main and job.sweep is None
    observers = [progress_display(config.trainer.monitor, on_terminal)]
    finds_suspects = config.report or config.trainer.skip_spikes
    trainer.spikes.on_spike = SpikeNotes(
        trainer, objects.data.locate, recorder.write_details, finds_suspects
    )
    if config.report:  # on every rank, since a sharded model needs all of them for a forward pass
        largest_micro_batch = largest_evaluation_micro_batch(config, objects.plan, ranks)
        observers += snapshots_for(
            trainer, objects.data, largest_micro_batch, recorder.write_details
        )
    if overrides(trainer.task, "samples") and (config.report or config.logger.name != "local"):
        every = config.trainer.sample_every
        observers.append(Samples(trainer, trainer.task.samples, every, recorder.write_samples))
    return observers + config.debug.build(trainer, job.folder, recorder.write_details, cleanup)
