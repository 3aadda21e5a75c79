"""How training ends: the best checkpoint is tested, or a trial pauses for its sweeper."""

import math
from contextlib import closing
from typing import Any

from torch import nn

from truestep.distributed.ranks import Ranks, broadcast_outline, broadcast_tensors
from truestep.distributed.replica import Replica
from truestep.engine.attributes import SavedAttributes
from truestep.engine.checkpoint import Checkpointer, load_attributes, restore_frozen_weights
from truestep.engine.evaluation import Evaluator
from truestep.engine.loop import Trainer
from truestep.errors import Interrupted, UsageError
from truestep.observers.samples import Snapshots
from truestep.run.components import Objects, new_model
from truestep.run.job import Job
from truestep.run.loaders import evaluation_loader
from truestep.run.recorder import Recorder
from truestep.storage.checkpoint_files import (
    DamagedCheckpoint,
    progress_of,
    read_run_checkpoint,
    scored_weights,
)
from truestep.storage.run_folder import pause_step
from truestep.storage.state_dicts import load_weights
from truestep.task import Stateful
from truestep.utils.console import log, number
from truestep.utils.keys import is_validation

NO_VALIDATION = (
    "This sweeper stops trials by their validation score. Set data.val_fraction above 0."
)
NOT_PAUSED = "It was trained without a pause, since a resumed run would differ."


def test_best_checkpoint(
    objects: Objects, trainer: Trainer, checkpointer: Checkpointer, recorder: Recorder
) -> dict[str, float]:
    """Return the test metrics. This leaves the best weights in the model, and writes details."""
    config, data, model, ranks = objects.config, objects.data, trainer.model, objects.ranks
    if trainer.best.step is None or trainer.validation is None:  # nothing to choose by
        if trainer.best.monitor is None:
            latest = trainer.history.latest
            trainer.best.scores = {key: latest[key] for key in latest if is_validation(key)}
        elif trainer.validation:
            log.warning(f"{trainer.best.monitor} was never a number: the last weights are tested.")
        trainer.best.step = trainer.history.step
        checkpointer.save_best(trainer.state)
    model.zero_grad()  # frees the memory that broadcasting the weights needs
    best = broadcast_outline(_read_best(recorder) if ranks.is_main else None, ranks)
    if best is None:
        return {}

    def as_constructed() -> dict[str, Any]:
        """Return a fresh model's state, for frozen weights that changed after the best step."""
        return new_model(config, data.spec, ranks).state_dict() if ranks.is_main else {}

    restore_frozen_weights(best, ranks, model.state_dict, as_constructed)
    load_scored_state(best, model, trainer.task, trainer.attributes)

    details: dict[str, Any] = {"step": trainer.best.step}
    metrics: dict[str, float] = {}
    split = "val" if config.report and "test" not in data.splits else "test"  # for its figures
    if split in data.splits:
        loader = evaluation_loader(config, objects.plan, trainer.task, data.splits[split], ranks)
        with closing(loader):
            evaluator = Evaluator(split, model, trainer.task, loader, stop=checkpointer.stop)
            scores = evaluator.score(progress_of(best), in_detail=True)
        details |= {**scores.details, "split": split}
        metrics = scores.metrics if split == "test" else {}
    for observer in recorder.observers:
        if isinstance(observer, Snapshots):
            details |= observer.of_best()
    recorder.write_details("final", details)
    return metrics


def load_scored_state(
    checkpoint: dict[str, Any],
    model: nn.Module | Replica,
    task: object,
    attributes: SavedAttributes | None,
) -> None:
    """Load the weights that were scored, and the state that the model and the task had then."""
    ranks = model.ranks if isinstance(model, Replica) else Ranks()
    restore_frozen_weights(checkpoint, ranks, model.state_dict)
    load_attributes(checkpoint, attributes, ranks)
    if isinstance(model, Replica):
        model.load_state_dict(scored_weights(checkpoint))
    else:
        load_weights(model, scored_weights(checkpoint))
    if isinstance(task, Stateful) and "task_state_dict" in checkpoint:
        task.load_state_dict(broadcast_tensors(checkpoint["task_state_dict"], ranks))


def _read_best(recorder: Recorder) -> dict[str, Any] | None:
    """Read the best checkpoint without its optimizer, or warn if it is damaged."""
    try:
        checkpoint = read_run_checkpoint(recorder.files.best)
    except DamagedCheckpoint as damage:
        log.warning(f"{damage} There are no test metrics.")
        return None
    checkpoint.pop("optimizer_state_dict", None)  # the other ranks have no use for it
    return checkpoint


def step_to_pause_at(job: Job, trainer: Trainer, resumes_exactly: bool) -> float:
    """Return the step at which a trial stops to be compared, or infinity if it doesn't."""
    if job.pause_at is None:
        return math.inf
    if trainer.validation is None:
        raise UsageError(NO_VALIDATION)
    if not resumes_exactly:
        log.warning(NOT_PAUSED)
        return math.inf
    return pause_step(job.pause_at, trainer.total_steps)


def end_paused(trainer: Trainer, recorder: Recorder) -> dict[str, Any]:
    """Score and end a paused trial. It is saved by now, so this evaluation can't change it."""
    assert trainer.validation is not None
    step, scores = trainer.history.step, trainer.history.latest
    try:
        if not trainer.evaluation_is_due():
            scores = trainer.validation.score(trainer.progress).metrics
    except Interrupted as interruption:
        return recorder.end("interrupted", str(interruption))
    recorder.write_details(f"pauses/{step}", {k: v for k, v in scores.items() if is_validation(k)})
    score = f"{trainer.best.monitor} {number(scores.get(trainer.best.monitor or ''))}"
    return recorder.end("stopped", f"At step {step:,} of {trainer.total_steps:,}, with {score}.")
