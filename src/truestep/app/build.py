"""From a config's options to PyTorch objects."""

import importlib
import inspect
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from truestep import randomness
from truestep.app import own_code
from truestep.app.config import schema
from truestep.app.config.schema import Config
from truestep.contracts import Task
from truestep.data.bundle import Data, Spec, Wishes
from truestep.data.custom import wrap_datasets
from truestep.data.splits import SplitPlan
from truestep.engine import adam
from truestep.engine.muon import MuonWithAdamW, muon_marks
from truestep.engine.optimizers import (
    GroupRule,
    NamedOptimizerState,
    fast_path,
    parameter_groups,
    prime_momentum,
)
from truestep.engine.replica import Replica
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

log = logging.getLogger(__name__)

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
OPTIMIZERS: dict[str, type[Optimizer]] = {
    "adamw": adam.AdamW,
    "adam": adam.Adam,
    "sgd": torch.optim.SGD,
    "muon": MuonWithAdamW,
}


@dataclass
class Given:
    """Objects from a notebook, which stand in for what a config would name."""

    model: nn.Module | None = None
    datasets: Any = None
    collate: Any = None
    task: Any = None


_kept_for_next_trial: dict[str, Data] = {}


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
            made = _make(option, "data") if given.datasets is None else given.datasets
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
        _kept_for_next_trial.clear()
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


def build_optimizer(config: Config, model: Replica) -> tuple[Optimizer, NamedOptimizerState]:
    option = config.optimizer
    if not model.trainable:
        raise UsageError("The model has no parameter to train. Check model.freeze.")
    kind, settings = _optimizer_class(option)
    marks = {}
    if isinstance(option, schema.Muon):
        marks["marks"] = muon_marks(model.bare, settings.pop("adamw_lr_scale"))
    groups = parameter_groups(
        model.bare,
        option.lr,
        option.weight_decay,
        decay_all=option.decay_bias_and_norm,
        rules=[GroupRule(**group.model_dump()) for group in option.groups],
        **marks,
    )
    if marks and not any(group["muon"] for group in groups):
        log.warning("optimizer=muon: this model has no hidden matrix, so AdamW trains all of it.")
    if "betas" in settings:
        settings["betas"] = tuple(settings["betas"])
    if not settings.keys() & {"fused", "foreach"}:
        settings |= fast_path(kind, model)
    try:
        optimizer = model.new_optimizer(kind, groups, lr=option.lr, **settings)
    except ValueError as error:
        raise UsageError(f"{kind.__name__} refuses these settings: {error}") from error
    if any(group["weight_decay"] for group in groups) and not _takes_decay(kind):
        raise UsageError(f"{kind.__name__} has no weight decay. Set optimizer.weight_decay=0.")
    prime_momentum(optimizer)
    return optimizer, NamedOptimizerState(optimizer, model, settings)


def _takes_decay(kind: type[Optimizer]) -> bool:
    names = inspect.signature(kind).parameters
    return kind is MuonWithAdamW or "weight_decay" in names or "kwargs" in names


def _optimizer_class(option: schema.OptimizerOption) -> tuple[type[Optimizer], dict[str, Any]]:
    if isinstance(option, schema.CustomOptimizer):
        kind = own_code.locate(str(option.code), "optimizer._target_")
        if not (isinstance(kind, type) and issubclass(kind, Optimizer)):
            raise UsageError(f"optimizer._target_={option.code} is not a torch.optim.Optimizer.")
        if issubclass(kind, torch.optim.LBFGS | torch.optim.SparseAdam):
            raise UsageError(
                f"{kind.__name__} needs a closure or sparse gradients; the loop has neither."
            )
        settings = own_code.arguments_of(option, "optimizer")
        supplied = {next(iter(inspect.signature(kind).parameters)): [], "lr": option.lr}
        own_code.fitted_arguments(kind, settings, "optimizer", supplied)
        return kind, settings
    settings = option.beyond(schema.OptimizerOption)
    if option.name != "adamw8bit":
        return OPTIMIZERS[option.name], settings
    from bitsandbytes.optim import AdamW8bit

    return AdamW8bit, settings
