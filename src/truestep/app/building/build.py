"""From a config's options to its data, model and task."""

import importlib
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from truestep import randomness
from truestep.app.building import own_code
from truestep.app.config import schema
from truestep.app.config.schema import Config
from truestep.contracts import Task
from truestep.data.bundle import Data, Spec, Wishes
from truestep.data.custom import wrap_datasets
from truestep.data.splits import SplitPlan
from truestep.errors import UsageError
from truestep.models.binary import BinaryMLP
from truestep.models.cnn import CNN
from truestep.models.gpt import GPT
from truestep.models.init import initialise
from truestep.models.mlp import MLP
from truestep.tasks.classification import Classification, balanced_weights
from truestep.tasks.custom import as_task
from truestep.tasks.language_model import LanguageModel
from truestep.tasks.regression import Regression

# By name, so that a run imports only the reader that it uses.
READERS = {
    "spiral": "spiral.load_spiral",
    "csv": "tables.load.load_table",
    "npz": "npz.load_npz",
    "idx": "idx.load_idx",
    "images": "images.load_images",
    "text": "text.load_text",
}
MODELS: dict[str, Callable[..., nn.Module]] = {
    "mlp": MLP,
    "cnn": CNN,
    "gpt": GPT,
    "binary_mlp": BinaryMLP,
}


@dataclass
class Given:
    """Objects from a notebook, which stand in for what a config would name."""

    model: nn.Module | None = None
    datasets: Any = None
    collate: Any = None
    task: Any = None


_kept_for_next_trial: dict[str, Data] = {}


def forget_data() -> None:
    _kept_for_next_trial.clear()


def load_data(config: Config, given: Given, *, keep: bool = False) -> Data:
    """With `keep`, the next call for the same files and settings doesn't parse them again."""
    data = _read(config, given, keep)
    train = data.splits["train"]
    data.spec.describe_inputs(train.fetch(torch.arange(min(2, len(train))), 0))
    return data


def _read(config: Config, given: Given, keep: bool) -> Data:
    option = config.data
    plan = SplitPlan(option.val_fraction, option.test_fraction, option.split_seed)
    wishes = Wishes(config.task.name, getattr(config.task, "ignore_index", -100))
    if isinstance(option, schema.CustomData):  # never kept: it may carry state into the next trial
        with randomness.aside(seed=option.split_seed):
            shared = {"classes": option.classes, "target": option.target}
            made = _make(option, "data", shared) if given.datasets is None else given.datasets
            collate = own_code.locate(option.collate, "data.collate") if option.collate else None
            return wrap_datasets(
                made,
                plan,
                wishes,
                collate=given.collate or collate,
                target=option.target,
                classes=option.classes,
            )
    settings = option.beyond(schema.DataOption)
    paths = [Path(v) for k, v in settings.items() if k.endswith("path") and v and Path(v).exists()]
    key = repr((option.name, plan, wishes, settings, [path.stat().st_mtime_ns for path in paths]))
    if (data := _kept_for_next_trial.get(key)) is None:
        forget_data()
        module, _, name = f"truestep.data.{READERS[option.name]}".rpartition(".")
        data = getattr(importlib.import_module(module), name)(plan, wishes, **settings)
        if keep:
            _kept_for_next_trial[key] = data
    return data


def _make(option: schema.Custom, group: str, offered: dict[str, Any] | None = None) -> Any:
    make = own_code.locate(str(option.code), f"{group}._target_")
    return own_code.construct(make, own_code.arguments_of(option, group), group, offered)


def sizes_of(spec: Spec) -> dict[str, Any]:
    """The constructor arguments that are filled from the data."""
    shape = spec.input_shape
    return {
        "in_features": None if shape is None else math.prod(shape),
        "out_features": spec.outputs,
        "input_shape": None if shape is None else tuple(shape),
        "vocab_size": spec.outputs if spec.task == "language_model" else None,
    }


def build_model(config: Config, spec: Spec) -> nn.Module:
    option = config.model
    if isinstance(option, schema.CustomModel):
        model = _make(option, "model", sizes_of(spec))
        if not isinstance(model, nn.Module):
            raise UsageError(f"model._target_={option.code} gave {type(model)}, not an nn.Module.")
    elif spec.outputs is None or spec.input_shape is None:
        raise UsageError(
            f"model={option.name} can't tell its sizes from this data. Use model=custom."
        )
    else:
        settings = option.beyond(schema.ModelOption)
        model = own_code.construct(MODELS[option.name], settings, "model", sizes_of(spec))
    if option.init != "default":
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # the bits of an orthogonal start depend on the threads
        initialise(model, option.init)
        torch.set_num_threads(threads)
    return model


def task_settings(config: Config, data: Data) -> dict[str, Any]:
    """The built-in task's arguments. Checkpoints keep them, since some follow from the data."""
    spec, option = data.spec, config.task
    if isinstance(option, schema.CustomTask):
        return {}
    name = spec.task if option.name == "auto" else option.name
    if (name == "language_model") != (spec.task == "language_model") and spec.kind != "custom":
        raise UsageError(f"task={name} doesn't suit data={config.data.name}. Leave task out.")
    takes = schema.GROUPS["task"][name].model_fields
    settings = option.beyond(schema.Option)
    for key in settings.keys() - takes.keys():
        if settings.pop(key) != type(option).model_fields[key].default:
            raise UsageError(f"task.{key} has no meaning here: the data makes this a {name} task.")
    weights = settings.get("class_weights")
    if weights == "balanced" and data.train_targets is not None:
        ignored = settings["ignore_index"]
        settings["class_weights"] = balanced_weights(
            data.train_targets(), spec.outputs or 0, ignored
        )
    elif weights is not None and (len(weights) != spec.outputs or not any(weights)):
        raise UsageError(
            f"task.class_weights needs a weight for each of the {spec.outputs} classes, in the "
            f"order {spec.labels}, and not all 0. It has {weights}."
        )
    return settings


def build_task(
    config: Config, spec: Spec, settings: dict[str, Any], given: Given, *, may_ignore: bool = True
) -> Task:
    natural: Task
    if spec.task == "regression":
        natural = Regression(mean=spec.target_mean, std=spec.target_std, **settings)
    else:
        kind = LanguageModel if spec.task == "language_model" else Classification
        natural = kind(may_ignore=may_ignore, **settings)
    if not isinstance(option := config.task, schema.CustomTask):
        return natural
    made = given.task
    if made is None:
        made = own_code.locate(str(option.code), "task._target_")
        if option.model_extra or not _is_loss_function(made):
            made = _make(option, "task", sizes_of(spec))
    return as_task(made, natural if spec.outputs else None, spec.outputs)


def _is_loss_function(target: Any) -> bool:
    """A function of outputs and targets, as opposed to one that makes a task."""
    if not inspect.isfunction(target):
        return False
    parameters = inspect.signature(target).parameters.values()
    return sum(parameter.default is parameter.empty for parameter in parameters) == 2
