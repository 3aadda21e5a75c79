"""The `evaluate` command."""

import logging
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from truestep.config.schema import Config
from truestep.data.protocol import Examples
from truestep.data.source import existing_path
from truestep.data.spec import DataSpec
from truestep.data.streams.as_split import size_of
from truestep.distributed.ranks import Ranks
from truestep.distributed.replica import Replica
from truestep.engine.evaluation import Evaluator
from truestep.errors import UsageError, listed
from truestep.inference.inputs import labelled_examples
from truestep.run.components import load_data
from truestep.run.loaders import evaluation_loader
from truestep.run.saved_run import open_saved_run
from truestep.storage.files import strict_json
from truestep.storage.run_folder import RunFolder
from truestep.utils.console import say, table_text
from truestep.utils.formatting import counted, number
from truestep.utils.metric_names import is_validation

log = logging.getLogger(__name__)

ROUNDING = 1e-4  # relative


def evaluate(
    run: Path,
    split: str | None,
    data: Path | None,
    checkpoint: str | None,
    json: bool,
    device: str,
    code: str,
) -> None:
    data = data and existing_path(str(data), "--data").absolute()
    split = split or ("test" if data else "val")
    if not (split == "test" or is_validation(split)):
        raise UsageError(f"--split must be val, test or val_NAME, not {split}.")
    with open_saved_run(run, checkpoint, device, code) as (trained, config, saved):
        if data:
            ignore_index = config.task.data_request().ignore_index
            examples = labelled_examples(data, trained.spec, ignore_index)
        else:
            examples = _own_split(config, trained.spec, saved["data"], split)
        model = Replica(trained.model, Ranks(trained.device))
        with closing(
            evaluation_loader(config, trained.spec, trained.task, examples, model.ranks)
        ) as loader:
            evaluator = Evaluator(split, model, trained.task, loader)
            metrics = evaluator.score(trained.step, trained.total_steps).metrics
    if not data:
        _warn_of_other_scores(metrics, _logged_scores(run, saved))
    if json:
        say(strict_json(metrics))
    else:
        size = counted(size_of(examples) or 0, "example")
        say(f"The checkpoint of step {saved['step']:,}, on {size}:")
        say(table_text(list(metrics), [list(map(number, metrics.values()))]))


def _logged_scores(run: Path, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """What the run measured on this checkpoint's weights."""
    step, best = checkpoint["step"], checkpoint["best_state_dict"]
    logged = dict(best["scores"]) if best["step"] == step else {}
    with suppress(UsageError):  # a checkpoint without its folder
        folder = RunFolder.open(run)
        logged |= next((line for line in folder.metrics() if line["step"] == step), {})
        if (summary := folder.summary()).get("best", {}).get("step") == step:
            logged |= summary["test"]
    return logged


def _warn_of_other_scores(metrics: dict[str, float], logged: dict[str, Any]) -> None:
    differing = [
        f"{key} is {number(value)}, but the run logged {number(logged[key])}"
        for key, value in metrics.items()
        if logged.get(key) is not None
        and abs(value - logged[key]) > ROUNDING * max(abs(logged[key]), 0.01)
    ]
    if differing:
        log.warning(
            f"{'; '.join(differing[:3])}. The code or a library has changed, "
            "or the score depends on the device or on random numbers."
        )


def _own_split(config: Config, spec: DataSpec, fingerprint: dict[str, str], split: str) -> Examples:
    fix = "To score another file, name it in --data."
    try:
        config.data.check_paths()
    except UsageError as missing:
        raise UsageError(f"The run's data is gone ({missing}) {fix}") from None
    data = load_data(config, spec)
    if data.fingerprint != fingerprint:
        raise UsageError(f"The run's data has changed, so its {split} split is unknown. {fix}")
    if split not in data.splits:
        raise UsageError(f"This run has no {split} split, only {listed(list(data.splits))}. {fix}")
    return data.splits[split]
