"""`optimizer=custom`: a user's class, a function of the model, or a ready optimizer."""

import inspect
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch.optim import Optimizer

from truestep.distributed.replica import Replica
from truestep.engine.optimizer_state import load_in_place
from truestep.engine.optimizers import OptimizerSet, optimizers_in, parameters_of
from truestep.errors import UsageError
from truestep.optim.optimizer_config import OptimizerConfig
from truestep.state.snapshot import keeping_apart_from_models
from truestep.utils import user_code
from truestep.utils.options import Applied, CustomOption, NonNegative, OnResume

FALLBACK_RATE = 1e-3  # for a class that has no default
FOR_PARAMETERS = ("params", "parameters")  # a first argument of this name doesn't want the model
FORMS = "a torch.optim.Optimizer class, or a function whose first argument is `model`"


class CustomOptimizerConfig(OptimizerConfig, CustomOption):
    """truestep builds a class's parameter groups. The other forms, the recipes, bring their own."""

    arguments_on_resume = dict.fromkeys(["momentum", "betas", "eps"], OnResume.APPLIED)

    lr: Applied[NonNegative | None] = None  # type: ignore[assignment]
    weight_decay: Applied[NonNegative | None] = None  # type: ignore[assignment]

    def _source(self) -> Any:
        return self._given if self.is_given else self.locate("optimizer")

    def is_ready(self) -> bool:
        return self.is_given and not callable(self._given)

    def is_recipe(self) -> bool:
        source = self._source()
        is_class = isinstance(source, type) and issubclass(source, Optimizer)
        return not is_class or user_code.first_argument(source) == "model"

    def rate(self) -> float | None:
        if self.lr is not None or self.is_recipe():
            return self.lr
        for base in self._source().__mro__:  # a subclass may pass its keywords on
            if parameter := inspect.signature(base.__init__).parameters.get("lr"):
                return parameter.default if isinstance(parameter.default, Real) else FALLBACK_RATE  # type: ignore[return-value]
        return FALLBACK_RATE

    def kept(self) -> AbstractContextManager[Any]:
        return keeping_apart_from_models({"optimizer": self._source()})

    def optimizer_class(self, model: Replica) -> type[Optimizer]:
        return self._source()

    def is_from_bitsandbytes(self) -> bool:
        bases = getattr(self._source(), "__mro__", ())
        return any(base.__module__.startswith("bitsandbytes.") for base in bases)

    def constructor_arguments(self) -> dict[str, Any]:
        kind, arguments = self._source(), self.arguments("optimizer")
        offered: dict[str, Any] = {user_code.first_argument(kind) or "": [], "lr": self.rate()}
        user_code.fitted_arguments(kind, arguments, "optimizer", offered)
        return arguments

    def build(self, model: Replica) -> Optimizer:
        if not self.is_recipe():
            _refuse_sparse(self._source())
            return super().build(model)
        if self.groups or self.decay_bias_and_norm:
            key = "groups" if self.groups else "decay_bias_and_norm"
            raise UsageError(
                f"optimizer.{key} doesn't apply: {self.label} has parameter groups of its own."
            )
        made = self._given if self.is_ready() else self._call(model)
        return _Adopter(model, self.label).adopt(made)

    def _given_keys(self) -> dict[str, float]:
        return self.model_dump(include={"lr", "weight_decay"}, exclude_none=True)

    def refuse_what_needs_a_function(self, mode: str) -> None:
        """Raise if the optimizer is ready, and a key or the distributed mode would rebuild it."""
        if not self.is_ready():
            return
        if keys := [*self._given_keys(), *(self.model_extra or ())]:
            raise UsageError(
                f"optimizer.{keys[0]} can't be applied to a ready optimizer. Leave it out, or give "
                f"a function that builds it: optimizer=lambda model, {keys[0]}: …"
            )
        if mode in ("zero", "fsdp"):
            raise UsageError(
                f"distributed={mode} shares out the parameters that a ready optimizer holds. "
                "Give a function that builds it instead: optimizer=lambda model: …"
            )

    def _call(self, model: Replica) -> Any:
        make, first = self._source(), user_code.first_argument(self._source())
        if first not in ("model", "self", *FOR_PARAMETERS) and not (self.is_given and first):
            raise UsageError(f"optimizer._target_={self.code} must be {FORMS}.")
        for key in self._given_keys():
            if not user_code.takes(make, key):
                raise UsageError(
                    f"optimizer.{key} is given, but {self.label} takes no argument {key}. "
                    "Add that argument, or leave the key out."
                )
        positional = [list(model.module.parameters()) if first in FOR_PARAMETERS else model.module]
        arguments = self.arguments("optimizer") | self._given_keys()
        missing = user_code.missing_arguments(make, arguments, "optimizer", positional)
        for key in {"lr", "weight_decay"}.intersection(missing):
            raise UsageError(f"{self.label} needs the argument {key}. Set optimizer.{key}.")
        return make(
            *positional, **user_code.fitted_arguments(make, arguments, "optimizer", {}, positional)
        )


