"""Gradient caching (Gao et al., arXiv 2101.06983), for a loss that compares examples.

All micro-batches run forward and drop their graphs. The loss of their joined outputs is
differentiated once. Then each micro-batch runs again, to carry its part of that gradient back.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from truestep.data.loader import LocalBatch
from truestep.distributed.ranks import Ranks
from truestep.distributed.replica import Losses, Replica
from truestep.engine.loss_terms import add_loss
from truestep.engine.precision import Precision
from truestep.engine.running_state import RunningState, VirtualRanks
from truestep.errors import UsageError
from truestep.task import Batch, Task
from truestep.utils import randomness
from truestep.utils.tensors import at_least_float32, map_tensors, tensors_in

REPLAY_TOLERANCE = 0.02  # far above the rounding of 16 bits, and far below another dropout mask
NEEDS_ROWS = (
    "With compares_examples, the outputs of micro-batches are joined. So they must be tensors "
    "with a row for each example, or without a dimension and the same in all of them. Return two "
    "views as a tuple and a temperature with squeeze(), and pad to a fixed length."
)


class JoinedOutputs:
    """The outputs that one forward pass over the global batch would give. All ranks take part."""

    def __init__(self, local: LocalBatch, own_outputs: Sequence[Any], ranks: Ranks) -> None:
        own = [
            (rows.start, len(batch), [_to_send(tensor, ranks) for tensor in tensors_in(outputs)])
            for (rows, _), batch, outputs in zip(
                local.slices, local.micro_batches, own_outputs, strict=True
            )
            if not batch.is_dummy
        ]
        parts = sorted(one for theirs in ranks.gather(own) for one in theirs)  # by their first row
        sizes, by_part = [size for _, size, _ in parts], [tensors for *_, tensors in parts]
        if len(set(map(len, by_part))) > 1 or not by_part[0]:
            raise UsageError(
                f"The micro-batches gave no tensors, or different numbers. {NEEDS_ROWS}"
            )
        columns = list(zip(*by_part, strict=True))
        self._has_rows = [_has_rows(column, sizes) for column in columns]
        self._leaves = []
        for column, has_rows in zip(columns, self._has_rows, strict=True):
            leaf = (torch.cat(column) if has_rows else column[0]).detach().to(ranks.device)
            self._leaves.append(leaf.requires_grad_(any(part.requires_grad for part in column)))
        remaining = iter(self._leaves)
        # Clones, since a loss may write to its outputs, which autograd forbids for a leaf.
        self.outputs = map_tensors(own_outputs[0], lambda _: next(remaining).clone())

    def surrogate(self, outputs: Any, rows: slice) -> Tensor:
        """Return a scalar whose backward pass gives these outputs their rows of the gradient."""
        total = []
        for tensor, leaf, has_rows in zip(
            tensors_in(outputs), self._leaves, self._has_rows, strict=True
        ):
            if leaf.grad is None:
                continue
            is_real = rows.stop > rows.start
            if has_rows and is_real:
                gradient = leaf.grad[rows]
            elif is_real and rows.start == 0:  # what all micro-batches share gets its gradient once
                gradient = leaf.grad
            else:
                gradient = torch.zeros_like(tensor)
            total.append(at_least_float32(tensor * gradient.conj()).real.sum())
        return sum(total, self._leaves[0].new_zeros((), dtype=torch.float32).requires_grad_())


def _to_send(tensor: Tensor, ranks: Ranks) -> Tensor:
    """Copy an output to the CPU, if other ranks need it."""
    if ranks.world_size == 1:
        return tensor
    return tensor.detach().to("cpu", copy=True).requires_grad_(tensor.requires_grad)


def _has_rows(column: Sequence[Tensor], sizes: list[int]) -> bool:
    """Return True for a row per example, and False for one shared value, such as a temperature."""
    shapes = [tensor.shape for tensor in column]
    if all(shape == (size, *shapes[0][1:]) for shape, size in zip(shapes, sizes, strict=True)):
        return True
    may_be_shared = not any(shapes)
    if may_be_shared and torch.stack(list(column)).allclose(column[0], equal_nan=True):
        return False
    seen = dict.fromkeys(f"{list(s)} for {n} examples" for s, n in zip(shapes, sizes, strict=True))
    problem = "differs between micro-batches, with" if may_be_shared else "has"
    raise UsageError(f"An output {problem} the shape {', '.join(list(seen)[:3])}. {NEEDS_ROWS}")


@dataclass
class GradientCache:
    """Does the forward and backward passes of a global batch whose loss compares examples."""

    model: Replica
    task: Task
    running: RunningState
    virtual_ranks: VirtualRanks

    def backward(self, local: LocalBatch, precision: Precision, losses: Losses) -> None:
        """Compute the gradient of the whole batch's loss, and add that loss to `losses`."""
        assert local.whole is not None
        whole = local.whole

        def forward(batch: Batch) -> Any:
            with precision.autocast():
                return self.task.forward(self.model.module, batch.clone())

        def differentiate(own_outputs: list[Any]) -> JoinedOutputs:
            joined = JoinedOutputs(local, own_outputs, self.model.ranks)
            with self._shared_randomness(whole), precision.autocast():
                loss = add_loss(losses, self.task.loss(joined.outputs, whole))
            # A weight that the loss uses directly gets its gradient here, alike on all ranks.
            precision.scale(loss).backward(losses.factor)
            self.model.set_aside_shared_gradients()
            return joined

        def surrogate(batch: Batch, index: int) -> Tensor:
            outputs = forward(batch)
            return differentiate([outputs]).surrogate(outputs, local.slices[index].rows)

        if len(local.slices) == 1:  # its graph can be kept, so it runs only once
            self._backpropagate(local, surrogate)
        else:
            self._in_two_rounds(local, forward, differentiate)

    def _shared_randomness(self, whole: Batch) -> AbstractContextManager[Any]:
        """Give the loss the same random numbers on all ranks."""
        if self.model.ranks.world_size == 1 and not self.virtual_ranks.count:
            return nullcontext()
        seed = self.virtual_ranks.seed_of(whole.step, whole.phase, "the loss")
        return randomness.forked(self.model.ranks.device, seed)

    def _in_two_rounds(
        self,
        local: LocalBatch,
        forward: Callable[[Batch], Any],
        differentiate: Callable[[list[Any]], JoinedOutputs],
    ) -> None:
        """Run each micro-batch for the loss, and again for the gradient."""
        self.model.share_buffers()  # as the second round will
        restore_start = self._save_state()
        batches = self.virtual_ranks.micro_batches(local, local.micro_batches[0].step)
        first = [map_tensors(forward(batch), _without_graph) for batch in batches]
        joined = differentiate(first)
        restore_end = self._save_state()
        restore_start()
        differences: list[Tensor] = []

        def surrogate(batch: Batch, index: int) -> Tensor:
            outputs = forward(batch)
            differences.extend(_differences(first[index], outputs))
            return joined.surrogate(outputs, local.slices[index].rows)

        self._backpropagate(local, surrogate)
        restore_end()
        if differences and torch.stack(differences).any():
            raise UsageError(
                "For a loss that compares examples each micro-batch runs twice, and the second "
                "time gave other outputs. Keep generators, and all that a forward pass changes, in "
                "the model or the task. Or leave trainer.micro_batch_size out."
            )

    def _backpropagate(self, local: LocalBatch, surrogate: Callable[[Batch, int], Tensor]) -> None:
        """Call backward on the surrogate loss of each micro-batch, given with its index."""
        model, step = self.model, local.micro_batches[0].step
        for index, batch in enumerate(self.virtual_ranks.micro_batches(local, step)):
            with model.sync_gradients(index == len(local.slices) - 1):
                (model.run_training(surrogate, batch, index) * model.shares_of_loss).backward()

    def _save_state(self) -> Callable[[], None]:
        """Capture the generators and the running state, and return what restores them."""
        device = self.model.ranks.device
        generators, captured = randomness.capture(device), self.running.capture()

        def restore() -> None:
            randomness.restore(generators, device)
            self.running.restore(captured)

        return restore


def _without_graph(tensor: Tensor) -> Tensor:
    """Detach and copy an output. A view would keep all of its base alive."""
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


@torch.no_grad()
def _differences(first: Any, second: Any) -> list[Tensor]:
    """Return, for each float tensor, whether it differs by more than rounding."""
    pairs = zip(tensors_in(first), tensors_in(second), strict=True)
    floats = [(a.float(), b.float()) for a, b in pairs if a.is_floating_point()]
    return [(a - b).norm() > REPLAY_TOLERANCE * a.norm() for a, b in floats]
