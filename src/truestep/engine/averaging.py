"""Weights that are evaluated in place of the trained ones: an EMA, or schedule-free ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.swa_utils import get_ema_multi_avg_fn

from truestep.distributed.ranks import broadcast_tensors
from truestep.distributed.replica import Replica
from truestep.utils.tensors import map_tensors


class Ema:
    """An exponential moving average of the weights. Buffers are the trained model's."""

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
        """Put the averaged weights in the model, and the trained ones back afterwards."""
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
        """Return a complete state dict of the model, so that it loads strictly."""
        averages = dict(zip(map(id, self._weights), self._averages, strict=True))
        # Tied weights appear under each of their names.
        named = self._model.module.named_parameters(remove_duplicate=False)
        averaged = {n: averages[id(p)] for n, p in named if id(p) in averages}
        return self._model.state_dict(averaged)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        model = self._model
        for index, (name, weight) in enumerate(model.trainable.items()):
            self._averages[index] = model.like(weight, broadcast_tensors(state[name], model.ranks))


def is_schedule_free(kind: type[Optimizer]) -> bool:
    """Return whether an optimizer has `train()` and `eval()`, as schedule-free ones do."""
    return all(callable(getattr(kind, name, None)) for name in ("train", "eval"))


class ScheduleFree:
    """Handles an optimizer whose `eval()` switches to other weights than it trains at.

    It stands in for the model in a checkpoint, which therefore holds the weights of `eval()`.
    """

    def __init__(self, model: Replica, optimizer: Any) -> None:
        self.module, self.ranks = model.module, model.ranks
        self.iterate = Iterate(model)
        self._model, self._optimizer = model, optimizer
        optimizer.train()

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Put the weights of `eval()` in the model, and the trained ones back afterwards."""
        kept = {weight: weight.detach().clone() for weight in self._model.trainable.values()}
        self._optimizer.eval()
        try:
            yield
        finally:
            self._optimizer.train()
            for weight, value in kept.items():
                weight.detach().copy_(value)  # eval() and then train() leaves rounding errors

    def state_dict(self) -> dict[str, Any]:
        trainable = {weight.data_ptr() for weight in self._model.trainable.values()}
        with self.applied():
            state = self._model.state_dict()
            # Leaving `applied` overwrites the trainable weights, so those are copied.
            return map_tensors(state, lambda t: t.clone() if t.data_ptr() in trainable else t)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._model.load_state_dict(state)


class Iterate:
    """Saves the weights at which a schedule-free optimizer takes its next gradient."""

    def __init__(self, model: Replica) -> None:
        self._model = model

    def state_dict(self) -> dict[str, Any]:
        return self._model.for_saving(self._model.trainable)

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, weight in self._model.trainable.items():
            weight.copy_(broadcast_tensors(state[name], self._model.ranks))
