"""Optimizer state, keyed by parameter name."""

from collections.abc import Collection
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from truestep.engine.replica import Replica
from truestep.tensors import map_tensors

# These follow from the config, the schedule and the device, never from a checkpoint.
DERIVED_KEYS = frozenset(
    {"params", "lr", "initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum"}
    | {"lr_scale", "weight_decay", "fused", "foreach", "capturable"}
)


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
        groups = self._local.state_dict()["param_groups"]
        for group, old in zip(groups, saved["param_groups"], strict=True):
            group |= {key: value for key, value in old.items() if key not in self._configured}
        self._local.load_state_dict({"state": state, "param_groups": groups})

    def _laid_out(self, parameter: nn.Parameter, values: dict[str, Any]) -> dict[str, Any]:
        laid_out = dict(values)
        for key, value in values.items():
            if isinstance(value, Tensor) and value.ndim and value.shape == parameter.shape:
                laid_out[key] = self._model.like(parameter, value)
        return laid_out
