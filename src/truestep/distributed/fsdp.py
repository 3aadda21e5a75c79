"""The model in shards, through FSDP2."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from truestep.distributed.fsdp_guards import Lockstep, ReplacedWeights, WholeWeights
from truestep.distributed.ranks import Ranks, broadcast_tensors
from truestep.distributed.replica import Replica, Scope
from truestep.errors import UsageError
from truestep.storage.state_dicts import versions_for, with_versions
from truestep.utils.modules import explaining_misfit_weights, make_contiguous
from truestep.utils.tensors import map_tensors, tensors_in

ON_MAIN_ALONE = StateDictOptions(full_state_dict=True, cpu_offload=True)


class Bf16AllGather:
    """Gathers fp32 weights as bf16, in which autocast uses nearly all of them anyway.

    FSDP's own policy would round them for evaluation too, which must score the saved weights.
    """

    is_on = True

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False
    ) -> Any:
        if not (self.is_on and input_tensor.dtype == torch.float32):
            rows = output_tensor.view(group.size(), -1)
            return dist.all_gather(list(rows), input_tensor, group, async_op)
        narrow = input_tensor.new_empty(group.size(), input_tensor.numel(), dtype=torch.bfloat16)
        dist.all_gather(list(narrow), input_tensor.bfloat16(), group)
        output_tensor.copy_(narrow.view(-1))
        return None


class FullySharded(Replica):
    """Shards a model that is on the CPU. The device gathers one unit's weights at a time."""

    is_sharded = True

    def __init__(
        self,
        model: nn.Module,
        ranks: Ranks,
        kept_in_eval: Sequence[str],
        unit_names: Sequence[str],
        *,
        gathers_bf16: bool,
    ) -> None:
        _refuse_what_cannot_be_sharded(model)
        make_contiguous(model.parameters())  # FSDP can't shard channels-last
        ranks.broadcast(weight.data for weight in model.parameters())
        units = {name: model.get_submodule(name) for name in unit_names}
        _refuse_mixed_types(model, units)
        for unit in units.values():
            unit.register_forward_hook(_without_views)
        mesh = init_device_mesh(ranks.device.type, (ranks.world_size,))
        self._scope = Scope(model)
        self._replaced = ReplacedWeights(model, units, ranks, gathers_bf16=gathers_bf16)
        self._units = [fully_shard(unit, mesh=mesh) for unit in [*units.values(), self._scope]]
        self._all_gather = Bf16AllGather()
        for sharded in self._units if gathers_bf16 else ():
            sharded.set_custom_all_gather(cast(Any, self._all_gather))  # whose base is private
        self._lockstep = Lockstep(model, units, ranks)
        self._replaced.after_sharding()
        self._is_first_micro_batch = True  # of an update
        super().__init__(model, ranks, kept_in_eval)

    def run_training(self, compute_loss: Callable[..., Tensor], *args: Any) -> Tensor:
        return self.evaluation_pass(partial(compute_loss, *args))

    def evaluation_pass(self, compute: Callable[[], Any]) -> Any:
        """Run code that uses the model, and raise if it does what FSDP would get wrong."""
        return self._scope(partial(self._replaced.run, partial(self._lockstep.run, compute)))

    def sync_gradients(self, now: bool) -> AbstractContextManager[Any]:
        if self._is_first_micro_batch:  # as DDP does, so that only rank 0's buffers need saving
            self.share_buffers()
        self._is_first_micro_batch = now
        return nullcontext()  # each micro-batch is reduced, or a rank would hold all gradients

    def gradients(self) -> list[Tensor]:
        return [self.own_part(gradient) for gradient in super().gradients()]

    def _gradient_norms(self) -> Sequence[Tensor]:
        own = torch.stack([*super()._gradient_norms(), torch.zeros((), device=self.ranks.device)])
        return [self.ranks.sum(own.square().sum()).sqrt()]

    @contextmanager
    def whole_gradients(self) -> Iterator[None]:
        # A sharded tensor lacks many operations, and noise would repeat in each rank's part.
        weights: list[Any] = self._parameters
        for weight in (weight for weight in weights if weight.grad is not None):
            weight.grad = weight.grad.full_tensor()
        with WholeWeights():
            yield
        for weight in (weight for weight in weights if weight.grad is not None):
            weight.grad = self.like(weight, weight.grad)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self._all_gather.is_on = False
        with super().evaluating():
            yield

    def _end_evaluation(self) -> None:
        self._all_gather.is_on = True
        super()._end_evaluation()
        for unit in self._units:  # without a backward pass, gathered weights would stay
            unit.reshard()

    def own_part(self, tensor: Tensor) -> Tensor:
        with torch.no_grad():
            return tensor.to_local() if isinstance(tensor, DTensor) else tensor.detach()

    def for_saving(self, state: Any) -> Any:
        # By number, since PyTorch renames some keys of a user's module and fails on others.
        numbered = nn.Module()
        for number, tensor in enumerate(tensors_in(state)):
            if isinstance(tensor, DTensor):
                numbered.register_buffer(str(number), tensor.detach())
        gathered = iter(get_model_state_dict(numbered, options=ON_MAIN_ALONE).values())
        if self.ranks.is_main:
            state = map_tensors(state, lambda t: next(gathered) if isinstance(t, DTensor) else t)
        return super().for_saving(state)

    def like(self, own: Tensor, value: Tensor) -> Tensor:
        if not isinstance(own, DTensor):
            return super().like(own, value)
        shard = distribute_tensor(value, own.device_mesh, own.placements, src_data_rank=None)
        return shard.clone()  # a view would keep the whole

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # Not set_model_state_dict, which silently cuts a weight of another shape to size.
        own, shards = self.module.state_dict(), {}
        for key, value in state.items():
            shards[key] = broadcast_tensors(value, self.ranks)
            if isinstance(own.get(key), DTensor):
                shards[key] = self.like(own[key], shards[key])
        with explaining_misfit_weights():
            self.module.load_state_dict(with_versions(shards, versions_for(self.module, state)))


