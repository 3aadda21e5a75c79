"""Optimizers with `train()` and `eval()`, which train at other weights than they evaluate."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from truestep.engine.exchange import received
from truestep.engine.replica import Replica
from truestep.tensors import map_tensors


def has_modes(kind: type[Optimizer]) -> bool:
    return all(callable(getattr(kind, name, None)) for name in ("train", "eval"))


class ScheduleFree:
    """Stands in for the model in a checkpoint, which so holds the weights of `eval()`."""

    def __init__(self, model: Replica, optimizer: Any) -> None:
        self.bare, self.ranks, self.iterate = model.bare, model.ranks, Iterate(model)
        self._model, self._optimizer = model, optimizer
        optimizer.train()

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, the model holds the weights of `eval()`."""
        kept = {weight: weight.detach().clone() for weight in self._model.trainable.values()}
        self._optimizer.eval()
        try:
            yield
        finally:
            self._optimizer.train()
            for weight, value in kept.items():
                weight.detach().copy_(value)  # the way there and back rounds

    def state_dict(self) -> dict[str, Any]:
        trainable = {weight.data_ptr() for weight in self._model.trainable.values()}

        def lasting(tensor: Tensor) -> Tensor:
            return tensor.clone() if tensor.data_ptr() in trainable else tensor

        with self.applied():
            return map_tensors(self._model.state_dict(), lasting)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._model.load_state_dict(state)


class Iterate:
    """The weights at which the next gradient is taken."""

    def __init__(self, model: Replica) -> None:
        self._model = model

    def state_dict(self) -> dict[str, Any]:
        return self._model.for_saving(self._model.trainable)

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, weight in self._model.trainable.items():
            weight.copy_(received(state[name], self._model.ranks))
