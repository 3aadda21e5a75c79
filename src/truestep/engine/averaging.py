"""An exponential moving average of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.swa_utils import get_ema_multi_avg_fn

from truestep.distributed.ranks import received
from truestep.distributed.replica import Replica
from truestep.utils.tensors import map_tensors


class Ema:
    """It starts from the weights after the first update. Buffers are the trained model's."""

    def __init__(self, model: Replica, decay: float) -> None:
        self._model = model
        self._decay = decay
        self._weights: list[torch.Tensor] = list(model.trainable.values())
        self._averages = [weight.detach().clone() for weight in self._weights]

    @torch.no_grad()
    def update(self, step: int) -> None:
        decay = self._decay if step > 1 else 0.0
        get_ema_multi_avg_fn(decay)(self._averages, self._weights, step)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, the model holds the averaged weights."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for weight, average in zip(self._weights, self._averages, strict=True):
            kept = weight.clone()
            weight.copy_(average)
            average.copy_(kept)

    def state_dict(self) -> dict[str, Any]:
        """A complete state dict of the model, so that it loads strictly."""
        averages = dict(zip(map(id, self._weights), self._averages, strict=True))
        # Tied weights stand under each of their names.
        named = self._model.module.named_parameters(remove_duplicate=False)
        averaged = {n: averages[id(p)] for n, p in named if id(p) in averages}
        return self._model.state_dict(averaged)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        model = self._model
        for index, (name, weight) in enumerate(model.trainable.items()):
            self._averages[index] = model.like(weight, received(state[name], model.ranks))


def has_modes(kind: type[Optimizer]) -> bool:
    return all(callable(getattr(kind, name, None)) for name in ("train", "eval"))


class ScheduleFree:
    """Stands in for the model in a checkpoint, which so holds the weights of `eval()`."""

    def __init__(self, model: Replica, optimizer: Any) -> None:
        self.module, self.ranks, self.iterate = model.module, model.ranks, Iterate(model)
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
