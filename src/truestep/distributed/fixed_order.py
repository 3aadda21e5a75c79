"""Adding up the virtual ranks' gradients in one order, whatever the number of real ranks.

Float addition isn't associative, and an all-reduce adds in an order that follows the ranks. Here
the parts are the leaves of one binary tree. A rank adds its own blocks of neighbouring parts, which
are whole subtrees. An all-to-all then gives each rank one chunk of every rank's block, so that it
finishes the tree for that chunk, and an all-gather shares the chunks out. Small gradients take one
collective instead of two: every rank gathers the whole blocks, and finishes the same tree.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, chain

import torch
import torch.distributed as dist
from torch import Tensor, nn

from truestep.distributed.layout import block_size
from truestep.distributed.ranks import Ranks
from truestep.distributed.replica import Losses, Measured, Replica, ZeroOptimizer, scalar
from truestep.task import Batch, Task

BUCKET_BYTES = 2**25  # that travel together; this bounds the buffer that receives them
SMALL_BYTES = 2**19  # over all ranks; up to here a collective's latency costs more than its bytes
ALIGNMENT = 64  # values
ZERO = 0.0  # is added to each sum, or a -0.0 would tell where zeros stood in for None
Gradients = list[Tensor | None]  # one for each weight. None is a weight that wasn't used.


def _add_in_place(ours: Gradients, theirs: Gradients) -> Gradients:
    pairs = [(a, b) for a, b in zip(ours, theirs, strict=True) if a is not None and b is not None]
    if pairs:
        torch._foreach_add_(*map(list, zip(*pairs, strict=True)))
    return [b if a is None else a for a, b in zip(ours, theirs, strict=True)]


class PairwiseSum:
    """Adds values as the leaves of a binary tree, holding one subtotal for each of its levels.

    Adding the sums of aligned blocks of 2^k leaves is bit-identical to adding the leaves.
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

    def __init__(self, weights: dict[int, Tensor], ranks: Ranks) -> None:
        """Take the weights by their places in a list of gradients."""
        # Kernels may add in another order where a tensor starts at an odd address.
        sizes = [math.ceil(one.numel() / ALIGNMENT) * ALIGNMENT for one in weights.values()]
        chunk = math.ceil(sum(sizes) / ranks.world_size)
        self.rows = next(iter(weights.values())).new_zeros(ranks.world_size, chunk)
        self.views = {
            index: self.rows.as_strided(weight.shape, _strides_of_gradient(weight), start)
            for (index, weight), start in zip(
                weights.items(), accumulate([0, *sizes]), strict=False
            )
        }
        self._is_small = self.rows.nbytes * ranks.world_size <= SMALL_BYTES
        self.received_bytes = self.rows.nbytes * (ranks.world_size if self._is_small else 1)
        self._sum = PairwiseSum()  # of what this rank receives

    def reduce(self, block: Gradients, scratch: Tensor, *, is_last: bool) -> None:
        """Send each rank its chunk of a block, or all of a small one, and add those that arrive.

        After the last block, the views hold the whole sums.
        """
        for index, view in self.views.items():
            gradient, block[index] = block[index], None
            view.zero_() if gradient is None else view.copy_(gradient)
        as_bytes = self.rows.view(torch.uint8)
        received = scratch[: self.received_bytes].view(len(self.rows), -1)
        if self._is_small:
            dist.all_gather(list(received), as_bytes.flatten())
        else:
            dist.all_to_all_single(received, as_bytes)
        for chunk in received.view(self.rows.dtype):
            self._sum.add([chunk if is_last else chunk.clone()])
        if not is_last:
            return
        (total,) = self._sum.take()
        assert total is not None
        if self._is_small:
            torch.add(total, ZERO, out=self.rows.view(-1))
        else:
            dist.all_gather(list(as_bytes), total.add_(ZERO).view(torch.uint8))


def _strides_of_gradient(weight: Tensor) -> tuple[int, ...]:
    return torch.empty_like(weight, device="meta").stride()


def _buckets_of(weights: Sequence[Tensor], ranks: Ranks) -> list[Bucket]:
    buckets: list[dict[int, Tensor]] = []
    filling: dict[torch.dtype, tuple[dict[int, Tensor], int]] = {}
    for index, weight in enumerate(weights):
        members, size = filling.get(weight.dtype, ({}, 0))
        if size + weight.nbytes > BUCKET_BYTES or not members:
            buckets.append(members := {})
            size = 0
        members[index] = weight.detach()
        filling[weight.dtype] = members, size + weight.nbytes
    return [Bucket(members, ranks) for members in buckets]


