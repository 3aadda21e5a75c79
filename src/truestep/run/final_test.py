"""After the last update: the best checkpoint is tested, once."""

import logging
from contextlib import closing
from typing import Any

from truestep.config.schema import Config
from truestep.data.spec import Data
from truestep.engine.checkpoint import Checkpointer
from truestep.engine.evaluation import Evaluator
from truestep.engine.loop import Trainer
from truestep.observers.snapshots import Snapshots
from truestep.run.components import evaluation_loader
from truestep.run.recorder import Recorder
from truestep.storage.checkpoint_files import DamagedCheckpoint, read_run_checkpoint, scored_weights

log = logging.getLogger(__name__)


def test_best_checkpoint(
    config: Config, trainer: Trainer, data: Data, checkpointer: Checkpointer, recorder: Recorder
) -> dict[str, float]:
    """The test metrics. It leaves the best weights in the model, and details for the report."""
    model, ranks = trainer.model, trainer.model.ranks
    if trainer.validation is None:  # with nothing to choose by, the last weights are the best
        trainer.best.step = trainer.history.step
        checkpointer.save_best(trainer.state)
    weights = ranks.from_main(_best_weights(recorder) if ranks.is_main else None)
    if weights is None:
        return {}
    model.load_state_dict(weights)

    details: dict[str, Any] = {"step": trainer.best.step}
    metrics: dict[str, float] = {}
    split = "val" if config.report and "test" not in data.splits else "test"  # for its pictures
    if split in data.splits:
        with closing(evaluation_loader(config, data.splits[split], ranks)) as loader:
            scores = Evaluator(split, model, trainer.task, loader, stop=checkpointer.stop).score()
        details |= scores.details | {"split": split}
        metrics = scores.metrics if split == "test" else {}
    for observer in recorder.observers:
        if isinstance(observer, Snapshots):
            details |= observer.of_best()
    recorder.write_details("final", details)
    return metrics


def _best_weights(recorder: Recorder) -> dict[str, Any] | None:
    try:
        return scored_weights(read_run_checkpoint(recorder.files.best))
    except DamagedCheckpoint as damage:
        log.warning(f"{damage} There are no test metrics.")
        return None
