"""Optimizers that compute the loss themselves, as often as they need it."""

from collections.abc import Callable
from enum import Enum

import torch
from torch.optim import Optimizer

from truestep.engine.history import Outcome
from truestep.errors import UsageError


class ClosureUse(Enum):
    FROM_THE_START = "its first call is at the weights as they are, as in LBFGS"
    AFTER_A_GRADIENT = "it moves the weights along the gradient that it finds, as SAM does"


def step_with_closure(
    optimizer: Optimizer, use: ClosureUse, compute_gradient: Callable[[], Outcome]
) -> Outcome:
    """Returns the outcome of the step's first gradient."""
    outcomes = [compute_gradient()] if use is ClosureUse.AFTER_A_GRADIENT else []

    def closure() -> torch.Tensor:
        with torch.enable_grad():
            outcomes.append(compute_gradient())
        return torch.tensor(outcomes[-1].loss, dtype=torch.float64)

    optimizer.step(closure)  # type: ignore[arg-type]
    if not outcomes:
        raise UsageError(f"{type(optimizer).__name__} stepped without calling its closure.")
    return outcomes[0]
