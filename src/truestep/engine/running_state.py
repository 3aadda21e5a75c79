"""What a forward pass changes besides gradients: buffers, a task's state and the generators.

`Rewind` puts those back to redo an update, and `VirtualRanks` gives each part of a batch its own.
`undoing_evaluation` puts back all that can be reached from the model and the task.
"""

import copy
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from truestep.data.loader import Loader, LocalBatch
from truestep.data.own_state import OwnState
from truestep.distributed.ranks import Ranks
from truestep.distributed.replica import Replica
from truestep.state.reachable import Reachable
from truestep.state.snapshot import Snapshot, small_tensors
from truestep.task import Batch, Stateful, Task, modules_of_task
from truestep.utils import randomness
from truestep.utils.randomness import CPU
from truestep.utils.tensors import is_dense, map_tensors


@dataclass
class Captured:
    """A copy of the running state."""

    buffers: list[tuple[nn.Module, str, Tensor, Tensor]]  # the owner, name, buffer and value
    weights: list[Tensor]
    of_task: dict[str, Any] | None
    attributes: Snapshot | None


class RunningState:
    """The buffers, weights and task state that a forward pass may change."""

    def __init__(self, model: Replica, task: Task) -> None:
        self._weights = model.moving_weights
        self._roots = {"model": model.module, "task": task}
        self.has_attributes = model.has_running_attributes
        modules = nn.ModuleList([model.module, *modules_of_task(task)]).modules()
        self._owners = [module for module in modules if list(module.buffers(recurse=False))]
        # A module's state dict would add its frozen weights, which no forward pass changes.
        is_stateful = isinstance(task, Stateful) and not isinstance(task, nn.Module)
        self._task: Any = task if is_stateful else None

    def capture(self, *, with_attributes: bool = True) -> Captured:
        buffers = [
            (owner, name, buffer, buffer.detach().clone())
            for owner in self._owners
            for name, buffer in owner.named_buffers(recurse=False)
        ]
        weights = [weight.detach().clone() for weight in self._weights]
        of_task = None if self._task is None else self._task.state_dict()
        of_task, attributes = copy.deepcopy(map_tensors(of_task, Tensor.detach)), None
        if with_attributes and self.has_attributes:
            found = Reachable(self._roots, shared=False).without_weights()
            attributes = Snapshot(found, small_tensors(found))
        return Captured(buffers, weights, of_task, attributes)

    @torch.no_grad()
    def restore(self, captured: Captured) -> None:
        for owner, name, buffer, value in captured.buffers:
            if buffer.shape != value.shape:  # as in a quantisation observer
                buffer.resize_(value.shape)
            if getattr(owner, name) is not buffer:
                setattr(owner, name, buffer)
            # An expanded tensor can't be written to, so it can't have changed.
            if not (is_dense(buffer) and 0 in buffer.stride()):
                buffer.copy_(value)
        for weight, value in zip(self._weights, captured.weights, strict=True):
            weight.copy_(value)
        if captured.of_task is not None:
            self._task.load_state_dict(copy.deepcopy(captured.of_task))
        if captured.attributes:
            captured.attributes.restore()

    def share(self, ranks: Ranks) -> None:
        """Give all ranks rank 0's state. Every rank must call this."""
        if ranks.world_size == 1:
            return
        ranks.broadcast([buffer for owner in self._owners for buffer in owner.buffers(False)])
        ranks.broadcast(weight.data for weight in self._weights)
        if self._task is not None:
            state = ranks.from_main(map_tensors(self._task.state_dict(), Tensor.cpu))
            self._task.load_state_dict(state)


@contextmanager
def undoing_evaluation(
    model: Replica, task: Task, large: Collection[str], data: OwnState | None
) -> Iterator[None]:
    """Put back what happens inside to the model, the task and the data's own state.

    Of the large tensors, that holds for buffers, and for those that are named in `large`.
    """
    found = Reachable({"model": model.module, "task": task})
    found = found.without_weights() if model.is_sharded else found
    named = {tensor for name, tensor in found.tensors.items() if name in large}
    copied = small_tensors(found) | named | set(model.module.buffers())
    with data.kept() if data else nullcontext(), Snapshot(found, copied) as snapshot:
        try:
            yield
        finally:
            snapshot.restore()


class Rewind:
    """Goes back to the start of an update: torch's generators and, if given, the running state."""

    def __init__(self, device: torch.device, running: RunningState | None) -> None:
        self._device, self._running = device, running
        self.mark()

    def mark(self) -> None:
        self._cpu_state = torch.default_generator.get_state()
        if self._device != CPU:
            self._device_state = torch.get_device_module(self._device).get_rng_state(self._device)
        if self._running:
            self._captured = self._running.capture()

    def restore(self) -> None:
        torch.default_generator.set_state(self._cpu_state)
        if self._device != CPU:
            torch.get_device_module(self._device).set_rng_state(self._device_state, self._device)
        self.restore_running_state()

    def restore_running_state(self) -> None:
        if self._running:
            self._running.restore(self._captured)


class VirtualRanks:
    """Runs the fixed parts of a global batch as if each had a rank to itself.

    Each part has generators of its own, and starts from the same running state. What the first part
    makes of that state is kept, as DistributedDataParallel keeps rank 0's.
    """

    def __init__(self, loader: Loader, ranks: Ranks, running: RunningState | None = None) -> None:
        self.count, self._seed = loader.layout.virtual_ranks, loader.sampler.seed
        self._ranks, self._running = ranks, running
        self.holds_attributes = False  # a rank keeps its own, so that a phase can leave some there

    def micro_batches(self, local: LocalBatch, number: int) -> Iterable[Batch]:
        """Yield the micro-batches, each with its part's state in place. `number` counts batches."""
        return self._micro_batches_by_part(local, number) if self.count else local.micro_batches

    def _micro_batches_by_part(self, local: LocalBatch, number: int) -> Iterator[Batch]:
        pairs = zip(local.slices, local.micro_batches, strict=True)
        parts = [(part, list(own)) for part, own in groupby(pairs, lambda pair: pair[0].part)]
        running = self._running if len(parts) > 1 else None
        capture = partial(RunningState.capture, with_attributes=self.holds_attributes)
        before = capture(running) if running else None
        after_first = None
        phase = local.micro_batches[0].phase
        for part, own in parts:
            randomness.seed_all(self.seed_of(number, phase, part), self._ranks.device)
            yield from (batch for _, batch in own)
            if running and before:
                after_first = after_first or capture(running)
                running.restore(after_first if own is parts[-1][1] else before)
        if self._running:
            self._running.share(self._ranks)
        # What follows gets the same random numbers on all ranks.
        randomness.seed_all(self.seed_of(number, phase, "all"), self._ranks.device)

    def seed_of(self, number: int, phase: str | None, part: object) -> int:
        return randomness.derive_seed("virtual rank", self._seed, number, str(phase), str(part))
