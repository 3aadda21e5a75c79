"""The model on several ranks, through PyTorch's DDP, sharded optimizer and FSDP2."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, distribute_tensor

from truestep.engine.lockstep import Lockstep
from truestep.engine.ranks import Ranks
from truestep.engine.replica import Replica
from truestep.errors import UsageError
from truestep.modules import repeated_blocks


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
        return ZeroRedundancyOptimizer(groups, kind, **settings)


class FullySharded(DistributedReplica):
    is_sharded = True

    def _wrap(self, scope: Scope, ranks: Ranks) -> Any:
        model = scope.model
        if scalars := [name for name, p in model.named_parameters() if p.ndim == 0]:
            raise UsageError(
                f"distributed=fsdp can't shard the scalar parameter {scalars[0]}. "
                "Give it the shape (1,), or use distributed=zero."
            )
        if hooked := [name for name, p in model.named_parameters() if _has_hooks(p)]:
            raise UsageError(
                f"distributed=fsdp replaces {hooked[0]} by a sharded parameter, "
                "which would lose its gradient hooks. Use distributed=zero or ddp."
            )
        for parameter in model.parameters():
            parameter.data = parameter.data.contiguous()  # FSDP can't shard channels-last
            dist.broadcast(parameter.data, src=0)
        mesh = init_device_mesh(ranks.device.type, (ranks.world_size,))
        blocks = _blocks_with_own_weights(model)
        self._units = [fully_shard(module, mesh=mesh) for module in [*blocks.values(), scope]]
        self._lockstep = Lockstep(model, blocks, ranks)
        return scope

    def training_pass(self, compute_loss: Callable[[], Tensor]) -> Tensor:
        return self._scope(partial(self._lockstep.run, compute_loss))

    def evaluation_pass(self, compute: Callable[[], Any]) -> Any:
        return self._scope(partial(self._lockstep.run, compute))

    def sync_gradients(self, now: bool) -> AbstractContextManager[Any]:
        if self._first_pass:  # as DDP does, so that only rank 0's buffers need saving
            self.share_buffers()
        self._first_pass = now
        self._units[-1].set_requires_gradient_sync(now)
        return nullcontext()

    def gradients(self) -> list[Tensor]:
        with torch.no_grad():
            return [cast(DTensor, gradient).to_local() for gradient in super().gradients()]

    def _gradient_norms(self) -> Sequence[Tensor]:
        own = torch.stack([*super()._gradient_norms(), torch.zeros((), device=self.ranks.device)])
        return [self.ranks.sum(own.square().sum()).sqrt()]

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        try:
            with super().evaluating():
                yield
        finally:
            for unit in self._units:  # without a backward pass, gathered weights would stay
                unit.reshard()

    def whole(self, tensor: Tensor) -> Tensor:
        return super().whole(tensor.full_tensor() if isinstance(tensor, DTensor) else tensor)

    def like(self, own: Tensor, value: Tensor) -> Tensor:
        if not isinstance(own, DTensor):
            return super().like(own, value)
        value = value.to(self.ranks.device, copy=True)
        return distribute_tensor(value, own.device_mesh, own.placements, src_data_rank=None)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        own = self.bare.state_dict()
        self.bare.load_state_dict(
            {
                key: self.like(own[key], value) if isinstance(own.get(key), DTensor) else value
                for key, value in state.items()
            }
        )


def _has_hooks(weight: Tensor) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)  # no public way


def _blocks_with_own_weights(model: nn.Module) -> dict[str, nn.Module]:
    """A weight that is tied to one outside its block must be sharded with the rest of the model."""
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    blocks = {}
    for name, block in repeated_blocks(model).items():
        inside = Counter(weight for _, weight in block.named_parameters(remove_duplicate=False))
        if all(uses[weight] == count for weight, count in inside.items()):
            blocks[name] = block
    return blocks


REPLICAS = {"ddp": DataParallel, "zero": ShardedOptimizer, "fsdp": FullySharded}
