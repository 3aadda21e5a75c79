"""The pass over a split that scores it."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from truestep.data.loader import Loader, LocalBatch
from truestep.distributed.replica import Replica
from truestep.engine.averaging import Ema, ScheduleFree
from truestep.engine.gradient_cache import JoinedOutputs
from truestep.engine.metrics import Accumulator
from truestep.engine.virtual_ranks import VirtualRanks
from truestep.errors import Diverged
from truestep.task import Batch, Scores, Task
from truestep.utils import randomness
from truestep.utils.signals import StopRequest

State = dict[str, Any]  # an accumulator's
Average = Ema | ScheduleFree  # weights that are scored and shipped in place of those in training


@contextmanager
def scoring(model: Replica, average: Average | None) -> Iterator[None]:
    """Inside, `model.module` is the model that is scored and shipped."""
    with average.applied() if average else nullcontext(), model.evaluating():
        yield


@dataclass
class Evaluator:
    """Scores a split, and any further ones, in fp32 whatever the precision of training."""

    split: str
    model: Replica
    task: Task
    loader: Loader | None  # None if the split is just the further ones together
    average: Average | None = None
    stop: StopRequest = field(default_factory=StopRequest)
    further: Mapping[str, Loader] = field(default_factory=dict)

    def validate(self, step: int, total_steps: int) -> dict[str, float]:
        """The metrics of a run in training, which a loss that is not finite ends."""
        scores = self.score(step, total_steps).metrics
        for split in (self.split, *self.further):
            if not math.isfinite(loss := scores[f"{split}/loss"]):
                raise Diverged(f"At step {step} {split}/loss is not finite ({loss}).")
        return scores

    def score(self, step: int, total_steps: int, *, in_detail: bool = False) -> Scores:
        ranks = self.model.ranks
        with scoring(self.model, self.average):
            states = {
                name: self._states(one, step, total_steps) for name, one in self.further.items()
            }
            own = self._states(self.loader, step, total_steps) if self.loader else _pooled(states)
            scores = self._finalise(own, self.split, in_detail)
            for name in self.further:
                scores.metrics |= self._finalise(states[name], name, in_detail=False).metrics
        return ranks.from_main(scores)  # the ranks must agree on the best and on stopping

    def _finalise(self, states: list[State], split: str, in_detail: bool) -> Scores:
        randomness.seed_all(0, self.model.ranks.device)  # for a score that draws, as k-means does
        return Accumulator(self.task).finalise(states, split, in_detail=in_detail)

    def _states(self, loader: Loader, step: int, total_steps: int) -> list[State]:
        """Each rank's totals over one split."""
        while True:
            randomness.seed_all(0, self.model.ranks.device)  # whichever splits came before
            try:
                return self.model.ranks.gather(self._accumulate(loader, step, total_steps).state())
            except (RuntimeError, MemoryError) as error:
                if not loader.shrink_after(error):
                    raise

    def _accumulate(self, loader: Loader, step: int, total_steps: int) -> Accumulator:
        accumulator = Accumulator(self.task, self.model.module)
        virtual_ranks = VirtualRanks(loader, self.model.ranks)
        for index, local in enumerate(loader):
            # A cluster won't wait for a long evaluation. The resumed run does it again.
            if index and self.model.ranks.any(bool(self.stop))[0]:
                raise self.stop.interruption()
            passes = virtual_ranks.passes(local.at(step, total_steps), -1 - index)
            if local.whole:
                self._add_whole(local, passes, accumulator)
            else:
                for batch in passes:
                    self.model.evaluation_pass(partial(self._add, batch, accumulator))
        return accumulator

    def _add(self, batch: Batch, accumulator: Accumulator) -> None:
        outputs = self.task.forward(self.model.module, batch)
        if not batch.is_dummy:
            accumulator.add(outputs, batch)

    def _add_whole(self, local: LocalBatch, passes: Iterable[Batch], into: Accumulator) -> None:
        own_outputs = [self.task.forward(self.model.module, batch) for batch in passes]
        joined = JoinedOutputs(local, own_outputs, self.model.ranks)
        if self.model.ranks.is_main and local.whole:
            into.add(joined.outputs, local.whole)


def _pooled(by_split: Mapping[str, list[State]]) -> list[State]:
    """As one split's, with the items of each after those of the one before."""
    return [
        state | {"items": [((number, position), item) for position, item in state["items"]]}
        for number, states in enumerate(by_split.values())
        for state in states
    ]
