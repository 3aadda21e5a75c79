"""Running the fixed parts of a global batch as if each had a rank to itself."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from truestep.data.loader import Loader, LocalBatch
from truestep.distributed.ranks import Ranks
from truestep.engine.running_state import RunningState
from truestep.task import Batch
from truestep.utils import randomness


class VirtualRanks:
    """Each part has generators of its own, and starts from the same running state.

    What the first part makes of that state is kept, as DistributedDataParallel keeps rank 0's.
    """

    def __init__(self, loader: Loader, ranks: Ranks, running: RunningState | None = None) -> None:
        self.count, self._seed = loader.layout.virtual_ranks, loader.sampler.seed
        self._ranks, self._running = ranks, running

    def passes(self, local: LocalBatch, number: int) -> Iterable[Batch]:
        """Its micro-batches, each when all is set for it. `number` counts the global batches."""
        return self._by_parts(local, number) if self.count else local.micro_batches

    def _by_parts(self, local: LocalBatch, number: int) -> Iterator[Batch]:
        pairs = zip(local.slices, local.micro_batches, strict=True)
        parts = [(part, list(own)) for part, own in groupby(pairs, lambda pair: pair[0].part)]
        running = self._running if len(parts) > 1 else None
        before, after = running and running.capture(), None
        phase = local.micro_batches[0].phase
        for part, own in parts:
            self._seed_generators(number, phase, part)
            yield from (batch for _, batch in own)
            if running and before:
                after = after or running.capture()
                running.restore(after if own is parts[-1][1] else before)
        if self._running:
            self._running.share(self._ranks)
        self._seed_generators(number, phase, "all")  # for what follows, which all ranks do alike

    def seed_of(self, number: int, phase: str | None, part: object) -> int:
        return randomness.derive_seed("virtual rank", self._seed, number, str(phase), str(part))

    def _seed_generators(self, number: int, phase: str | None, part: object) -> None:
        randomness.seed_all(self.seed_of(number, phase, part), self._ranks.device)
