"""The part of a checkpoint that holds each rank's state outside `state_dict()`."""

from typing import Any

from torch import nn

from truestep.distributed.ranks import Ranks
from truestep.engine.optimizer_state import NamedOptimizerState, StateOfSet
from truestep.state.attributes import Attributes


class SavedAttributes:
    """Saves rank 0's attributes, and of each other rank those that differ from them."""

    def __init__(
        self,
        model: nn.Module,
        task: object,
        ranks: Ranks,
        optimizer: NamedOptimizerState | StateOfSet | None = None,
    ) -> None:
        roots = {"model": model, "task": task}
        for number, one in enumerate(optimizer.local_optimizers() if optimizer else ()):
            if not type(one).__module__.startswith(("torch.", "truestep.")):
                roots[f"optimizer {number + 1}" if number else "optimizer"] = one
        self._ranks = ranks
        self.own = Attributes(roots, ranks.device, optimizer.saved_objects() if optimizer else ())
        self.unrestored: list[str] = []  # what the last load has left other than it was saved

    def state_dict(self) -> dict[str, Any]:
        """Return the state. Every rank must call this."""
        state, digests = self.own.state_dict()
        if self._ranks.world_size == 1:
            return state
        of_main = self._ranks.from_main(digests)
        own = {k: v for k, v in state["values"].items() if digests[k] != of_main.get(k)}
        lacking = [place for place in of_main if place not in digests]
        by_rank = self._ranks.gather({"values": own, "lacking": lacking})
        differ = any(theirs["values"] or theirs["lacking"] for theirs in by_rank)
        return state | {"ranks": by_rank} if differ else state

    def load_state_dict(self, state: dict[str, Any], *, rewinds: bool = False) -> None:
        """Load this rank's state. On another number of ranks, all take rank 0's."""
        if len(by_rank := state.get("ranks", ())) == self._ranks.world_size:
            own = by_rank[self._ranks.rank]
            shared = {k: v for k, v in state["values"].items() if k not in own["lacking"]}
            state = state | {"values": shared | own["values"]}
        self.unrestored = self.own.load_state_dict(state, rewinds=rewinds)
