"""A trial that stops part of the way, so that its sweeper can compare it with others."""

import logging
import math
from typing import Any

from truestep.doctor.state_checks import RESUME_DIFFERS
from truestep.engine.loop import Trainer
from truestep.errors import Interrupted, UsageError
from truestep.run.job import Job
from truestep.run.recorder import Recorder
from truestep.storage.run_folder import pause_step
from truestep.utils.formatting import number
from truestep.utils.metric_names import is_validation

log = logging.getLogger(__name__)

NO_VALIDATION = (
    "This sweeper stops trials by their validation score. Set data.val_fraction above 0."
)
NOT_PAUSED = "It was trained without a pause, since a resumed run would differ."


def step_to_pause_at(job: Job, trainer: Trainer, warnings: list[str]) -> float:
    if job.pause_at is None:
        return math.inf
    if trainer.validation is None:
        raise UsageError(NO_VALIDATION)
    if trainer.model.ranks.any(any(RESUME_DIFFERS in warning for warning in warnings))[0]:
        log.warning(NOT_PAUSED)
        return math.inf
    return pause_step(job.pause_at, trainer.total_steps)


def end_paused(trainer: Trainer, recorder: Recorder) -> dict[str, Any]:
    """The checkpoint is saved by now, so an evaluation that wasn't due leaves no trace in it."""
    assert trainer.validation is not None
    step, scores = trainer.history.step, trainer.history.latest
    try:
        if step % trainer.eval_every:
            scores = trainer.validation.score(step, trainer.total_steps).metrics
    except Interrupted as interruption:
        return recorder.end("interrupted", str(interruption))
    recorder.write_details(f"pauses/{step}", {k: v for k, v in scores.items() if is_validation(k)})
    score = f"{trainer.best.monitor} {number(scores.get(trainer.best.monitor or ''))}"
    return recorder.end("stopped", f"At step {step:,} of {trainer.total_steps:,}, with {score}.")
