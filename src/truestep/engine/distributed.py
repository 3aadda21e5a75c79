"""The model on several ranks, through PyTorch's DDP and its sharded optimizer."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from truestep.engine.exchange import received
from truestep.engine.ranks import Ranks
from truestep.engine.replica import Replica


class Scope(nn.Module):
    """What DDP and FSDP wrap. A task's whole pass runs inside it, on the user's own module."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], Any]) -> Any:
        return compute()


class DistributedReplica(Replica):
    def __init__(self, model: nn.Module, ranks: Ranks, kept_in_eval: Sequence[str]) -> None:
        self._first_pass = True  # of an update
        self._scope = self._wrap(Scope(model), ranks)
        super().__init__(model, ranks, kept_in_eval)

    def _wrap(self, scope: Scope, ranks: Ranks) -> Any:
        raise NotImplementedError

    def training_pass(self, compute_loss: Callable[[], Tensor]) -> Tensor:
        return self._scope(compute_loss)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(received(state, self.ranks))


class DataParallel(DistributedReplica):
    def _wrap(self, scope: Scope, ranks: Ranks) -> Any:
        # Looking for unused parameters also keeps DDP from rebuilding its buckets after the
        # first update, which would give a resumed run another order of summation.
        return nn.parallel.DistributedDataParallel(scope, find_unused_parameters=True)

    def sync_gradients(self, now: bool) -> AbstractContextManager[Any]:
        if self._first_pass:  # as DDP does with buffers
            self.ranks.broadcast(weight.data for weight in self.moving_weights)
        self._first_pass = now
        return nullcontext() if now else self._scope.no_sync()


class ShardedOptimizer(DataParallel):
    shards_optimizer = True

    def new_optimizer(
        self, kind: type[torch.optim.Optimizer], groups: list[dict[str, Any]], **settings: Any
    ) -> torch.optim.Optimizer:
        from torch.distributed.optim import ZeroRedundancyOptimizer  # slow to import

        return ZeroRedundancyOptimizer(groups, kind, **settings)


REPLICAS = {"single": Replica, "ddp": DataParallel, "zero": ShardedOptimizer}
