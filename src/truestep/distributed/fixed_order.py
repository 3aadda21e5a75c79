"""Adding up the virtual ranks' gradients in one order, whatever the number of real ranks.

Float addition isn't associative, and an all-reduce adds in an order that follows the ranks. Here
the parts are the leaves of one binary tree. A rank adds its own blocks of neighbouring parts, which
are whole subtrees. An all-to-all then gives each rank one chunk of every rank's block, so that it
finishes the tree for that chunk, and an all-gather shares the chunks out.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor, nn

from truestep.distributed.layout import block_size
from truestep.distributed.ranks import Ranks, broadcast_tensors
from truestep.distributed.replica import Losses, Measured, Replica, ZeroOptimizer
from truestep.task import Batch, Task

BUCKET_BYTES = 2**25  # that travel together; this bounds the buffers
Gradients = list[Tensor | None]  # one for each weight. None is a weight that wasn't used.


def _add_in_place(ours: Gradients, theirs: Gradients) -> Gradients:
    pairs = [(a, b) for a, b in zip(ours, theirs, strict=True) if a is not None and b is not None]
    if pairs:
        torch._foreach_add_(*map(list, zip(*pairs, strict=True)))
    return [b if a is None else a for a, b in zip(ours, theirs, strict=True)]


class PairwiseSum:
    """Adds values as the leaves of a binary tree, holding one subtotal for each of its levels.

    Adding the sums of aligned blocks of 2^k leaves gives the same bits as adding the leaves.
    """

    def __init__(self) -> None:
        self.count = 0
        self._subtotals: list[Gradients] = []

    def add(self, leaf: Gradients) -> None:
        """Add the next leaf, whose tensors may be overwritten."""
        self._subtotals.append(leaf)
        self.count = count = self.count + 1
        while count % 2 == 0:
            self._join_last_two()
            count //= 2

    def _join_last_two(self) -> None:
        later = self._subtotals.pop()
        self._subtotals[-1] = _add_in_place(self._subtotals[-1], later)

    def take(self) -> Gradients:
        """Return the sum, and start anew."""
        while len(self._subtotals) > 1:
            self._join_last_two()
        self.count = 0
        return self._subtotals.pop()


class Bucket:
    """Some weights of one type, whose gradients travel as one flat tensor."""

    def __init__(self, indices: list[int], weights: Sequence[Tensor], ranks: Ranks) -> None:
        self._indices, self._ranks = indices, ranks
        self._weights = [weights[index] for index in indices]
        self._ends = list(accumulate(weight.numel() for weight in self._weights))
        self._chunk = math.ceil(self._ends[-1] / ranks.world_size)
        self.sum = PairwiseSum()  # of this rank's chunk

    def _new_flat(self) -> Tensor:
        return self._weights[0].new_empty(self._ranks.world_size, self._chunk)

    def _views(self, flat: Tensor) -> list[Tensor]:
        *parts, _padding = flat.view(-1).tensor_split(self._ends)
        return [part.view(weight.shape) for part, weight in zip(parts, self._weights, strict=True)]

    def exchange(self, block: Gradients) -> None:
        """Send each rank its chunk of this rank's block, and add the chunks that arrive."""
        sent, received = self._new_flat(), self._new_flat()
        sent.view(-1)[self._ends[-1] :] = 0
        for view, index in zip(self._views(sent), self._indices, strict=True):
            gradient, block[index] = block[index], None
            view.zero_() if gradient is None else view.copy_(gradient)
        dist.all_to_all_single(received.view(torch.uint8), sent.view(torch.uint8))
        for chunk in received:
            self.sum.add([chunk])

    def gather_into(self, total: Gradients) -> None:
        """Put the whole sums in `total`, laid out in memory as their weights are."""
        (chunk,), flat = self.sum.take(), self._new_flat()
        assert chunk is not None
        dist.all_gather(list(flat.view(torch.uint8)), chunk.view(torch.uint8))
        for view, weight, index in zip(
            self._views(flat), self._weights, self._indices, strict=True
        ):
            total[index] = torch.empty_like(weight).copy_(view)


def _buckets_of(weights: Sequence[Tensor], ranks: Ranks) -> list[Bucket]:
    buckets: list[list[int]] = []
    filling: dict[torch.dtype, tuple[list[int], int]] = {}
    for index, weight in enumerate(weights):
        indices, size = filling.get(weight.dtype, ([], BUCKET_BYTES))
        if size + weight.nbytes > BUCKET_BYTES or not indices:
            buckets.append(indices := [])
            size = 0
        indices.append(index)
        filling[weight.dtype] = indices, size + weight.nbytes
    return [Bucket(indices, weights, ranks) for indices in buckets]


