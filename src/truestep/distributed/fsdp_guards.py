"""Guards against what FSDP would get wrong in silence."""

import zlib
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from truestep.distributed.ranks import Ranks
from truestep.errors import UsageError, listed
from truestep.utils.tensors import as_integers, graph_nodes, is_plain, map_tensors, tensors_in

FIX = "Use distributed=zero or ddp, under which this run can resume too."
USED_OUTSIDE_BLOCK = (
    "distributed=fsdp gathers a block's weights only while that block is called, "
    f"but the model or the task uses some from outside. {FIX}"
)
END = ""  # of a forward pass, in place of a unit's name
NEED_NO_VALUES = ("__get__", "__set__", "__hash__", "dim", "size", "numel", "requires_grad_")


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
    Each rank announces each unit that it calls. It waits for the answer only if it leaves the one
    path that all have taken so far, so a model with a fixed path never waits between its units.
    """

    def __init__(self, model: nn.Module, blocks: dict[str, nn.Module], ranks: Ranks) -> None:
        self._model, self._ranks = model, ranks
        self._names: dict[int, str] = {}  # of the gathered weights, which a forward pass makes
        self._is_running = False
        self._numbers = {name: number for number, name in enumerate([*blocks, END])}
        self._previous = END
        self._seen_after = defaultdict[str, set[str]](set)  # the units that have followed each
        self._announcements: list[Any] = []
        for name, block in blocks.items():
            block.register_forward_pre_hook(partial(self._before_gathering, name), prepend=True)
            block.register_forward_pre_hook(partial(self._name_weights, f"{name}."))

    def _before_gathering(self, name: str, *_: Any) -> None:
        if self._is_running:  # and not a recomputation in backward
            self._announce(name)

    def _announce(self, name: str) -> None:
        extremes = torch.tensor([self._numbers[name], -self._numbers[name]])
        self._announcements.append(dist.all_reduce(extremes, dist.ReduceOp.MAX, async_op=True))
        if name == END or self._seen_after[self._previous] != {name}:
            while self._announcements:
                self._announcements.pop().wait()
            if extremes.sum():
                names = [one for one, number in self._numbers.items() if number in extremes.abs()]
                raise _other_paths("call", [one for one in names if one != END])
            self._seen_after[self._previous].add(name)
        self._previous = name

    def _name_weights(self, prefix: str, module: nn.Module, *_: Any) -> None:
        for name, weight in module.named_parameters():
            self._names[id(weight)] = prefix + name

    def run(self, compute: Callable[[], Any]) -> Any:
        """Run a forward pass, and compare the blocks and the weights that each rank used."""
        self._name_weights("", self._model)
        self._is_running, self._previous = True, END
        try:
            result = compute()
        except RuntimeError as error:
            if "DTensor" in str(error):  # mixing it with a tensor raises a plain RuntimeError
                raise UsageError(USED_OUTSIDE_BLOCK) from error
            raise
        finally:
            self._is_running = False
        self._announce(END)
        if isinstance(result, Tensor) and torch.is_grad_enabled():
            leaves = [node.variable for node in graph_nodes(result) if hasattr(node, "variable")]
            if any(isinstance(leaf, DTensor) for leaf in leaves):
                raise UsageError(USED_OUTSIDE_BLOCK)
            self._agree_on_weights(sorted(self._names.get(id(leaf), "") for leaf in leaves))
        return result

    def _agree_on_weights(self, names: list[str]) -> None:
        names = [name for name in names if name]
        checksum = zlib.crc32(repr(names).encode())
        extremes = torch.tensor([checksum, -checksum])
        dist.all_reduce(extremes, dist.ReduceOp.MAX)
        if extremes.sum() == 0:
            return
        by_rank = [set(theirs) for theirs in self._ranks.gather(names)]
        raise _other_paths("use", sorted(set.union(*by_rank) - set.intersection(*by_rank)))


def _other_paths(verb: str, names: list[str]) -> UsageError:
    return UsageError(
        f"distributed=fsdp can't train this model: some ranks {verb} {listed(names, 4)} "
        f"where others don't, as with experts or dropped layers. {FIX}"
    )


class ReplacedWeights:
    """Follows the weights that FSDP replaces by shards, and in a forward pass by gathered copies.

    It carries over the attributes that a model sets on them, and raises on a write to a copy.
    """

    def __init__(
        self, model: nn.Module, units: dict[str, nn.Module], ranks: Ranks, *, gathers_bf16: bool
    ) -> None:
        """Record the weights. Call this before the model is sharded."""
        self._model, self._ranks, self._gathers_bf16 = model, ranks, gathers_bf16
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
                differs = (as_integers(part) != as_integers(own)).any()
                if self._gathers_bf16 and own.dtype == torch.float32:  # except in evaluation
                    differs &= (as_integers(part) != as_integers(own.bfloat16().float())).any()
                self._differs.append((name, differs))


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
