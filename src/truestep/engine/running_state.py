"""What a forward pass may change besides the generators: buffers, and a task's own state."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from truestep.contracts import Stateful, Task
from truestep.engine.ranks import Ranks
from truestep.engine.replica import Replica
from truestep.hooks import modules_of_task
from truestep.tensors import is_dense, map_tensors


@dataclass
class Captured:
    buffers: list[tuple[nn.Module, str, Tensor, Tensor]]  # the owner, name, buffer and value
    weights: list[Tensor]
    of_task: dict[str, Any] | None


class RunningState:
    def __init__(self, model: Replica, task: Task) -> None:
        self._weights = model.moving_weights
        modules = [one for outer in (model.bare, *modules_of_task(task)) for one in outer.modules()]
        self._owners = [module for module in dict.fromkeys(modules) if list(module.buffers(False))]
        # A module's state dict would add its frozen weights, which no pass changes.
        is_stateful = isinstance(task, Stateful) and not isinstance(task, nn.Module)
        self._task: Any = task if is_stateful else None

    def capture(self) -> Captured:
        buffers = [
            (owner, name, buffer, buffer.detach().clone())
            for owner in self._owners
            for name, buffer in owner.named_buffers(recurse=False)
        ]
        of_task = (
            None if self._task is None else map_tensors(self._task.state_dict(), Tensor.detach)
        )
        return Captured(
            buffers, [w.detach().clone() for w in self._weights], copy.deepcopy(of_task)
        )

    @torch.no_grad()
    def restore(self, captured: Captured) -> None:
        for owner, name, buffer, value in captured.buffers:
            if buffer.shape != value.shape:  # an observer of quantisation resizes its own
                buffer.resize_(value.shape)
            if getattr(owner, name) is not buffer:
                setattr(owner, name, buffer)
            # An expanded tensor can't be written to, by a pass either.
            if not (is_dense(buffer) and 0 in buffer.stride()):
                buffer.copy_(value)
        for weight, value in zip(self._weights, captured.weights, strict=True):
            weight.copy_(value)
        if captured.of_task is not None:
            self._task.load_state_dict(copy.deepcopy(captured.of_task))

    def share(self, ranks: Ranks) -> None:
        """Collective: all ranks take the main one's."""
        if ranks.world_size == 1:
            return
        ranks.broadcast([buffer for owner in self._owners for buffer in owner.buffers(False)])
        ranks.broadcast(weight.data for weight in self._weights)
        if self._task is not None:
            state = ranks.from_main(map_tensors(self._task.state_dict(), Tensor.cpu))
            self._task.load_state_dict(state)
