"""The model in shards, through FSDP2, with guards against what that would get wrong silently."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.overrides import TorchFunctionMode

from truestep.distributed.ranks import Ranks, broadcast_tensors
from truestep.distributed.replica import Replica, Scope
from truestep.errors import UsageError, listed
from truestep.storage.state_dicts import versions_for, with_versions
from truestep.utils.modules import explaining_misfit_weights, make_contiguous, repeated_blocks
from truestep.utils.tensors import graph_nodes, is_plain, map_tensors, tensors_in

FIX = "Use distributed=zero or ddp, under which this run can resume too."
USED_OUTSIDE_BLOCK = (
    "distributed=fsdp gathers a block's weights only while that block is called, "
    f"but the model or the task uses some from outside. {FIX}"
)
ON_MAIN_ALONE = StateDictOptions(full_state_dict=True, cpu_offload=True)
NEED_NO_VALUES = ("__get__", "__set__", "__hash__", "dim", "size", "numel", "requires_grad_")
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}  # by their size


class StaleWeight(nn.Parameter):
    """What a plain reference to a weight points at once FSDP has replaced it. Using it raises."""

    stands_for: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs or {})
        if next(tensors_in(result), None) is None:  # a shape or a type is still right
            return result
        stale = next(one for one in tensors_in((args, kwargs)) if isinstance(one, cls))
        raise UsageError(
            f"distributed=fsdp has replaced {stale.stands_for} by a sharded parameter, but the "
            f"model or the task uses a reference to the old one. Read it from its module. {FIX}"
        )


class Lockstep:
    """Raises if the ranks take different paths through the model.

    FSDP pairs up the ranks' collectives by their order alone, so it would mix up their weights.
    """

    def __init__(self, model: nn.Module, blocks: dict[str, nn.Module], ranks: Ranks) -> None:
        self._model, self._ranks = model, ranks
        self._names: dict[int, str] = {}  # of the gathered weights, which a forward pass makes
        self._is_running = False
        for name, block in blocks.items():
            block.register_forward_pre_hook(partial(self._before_gathering, name), prepend=True)
            block.register_forward_pre_hook(partial(self._name_weights, f"{name}."))

    def _before_gathering(self, name: str, *_: Any) -> None:
        if self._is_running:  # and not a recomputation in backward
            self._agree([name], "call")

    def _name_weights(self, prefix: str, module: nn.Module, *_: Any) -> None:
        for name, weight in module.named_parameters():
            self._names[id(weight)] = prefix + name

    def run(self, compute: Callable[[], Any]) -> Any:
        """Run a forward pass, and compare the blocks and the weights that each rank used."""
        self._name_weights("", self._model)
        self._is_running = True
        try:
            result = compute()
        except RuntimeError as error:
            if "DTensor" in str(error):  # mixing it with a tensor raises a plain RuntimeError
                raise UsageError(USED_OUTSIDE_BLOCK) from error
            raise
        finally:
            self._is_running = False
        self._agree([], "call")
        if isinstance(result, Tensor) and torch.is_grad_enabled():
            leaves = [node.variable for node in graph_nodes(result) if hasattr(node, "variable")]
            if any(isinstance(leaf, DTensor) for leaf in leaves):
                raise UsageError(USED_OUTSIDE_BLOCK)
            self._agree(sorted(self._names.get(id(leaf), "") for leaf in leaves), "use")
        return result

    def _agree(self, names: list[str], verb: str) -> None:
        """Raise unless all ranks give the same names."""
        names = [name for name in names if name]
        checksum = zlib.crc32(repr(names).encode())
        extremes = torch.tensor([checksum, -checksum])
        dist.all_reduce(extremes, dist.ReduceOp.MAX)
        if extremes.sum() == 0:
            return
        by_rank = [set(theirs) for theirs in self._ranks.gather(names)]
        differing = sorted(set.union(*by_rank) - set.intersection(*by_rank))
        raise UsageError(
            f"distributed=fsdp can't train this model: some ranks {verb} {listed(differing, 4)} "
            f"where others don't, as with experts or dropped layers. {FIX}"
        )


class ReplacedWeights:
    """Follows the weights that FSDP replaces by shards, and in a forward pass by gathered copies.

    It carries over the attributes that a model sets on them, and raises on a write to a copy.
    """

    def __init__(self, model: nn.Module, units: dict[str, nn.Module], ranks: Ranks) -> None:
        """Record the weights. Call this before the model is sharded."""
        self._model, self._ranks = model, ranks
        named = dict(model.named_parameters())
        self._attributes = {name: dict(vars(weight)) for name, weight in named.items()}
        # Weakly, or the device would come to hold them all while they are sharded.
        self._originals = WeakValueDictionary(
            {name: weight for name, weight in named.items() if type(weight) is nn.Parameter}
        )
        self._shards: dict[str, Any] = {}
        self._differs: list[tuple[str, Tensor]] | None = None  # during a forward pass
        for name, unit in units.items():  # around the user's own hooks, and inside FSDP's
            unit.register_forward_pre_hook(partial(self._give_attributes, name), prepend=True)
            unit.register_forward_hook(partial(self._compare, name))

    def after_sharding(self) -> None:
        self._shards = dict(self._model.named_parameters())
        self._give_attributes("", self._model)
        for name, weight in self._originals.items():
            vars(weight)["stands_for"] = name
            weight.__class__ = StaleWeight

    def run(self, compute: Callable[[], Any]) -> Any:
        """Run a forward pass, and raise if it changes a gathered weight, even through `.data`."""
        self._differs = []
        self._give_attributes("", self._model)
        result = compute()
        self._compare("", self._model)
        differs, self._differs = self._differs, None
        flags = torch.stack([flag for _, flag in differs]).tolist() if differs else []
        if changed := [name for (name, _), flag in zip(differs, flags, strict=True) if flag]:
            raise UsageError(
                f"A forward pass changes {listed(list(dict.fromkeys(changed)), 4)} in place, which "
                f"distributed=fsdp would forget, since a forward pass gets a copy. {FIX}"
            )
        return result

    @torch.compiler.disable
    def _give_attributes(self, prefix: str, module: nn.Module, *_: Any) -> None:
        for name, weight in module.named_parameters(prefix):
            for key, value in self._attributes.get(name, {}).items():
                vars(weight).setdefault(key, value)

    @torch.compiler.disable
    @torch.no_grad()
    def _compare(self, prefix: str, module: nn.Module, *_: Any) -> None:
        """Record for each gathered weight whether it still equals its shard."""
        if self._differs is None:  # a recomputation in backward
            return
        for name, weight in module.named_parameters(prefix):
            shard = self._shards.get(name, weight)
            if shard is not weight and (own := shard.to_local()).numel():
                part = weight.chunk(self._ranks.world_size)[self._ranks.rank]
                self._differs.append((name, (_bits(part) != _bits(own)).any()))


def _bits(tensor: Tensor) -> Tensor:
    """View a tensor as integers, so that a NaN equals itself."""
    return tensor.reshape(-1).view(INTEGERS.get(tensor.itemsize, torch.int64))


class WholeWeights(TorchFunctionMode):
    """Gives each operation whole weights. A shard's `norm().item()` would be of that part."""

    def __init__(self) -> None:
        super().__init__()
        self._viewed: list[Tensor] = []  # gathered copies, to which a later write would go

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor not in types or func.__name__ in NEED_NO_VALUES:
            return func(*args, **(kwargs or {}))
        copies: list[Tensor] = []

        def gathered(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, DTensor):
                return tensor
            copies.append(tensor.full_tensor().clone())
            return copies[-1]

        args, kwargs = map_tensors((args, kwargs or {}), gathered)
        result = func(*args, **kwargs)
        self._refuse_writes(copies)
        storages = {one.untyped_storage() for one in tensors_in(result) if is_plain(one)}
        self._viewed += [one for one in copies if one.untyped_storage() in storages]
        return result

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._refuse_writes(self._viewed)

    @staticmethod
    def _refuse_writes(copies: list[Tensor]) -> None:
        if any(one._version for one in copies):  # no public way
            raise UsageError(
                "Under distributed=fsdp the task's before_step reads copies of the weights, so it "
                f"can't change them. Do that in after_update. {FIX}"
            )


