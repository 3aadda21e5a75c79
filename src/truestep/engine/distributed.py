"""The model on several ranks, through PyTorch's DDP, sharded optimizer and FSDP2."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, distribute_tensor

from truestep.engine.ranks import Ranks
from truestep.engine.replica import Replica
from truestep.errors import UsageError
from truestep.modules import repeated_blocks


class DistributedReplica(Replica):
    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        if ranks.device.type == "cuda":  # SyncBatchNorm has no CPU kernel
            model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
        super().__init__(self._distributed(model, ranks), ranks)

    def _distributed(self, model: nn.Module, ranks: Ranks) -> nn.Module:
        return model

    def _share_buffers(self) -> None:
        for buffer in self.bare.buffers():
            dist.broadcast(buffer, src=0)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self._share_buffers()  # all ranks must score the model that rank 0 saves
        with super().evaluating():
            yield


class DataParallel(DistributedReplica):
    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        super().__init__(model, ranks)
        # Looking for unused parameters also keeps DDP from rebuilding its buckets after the
        # first update, which would give a resumed run another order of summation.
        self._ddp = nn.parallel.DistributedDataParallel(self.bare, find_unused_parameters=True)
        self.wrapped = self.eager = self._ddp

    def sync_gradients(self, now: bool) -> AbstractContextManager[Any]:
        return nullcontext() if now else self._ddp.no_sync()


class ShardedOptimizer(DataParallel):
    def new_optimizer(
        self, kind: type[torch.optim.Optimizer], groups: list[dict[str, Any]], **settings: Any
    ) -> torch.optim.Optimizer:
        return ZeroRedundancyOptimizer(groups, kind, **settings)


class FullySharded(DistributedReplica):
    is_sharded = True

    def _distributed(self, model: nn.Module, ranks: Ranks) -> nn.Module:
        if scalars := [name for name, p in model.named_parameters() if p.ndim == 0]:
            raise UsageError(
                f"distributed=fsdp can't shard the scalar parameter {scalars[0]}. "
                "Give it the shape (1,), or use distributed=zero."
            )
        for parameter in model.parameters():
            parameter.data = parameter.data.contiguous()  # FSDP can't shard channels-last
            dist.broadcast(parameter.data, src=0)
        mesh = init_device_mesh(ranks.device.type, (ranks.world_size,))
        self._units = [
            fully_shard(module, mesh=mesh) for module in [*repeated_blocks(model).values(), model]
        ]
        self._first_pass = True
        return model

    def sync_gradients(self, now: bool) -> AbstractContextManager[Any]:
        if self._first_pass:  # as DDP does, so that only rank 0's buffers need saving
            self._share_buffers()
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


REPLICAS = {"ddp": DataParallel, "zero": ShardedOptimizer, "fsdp": FullySharded}
