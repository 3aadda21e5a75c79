"""`fit` trains plain PyTorch objects from Python, and `load` opens a run there."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from pathlib import Path
from secrets import token_hex
from types import SimpleNamespace
from typing import Any, Literal, cast

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from truestep.config.registry import GROUPS
from truestep.config.schema import parse_config
from truestep.data.given_splits import by_split, collates_by_split
from truestep.data.user_dataset import CustomDataConfig
from truestep.data.user_loader import samplers_in, stated_batch_size
from truestep.distributed.process_group import agree_on
from truestep.distributed.ranks import Ranks
from truestep.engine.attributes import SavedAttributes
from truestep.errors import AnotherRankFailed, UsageError
from truestep.models.model_config import CustomModelConfig
from truestep.models.mup import Scaling
from truestep.observer import Observer
from truestep.optim.user_optimizer import CustomOptimizerConfig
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

Split = Dataset[Any] | DataLoader[Any]
Optimizers = Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer]

_calls = count()


@dataclass(frozen=True)
class Result:
    """How a call of `fit` ended.

    Attributes:
        status: "finished", "diverged" or "interrupted".
        reason: Why it didn't finish, or stopped early.
        folder: The run folder, with the checkpoints and the report.
        best: The best evaluation: its `step`, `val/loss` and other metrics.
        test: The best checkpoint's scores on the test set, if there is one.
        history: The lines of `metrics.jsonl`.
    """

    status: str
    reason: str | None
    folder: Path
    best: Mapping[str, float]
    test: Mapping[str, float]
    history: Sequence[Mapping[str, float]]


def fit(
    model: nn.Module,
    train: Split,
    val: Split | Mapping[str, Split] | None = None,
    test: Split | None = None,
    *,
    task: Task | Callable[[Any, Any], Tensor] | None = None,
    collate: Callable[[list[Any]], Any] | None = None,
    eval_collate: Callable[[list[Any]], Any] | None = None,
    optimizer: Callable[..., Optimizers] | Optimizers | None = None,
    scheduler: Any = None,
    mup_base: nn.Module | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    folder: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    observers: Sequence[Observer] = (),
) -> Result:
    """Train `model` in place. After a finished run it holds the best checkpoint's weights.

    Example:
        result = truestep.fit(model, train, val, epochs=10, settings={"optimizer": "sgd"})

    Args:
        model: Any module.
        train: A dataset, from which a validation split is cut unless `val` is given, or a
            DataLoader, whose batch is the global batch.
        val: A validation set, or a mapping from `val` and further names `val_NAME` to such sets.
        test: A set on which the best checkpoint is scored once.
        task: A `Task`, or a loss function of outputs and targets. By default the targets decide.
        collate: Turns a list of items into a batch, as in a DataLoader.
        eval_collate: The same for validation and test, if they need another.
        optimizer: A function of the model that builds one, or a ready one. Either may give a list,
            or a mapping from each phase's name to one. It gets no schedule, clipping or decay
            unless you ask for that.
        scheduler: A function of the optimizer that builds one, or a ready one. The setting
            `scheduler.interval` says when it steps: "step", "epoch" or "evaluation".
        mup_base: The same model at a smaller width, freshly built. `model`, fresh too, then gets
            the maximal update parametrization, so that the base model's best rate suits it.
        epochs: Short for the setting `trainer.epochs`.
        batch_size: Short for `trainer.batch_size`, the global batch.
        lr: Short for `optimizer.lr`.
        folder: The run folder. The same call with the same folder resumes an interrupted run.
        settings: The command line's groups and keys, as in {"trainer.clip_norm": None}.
        observers: They watch the run on rank 0.
    """
    named: dict[str, Any] = {
        "trainer.epochs": epochs,
        "trainer.batch_size": batch_size,
        "optimizer.lr": lr,
        "data._target_": name_of(train.dataset if isinstance(train, DataLoader) else train),
    }
    if mup_base is not None:  # its size stands for it, so that another base is another config
        sizes = (weight.numel() for weight in mup_base.parameters() if not is_lazy(weight))
        named["model.mup_base"] = {"parameters": sum(sizes)}
    optional = {"task": task, "optimizer": optimizer, "scheduler": scheduler}
    parts = {"model": model} | {role: one for role, one in optional.items() if one is not None}
    named |= {f"{role}._target_": name_of(one) for role, one in parts.items()}
    settings = settings or {}
    for role in parts.keys() & settings.keys() & {"optimizer", "scheduler"}:
        raise UsageError(f"{role} is given both as an argument and in settings.")
    typed = [*settings, *(key for key, value in named.items() if value is not None)]
    config = parse_config(_nested(named, _as_written(train, optimizer, typed) | dict(settings)))
    config.check_launch(world_size())
    if config.resume:
        raise UsageError("To resume, call fit again with the same folder.")
    if config.code == "saved":
        raise UsageError("fit runs the objects that it is given, so it can't take saved code.")
    accepts_edits, config.code = config.code == "current", None
    held_out = val if isinstance(val, Mapping) else {"val": val}
    if not all(map(is_validation, held_out)):
        raise UsageError(f"val has the keys {list(held_out)}; it takes val and val_NAME.")
    splits = by_split({"train": train, **held_out, "test": test})
    for role, one in {"data": splits, **parts}.items():
        give(config, role, one)
    cast(CustomDataConfig, config.data).give_collate(collate, eval_collate)
    if mup_base is not None:
        cast(CustomModelConfig, config.model).give_base(mup_base)
    if isinstance(config.optimizer, CustomOptimizerConfig):
        config.optimizer.refuse_what_needs_a_function(config.distributed.name)

    run = RunFolder(expanded(folder or _new_folder()))
    with catching_signals() as stop, _refusing_on_every_rank():
        objects = parts | _parts_of_data(splits, collate, eval_collate)
        job = Job(config, run.path, command="truestep.fit", objects=objects, typed_keys=typed)
        job.accepts_edits = accepts_edits
        summary = run_job(job, stop, observers)
    if summary.get("skipped") and summary["status"] == "finished":
        best, device = read_run_checkpoint(run.checkpoints / "best.pt"), device_of(model)
        Scaling.from_checkpoint(best).apply_to_forward(model)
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

    Example:
        outputs = truestep.load("outputs/my_run").predict(inputs)

    Args:
        folder: The run folder.
        model: The module to fill with the weights. A run that `fit` made needs it.
        task: The task that `fit` was given, unless its name is enough to rebuild it.
        collate: The same for the collate function.
        code: "saved" or "current". If your code has changed since the run, it must say whether to
            use the run's copy or today's.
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


@contextmanager
def _refusing_on_every_rank() -> Iterator[None]:
    """Raise a rank's own refusal, even if another rank's came first."""
    try:
        yield
    except AnotherRankFailed as failure:
        if isinstance(failure.__context__, UsageError):
            raise failure.__context__ from None
        raise


def _as_written(train: Split, optimizer: Any, typed: list[str]) -> dict[str, Any]:
    """Return the settings that follow from the user's own objects, unless they are typed."""
    implied: dict[str, Any] = {}
    if isinstance(train, DataLoader) and stated_batch_size(train):
        implied["trainer.batch_size"] = stated_batch_size(train)
    if optimizer is not None:
        implied["trainer.clip_norm"] = None
        if "scheduler._target_" not in typed:
            implied["scheduler"] = "constant"
    return {key: value for key, value in implied.items() if key not in typed}


def _parts_of_data(splits: dict[str, Any], collate: Any, eval_collate: Any) -> dict[str, Any]:
    """Return, by role, what a run records of how its batches are made."""
    of_train, of_held_out, *_ = collates_by_split(splits, collate, eval_collate).values()
    parts = {"collate": of_held_out, "train_collate": None if of_train is of_held_out else of_train}
    if isinstance(train := splits["train"], DataLoader):
        samplers = list(map(name_of, samplers_in(train)))
        parts["loader"] = SimpleNamespace(samplers=samplers, drop_last=train.drop_last)  # type: ignore[assignment]
    return {role: one for role, one in parts.items() if one is not None}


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
