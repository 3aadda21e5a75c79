"""FSDP pairs up the ranks' exchanges by their order alone, so all must take one path in a model.

If they don't, it mixes up weights or gradients without an error. This stops the run instead.
"""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from truestep.engine.ranks import Ranks
from truestep.engine.stale_weight import MEND
from truestep.errors import UsageError, listed
from truestep.tensors import graph_nodes

REACHES_IN = (
    "distributed=fsdp gathers a block's weights only while that block is called, "
    f"but the model or the task uses some from outside. {MEND}"
)


class Lockstep:
    def __init__(self, model: nn.Module, blocks: dict[str, nn.Module], ranks: Ranks) -> None:
        self._model, self._ranks = model, ranks
        self._names: dict[int, str] = {}  # of the gathered weights, which only exist in a pass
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
        self._name_weights("", self._model)
        self._is_running = True
        try:
            result = compute()
        except RuntimeError as error:
            if "DTensor" in str(error):
                raise UsageError(REACHES_IN) from error
            raise
        finally:
            self._is_running = False
        self._agree([], "call")
        if isinstance(result, Tensor) and torch.is_grad_enabled():
            leaves = [node.variable for node in graph_nodes(result) if hasattr(node, "variable")]
            if any(isinstance(leaf, DTensor) for leaf in leaves):
                raise UsageError(REACHES_IN)
            self._agree(sorted(self._names.get(id(leaf), "") for leaf in leaves), "use")
        return result

    def _agree(self, names: list[str], verb: str) -> None:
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
            f"where others don't, as with experts or dropped layers. {MEND}"
        )
