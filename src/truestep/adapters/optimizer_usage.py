"""Inferring whether a user's optimizer needs a closure. Its signature seldom tells."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from truestep.engine.optimizers import ClosureUse
from truestep.optim.optimizer_config import OptimizerConfig
from truestep.utils import randomness

Make = Callable[[list[dict[str, Any]]], Any]


def find_closure_use(config: OptimizerConfig, device: torch.device) -> ClosureUse | None:
    """Step a toy matrix. Return None if a gradient that was computed beforehand does as well."""
    kind: Any = config.users_class()
    if kind is None:
        return None

    def make(groups: list[dict[str, Any]]) -> Any:  # at a rate that moves the toy
        return kind(groups, lr=0.1, **config.constructor_arguments())

    with randomness.forked(device), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        without, moved = (_try_step(make, device, with_closure) for with_closure in (False, True))
    if moved is None:  # the toy doesn't suit it
        if without is None and hasattr(kind, "first_step"):
            return ClosureUse.UNSUPPORTED
        closure = inspect.signature(kind.step).parameters.get("closure")
        is_required = closure is not None and closure.default is closure.empty
        return ClosureUse.FROM_THE_START if is_required else None
    if without is not None and moved in ([], [False]):
        return None
    return ClosureUse.AFTER_A_GRADIENT if moved[:1] == [True] else ClosureUse.FROM_THE_START


def _try_step(make: Make, device: torch.device, with_closure: bool) -> list[bool] | None:
    """Return, for each call of the closure, whether the weights had moved. None on failure."""
    start = torch.linspace(0.1, 1.0, 16, device=device).view(4, 4)
    weight, moved = nn.Parameter(start.clone()), []

    def closure() -> Tensor:
        moved.append(not weight.equal(start))
        weight.grad = 2 * weight.detach()
        return weight.detach().square().sum()

    try:
        optimizer = make([{"params": [weight], "weight_decay": 0.0}])
        getattr(optimizer, "train", lambda: None)()
        weight.grad = 2 * start
        if with_closure:
            optimizer.step(closure)
        else:
            optimizer.step()
    except Exception:
        return None
    return moved