class _Adopter:
    """Checks what a recipe has built, and fits it to the device and the ranks."""

    def __init__(self, model: Replica, label: str) -> None:
        self._model, self._label = model, label
        self._known: dict[Optimizer, Optimizer] = {}  # several phases may share one

    def adopt(self, made: Any, *, may_have_phases: bool = True) -> Optimizer:
        if isinstance(made, Optimizer):
            if made not in self._known:
                self._known[made] = self._fitted(made)
            return self._known[made]
        if isinstance(made, Mapping) and made and may_have_phases:
            members = {name: self.adopt(one, may_have_phases=False) for name, one in made.items()}
            return OptimizerSet(members, by_phase=True)
        if isinstance(made, list | tuple) and made:
            adopted = [self.adopt(one, may_have_phases=False) for one in made]
            several = OptimizerSet({str(n): one for n, one in enumerate(adopted)}, by_phase=False)
            return several if len(optimizers_in(several)) > 1 else adopted[0]
        raise UsageError(
            f"{self._label} gives a {type(made).__name__} where a torch.optim.Optimizer belongs. "
            "Give one, a list of them, or a mapping from each phase's name to one. "
            "A scheduler goes in scheduler= or scheduler._target_."
        )

    def _fitted(self, optimizer: Optimizer) -> Optimizer:
        model = self._model
        _refuse_sparse(type(optimizer))
        if foreign := set(parameters_of(optimizer)) - set(model.module.parameters()):
            raise UsageError(
                f"The {type(optimizer).__name__} holds tensors that are no parameters of the model "
                f"that is trained, such as one of shape {list(foreign.pop().shape)}. Build it from "
                "that model, and make all that it trains, a loss's weights too, part of the model."
            )
        if model.shards_optimizer:
            groups = [group | {"params": list(group["params"])} for group in optimizer.param_groups]
            return model.new_optimizer(partial(_narrowed, optimizer), groups, **optimizer.defaults)
        if optimizer.state and not model.is_sharded:  # it may be older than the model's move
            load_in_place(optimizer, optimizer.state_dict())
        return optimizer


def _narrowed(optimizer: Optimizer, shard: list[dict[str, Any]], /, **_: Any) -> Optimizer:
    """Leave an optimizer only one rank's parameters, in place of building another for those."""
    for group, own in zip(optimizer.param_groups, shard, strict=True):
        group["params"] = own["params"]
    for weight in {key for key in optimizer.state if torch.is_tensor(key)} - set(
        parameters_of(optimizer)
    ):
        del optimizer.state[weight]
    return optimizer


def _refuse_sparse(kind: type) -> None:
    if issubclass(kind, torch.optim.SparseAdam):
        raise UsageError(f"{kind.__name__} needs sparse gradients, and the loop's are dense.")
