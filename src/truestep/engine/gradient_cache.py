"""A loss that compares examples, when no single pass holds them all.

This is gradient caching (Gao et al., arXiv 2101.06983): all passes run and forget their graphs, the
loss of their joined outputs is differentiated once, and each pass runs again to hand that on.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from truestep import randomness
from truestep.contracts import Batch, Task
from truestep.engine.joined_outputs import JoinedOutputs
from truestep.engine.loader import LocalBatch
from truestep.engine.precision import Precision
from truestep.engine.replica import Replica
from truestep.engine.running_state import RunningState
from truestep.engine.terms import LossSum, Terms
from truestep.engine.virtual_ranks import VirtualRanks
from truestep.errors import UsageError
from truestep.tensors import map_tensors, tensors_in

REPLAY_TOLERANCE = 0.02  # far above the rounding of 16 bits, and far below another dropout mask


def without_graph(outputs: Any) -> Any:
    """Copies, since a view would keep all of its base alive."""
    return map_tensors(outputs, lambda t: t.detach().clone().requires_grad_(t.requires_grad))


Forward = Callable[[Batch], Any]
Differentiate = Callable[[list[Any]], JoinedOutputs]  # takes the outputs of this rank's passes


@dataclass
class GradientCache:
    model: Replica
    task: Task
    running: RunningState
    virtual_ranks: VirtualRanks

    def backward(self, local: LocalBatch, precision: Precision) -> tuple[Tensor, Terms]:
        """As `Trainer.backward`."""
        assert local.whole is not None
        whole, loss_sum = local.whole, LossSum()
        per_weight = self.model.inverse_weight(self.task, [whole])  # each rank counts the whole

        def forward(batch: Batch) -> Any:
            with precision.autocast():
                return self.task.forward(self.model.bare, batch._copy())

        def differentiate(own_outputs: list[Any]) -> JoinedOutputs:
            joined = JoinedOutputs(local, own_outputs, self.model.ranks)
            with self._same_on_all_ranks(whole), precision.autocast():
                loss = loss_sum.add(self.task.loss(joined.outputs, whole))
            # A weight that the loss uses directly gets its gradient here, alike on all ranks.
            precision.scale(loss).backward(per_weight)
            return joined

        if len(local.passes) == 1:
            self._in_one_pass(local, forward, differentiate)
        else:
            self._in_two_rounds(local, forward, differentiate)
        return loss_sum.times(per_weight)

    def _same_on_all_ranks(self, whole: Batch) -> AbstractContextManager[None]:
        """Random numbers that the loss draws. One rank alone goes on with its own."""
        if self.model.ranks.world_size == 1 and not self.virtual_ranks.count:
            return nullcontext()
        seed = self.virtual_ranks.seed_of(whole.step, whole.phase, "the loss")
        return randomness.forked(self.model.ranks.device, seed)

    def _in_one_pass(
        self, local: LocalBatch, forward: Forward, differentiate: Differentiate
    ) -> None:
        """This rank can keep its only graph."""

        def surrogate(batch: Batch) -> Tensor:
            outputs = forward(batch)
            return differentiate([outputs]).surrogate(outputs, local.passes[0].rows)

        for batch in self._passes(local):
            self._hand_on(partial(surrogate, batch), is_last=True)

    def _in_two_rounds(
        self, local: LocalBatch, forward: Forward, differentiate: Differentiate
    ) -> None:
        self.model.share_buffers()  # as the second round will
        go_back = self._bookmark()
        first = [without_graph(forward(batch)) for batch in self._passes(local)]
        joined = differentiate(first)
        go_on = self._bookmark()
        go_back()
        differences: list[Tensor] = []

        def surrogate(batch: Batch, index: int) -> Tensor:
            outputs = forward(batch)
            differences.extend(_differences(first[index], outputs))
            return joined.surrogate(outputs, local.passes[index].rows)

        for index, batch in enumerate(self._passes(local)):
            self._hand_on(partial(surrogate, batch, index), is_last=index == len(first) - 1)
        go_on()
        if differences and torch.stack(differences).any():
            raise UsageError(
                "With compares_examples each micro-batch runs twice, and the second time gave "
                "other outputs. Draw random numbers from the global generators, and keep what a "
                "pass changes in buffers. Or leave trainer.micro_batch_size out."
            )

    def _passes(self, local: LocalBatch) -> Iterable[Batch]:
        return self.virtual_ranks.passes(local, local.micro_batches[0].step)

    def _hand_on(self, surrogate: Callable[[], Tensor], is_last: bool) -> None:
        with self.model.sync_gradients(is_last):  # which takes the mean over the ranks
            (self.model.training_pass(surrogate) * self.model.ranks.world_size).backward()

    def _bookmark(self) -> Callable[[], None]:
        device = self.model.ranks.device
        generators, captured = randomness.capture(device), self.running.capture()

        def restore() -> None:
            randomness.restore(generators, device)
            self.running.restore(captured)

        return restore


@torch.no_grad()
def _differences(first: Any, second: Any) -> list[Tensor]:
    """For each float tensor, whether it differs by more than rounding."""
    pairs = zip(tensors_in(first), tensors_in(second), strict=True)
    floats = [(a.float(), b.float()) for a, b in pairs if a.is_floating_point()]
    return [(a - b).norm() > REPLAY_TOLERANCE * a.norm() for a, b in floats]
