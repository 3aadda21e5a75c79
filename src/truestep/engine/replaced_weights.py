"""FSDP replaces each weight by a shard, and in a pass by a gathered copy. This keeps what a model
hangs on its weights, and names what would be lost without a word."""

from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from truestep.engine.ranks import Ranks
from truestep.engine.stale_weight import MEND, StaleWeight
from truestep.errors import UsageError, listed

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}  # by their size


class ReplacedWeights:
    def __init__(self, model: nn.Module, units: dict[str, nn.Module], ranks: Ranks) -> None:
        """Before the model is sharded."""
        self._model, self._ranks = model, ranks
        named = dict(model.named_parameters())
        self._attributes = {name: dict(vars(weight)) for name, weight in named.items()}
        # Weakly, or the device would come to hold them all while they are sharded.
        self._originals = WeakValueDictionary(
            {name: weight for name, weight in named.items() if type(weight) is nn.Parameter}
        )
        self._shards: dict[str, Any] = {}
        self._differs: list[tuple[str, Tensor]] | None = None  # in a pass
        for name, unit in units.items():  # around the user's own hooks, and inside FSDP's
            unit.register_forward_pre_hook(partial(self._give_attributes, name), prepend=True)
            unit.register_forward_hook(partial(self._compare, name))

    def after_sharding(self) -> None:
        self._shards = dict(self._model.named_parameters())
        self._give_attributes("", self._model)
        for name, weight in self._originals.items():
            vars(weight)["stands_for"] = name
            weight.__class__ = StaleWeight

    def begin_pass(self) -> None:
        self._differs = []
        self._give_attributes("", self._model)

    def end_pass(self) -> None:
        """By value, since a write through `.data` leaves no other trace."""
        self._compare("", self._model)
        differs, self._differs = self._differs or [], None
        flags = torch.stack([flag for _, flag in differs]).tolist() if differs else []
        if changed := [name for (name, _), flag in zip(differs, flags, strict=True) if flag]:
            raise UsageError(
                f"A pass changes {listed(list(dict.fromkeys(changed)), 4)} in place, which "
                f"distributed=fsdp would forget, since a pass gets a copy. {MEND}"
            )

    @torch.compiler.disable
    def _give_attributes(self, prefix: str, module: nn.Module, *_: Any) -> None:
        for name, weight in module.named_parameters(prefix):
            for key, value in self._attributes.get(name, {}).items():
                vars(weight).setdefault(key, value)

    @torch.compiler.disable
    @torch.no_grad()
    def _compare(self, prefix: str, module: nn.Module, *_: Any) -> None:
        if self._differs is None:  # a recomputation in backward
            return
        for name, weight in module.named_parameters(prefix):
            shard = self._shards.get(name, weight)
            if shard is not weight and (own := shard.to_local()).numel():
                part = weight.chunk(self._ranks.world_size)[self._ranks.rank]
                self._differs.append((name, (_bits(part) != _bits(own)).any()))


def _bits(tensor: Tensor) -> Tensor:
    """So that a NaN equals itself."""
    return tensor.reshape(-1).view(INTEGERS.get(tensor.itemsize, torch.int64))
