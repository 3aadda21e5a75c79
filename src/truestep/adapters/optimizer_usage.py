"""How a user's optimizer is stepped, and where it keeps its state, as a toy matrix shows."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from truestep.adapters.probe import Probe, guessing
from truestep.distributed.ranks import Ranks
from truestep.distributed.replica import Replica
from truestep.engine.optimizers import ClosureUse, OptimizerSet, optimizers_in
from truestep.optim.optimizer_config import OptimizerConfig
from truestep.state.attributes import Attributes
from truestep.utils import randomness

TOY_STEPS = 12  # past the period of a wrapper such as Lookahead
TOY_RATE = 0.1


@contextmanager
def toy_optimizer(
    probe: Probe, config: OptimizerConfig, weights: list[nn.Parameter]
) -> Iterator[Optimizer]:
    """Yield the run's optimizer, but on weights that belong to no model."""
    with randomness.forked(probe.device), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if config.is_recipe():
            with probe.sandbox(training=True), config.kept():
                optimizer = config.build(Replica(probe.model, Ranks(probe.device)))
                for one in optimizers_in(optimizer):
                    _swap_weights(one, weights)
                yield _training(optimizer)
        else:
            model = Replica(nn.ParameterList(weights), Ranks(probe.device))
            kind: Any = config.optimizer_class(model)
            groups = [{"params": weights, "weight_decay": 0.0}]
            yield _training(kind(groups, lr=config.rate(), **config.constructor_arguments()))


def _swap_weights(optimizer: Optimizer, weights: list[nn.Parameter]) -> None:
    """Put the weights in the largest group, and empty the others."""
    largest = max(optimizer.param_groups, key=lambda group: sum(map(Tensor.numel, group["params"])))
    for group in optimizer.param_groups:
        group["params"][:] = weights if group is largest else []


def _training(optimizer: Optimizer) -> Optimizer:
    getattr(optimizer, "train", lambda: None)()
    return optimizer


def _toy_matrix(device: torch.device) -> nn.Parameter:
    weight = nn.Parameter(torch.linspace(0.1, 1.0, 16, device=device).view(4, 4))
    weight.grad = 2 * weight.detach()
    return weight


def find_closure_use(probe: Probe, config: OptimizerConfig) -> ClosureUse | None:
    """Return None if a user's optimizer needs no closure, or can't be built."""
    config, kinds = config.for_trials(TOY_RATE), []
    with guessing(), toy_optimizer(probe, config, [_toy_matrix(probe.device)]) as optimizer:
        kinds = list(map(type, optimizers_in(optimizer)))
    if not (kinds or config.is_recipe()):
        kinds = [config.optimizer_class(Replica(nn.Module()))]
    elif not kinds or isinstance(optimizer, OptimizerSet):
        return next(filter(None, map(_by_signature, kinds)), None)
    if kinds[0].__module__.startswith("torch.optim") or issubclass(kinds[0], LBFGS):
        return _by_signature(kinds[0])
    works_without = _try_step(probe, config, with_closure=False) is not None
    moved = _try_step(probe, config, with_closure=True)
    if moved is None:  # the toy doesn't suit it
        is_sam = not works_without and hasattr(kinds[0], "first_step")
        return ClosureUse.UNSUPPORTED if is_sam else _by_signature(kinds[0])
    if works_without and moved in ([], [False]):
        return None
    if moved[:1] == [True]:
        return ClosureUse.AFTER_A_GRADIENT
    return ClosureUse.SEARCHING if len(moved) > 2 else ClosureUse.FROM_THE_START


def _by_signature(kind: Any) -> ClosureUse | None:
    if issubclass(kind, LBFGS):
        return ClosureUse.SEARCHING
    closure = inspect.signature(kind.step).parameters.get("closure")
    is_required = closure is not None and closure.default is closure.empty
    return ClosureUse.FROM_THE_START if is_required else None


def _try_step(probe: Probe, config: OptimizerConfig, with_closure: bool) -> list[bool] | None:
    """Return, for each call of the closure, whether the weights had moved. None on failure."""
    weight, start, moved = _toy_matrix(probe.device), _toy_matrix(probe.device), []

    def closure() -> Tensor:
        moved.append(not weight.equal(start))
        weight.grad = 2 * weight.detach()
        return weight.detach().square().sum()

    with guessing(), toy_optimizer(probe, config, [weight]) as optimizer:
        if with_closure:
            optimizer.step(closure)  # type: ignore[arg-type]
        else:
            optimizer.step()
        return moved
    return None


def couples_weights(probe: Probe, config: OptimizerConfig) -> bool:
    """Return whether a weight's update depends on another's gradient, as under a global norm."""
    results = []
    for growth in (1.0, 100.0):
        weight, other = _toy_matrix(probe.device), _toy_matrix(probe.device)
        with guessing(), toy_optimizer(probe, config.for_trials(TOY_RATE), [weight, other]) as toy:
            for step in range(3):
                weight.grad, other.grad = weight.detach().cos(), other.detach().cos() * growth**step
                toy.step()
            results.append(weight.detach().nan_to_num())
    return len(results) == 2 and not results[0].equal(results[1])


def find_unshardable_state(probe: Probe, config: OptimizerConfig) -> list[str]:
    """Name the optimizer's attributes that hold state of the weights, which shards would split."""
    if (mode := probe.setup.mode) not in ("zero", "fsdp"):
        return []
    weight = _toy_matrix(probe.device)
    with guessing(), toy_optimizer(probe, config.for_trials(TOY_RATE), [weight]) as optimizer:
        outer = optimizers_in(optimizer)
        inner = [one for o in outer for one in vars(o).values() if isinstance(one, Optimizer)]
        gathered = [*outer, *inner] if mode == "fsdp" else outer
        saved: list[Any] = [one.state for one in gathered]
        saved += [part for one in gathered for part in (one.param_groups, *one.param_groups)]
        roots = {"optimizer" + "'" * number: one for number, one in enumerate(outer)}
        attributes = Attributes(roots, probe.device, [weight, probe.model, *saved])
        for _ in range(TOY_STEPS):
            optimizer.step()
        changes = attributes.changes().items()
        return [name for name, entry in changes if entry.size >= weight.numel()]
    return []
