"""What is kept of a rehearsed run, and how far two such records are apart."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from truestep.distributed.replica import Replica
from truestep.utils.tensors import at_least_float32

SAMPLE_SIZE = 4096  # values of a tensor that are kept, beside the norm of all
FLOOR = 1e-3  # a value counts as at least this share of its kind's, since zero is all rounding
WIDEST_ROUNDING = 0.05  # no larger difference is ever taken for rounding


class Difference(NamedTuple):
    size: float = 0.0  # relative to the values
    place: str = ""


@dataclass
class Record:
    """Groups of named values in the order in which they arose, such as one update's gradients."""

    groups: list[tuple[dict[str, Tensor], bool]] = field(default_factory=list)  # and if weights

    def add_numbers(self, numbers: Mapping[str, float]) -> None:
        for name, value in numbers.items():
            self.groups.append(({name: torch.tensor([value], dtype=torch.float64)}, False))

    def add_gradients(self, model: Replica) -> None:
        named = model.trainable.items()
        gradients = {f"the gradient of {name}": w.grad for name, w in named if w.grad is not None}
        self.groups.append(({name: _sample(value) for name, value in gradients.items()}, False))

    def add_weights(self, model: Replica) -> None:
        self.groups.append(({name: _sample(w) for name, w in model.trainable.items()}, True))

    def add_failure(self) -> None:
        """Note an update that wasn't finite, in place of its loss and its gradients."""
        self.groups += [({"whether the loss is finite": torch.ones(1)}, False), ({}, False)]

    def difference(self, other: "Record", *, with_weights: bool = True) -> Difference:
        """Return the largest difference. It is exactly 0 between bit-identical runs."""
        if len(self.groups) != len(other.groups):
            return Difference(math.inf, "what is logged")
        found = [Difference()]
        for (ours, are_weights), (theirs, _) in zip(self.groups, other.groups, strict=True):
            if with_weights or not are_weights:
                found += _differences(ours, theirs)
        return max(found, key=lambda difference: difference.size)

    def differing(self, other: "Record", tolerance: float) -> list[str]:
        """Name all that is further apart than the tolerance."""
        pairs = zip(self.groups, other.groups, strict=False)
        found = (one for (a, _), (b, _) in pairs for one in _differences(a, b))
        return list(dict.fromkeys(one.place for one in found if one.size > tolerance))


def _differences(ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> Iterable[Difference]:
    if ours.keys() == theirs.keys() and all(one.equal(theirs[n]) for n, one in ours.items()):
        return
    norms = [float(value.nan_to_num().norm()) for value in ours.values()]
    floor = FLOOR * (math.hypot(*norms) if len(norms) > 1 else 1) or FLOOR
    for name in ours | theirs:  # a weight without a gradient has one of zero
        a, b = ours.get(name, torch.zeros(1)), theirs.get(name, torch.zeros(1))
        apart = (a - b).where((a != b) & ~(a.isnan() & b.isnan()), 0).nan_to_num(math.inf).norm()
        yield Difference(float(apart) / (float(a.nan_to_num(0, 0, 0).norm()) + floor), name)


def _sample(tensor: Tensor) -> Tensor:
    """Return some of a tensor's values and the norm of all, which weigh about the same."""
    values = tensor.detach().resolve_conj()
    values = (torch.view_as_real(values) if values.is_complex() else values).flatten()
    stride = (len(values) // SAMPLE_SIZE) | 1  # odd, so that it doesn't stay in one column
    some = at_least_float32(values[::stride]) * stride**0.5
    return torch.cat([some, at_least_float32(values).norm().view(1)]).cpu()


def rounding_of(model: nn.Module) -> float:
    """Return how far apart two orders of summation may leave this model's gradients."""
    floats = [weight.dtype for weight in model.parameters() if weight.is_floating_point()]
    return max([5e-5, *(8 * torch.finfo(dtype).eps for dtype in floats)])


def widened(tolerance: float, spread: Difference) -> float:
    """Widen a tolerance by a difference that is known to be rounding."""
    return max(tolerance, min(10 * spread.size, WIDEST_ROUNDING))
