"""Parameter groups, and optimizer state keyed by parameter name."""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from truestep.engine.replica import Replica
from truestep.patterns import select
from truestep.tensors import map_tensors

# These follow from the config, the schedule and the device, never from a checkpoint.
DERIVED_KEYS = frozenset(
    {"params", "lr", "initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum"}
    | {"lr_scale", "weight_decay", "fused", "foreach", "capturable"}
)
NORM_LAYERS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


@dataclass(frozen=True)
class GroupRule:
    """Parameters whose names match get a multiple of the rate, and perhaps their own decay."""

    pattern: str
    lr_scale: float = 1.0
    weight_decay: float | None = None


def parameter_groups(
    model: nn.Module,
    lr: float,
    weight_decay: float,
    *,
    decay_all: bool = False,
    rules: Sequence[GroupRule] = (),
    marks: Callable[[nn.Parameter], dict[str, Any]] = lambda parameter: {},
) -> list[dict[str, Any]]:
    """Groups of the trainable parameters. The first rule that matches a name applies."""
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    matched = [set(select(rule.pattern, trainable, "optimizer.groups")) for rule in rules]
    norms = [module for module in model.modules() if isinstance(module, NORM_LAYERS)]
    norm_weights = {parameter for module in norms for parameter in module.parameters()}
    groups: dict[tuple[Any, ...], dict[str, Any]] = {}
    for name, parameter in trainable.items():
        index = next((i for i, names in enumerate(matched) if name in names), None)
        rule = GroupRule("*") if index is None else rules[index]
        exempt = parameter.ndim < 2 or name.endswith("bias") or parameter in norm_weights
        decays = decay_all or not exempt
        decay = weight_decay * decays if rule.weight_decay is None else rule.weight_decay
        marked = marks(parameter)
        scale = rule.lr_scale * marked.get("lr_scale", 1.0)
        # Membership doesn't depend on the decay's value, so a resumed run may change that.
        group = groups.setdefault(
            (index, decays, *marked.values()),
            {**marked, "params": [], "lr": lr * scale, "lr_scale": scale, "weight_decay": decay},
        )
        group["params"].append(parameter)
    return sorted(groups.values(), key=lambda group: group["lr_scale"] != 1.0)


def fast_path(kind: type[Optimizer], model: Replica) -> dict[str, bool]:
    """`fused=True` where the optimizer and the device have that kernel."""
    devices: tuple[str, ...] = ("cpu",) if kind is torch.optim.Adagrad else ("cpu", "cuda", "mps")
    if model.is_sharded and kind in (torch.optim.SGD, torch.optim.Adagrad):
        devices = ()  # only the fused Adams know sharded tensors
    possible = (
        "fused" in inspect.signature(kind).parameters
        and model.ranks.device.type in devices
        and all(parameter.is_floating_point() for parameter in model.trainable.values())
    )
    return {"fused": True} if possible else {}


def prime_momentum(optimizer: Optimizer) -> None:
    """Fused SGD fails if some parameters get their first gradient later than others. Starting
    from zero momentum is the same arithmetic."""
    local = getattr(optimizer, "optim", optimizer)
    for group in local.param_groups if isinstance(local, torch.optim.SGD) else ():
        if group["momentum"] and not group["dampening"]:
            for parameter in group["params"]:
                local.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


class NamedOptimizerState:
    """One format of optimizer state, however it is sharded in this run."""

    def __init__(self, optimizer: Optimizer, model: Replica, configured: Collection[str]) -> None:
        self._optimizer = optimizer
        self._model = model
        self._configured = DERIVED_KEYS | set(configured)
        # ZeroRedundancyOptimizer keeps this rank's shard in an optimizer of its own.
        self._local: Optimizer = getattr(optimizer, "optim", optimizer)
        self._names = {parameter: name for name, parameter in model.trainable.items()}

    def _local_parameters(self) -> list[nn.Parameter]:
        return [parameter for group in self._local.param_groups for parameter in group["params"]]

    def state_dict(self) -> dict[str, Any]:
        by_index = self._local.state_dict()["state"]
        state = {
            self._names[parameter]: map_tensors(by_index[index], self._model.whole)
            for index, parameter in enumerate(self._local_parameters())
            if index in by_index
        }
        if self._local is not self._optimizer:
            shards = self._model.ranks.gather(state)
            state = {name: value for shard in shards for name, value in shard.items()}
        groups = [
            {**group, "params": [self._names[parameter] for parameter in group["params"]]}
            for group in self._optimizer.param_groups
        ]
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        state = {
            index: self._laid_out(parameter, saved["state"][self._names[parameter]])
            for index, parameter in enumerate(self._local_parameters())
            if self._names[parameter] in saved["state"]
        }
        # Some optimizers keep running values in their groups.
        groups = [
            own | {key: value for key, value in old.items() if key not in self._configured}
            for own, old in zip(
                self._local.state_dict()["param_groups"], saved["param_groups"], strict=True
            )
        ]
        self._local.load_state_dict({"state": state, "param_groups": groups})

    def _laid_out(self, parameter: nn.Parameter, values: dict[str, Any]) -> dict[str, Any]:
        return {
            key: self._model.like(parameter, value)
            if isinstance(value, Tensor) and value.ndim and value.shape == parameter.shape
            else value
            for key, value in values.items()
        }
