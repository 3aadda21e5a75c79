"""After the last update: the best checkpoint is tested, once."""

import logging
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from truestep.app.building.setup import Setup
from truestep.app.running.recording import Recorder
from truestep.contracts import Observer
from truestep.engine.evaluation import Evaluator
from truestep.engine.loop import Trainer
from truestep.observers.snapshots import Snapshots
from truestep.runs.checkpoints import DamagedCheckpoint, read_run_checkpoint, scored_weights

log = logging.getLogger(__name__)


def final_scores(
    setup: Setup, trainer: Trainer, recorder: Recorder, observers: Sequence[Observer]
) -> dict[str, float]:
    """The test metrics. It leaves the best weights in the model, and details for the report."""
    if trainer.validation is None:  # with nothing to choose by, the last weights are the best
        trainer.best.step = trainer.history.step
        trainer.checkpoints.save_best()
    weights = setup.ranks.from_main(_best_weights(recorder) if setup.ranks.is_main else None)
    if weights is None:
        return {}
    trainer.model.load_state_dict(weights)
    details: dict[str, Any] = {"step": trainer.best.step}
    metrics: dict[str, float] = {}
    wanted = ("test", "val") if setup.config.report else ("test",)
    if split := next((name for name in wanted if name in setup.data.splits), None):
        with closing(setup.loader(split)) as loader:
            scores = Evaluator(
                split, trainer.model, setup.task, loader, stop=trainer.pace.stop
            ).score()
        details |= scores.details | {"split": split}
        metrics = scores.metrics if split == "test" else {}
    for observer in observers:
        if isinstance(observer, Snapshots):
            details |= observer.of_best()
    recorder.keep("final", details)
    return metrics


def _best_weights(recorder: Recorder) -> dict[str, Any] | None:
    try:
        return scored_weights(read_run_checkpoint(recorder.files.best))
    except DamagedCheckpoint as damage:
        log.warning(f"{damage} There are no test metrics.")
        return None
