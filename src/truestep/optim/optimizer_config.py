"""The keys that all optimizers share, and their parameter groups."""

import inspect
from contextlib import AbstractContextManager, nullcontext
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import nn
from torch.optim import Optimizer

from truestep.distributed.replica import Replica
from truestep.errors import UsageError, add_note
from truestep.utils.modules import make_contiguous, select
from truestep.utils.options import Applied, Fraction, Name, NonNegative, Option, Positive, Section

Betas = Annotated[list[Fraction], Field(min_length=2, max_length=2)]
NORM_LAYERS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


class GroupRule(Section):
    """Parameters whose names match get a multiple of the rate, and perhaps their own decay."""

    pattern: Name
    lr_scale: Positive = 1.0
    weight_decay: NonNegative | None = None


class OptimizerConfig(Option):
    needs_whole_matrices: ClassVar[bool] = False

    lr: Applied[NonNegative] = 3e-3
    weight_decay: Applied[NonNegative] = 0.0
    decay_bias_and_norm: bool = False
    groups: list[GroupRule] = []

    def optimizer_class(self, model: Replica) -> type[Optimizer]:
        raise NotImplementedError

    def constructor_arguments(self) -> dict[str, Any]:
        """Return the keys that this option adds to the shared ones."""
        return self.model_dump(exclude={"code", *OptimizerConfig.model_fields})

    def is_recipe(self) -> bool:
        """Return whether the user's own code builds the optimizer and its groups."""
        return False

    def is_ready(self) -> bool:
        """Return whether the user has built it already."""
        return False

    def rate(self) -> float | None:
        """Return the rate of an unscaled group, or None if only the user's code knows it."""
        return self.lr

    def for_trials(self, lr: float) -> "OptimizerConfig":
        """Return this config at another rate, if the config sets the rate."""
        return self if self.rate() is None else self.model_copy(update={"lr": lr})

    def kept(self) -> AbstractContextManager[Any]:
        """Return a context that undoes what a trial does to an optimizer that the user holds."""
        return nullcontext()

    def group_marks(self, model: nn.Module) -> dict[nn.Parameter, dict[str, Any]]:
        """Return further group settings by parameter. Those that differ get separate groups."""
        return {}

    def is_from_bitsandbytes(self) -> bool:
        return self.needs_extra == "bitsandbytes"

    def lay_out(self, model: nn.Module) -> None:
        """Make the weights contiguous for bitsandbytes, which would do that when it steps.

        Under `zero` only one rank would, and the others would take its bytes for channels-last.
        """
        if self.is_from_bitsandbytes():
            make_contiguous(model.parameters())

    def build(self, model: Replica) -> Optimizer:
        if not model.trainable:
            raise UsageError("The model has no parameter to train. Check model.freeze.")
        kind, arguments = self.optimizer_class(model), self.constructor_arguments()
        if "betas" in arguments:
            arguments["betas"] = tuple(arguments["betas"])
        if not arguments.keys() & {"fused", "foreach"} and self.can_fuse(kind, model):
            arguments["fused"] = True
        groups = self._parameter_groups(model, rate := self.rate() or 0.0)
        decays = any(group.get("weight_decay") for group in groups)
        if issubclass(kind, torch.optim.LBFGS) and not self.groups:  # it takes a single group
            groups = [groups[0] | {"params": list(model.trainable.values())}]
            make_contiguous(model.trainable.values())  # it can't flatten channels-last weights
        try:
            optimizer = model.new_optimizer(kind, groups, lr=rate, **arguments)
        except ValueError as error:
            raise UsageError(f"{kind.__name__} refuses these settings: {error}") from error
        except TypeError as error:
            if any(isinstance(value, str) and "." in value for value in arguments.values()):
                add_note(error, "A class as an argument is written {_target_:NAME,_partial_:true}.")
            raise
        if decays and {"weight_decay", "kwargs"}.isdisjoint(inspect.signature(kind).parameters):
            raise UsageError(f"{kind.__name__} has no weight decay. Set optimizer.weight_decay=0.")
        _zero_momentum(model.local_optimizer(optimizer))
        return optimizer

    def can_fuse(self, kind: type[Optimizer], model: Replica) -> bool:
        """Return whether the optimizer has a fused kernel for these parameters."""
        if model.is_sharded and kind in (torch.optim.SGD, torch.optim.Adagrad):
            return False  # only the fused Adams know sharded tensors
        # In 16 bits the fused kernels round otherwise, and SGD's on CPU leaves weights unchanged.
        types = {parameter.dtype for parameter in model.trainable.values()}
        devices = ["cpu"] if kind is torch.optim.Adagrad else ["cpu", "cuda", "mps"]
        return (
            "fused" in inspect.signature(kind).parameters
            and model.ranks.device.type in devices
            and types <= {torch.float32, torch.float64}
        )

    def _parameter_groups(self, model: Replica, rate: float) -> list[dict[str, Any]]:
        """Group the parameters by rate and decay. The first rule that matches a name applies."""
        rules = [*self.groups, GroupRule(pattern="*")]
        matched = [set(select(rule.pattern, model.trainable, "optimizer.groups")) for rule in rules]
        norms = [module for module in model.module.modules() if isinstance(module, NORM_LAYERS)]
        norm_weights = {parameter for module in norms for parameter in module.parameters()}
        all_marks = self.group_marks(model.module)
        groups: dict[tuple[Any, ...], dict[str, Any]] = {}
        for name, parameter in model.trainable.items():
            index = next(index for index, names in enumerate(matched) if name in names)
            exempt = parameter.ndim < 2 or name.endswith("bias") or parameter in norm_weights
            decays = self.decay_bias_and_norm or not exempt
            decay = rules[index].weight_decay
            if decay is None and self.weight_decay is not None:
                decay = self.weight_decay if decays else 0.0
            marks = all_marks.get(parameter, {})
            scale = rules[index].lr_scale * marks.get("lr_scale", 1.0)
            settings = marks | {"lr": rate * scale, "lr_scale": scale}
            if decay is not None:  # else a user's class keeps its own, for all parameters
                settings["weight_decay"] = decay
            # Membership doesn't depend on the decay's value, so a resumed run may change that.
            group = groups.setdefault((index, decays, *marks.values()), settings | {"params": []})
            group["params"].append(parameter)
        # Unscaled groups come first, since the first group's rate is the one that is logged.
        return sorted(groups.values(), key=lambda group: group["lr_scale"] != 1.0)


def _zero_momentum(local: Optimizer) -> None:
    """Start SGD's momentum at zero, which changes no result.

    Fused SGD fails if some parameters get their first gradient later than others.
    """
    if not isinstance(local, torch.optim.SGD):
        return
    for group in local.param_groups:
        if group["momentum"] and not group["dampening"]:
            for parameter in group["params"]:
                local.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
