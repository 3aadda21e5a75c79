"""What the loop needs of an optimizer: its schedule, a step with a closure, and its saved state."""

import warnings
from collections.abc import Callable, Collection
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from truestep.distributed.ranks import broadcast_tensors, gather_on_main
from truestep.distributed.replica import Replica, on_cpu
from truestep.engine.history import Outcome
from truestep.errors import UsageError
from truestep.utils.tensors import map_tensors

# These follow from the config, the schedule and the device, never from a checkpoint.
DERIVED_KEYS = frozenset(
    {"params", "lr", "initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum"}
    | {"lr_scale", "weight_decay", "fused", "foreach", "capturable"}
)


class Schedule:
    """Wraps a PyTorch scheduler. Only the step is saved, so a resume may change length or rate."""

    def __init__(self, scheduler: LRScheduler) -> None:
        self.scheduler = scheduler

    @property
    def lr(self) -> float:
        """Return the rate of the next update, for parameters with an lr_scale of 1."""
        group = self.scheduler.optimizer.param_groups[0]
        return group["lr"] / group.get("lr_scale", 1.0)

    def step(self) -> None:
        self.scheduler.step()

    def after_evaluation(self, score: float) -> None:
        """Take note of the monitored score. Only the plateau schedule uses it."""

    def seek(self, step: int) -> None:
        """Move the scheduler to this step."""
        self.scheduler.last_epoch = step - 1
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*lr_scheduler\.step\(\)")  # about the call order
            self.scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.scheduler.last_epoch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seek(state["last_epoch"])


class ClosureUse(Enum):
    """How an optimizer that computes the loss itself expects to be stepped."""

    FROM_THE_START = "its first call is at the weights as they are, as in LBFGS"
    AFTER_A_GRADIENT = "it moves the weights along the gradient that it finds, as SAM does"
    UNSUPPORTED = "it has SAM's first_step, but its own step fails"


def step_with_closure(
    optimizer: Optimizer, use: ClosureUse, compute_gradient: Callable[[], Outcome]
) -> Outcome:
    """Call `optimizer.step(closure)`, and return the outcome of the first gradient computed."""
    outcomes = [compute_gradient()] if use is ClosureUse.AFTER_A_GRADIENT else []

    def closure() -> torch.Tensor:
        with torch.enable_grad():
            outcomes.append(compute_gradient())
        return torch.tensor(outcomes[-1].loss, dtype=torch.float64)

    optimizer.step(closure)  # type: ignore[arg-type]
    if not outcomes:
        raise UsageError(f"{type(optimizer).__name__} stepped without calling its closure.")
    return outcomes[0]


class NamedOptimizerState:
    """Saves optimizer state by parameter name, in one format however this run shards it."""

    def __init__(self, optimizer: Optimizer, model: Replica, configured: Collection[str]) -> None:
        self._optimizer = optimizer
        self._model = model
        self._configured = DERIVED_KEYS | set(configured)
        # ZeroRedundancyOptimizer keeps this rank's shard in an optimizer of its own.
        self.local: Optimizer = vars(optimizer)["optim"] if model.shards_optimizer else optimizer
        self._names = {parameter: name for name, parameter in model.trainable.items()}
        # A wrapper, such as SAM or Lookahead, seldom saves its inner optimizer.
        self._inner = {
            name: NamedOptimizerState(inner, model, configured)
            for name, inner in vars(self.local).items()
            if isinstance(inner, Optimizer)
            and not model.shards_optimizer
            and self._names.keys() >= set(_parameters_of(inner))
        }

    def saved_objects(self) -> list[object]:
        """Return the optimizers' containers that this saves, or that follow from the config."""
        own = [self.local.state, self.local.param_groups, self.local.defaults]
        inner = [one for saver in self._inner.values() for one in saver.saved_objects()]
        return [*own, *self.local.param_groups, *inner]

    def state_dict(self) -> dict[str, Any]:
        own, is_shard = self.local.state_dict(), self.local is not self._optimizer
        own = map_tensors(own, on_cpu) if is_shard else self._model.for_saving(own)
        names = [self._names[parameter] for parameter in _parameters_of(self.local)]
        by_index = own.pop("state")
        state = {name: by_index.pop(i) for i, name in enumerate(names) if i in by_index}
        if is_shard:
            shards = gather_on_main(state, self._model.ranks)
            state = {name: value for shard in shards for name, value in shard.items()}
        groups = [
            {**group, "params": [self._names[parameter] for parameter in group["params"]]}
            for group in self._optimizer.param_groups
        ]
        further = {
            "shared_state": by_index,  # under keys that aren't parameters
            "own_entries": {key: value for key, value in own.items() if key != "param_groups"},
            "inner": {name: inner.state_dict() for name, inner in self._inner.items()},
        }
        return {"state": state, "param_groups": groups} | {k: v for k, v in further.items() if v}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Restore the state. Every rank must call this, with what `broadcast_outline` gave it."""
        own = {self._names[p]: (index, p) for index, p in enumerate(_parameters_of(self.local))}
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
        # Some optimizers keep running values in their groups.
        for group, old in zip(whole["param_groups"], saved["param_groups"], strict=True):
            group |= {key: value for key, value in old.items() if key not in self._configured}
        _load_in_place(self.local, whole)
        for name, inner in inners.items():
            self._inner[name].load_state_dict(inner)

    def _like_parameter(self, parameter: nn.Parameter, values: dict[str, Any]) -> dict[str, Any]:
        """Give a parameter's state the parameter's own device, strides and sharding."""
        laid_out = dict(values)
        for key, value in values.items():
            if isinstance(value, Tensor) and value.ndim and value.shape == parameter.shape:
                laid_out[key] = self._model.like(parameter, value)
        return laid_out


def _parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _load_in_place(optimizer: Optimizer, saved: dict[str, Any]) -> None:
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
