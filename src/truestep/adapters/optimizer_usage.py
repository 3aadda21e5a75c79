"""Inferring whether a user's optimizer needs a closure. Its signature seldom tells."""

import inspect
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from truestep.engine.optimizers import ClosureUse
from truestep.optim.optimizer_config import OptimizerConfig
from truestep.utils import randomness


def find_closure_use(config: OptimizerConfig, device: torch.device) -> ClosureUse | None:
    """Try the optimizer on a toy matrix. Return None if it needs no closure."""
    kind: Any = config.users_class()
    if kind is None:
        return None
    with randomness.forked(device), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        works_without = _try_step(config, device, with_closure=False) is not None
        moved = _try_step(config, device, with_closure=True)
    if moved is None:  # the toy doesn't suit it
        if not works_without and hasattr(kind, "first_step"):
            return ClosureUse.UNSUPPORTED
        closure = inspect.signature(kind.step).parameters.get("closure")
        is_required = closure is not None and closure.default is closure.empty
        return ClosureUse.FROM_THE_START if is_required else None
    if works_without and moved in ([], [False]):
        return None
    return ClosureUse.AFTER_A_GRADIENT if moved[:1] == [True] else ClosureUse.FROM_THE_START


def _try_step(
    config: OptimizerConfig, device: torch.device, with_closure: bool
) -> list[bool] | None:
    """Return, for each call of the closure, whether the weights had moved. None on failure."""
    start = torch.linspace(0.1, 1.0, 16, device=device).view(4, 4)
    weight, moved = nn.Parameter(start.clone()), []

    def closure() -> Tensor:
        moved.append(not weight.equal(start))
        weight.grad = 2 * weight.detach()
        return weight.detach().square().sum()

    try:
        kind: Any = config.users_class()
        groups = [{"params": [weight], "weight_decay": 0.0}]
        optimizer = kind(groups, lr=0.1, **config.constructor_arguments())  # a rate that moves it
        getattr(optimizer, "train", lambda: None)()
        weight.grad = 2 * start
        if with_closure:
            optimizer.step(closure)
        else:
            optimizer.step()
    except Exception:
        return None
    return moved