class FullySharded(Replica):
    """Shards a model that is on the CPU. The device gathers one unit's weights at a time."""

    is_sharded = True

    def __init__(
        self, model: nn.Module, ranks: Ranks, kept_in_eval: Sequence[str], layers: Sequence[str]
    ) -> None:
        """Make a unit of each of the model's repeated blocks, and of each of the `layers`."""
        _refuse_what_cannot_be_sharded(model)
        make_contiguous(model.parameters())  # FSDP can't shard channels-last
        ranks.broadcast(weight.data for weight in model.parameters())
        named_layers = {name: model.get_submodule(name) for name in layers}
        units = _without_tied_weights(model, repeated_blocks(model) | named_layers)
        _refuse_mixed_types(model, units)
        for unit in units.values():
            unit.register_forward_hook(_without_views)
        mesh = init_device_mesh(ranks.device.type, (ranks.world_size,))
        self._scope = Scope(model)
        self._replaced = ReplacedWeights(model, units, ranks)
        self._units = [fully_shard(unit, mesh=mesh) for unit in [*units.values(), self._scope]]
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
        self._units[-1].set_requires_gradient_sync(now)
        return nullcontext()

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

    def _end_evaluation(self) -> None:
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


def _without_tied_weights(model: nn.Module, units: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """Keep the units without tied weights. A tied one is sharded with the rest of the model."""
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    separate = {}
    for name, unit in units.items():
        inside = Counter(weight for _, weight in unit.named_parameters(remove_duplicate=False))
        if all(uses[weight] == count for weight, count in inside.items()):
            separate[name] = unit
    return separate
