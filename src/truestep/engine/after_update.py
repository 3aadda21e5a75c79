"""A task's `after_update`, which may change the weights, and must leave all ranks the same."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from truestep import randomness
from truestep.engine.replica import Replica
from truestep.errors import listed
from truestep.tensors import precise_sum

log = logging.getLogger(__name__)


class AfterUpdate:
    def __init__(self, hook: Callable[[nn.Module, int], object], model: Replica, seed: int) -> None:
        self._hook, self._model, self._seed = hook, model, seed
        self._has_warned = False

    @torch.no_grad()
    def __call__(self, step: int) -> None:
        model, seed = self._model, randomness.derive_seed("after update", self._seed, step)
        model.share_buffers()
        with randomness.forked(model.ranks.device, seed):
            self._hook(model.bare, step)
        if model.ranks.world_size > 1 and not model.is_sharded:
            self._share_what_differs()

    def _share_what_differs(self) -> None:
        """It may have used this rank's own examples, as in restarting a codebook's dead entries."""
        ranks, bare = self._model.ranks, self._model.bare
        named = [*bare.named_parameters(), *bare.named_buffers()]
        tensors = {name: tensor for name, tensor in named if not tensor.is_complex()}
        sums = torch.stack([precise_sum(tensor) for tensor in tensors.values()]).nan_to_num()
        by_tensor = zip(tensors, zip(*ranks.gather(sums.tolist()), strict=True), strict=True)
        differing = [name for name, by_rank in by_tensor if len(set(by_rank)) > 1]
        ranks.broadcast(tensors[name].data for name in differing)
        if differing and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"The task's after_update leaves each rank another {listed(differing, 4)}. "
                "All take rank 0's, so this run depends on the number of ranks."
            )

    def state_dict(self) -> dict[str, Any]:
        trainable = self._model.trainable
        return {"frozen": [name for name, weight in trainable.items() if not weight.requires_grad]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in state["frozen"]:
            self._model.trainable[name].requires_grad_(False)
