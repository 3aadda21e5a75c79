"""An optimizer's state in a checkpoint: by parameter name, however this run shards it."""

from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from truestep.distributed.ranks import broadcast_tensors, gather_on_main
from truestep.distributed.replica import Replica, on_cpu
from truestep.engine.optimizers import OptimizerSet, parameters_of
from truestep.errors import UsageError, listed
from truestep.utils.tensors import map_tensors

NEVER_LOADED = ("params", "fused", "foreach", "capturable")  # they follow the model and the device


def saver_for(
    optimizer: Optimizer, model: Replica, is_configured: bool = True
) -> "NamedOptimizerState | StateOfSet":
    kind = StateOfSet if isinstance(optimizer, OptimizerSet) else NamedOptimizerState
    return kind(optimizer, model, is_configured)


class StateOfSet:
    """Saves each optimizer of a set under its phase's name or its position."""

    def __init__(self, optimizer: Any, model: Replica, is_configured: bool) -> None:
        members = optimizer.members.items()
        self._savers = {name: saver_for(one, model, is_configured) for name, one in members}

    def local_optimizers(self) -> list[Optimizer]:
        return [one for saver in self._savers.values() for one in saver.local_optimizers()]

    def saved_objects(self) -> list[object]:
        return [one for saver in self._savers.values() for one in saver.saved_objects()]

    def refuse_state_of_other_ranks(self) -> None:
        for saver in self._savers.values():
            saver.refuse_state_of_other_ranks()

    def state_dict(self) -> dict[str, Any]:
        return {name: saver.state_dict() for name, saver in self._savers.items()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name, saver in self._savers.items():
            saver.load_state_dict(saved[name])


class NamedOptimizerState:
    """Saves one optimizer's state, and its groups' settings both as they are and as built.

    Training may change a setting, and a resume restores that, unless the config now builds the
    optimizer with another value. One that is not `is_configured` was built by its user.
    """

    def __init__(self, optimizer: Optimizer, model: Replica, is_configured: bool = True) -> None:
        self._optimizer = optimizer
        self._model = model
        self._built = [_numbers_in(one) if is_configured else {} for one in optimizer.param_groups]
        self.local = model.local_optimizer(optimizer)
        self._names = {parameter: name for name, parameter in model.module.named_parameters()}
        # A wrapper, such as SAM or Lookahead, seldom saves its inner optimizer.
        self._inner = {
            name: NamedOptimizerState(inner, model, is_configured)
            for name, inner in vars(self.local).items()
            if isinstance(inner, Optimizer)
            and not model.shards_optimizer
            and self._names.keys() >= set(parameters_of(inner))
        }

    def local_optimizers(self) -> list[Optimizer]:
        return [self.local]

    def saved_objects(self) -> list[object]:
        """Return the optimizers' containers that this saves, or that follow from the config."""
        own = [self.local.state, self.local.param_groups, self.local.defaults]
        inner = [one for saver in self._inner.values() for one in saver.saved_objects()]
        return [*own, *self.local.param_groups, *inner]

    def refuse_state_of_other_ranks(self) -> None:
        """Raise if the optimizer shares its state out by itself. Every rank must call this."""
        if self._model.shards_optimizer:
            return
        own = {name for weight, name in self._names.items() if self.local.state.get(weight)}
        of_main, *of_others = self._model.ranks.gather(own)
        if unsaved := sorted(set().union(*of_others) - of_main):
            raise UsageError(
                f"{type(self.local).__name__} keeps the state of {listed(unsaved, 4)} on other "
                "ranks than 0 alone, where no checkpoint would hold it. Use its form for a single "
                "device. distributed=zero then shares out its state and its work."
            )

    def state_dict(self) -> dict[str, Any]:
        self.refuse_state_of_other_ranks()
        own, is_shard = self.local.state_dict(), self.local is not self._optimizer
        own = map_tensors(own, on_cpu) if is_shard else self._model.for_saving(own)
        names = [self._names[parameter] for parameter in parameters_of(self.local)]
        by_index = own.pop("state")
        state = {name: by_index.pop(i) for i, name in enumerate(names) if i in by_index}
        if is_shard:
            shards = gather_on_main(state, self._model.ranks)
            state = {name: value for shard in shards for name, value in shard.items()}
        groups = [
            {key: _as_python(value) for key, value in group.items()}
            | {"params": [self._names[parameter] for parameter in group["params"]]}
            for group in self._optimizer.param_groups
        ]
        further = {
            "built_groups": self._built,
            "shared_state": by_index,  # under keys that aren't parameters
            "own_entries": {key: value for key, value in own.items() if key != "param_groups"},
            "inner": {name: inner.state_dict() for name, inner in self._inner.items()},
        }
        return {"state": state, "param_groups": groups} | {k: v for k, v in further.items() if v}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Restore the state. Every rank must call this, with what `broadcast_outline` gave it."""
        own = {self._names[p]: (index, p) for index, p in enumerate(parameters_of(self.local))}
        state = {}
        for name in saved["state"]:
            values = broadcast_tensors(saved["state"][name], self._model.ranks)
            if name in own:
                index, parameter = own[name]
                state[index] = self._like_parameter(parameter, values)
        inners = saved.get("inner", {})
        saved = broadcast_tensors(saved | {"state": {}, "inner": {}}, self._model.ranks)
        whole = self.local.state_dict() | saved.get("own_entries", {})
        whole["state"] = dict(sorted(state.items())) | saved.get("shared_state", {})
        self._refuse_other_groups(saved["param_groups"])
        by_group = zip(saved["param_groups"], saved["built_groups"], self._built, strict=True)
        settings = [_settings_to_load(*versions) for versions in by_group]
        for group, own_settings in zip(whole["param_groups"], settings, strict=True):
            group |= own_settings
        load_in_place(self.local, whole)
        if self.local is not self._optimizer:  # which copies its settings to the shard's
            for group, own_settings in zip(self._optimizer.param_groups, settings, strict=True):
                group |= own_settings
        for name, inner in inners.items():
            self._inner[name].load_state_dict(inner)

    def _refuse_other_groups(self, saved: list[dict[str, Any]]) -> None:
        groups = self._optimizer.param_groups
        if len(saved) != len(groups):
            raise UsageError(
                f"The optimizer has {len(groups)} parameter groups, but had {len(saved)} when the "
                "run was saved. Build all groups at the start; one may wait at a rate of 0."
            )

    def _like_parameter(self, parameter: nn.Parameter, values: dict[str, Any]) -> dict[str, Any]:
        """Give a parameter's state the parameter's own device, strides and sharding."""
        laid_out = dict(values)
        for key, value in values.items():
            if isinstance(value, Tensor) and value.ndim and value.shape == parameter.shape:
                laid_out[key] = self._model.like(parameter, value)
        return laid_out


def _as_python(value: Any) -> Any:
    """Turn NumPy's numbers, as a precomputed schedule has them, into what a checkpoint can hold."""
    if type(value) in (tuple, list):
        return type(value)(map(_as_python, value))
    return value.item() if isinstance(value, np.generic) else value


def _numbers_in(group: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that are plain values, or tuples of such."""

    def is_plain(value: Any) -> bool:
        parts = value if isinstance(value, tuple) else [value]
        return all(isinstance(part, int | float | str | None) for part in parts)

    return {key: _as_python(value) for key, value in group.items() if is_plain(value)}


def _settings_to_load(
    saved: dict[str, Any], built_then: dict[str, Any], built_now: dict[str, Any]
) -> dict[str, Any]:
    changed = [key for key, value in built_then.items() if built_now.get(key, ...) != value]
    return {key: value for key, value in saved.items() if key not in (*changed, *NEVER_LOADED)}


def load_in_place(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Load state without replacing the groups, which a wrapper shares with its inner optimizer."""
    state, groups = optimizer.state, optimizer.param_groups
    optimizer.load_state_dict(saved)
    for group, loaded in zip(groups, optimizer.param_groups, strict=True):
        group.update(loaded)
    loaded_state = dict(optimizer.state)
    state.clear()
    state.update(loaded_state)
    for inner in vars(optimizer).values():  # loading may have given it the new groups
        if isinstance(inner, Optimizer) and inner.param_groups is optimizer.param_groups:
            inner.param_groups = groups
    vars(optimizer).update(state=state, param_groups=groups)