class FixedOrder(Replica):
    """The model under virtual ranks. It takes the place of DDP, and runs on one process too."""

    def __init__(
        self,
        model: nn.Module,
        ranks: Ranks,
        kept_in_eval: Sequence[str],
        reuses_gradients: bool,
        parts: int,
    ) -> None:
        super().__init__(model, ranks, kept_in_eval)
        ranks.broadcast(tensor.data for tensor in (*model.parameters(), *model.buffers()))
        self.shares_of_loss, self._reuses_gradients = 1, reuses_gradients
        self._count, self._block = parts, block_size(parts, ranks.world_size)
        self._buckets = _buckets_of(self._parameters, ranks) if ranks.world_size > 1 else []
        largest = max((bucket.received_bytes for bucket in self._buckets), default=0)
        self._scratch = torch.empty(largest, dtype=torch.uint8, device=ranks.device)
        self.begin_batch([])

    def begin_batch(self, parts: Sequence[int | None]) -> None:
        super().begin_batch(parts)
        self._parts, self._waiting = parts, list(parts)
        self._has_whole_loss = False
        self._parts_left, self._own = self._count // self.ranks.world_size, PairwiseSum()
        self._used: set[int] = set()  # the weights that have a gradient in this rank's blocks
        self._shared: Gradients = []
        self._total: Gradients = []

    def _by_part(self, values: Sequence[Tensor | float | None]) -> Tensor:
        """Add each micro-batch's value to its part's place in a vector.

        The other ranks have zeros in that place, so an all-reduce of it rounds nothing.
        """
        dtype, device = self._dtype, self.ranks.device
        parts = [0 if self.ranks.is_main else None] if self._has_whole_loss else self._parts
        sums: dict[int, Tensor] = {}
        for part, value in zip(parts, values, strict=True):
            if part is None or value is None:
                continue
            one = (
                value.to(device, dtype) if torch.is_tensor(value) else scalar(value, dtype, device)
            )
            sums[part] = sums[part] + one if part in sums else one
        zero = scalar(0, dtype, device)
        return torch.stack([sums.get(part, zero) for part in range(self._count)])

    def inverse_weight(self, task: Task, batches: list[Batch], whole: Batch | None) -> Tensor:
        self._has_whole_loss = whole is not None
        if not task.divides_by_weight:
            return scalar(1, self._dtype, self.ranks.device)
        weights = [
            None if one.is_dummy else task.weight(one) for one in ([whole] if whole else batches)
        ]
        sums = [one.sum(dtype=self._dtype) if torch.is_tensor(one) else one for one in weights]
        total = self.ranks.sum(self._by_part(sums)).sum()
        return total.where(total.bool(), 1.0).reciprocal()

    def set_aside_shared_gradients(self) -> None:
        self._shared = self._take_gradients()

    def _take_gradients(self) -> Gradients:
        gradients = [weight.grad for weight in self._parameters]
        self.zero_grad()
        return [one.to_dense() if one is not None and one.is_sparse else one for one in gradients]

    @contextmanager
    def sync_gradients(self, now: bool) -> Iterator[None]:
        yield
        part = self._waiting.pop(0)
        if part is None:  # a dummy batch may have used weights that no example has
            self.zero_grad()
        elif self._waiting[:1] != [part]:
            self._add_part(self._take_gradients())
        if now:
            while self._parts_left:  # a short batch has left the last ones empty
                self._add_part([None] * len(self._parameters))
            total = _add_in_place(self._total, self._shared) if self._shared else self._total
            for weight, gradient in zip(self._parameters, total, strict=True):
                weight.grad = gradient

    def _add_part(self, gradients: Gradients) -> None:
        self._own.add(gradients)
        self._parts_left -= 1
        if self._buckets and self._own.count == self._block:
            self._reduce(self._own.take())
        elif not self._parts_left:
            self._total = self._own.take()
            if present := [one for one in self._total if one is not None]:
                torch._foreach_add_(present, ZERO)

    def _reduce(self, block: Gradients) -> None:
        self._used.update(index for index, one in enumerate(block) if one is not None)
        if self._parts_left:
            for bucket in self._buckets:
                bucket.reduce(block, self._scratch, is_last=False)
            return
        used = torch.tensor([index in self._used for index in range(len(block))], dtype=torch.int32)
        counting = dist.all_reduce(used, async_op=True)
        for bucket in self._buckets:
            bucket.reduce(block, self._scratch, is_last=True)
        counting.wait()
        self._total, is_used = block, used.tolist()
        for index, view in (item for bucket in self._buckets for item in bucket.views.items()):
            if is_used[index]:
                self._total[index] = view if self._reuses_gradients else view.clone()

    def measure(self, losses: Losses) -> Measured:
        names = list(dict.fromkeys(name for terms in losses.terms for name in terms))
        columns = [
            losses.factor * self._by_part([terms.get(name) for terms in losses.terms])
            for name in names
        ]
        loss = losses.factor * self.ranks.sum(self._by_part(losses.values)).sum()
        norms = self._gradient_norms()
        loss, *others = torch.stack([loss, *norms, *chain(*columns)]).tolist()
        by_part = others[len(norms) :]
        own = {name: by_part[i * self._count :][: self._count] for i, name in enumerate(names)}
        terms: dict[str, list[float]] = {}
        for theirs in self.ranks.gather(own) if names else ():
            for name, values in theirs.items():
                terms.setdefault(name, []).extend(values)
        sums = {name: sum(sorted(values)) for name, values in terms.items()}
        return loss, math.hypot(*others[: len(norms)]), sums


class FixedOrderZero(ZeroOptimizer, FixedOrder):
    pass
