"""`fit` trains plain PyTorch objects from Python, and `load` opens a run there."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from pathlib import Path
from secrets import token_hex
from typing import Any, Literal, cast

from torch import Tensor, nn
from torch.utils.data import Dataset

from truestep.config.registry import GROUPS
from truestep.config.schema import parse_config
from truestep.data.user_dataset import CustomDataConfig
from truestep.distributed.process_group import agree_on
from truestep.distributed.ranks import Ranks
from truestep.engine.attributes import SavedAttributes
from truestep.errors import UsageError
from truestep.observer import Observer
from truestep.run.finish import load_scored_state
from truestep.run.given_objects import give, name_of
from truestep.run.job import Job
from truestep.run.runner import run_job
from truestep.run.saved_run import GivenObjects, LoadedRun, open_saved_run
from truestep.storage.checkpoint_files import read_run_checkpoint
from truestep.storage.run_folder import RunFolder
from truestep.task import Task
from truestep.utils.environment import expanded, is_launched, world_size
from truestep.utils.keys import is_validation
from truestep.utils.modules import device_of
from truestep.utils.signals import catching_signals

_calls = count()


@dataclass(frozen=True)
class Result:
    """How a call of `fit` ended."""

    status: str  # finished, diverged or interrupted
    reason: str | None
    folder: Path
    best: Mapping[str, float]  # the best evaluation: its step, val/loss, ...
    test: Mapping[str, float]
    history: Sequence[Mapping[str, float]]  # the lines of metrics.jsonl


def fit(
    model: nn.Module,
    train: Dataset[Any],
    val: Dataset[Any] | Mapping[str, Dataset[Any]] | None = None,
    test: Dataset[Any] | None = None,
    *,
    task: Task | Callable[[Any, Any], Tensor] | None = None,
    collate: Callable[[list[Any]], Any] | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    folder: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    observers: Sequence[Observer] = (),
) -> Result:
    """Train `model` in place. After a finished run it holds the best checkpoint's weights.

        result = truestep.fit(model, train, val, epochs=10, settings={"optimizer": "sgd"})

    Args:
        model: Any module.
        train: The training set. Unless `val` is given, a validation split is cut from it.
        val: A validation set, or a mapping from `val` and further names `val_NAME` to such sets.
        test: A set on which the best checkpoint is scored once.
        task: A `Task`, or a loss function of outputs and targets. By default the targets decide.
        collate: Turns a list of items into a batch, as in a DataLoader.
        epochs: Short for the setting `trainer.epochs`.
        batch_size: Short for `trainer.batch_size`, the global batch.
        lr: Short for `optimizer.lr`.
        folder: The run folder. The same call with the same folder resumes an interrupted run.
        settings: The command line's groups and keys, as in {"trainer.clip_norm": None}.
        observers: They watch the run on rank 0.
    """
    named = {
        "trainer.epochs": epochs,
        "trainer.batch_size": batch_size,
        "optimizer.lr": lr,
        "data._target_": name_of(train),
        "model._target_": name_of(model),
        "task._target_": None if task is None else name_of(task),
    }
    config = parse_config(_nested(named, settings or {}))
    config.check_launch(world_size())
    if config.resume:
        raise UsageError("To resume, call fit again with the same folder.")
    if config.code == "saved":
        raise UsageError("fit runs the objects that it is given, so it can't take saved code.")
    accepts_edits, config.code = config.code == "current", None
    held_out = val if isinstance(val, Mapping) else {"val": val}
    if not all(map(is_validation, held_out)):
        raise UsageError(f"val has the keys {list(held_out)}; it takes val and val_NAME.")
    give(config, "data", {"train": train, **held_out, "test": test})
    give(config, "model", model)
    if task is not None:
        give(config, "task", task)
    cast(CustomDataConfig, config.data).give_collate(collate)

    run = RunFolder(expanded(folder or _new_folder()))
    with catching_signals() as stop:
        given = {"model": model, "task": task, "collate": collate}
        objects = {role: thing for role, thing in given.items() if thing is not None}
        job = Job(config, run.path, command="truestep.fit", objects=objects)
        job.accepts_edits = accepts_edits
        summary = run_job(job, stop, observers)
    if summary.get("skipped") and summary["status"] == "finished":
        best, device = read_run_checkpoint(run.checkpoints / "best.pt"), device_of(model)
        load_scored_state(best, model, task, SavedAttributes(model, task, Ranks(device)))
    outcome = {key: summary[key] for key in ("status", "reason", "best", "test")}
    return Result(folder=run.path, history=list(run.metrics()), **outcome)


def load(
    folder: str | Path,
    model: nn.Module | None = None,
    *,
    task: Task | Callable[[Any, Any], Tensor] | None = None,
    collate: Callable[[list[Any]], Any] | None = None,
    code: Literal["saved", "current"] | None = None,
) -> LoadedRun:
    """Open a run's best model, with its preprocessing, to predict, evaluate or export.

        outputs = truestep.load("outputs/my_run").predict(inputs)

    A run that `fit` made needs the `model` to fill, and its `task` and `collate` unless their
    names are enough to rebuild them. If your code has changed since the run, `code` must say
    whether to use the run's copy of it or the current one.
    """
    from truestep.run.hydra_job import as_in_saved_run  # `fit` does without Hydra

    if code not in ("saved", "current", None):
        raise UsageError(f'code={code!r} must be "saved" or "current".')
    if code == "saved" and model is not None:
        raise UsageError('code="saved" builds the model from the run\'s copy, so give no model.')
    path = expanded(folder)
    given = GivenObjects(path, model, task, collate)
    device = "cpu" if model is None else str(device_of(model))
    with as_in_saved_run(path), open_saved_run(path, None, device, code, given) as saved:
        trained, config, _checkpoint = saved
        return LoadedRun(trained, config, given)


def _new_folder() -> str:
    """Name a new folder under outputs/, on which all ranks agree."""
    folder = f"outputs/{datetime.now():%Y-%m-%d_%H-%M-%S}_{token_hex(2)}"
    return agree_on(f"fit/{next(_calls)}", folder) if is_launched() else folder


def _nested(named: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Turn fit's arguments and dotted settings into a nested config."""
    own = {key: value for key, value in named.items() if value is not None}
    if twice := own.keys() & settings.keys():
        raise UsageError(f"{twice.pop()} is given both as an argument and in settings.")
    nested: dict[str, Any] = {}
    for key, value in {**own, **settings}.items():
        group, _, name = (f"{key}.name" if key in GROUPS else key).partition(".")
        value = str(value) if isinstance(value, Path) else value
        value = list(value) if isinstance(value, tuple) else value
        nested[group] = {**nested.get(group, {}), name: value} if name else value
    return nested
