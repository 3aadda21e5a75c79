"""The pass over a split that scores it."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial

from truestep import randomness
from truestep.contracts import Batch, Scores, Task
from truestep.engine.accumulator import Accumulator
from truestep.engine.ema import Ema
from truestep.engine.joined_outputs import JoinedOutputs
from truestep.engine.loader import Loader, LocalBatch
from truestep.engine.replica import Replica
from truestep.engine.schedule_free import ScheduleFree
from truestep.engine.virtual_ranks import VirtualRanks
from truestep.errors import Diverged
from truestep.signals import StopRequest

Average = Ema | ScheduleFree  # weights that are scored and shipped in place of those in training


@contextmanager
def scoring(model: Replica, average: Average | None) -> Iterator[None]:
    """Inside, `model.bare` is the model that is scored and shipped."""
    with average.applied() if average else nullcontext(), model.evaluating():
        yield


@dataclass
class Evaluator:
    """Scores one split, in fp32 whatever the precision of training."""

    split: str
    model: Replica
    task: Task
    loader: Loader
    average: Average | None = None
    stop: StopRequest = field(default_factory=StopRequest)

    def validate(self, step: int, total_steps: int) -> dict[str, float]:
        """The metrics of a run in training, which a loss that is not finite ends."""
        scores = self.score(step, total_steps).metrics
        if not math.isfinite(loss := scores[f"{self.split}/loss"]):
            raise Diverged(f"At step {step} {self.split}/loss is not finite ({loss}).")
        return scores

    def score(self, step: int, total_steps: int) -> Scores:
        ranks = self.model.ranks
        while True:
            try:
                with scoring(self.model, self.average):
                    accumulator = self._accumulate(step, total_steps)
                    randomness.seed_all(0, ranks.device)  # for a score that draws, as k-means does
                    scores = accumulator.finalise(ranks.gather(accumulator.state()), self.split)
                return ranks.from_main(scores)  # the ranks must agree on the best and on stopping
            except (RuntimeError, MemoryError) as error:
                if not self.loader.shrink_after(error):
                    raise

    def _accumulate(self, step: int, total_steps: int) -> Accumulator:
        accumulator = Accumulator(self.task, self.model.bare)
        virtual_ranks = VirtualRanks(self.loader, self.model.ranks)
        for index, local in enumerate(self.loader):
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
        outputs = self.task.forward(self.model.bare, batch)
        if not batch.filler:
            accumulator.add(outputs, batch)

    def _add_whole(self, local: LocalBatch, passes: Iterable[Batch], into: Accumulator) -> None:
        own_outputs = [self.task.forward(self.model.bare, batch) for batch in passes]
        joined = JoinedOutputs(local, own_outputs, self.model.ranks)
        if self.model.ranks.is_main and local.whole:
            into.add(joined.outputs, local.whole)