class FixedOrder(Replica):
    """The model under virtual ranks. It takes the place of DDP, and runs on one process too."""

    def __init__(
        self, model: nn.Module, ranks: Ranks, kept_in_eval: Sequence[str], parts: int
    ) -> None:
        super().__init__(model, ranks, kept_in_eval)
        ranks.broadcast(tensor.data for tensor in (*model.parameters(), *model.buffers()))
        self.shares_of_loss = 1
        self._count, self._block = parts, block_size(parts, ranks.world_size)
        self.begin_batch([])

    def begin_batch(self, parts: Sequence[int | None]) -> None:
        super().begin_batch(parts)
        self._parts, self._waiting = parts, list(parts)
        self._has_whole_loss = False
        self._leaves, self._own = 0, PairwiseSum()
        self._used = [False] * len(self._parameters)
        self._shared: Gradients = [None] * len(self._parameters)
        is_alone = self.ranks.world_size == 1
        self._buckets = [] if is_alone else _buckets_of(self._parameters, self.ranks)

    def _by_part(self, values: Sequence[Tensor | float | None]) -> Tensor:
        """Add each micro-batch's value to its part's place in a vector.

        The other ranks have zeros in that place, so an all-reduce of it rounds nothing.
        """
        places = torch.zeros(self._count, dtype=self._dtype, device=self.ranks.device)
        parts = [0 if self.ranks.is_main else None] if self._has_whole_loss else self._parts
        for part, value in zip(parts, values, strict=True):
            if part is not None and value is not None:
                places[part].add_(value)
        return places

    def inverse_weight(self, task: Task, batches: list[Batch], whole: Batch | None) -> Tensor:
        self._has_whole_loss = whole is not None
        if not task.divides_by_weight:
            return torch.ones((), dtype=self._dtype, device=self.ranks.device)
        weights = [
            None if one.is_dummy else task.weight(one) for one in ([whole] if whole else batches)
        ]
        sums = [one.sum(dtype=self._dtype) if torch.is_tensor(one) else one for one in weights]
        total = self.ranks.sum(self._by_part(sums)).sum()
        return 1 / total.where(total != 0, 1.0)

    def set_aside_shared_gradients(self) -> None:
        self._shared = self._take_gradients()

    def _take_gradients(self) -> Gradients:
        gradients = [weight.grad for weight in self._parameters]
        self.zero_grad()
        return [one if one is None else one.to_dense() for one in gradients]

    @contextmanager
    def sync_gradients(self, now: bool) -> Iterator[None]:
        yield
        part = self._waiting.pop(0)
        if part is None:  # a dummy batch may have used weights that no example has
            self.zero_grad()
        elif self._waiting[:1] != [part]:
            self._add_part(self._take_gradients())
        if now:
            self._finish()

    def _add_part(self, gradients: Gradients) -> None:
        self._used = [
            used or one is not None for used, one in zip(self._used, gradients, strict=True)
        ]
        self._own.add(gradients)
        self._leaves += 1
        if self._buckets and self._own.count == self._block:
            block = self._own.take()
            for bucket in self._buckets:
                bucket.exchange(block)

    def _finish(self) -> None:
        """Give each weight the sum over all parts. A short batch has left the last ones empty."""
        while self._leaves < self._count // self.ranks.world_size:
            self._add_part([None] * len(self._parameters))
        total: Gradients = [None] * len(self._parameters) if self._buckets else self._own.take()
        for bucket in self._buckets:
            bucket.gather_into(total)
        used = self.ranks.any(*self._used)
        total = [one if is_used else None for one, is_used in zip(total, used, strict=True)]
        for weight, gradient in zip(
            self._parameters, _add_in_place(total, self._shared), strict=True
        ):
            weight.grad = gradient
        if gradients := self.gradients():
            torch._foreach_add_(gradients, 0.0)  # or -0.0 would tell where zeros stood in for None

    def measure(self, losses: Losses) -> Measured:
        names = list(dict.fromkeys(name for terms in losses.terms for name in terms))
        columns = [self._by_part([terms.get(name) for terms in losses.terms]) for name in names]
        loss = losses.factor * self.ranks.sum(self._by_part(losses.values)).sum()
        norms = self._gradient_norms()
        numbers = torch.cat([torch.stack([loss, *norms]), *(losses.factor * c for c in columns)])
        loss, *others = numbers.tolist()
        by_part = others[len(norms) :]
        own = {name: by_part[i * self._count :][: self._count] for i, name in enumerate(names)}
        terms: dict[str, list[float]] = {}
        for theirs in self.ranks.gather(own) if names else ():
            for name, values in theirs.items():
                terms.setdefault(name, []).extend(values)
        sums = {name: sum(sorted(values)) for name, values in terms.items()}
        return loss, math.hypot(*others[: len(norms)]), sums

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        super().load_state_dict(broadcast_tensors(state, self.ranks))


class FixedOrderZero(ZeroOptimizer, FixedOrder):
    pass