def _refuse_what_cannot_be_sharded(model: nn.Module) -> None:
    for name, weight in model.named_parameters():
        if weight.ndim == 0:
            raise UsageError(
                f"distributed=fsdp can't shard the scalar parameter {name}. "
                "Give it the shape (1,), or use distributed=zero."
            )
        if weight._backward_hooks or weight._post_accumulate_grad_hooks:  # no public way
            raise UsageError(
                f"distributed=fsdp replaces {name} by a sharded parameter, "
                "which would lose its gradient hooks. Use distributed=zero or ddp."
            )


def _refuse_mixed_types(model: nn.Module, units: dict[str, nn.Module]) -> None:
    trainable = {weight: name for name, weight in model.named_parameters() if weight.requires_grad}
    groups = [
        [weight for weight in unit.parameters() if weight in trainable] for unit in units.values()
    ]
    in_units = {weight for group in groups for weight in group}
    for group in (*groups, [weight for weight in trainable if weight not in in_units]):
        if len(by_type := {weight.dtype: trainable[weight] for weight in group}) > 1:
            kinds = " and ".join(f"{name} is {dtype}" for dtype, name in by_type.items())
            raise UsageError(
                "distributed=fsdp needs one type for the weights that it shards together, "
                f"but {kinds}. Use distributed=zero or ddp."
            )


def _without_views(_unit: nn.Module, _inputs: Any, outputs: Any) -> Any:
    """Copy outputs that are views: an in-place activation would drop FSDP's backward hook."""
    if not any(map(_is_view, tensors_in(outputs))):
        return outputs
    return map_tensors(outputs, lambda tensor: tensor.clone() if _is_view(tensor) else tensor)


def _is_view(tensor: Tensor) -> bool:
    return tensor.requires_grad and tensor._base is not None  # no public way
