"""What a forward pass changes besides gradients: buffers, a task's state and the generators.

`Rewind` puts those back to redo an update, and `VirtualRanks` gives each part of a batch its own.
"""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from truestep.data.loader import Loader, LocalBatch
from truestep.distributed.ranks import Ranks
from truestep.distributed.replica import Replica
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


class RunningState:
    """The buffers, weights and task state that a forward pass may change."""

    def __init__(self, model: Replica, task: Task) -> None:
        self._weights = model.moving_weights
        modules = nn.ModuleList([model.module, *modules_of_task(task)]).modules()
        self._owners = [module for module in modules if list(module.buffers(recurse=False))]
        # A module's state dict would add its frozen weights, which no forward pass changes.
        is_stateful = isinstance(task, Stateful) and not isinstance(task, nn.Module)
        self._task: Any = task if is_stateful else None

    def capture(self) -> Captured:
        buffers = [
            (owner, name, buffer, buffer.detach().clone())
            for owner in self._owners
            for name, buffer in owner.named_buffers(recurse=False)
        ]
        weights = [weight.detach().clone() for weight in self._weights]
        of_task = None if self._task is None else self._task.state_dict()
        return Captured(buffers, weights, copy.deepcopy(map_tensors(of_task, Tensor.detach)))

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

    def share(self, ranks: Ranks) -> None:
        """Give all ranks rank 0's state. Every rank must call this."""
        if ranks.world_size == 1:
            return
        ranks.broadcast([buffer for owner in self._owners for buffer in owner.buffers(False)])
        ranks.broadcast(weight.data for weight in self._weights)
        if self._task is not None:
            state = ranks.from_main(map_tensors(self._task.state_dict(), Tensor.cpu))
            self._task.load_state_dict(state)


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

    def micro_batches(self, local: LocalBatch, number: int) -> Iterable[Batch]:
        """Yield the micro-batches, each with its part's state in place. `number` counts batches."""
        return self._micro_batches_by_part(local, number) if self.count else local.micro_batches

    def _micro_batches_by_part(self, local: LocalBatch, number: int) -> Iterator[Batch]:
        pairs = zip(local.slices, local.micro_batches, strict=True)
        parts = [(part, list(own)) for part, own in groupby(pairs, lambda pair: pair[0].part)]
        running = self._running if len(parts) > 1 else None
        before = running.capture() if running else None
        after_first = None
        phase = local.micro_batches[0].phase
        for part, own in parts:
            randomness.seed_all(self.seed_of(number, phase, part), self._ranks.device)
            yield from (batch for _, batch in own)
            if running and before:
                after_first = after_first or running.capture()
                running.restore(after_first if own is parts[-1][1] else before)
        if self._running:
            self._running.share(self._ranks)
        # What follows gets the same random numbers on all ranks.
        randomness.seed_all(self.seed_of(number, phase, "all"), self._ranks.device)

    def seed_of(self, number: int, phase: str | None, part: object) -> int:
        return randomness.derive_seed("virtual rank", self._seed, number, str(phase), str(part))
