"""An exponential moving average of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim.swa_utils import get_ema_multi_avg_fn

from truestep.engine.exchange import received
from truestep.engine.replica import Replica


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
        named = self._model.bare.named_parameters(remove_duplicate=False)
        averaged = {n: averages[id(p)] for n, p in named if id(p) in averages}
        return self._model.state_dict(averaged)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        model = self._model
        for index, (name, weight) in enumerate(model.trainable.items()):
            self._averages[index] = model.like(weight, received(state[name], model.ranks))
