"""From a config's optimizer option to a PyTorch optimizer."""

import inspect
import logging
from typing import Any

import torch
from torch.optim import Optimizer

from truestep.app.building import own_code
from truestep.app.config import schema
from truestep.app.config.schema import Config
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

log = logging.getLogger(__name__)

OPTIMIZERS: dict[str, type[Optimizer]] = {
    "adamw": adam.AdamW,
    "adam": adam.Adam,
    "sgd": torch.optim.SGD,
    "muon": MuonWithAdamW,
}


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
