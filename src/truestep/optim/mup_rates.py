"""muP's rate and decay for each weight. They apply only while the optimizer steps.

Schedulers, hooks, logs and checkpoints thus see the base model's groups, and a scheduler that sets
absolute rates can't undo the scaling.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from truestep.distributed.replica import Replica
from truestep.engine.optimizers import optimizers_in
from truestep.errors import UsageError, listed
from truestep.models.mup import Scaling, WeightScale
from truestep.optim.optimizers import FastAdam, MuonWithAdamW

# By the class that defines `step`. An update of Adam's kind has entries of the size of the rate.
LIKE_ADAM = (torch.optim.Adam, torch.optim.NAdam, torch.optim.Adamax, torch.optim.RMSprop)
LIKE_ADAM += (torch.optim.Adagrad, FastAdam, MuonWithAdamW)  # type: ignore[assignment]


class Factors(NamedTuple):
    lr: float = 1.0
    weight_decay: float = 1.0


def rate_factors(
    optimizer: Optimizer, model: Replica, scales: Mapping[str, WeightScale]
) -> dict[str, Factors]:
    """Return the factors of the trained weights that differ from the base model's, by name."""
    names = {weight: name for name, weight in model.trainable.items() if name in scales}
    return {
        names[weight]: _factors(model.local_optimizer(one), group, weight, scales[names[weight]])
        for one in optimizers_in(optimizer)
        for group in one.param_groups
        for weight in group["params"]
        if weight in names
    }


def scale_rates(
    optimizer: Optimizer, model: Replica, scales: Mapping[str, WeightScale], undo: ExitStack
) -> None:
    """Make the optimizer step each weight at its own rate, until `undo` closes."""
    for one in optimizers_in(optimizer):
        if by_name := rate_factors(one, model, scales):
            local = model.local_optimizer(one)
            groups = _ScaledGroups(local, {model.trainable[n]: f for n, f in by_name.items()})
            undo.enter_context(local.register_step_pre_hook(groups.split))
            undo.enter_context(local.register_step_post_hook(groups.join))
            undo.callback(groups.join)


def _factors(
    optimizer: Optimizer, group: dict[str, Any], weight: Tensor, scale: WeightScale
) -> Factors:
    """Return the factors that keep a layer's change of output, and its decay per update."""
    kind = next(base for base in type(optimizer).__mro__ if _defines_step(base))
    ratio = scale.fan_out / scale.fan_in
    if kind is torch.optim.SGD:
        return Factors(ratio, 1 / ratio)
    if kind is torch.optim.Muon or group.get("muon"):
        lr = math.sqrt(ratio) * _muon_adjustment(scale.base_shape, group)
        lr /= _muon_adjustment(list(weight.shape), group)
        return Factors(lr, 1 / lr)
    is_8bit = kind.__module__.startswith("bitsandbytes.") and "AdamW" in type(optimizer).__name__
    if not (kind in LIKE_ADAM or is_8bit):
        raise UsageError(
            f"muP has no rule for the optimizer {type(optimizer).__name__}. It has those of SGD, "
            "Muon, Adam, AdamW, NAdam, Adamax, RMSprop and Adagrad."
        )
    # Decay that is added to the gradient must keep its size against that.
    is_decoupled = is_8bit or kind is MuonWithAdamW or group.get("decoupled_weight_decay")
    return Factors(1 / scale.fan_in, scale.fan_in if is_decoupled else 1 / ratio)


def _defines_step(kind: type) -> bool:
    """Tell whether a class has a `step` of its own. PyTorch wraps an inherited one in each."""
    step = vars(kind).get("step")
    return getattr(step, "__qualname__", None) == f"{kind.__qualname__}.step"


def _muon_adjustment(shape: list[int], group: dict[str, Any]) -> float:
    """Return by what `torch.optim.Muon` itself multiplies the rate of such a matrix."""
    if group.get("adjust_lr_fn") == "match_rms_adamw":
        return math.sqrt(max(shape))
    return math.sqrt(max(1, shape[0] / shape[1]))


class _ScaledGroups:
    """Replaces an optimizer's groups, for one step, by a group for each rate."""

    def __init__(self, optimizer: Optimizer, factors: Mapping[Tensor, Factors]) -> None:
        self._optimizer, self._factors = optimizer, factors
        self._own: list[dict[str, Any]] | None = None

    def split(self, *_: Any) -> None:
        self._own, parts = self._optimizer.param_groups, []
        for group in self._own:
            by_factors = defaultdict(list)
            for weight in group["params"]:
                by_factors[self._factors.get(weight, Factors())].append(weight)
            for (lr, decay), weights in by_factors.items():
                scaled = {"lr": group["lr"] * lr, "weight_decay": group["weight_decay"] * decay}
                parts.append(group | scaled | {"params": weights})
        self._optimizer.param_groups = parts

    def join(self, *_: Any) -> None:
        if self._own is not None:
            self._optimizer.param_groups, self._own = self._own, None


def scaling_table(scaling: Scaling, optimizer: Optimizer, model: Replica) -> list[list[str]]:
    """Return a header and the rows that say how each layer is scaled. Like blocks share a row."""
    factors = rate_factors(optimizer, model, scaling.weights)
    rows: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name, scale in scaling.weights.items():
        is_vector = len(scale.base_shape) < 2 and scale.role == "input"
        numbers = [f"× {one:.4g}" for one in (scale.initial, *factors.get(name, ()))]
        rows[(_pattern(name), "vector" if is_vector else scale.role, *numbers)].append(name)
    for name, factor in scaling.multipliers.items():
        rows[_pattern(name), f"tied readout, × {factor:.4g}"].append(name)
    for name, value in scaling.attributes.items():
        rows[_pattern(name), f"set to {value:.4g}"].append(name)
    shared = Counter(pattern for pattern, *_ in rows)
    body = [
        [pattern if len(names) > 1 and shared[pattern] == 1 else listed(names, 2), *cells]
        for (pattern, *cells), names in rows.items()
    ]
    return [["muP", "as", "initial values", "rate", "decay"], *body] if body else []


def _pattern(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", name, count=1)
