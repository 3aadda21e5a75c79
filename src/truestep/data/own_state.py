"""The state that a user's datasets and collate function change as they are read."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch.utils.data import Dataset

from truestep.state.reachable import Reachable
from truestep.state.snapshot import Snapshot, small_tensors


class OwnState:
    """All of the collate function's state, and the private generators of the datasets.

    No checkpoint holds it, since it may live in workers. But evaluation and checks put it back.
    A dataset's other state is left alone: it is usually a cache, and may be very large.
    """

    def __init__(self, datasets: Mapping[str, Any] | None = None, collate: Any = None) -> None:
        roots = {f"the {split} dataset": one for split, one in (datasets or {}).items()}
        self.generators = Reachable({"collate": collate, **roots}).generators
        owners = Reachable({"collate": collate}).owners.values()
        self.collate = None if any(isinstance(one, Dataset) for one in owners) else collate
        self.rewind = self._snapshot().restore  # to how the user gave it

    def __bool__(self) -> bool:
        return bool(self.generators) or self.collate is not None

    def _snapshot(self) -> Snapshot:
        found = Reachable({"collate": self.collate})
        found.generators |= self.generators
        return Snapshot(found, small_tensors(found))

    @contextmanager
    def kept(self) -> Iterator[Snapshot]:
        """Put back all that happens to it inside."""
        snapshot = self._snapshot()
        try:
            yield snapshot
        finally:
            snapshot.restore()
