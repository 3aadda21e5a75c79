"""How a user's optimizer is stepped, and where it keeps its state, as a toy matrix shows."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from truestep.adapters.probe import guessing
from truestep.engine.optimizers import ClosureUse
from truestep.optim.optimizer_config import OptimizerConfig
from truestep.state.attributes import Attributes
from truestep.utils import randomness

TOY_STEPS = 12  # past the period of a wrapper such as Lookahead


@contextmanager
def toy_optimizer(
    kind: Any, config: OptimizerConfig, weights: list[nn.Parameter], lr: float
) -> Iterator[Optimizer]:
    """Build an optimizer with the config's arguments, on weights that belong to no model."""
    with randomness.forked(weights[0].device), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        groups = [{"params": weights, "weight_decay": 0.0}]
        optimizer = kind(groups, lr=lr, **config.constructor_arguments())
        getattr(optimizer, "train", lambda: None)()
        yield optimizer


def _toy_matrix(device: torch.device) -> nn.Parameter:
    weight = nn.Parameter(torch.linspace(0.1, 1.0, 16, device=device).view(4, 4))
    weight.grad = 2 * weight.detach()
    return weight


def find_closure_use(config: OptimizerConfig, device: torch.device) -> ClosureUse | None:
    """Return None if the optimizer needs no closure."""
    kind: Any = config.users_class()
    if kind is None:
        return None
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
    weight, start, moved = _toy_matrix(device), _toy_matrix(device), []

    def closure() -> Tensor:
        moved.append(not weight.equal(start))
        weight.grad = 2 * weight.detach()
        return weight.detach().square().sum()

    with guessing(), toy_optimizer(config.users_class(), config, [weight], lr=0.1) as optimizer:
        if with_closure:
            optimizer.step(closure)  # type: ignore[arg-type]
        else:
            optimizer.step()
        return moved
    return None


def find_unshardable_state(config: OptimizerConfig, device: torch.device, mode: str) -> list[str]:
    """Name the optimizer's attributes that hold state of the weights, which shards would split."""
    if config.users_class() is None or mode not in ("zero", "fsdp"):
        return []
    weight = _toy_matrix(device)
    with guessing(), toy_optimizer(config.users_class(), config, [weight], lr=0.1) as optimizer:
        inner = [one for one in vars(optimizer).values() if isinstance(one, Optimizer)]
        gathered = [optimizer, *inner] if mode == "fsdp" else [optimizer]
        saved: list[Any] = [one.state for one in gathered]
        saved += [part for one in gathered for part in (one.param_groups, *one.param_groups)]
        attributes = Attributes({"optimizer": optimizer}, device, [weight, *saved])
        for _ in range(TOY_STEPS):
            optimizer.step()
        changes = attributes.changes().items()
        return [name for name, entry in changes if entry.size >= weight.numel()]
    return []
