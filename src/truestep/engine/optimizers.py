"""What the loop needs of optimizers: several as one, and a step with a closure."""

from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from truestep.engine.history import Outcome
from truestep.errors import UsageError, listed


class OptimizerSet(Optimizer):
    """Several optimizers: one for each phase, or some that step on the same gradient."""

    def __init__(self, members: Mapping[str, Optimizer], *, by_phase: bool) -> None:
        self.members, self.by_phase = members, by_phase
        self.param_groups = [group for one in optimizers_in(self) for group in one.param_groups]

    def __iter__(self) -> Iterator[Optimizer]:
        return iter(optimizers_in(self))

    def __getitem__(self, index: int) -> Optimizer:
        return optimizers_in(self)[index]

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"There are several optimizers. Name one, as in optimizer[0].{name}.")

    def __repr__(self) -> str:
        return f"OptimizerSet({self.members})"

    def step(self, closure: Any = None) -> Any:
        for optimizer in self.members.values():
            optimizer.step()


def optimizers_in(optimizer: Optimizer) -> list[Optimizer]:
    """Return the user's own optimizers in a set, each once, or else this one."""
    if not isinstance(optimizer, OptimizerSet):
        return [optimizer]
    return list(dict.fromkeys(o for one in optimizer.members.values() for o in optimizers_in(one)))


def optimizer_of_phase(optimizer: Optimizer, phase: str | None) -> Optimizer:
    if not (isinstance(optimizer, OptimizerSet) and optimizer.by_phase):
        return optimizer
    if phase is None or phase not in optimizer.members:
        problem = f"none for the phase {phase}. Give them the names of the task's phases"
        if phase is None:
            problem = "the task has no phases. To step all on one gradient, give them as a list"
        raise UsageError(
            f"There are optimizers for {listed(list(optimizer.members))}, but {problem}."
        )
    return optimizer.members[phase]


def parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class ClosureUse(Enum):
    """How an optimizer that computes the loss itself expects to be stepped."""

    FROM_THE_START = "its first call is at the weights as they are"
    SEARCHING = "it goes on to compare losses and gradients at other points, as LBFGS does"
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
