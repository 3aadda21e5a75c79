"""A loss that may be made of named terms."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from truestep.distributed.replica import Losses
from truestep.errors import UsageError

Terms = dict[str, Tensor]


def summed(loss: Any) -> tuple[Tensor, Terms]:
    """Reduce what a task's loss returned to one number, and one for each of its terms."""
    if isinstance(loss, Tensor):
        return loss.sum() if loss.ndim else loss, {}
    terms = {name: values.sum() for name, values in named_terms(loss).items()}
    first, *others = terms.values()
    return sum(others, first), terms


def named_terms(loss: Any) -> Terms:
    """Check a loss that is a dict, and return its terms. A single tensor has none."""
    if isinstance(loss, Tensor):
        return {}
    if not isinstance(loss, Mapping):
        raise UsageError(
            f"The task's loss returned a {type(loss).__name__}, not a tensor or a dict of them."
        )
    device = next((value.device for value in loss.values() if isinstance(value, Tensor)), None)
    if device is None:
        raise UsageError("The task's loss returned a dict without a tensor in it.")
    for name, value in loss.items():
        if not isinstance(name, str) or name == "loss":
            raise UsageError(
                f"The task's loss has a term named {name!r}. Give it another name: "
                "the loss is the sum of all terms, and each is logged as train/NAME."
            )
        if not isinstance(value, Tensor | int | float):
            raise UsageError(f"The loss term {name} is a {type(value).__name__}, not a tensor.")
    return {name: torch.as_tensor(value, device=device) for name, value in loss.items()}


def add_loss(losses: Losses, returned: Any, is_dummy: bool = False) -> Tensor:
    """Note what a task's loss returned, and return the number to call backward on."""
    loss, terms = summed(returned)
    if is_dummy:
        loss, terms = 0 * loss, {name: 0 * value for name, value in terms.items()}
    losses.values.append(loss.detach())
    losses.terms.append({name: value.detach() for name, value in terms.items()})
    return loss
