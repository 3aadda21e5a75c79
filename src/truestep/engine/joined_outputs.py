"""The outputs of all passes of all ranks, for a loss that compares examples."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from truestep.engine.loader import LocalBatch
from truestep.engine.ranks import Ranks
from truestep.errors import UsageError
from truestep.tensors import at_least_float32, map_tensors, tensors_in

NEEDS_ROWS = (
    "With compares_examples, the outputs of several passes are joined. So they must be tensors "
    "with a row for each example, or without a dimension and the same in all passes. Return two "
    "views as a tuple and a temperature with squeeze(), and pad to a fixed length."
)


class JoinedOutputs:
    """Collective: the outputs that one pass over the whole global batch would give."""

    def __init__(self, local: LocalBatch, own_outputs: Sequence[Any], ranks: Ranks) -> None:
        own = [
            (rows.start, len(batch), [_to_send(tensor, ranks) for tensor in tensors_in(outputs)])
            for (rows, _), batch, outputs in zip(
                local.passes, local.micro_batches, own_outputs, strict=True
            )
            if not batch.filler
        ]
        passes = sorted(one for theirs in ranks.gather(own) for one in theirs)  # no two start alike
        sizes, by_pass = [size for _, size, _ in passes], [tensors for *_, tensors in passes]
        if len(set(map(len, by_pass))) > 1 or not by_pass[0]:
            raise UsageError(f"The passes gave no tensors, or different numbers. {NEEDS_ROWS}")
        columns = list(zip(*by_pass, strict=True))
        self._has_rows = [_has_rows(column, sizes) for column in columns]
        self._leaves = []
        for column, has_rows in zip(columns, self._has_rows, strict=True):
            leaf = (torch.cat(column) if has_rows else column[0]).detach().to(ranks.device)
            self._leaves.append(leaf.requires_grad_(any(part.requires_grad for part in column)))
        remaining = iter(self._leaves)
        # Clones, since a loss may write to its outputs, which autograd forbids for a leaf.
        self.outputs = map_tensors(own_outputs[0], lambda _: next(remaining).clone())

    def surrogate(self, outputs: Any, rows: slice) -> Tensor:
        """A number whose gradient, for this pass's outputs, is the one that the loss left."""
        total = []
        for tensor, leaf, has_rows in zip(
            tensors_in(outputs), self._leaves, self._has_rows, strict=True
        ):
            if leaf.grad is None:
                continue
            is_real = rows.stop > rows.start
            if has_rows and is_real:
                gradient = leaf.grad[rows]
            elif is_real and rows.start == 0:  # what all passes share gets its gradient once
                gradient = leaf.grad
            else:
                gradient = torch.zeros_like(tensor)
            total.append(at_least_float32(tensor * gradient.conj()).real.sum())
        return sum(total, self._leaves[0].new_zeros((), dtype=torch.float32).requires_grad_())


def _to_send(tensor: Tensor, ranks: Ranks) -> Tensor:
    if ranks.world_size == 1:
        return tensor
    return tensor.detach().to("cpu", copy=True).requires_grad_(tensor.requires_grad)


def _has_rows(column: Sequence[Tensor], sizes: list[int]) -> bool:
    """Else it is one value that all passes share, such as a temperature."""
    shapes = [tensor.shape for tensor in column]
    if all(shape == (size, *shapes[0][1:]) for shape, size in zip(shapes, sizes, strict=True)):
        return True
    may_be_shared = not any(shapes)
    if may_be_shared and torch.stack(list(column)).allclose(column[0], equal_nan=True):
        return False
    seen = dict.fromkeys(f"{list(s)} for {n} examples" for s, n in zip(shapes, sizes, strict=True))
    problem = "differs between the passes, with" if may_be_shared else "has"
    raise UsageError(f"An output {problem} the shape {', '.join(list(seen)[:3])}. {NEEDS_ROWS}")
