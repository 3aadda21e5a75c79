"""Training plain PyTorch objects from Python, without Hydra."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from pathlib import Path
from secrets import token_hex
from typing import Any

from torch import Tensor, nn
from torch.utils.data import Dataset

from truestep.app.building.build import Given
from truestep.app.config.checking import check_launch, parse_config
from truestep.app.config.schema import GROUPS
from truestep.app.job import Job, is_launched, world_size
from truestep.app.running.session import run_job
from truestep.app.running.team import agree_on
from truestep.contracts import Observer, Task
from truestep.errors import UsageError
from truestep.runs.checkpoints import read_run_checkpoint, scored_weights
from truestep.runs.folder import RunFolder
from truestep.signals import catching_signals

_calls = count()


@dataclass(frozen=True)
class Result:
    status: str  # finished, diverged or interrupted
    reason: str | None
    folder: Path
    best: Mapping[str, float]  # the best evaluation: its step, val/loss, ...
    test: Mapping[str, float]
    history: Sequence[Mapping[str, float]]  # the lines of metrics.jsonl


def fit(
    model: nn.Module,
    train: Dataset[Any],
    val: Dataset[Any] | None = None,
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

    `settings` takes the command line's keys, as in {"optimizer": "sgd", "trainer.clip_norm": None}.
    The same call with the same `folder` resumes an interrupted run.
    """
    named = {"trainer.epochs": epochs, "trainer.batch_size": batch_size, "optimizer.lr": lr}
    keys = {"data._target_": _name_of(train), "model._target_": _name_of(model)}
    keys |= {} if task is None else {"task._target_": _name_of(task)}
    config = parse_config(
        _nested({k: v for k, v in named.items() if v is not None} | keys, settings or {})
    )
    check_launch(config, world_size(), launched=is_launched())
    for group in ("data", "model") if task is None else ("data", "model", "task"):
        option = getattr(config, group)
        if option.name != "custom" or option.model_extra:
            key = ".".join([group, *list(option.model_extra or ())[:1]])
            raise UsageError(
                f"settings: {key} has no meaning here, since the {group} is an argument."
            )
    if config.resume:
        raise UsageError("To resume, call fit again with the same folder.")
    if folder is None:
        folder = f"outputs/{datetime.now():%Y-%m-%d_%H-%M-%S}_{token_hex(2)}"
        folder = agree_on(f"fit/{next(_calls)}", folder) if is_launched() else folder
    run = RunFolder(Path(folder).expanduser().absolute())
    given = Given(model, {"train": train, "val": val, "test": test}, collate, task)
    with catching_signals() as stop:
        job = Job(config, run.path, command="truestep.fit", from_python=True)
        summary = run_job(job, stop, given, tuple(observers))
    if summary.get("skipped") and summary["status"] == "finished":
        model.load_state_dict(scored_weights(read_run_checkpoint(run.checkpoints / "best.pt")))
    outcome = {key: summary[key] for key in ("status", "reason", "best", "test")}
    return Result(folder=run.path, history=list(run.metrics()), **outcome)


def _name_of(thing: Any) -> str:
    named = thing if hasattr(thing, "__qualname__") else type(thing)
    return f"{named.__module__}.{named.__qualname__}"


def _nested(own: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    if twice := own.keys() & settings.keys():
        raise UsageError(f"{twice.pop()} is given both as an argument and in settings.")
    nested: dict[str, Any] = {}
    for key, value in {**own, **settings}.items():
        group, _, name = (f"{key}.name" if key in GROUPS else key).partition(".")
        value = str(value) if isinstance(value, Path) else value
        value = list(value) if isinstance(value, tuple) else value
        nested[group] = {**nested.get(group, {}), name: value} if name else value
    return nested
