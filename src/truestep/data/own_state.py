"""The state that a user's datasets and collate function change as they are read."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch.utils.data import Dataset

from truestep.data.epochs import Epochs
from truestep.state.reachable import Reachable
from truestep.state.snapshot import Snapshot, small_tensors


class OwnState:
    """All of the collate function's state, and the private generators of the datasets.

    No checkpoint holds it, since it may live in workers. But evaluation and checks put it back.
    A dataset's other state is left alone: it is usually a cache, and may be very large.
    """

    def __init__(
        self,
        datasets: Mapping[str, Any] | None = None,
        collate: Any = None,
        epochs: Sequence[Epochs] = (),  # of the datasets that training takes from epoch to epoch
    ) -> None:
        roots = {f"the {split} dataset": one for split, one in (datasets or {}).items()}
        self.generators = Reachable({"collate": collate, **roots}).generators
        owners = Reachable({"collate": collate}).owners.values()
        self.collate = None if any(isinstance(one, Dataset) for one in owners) else collate
        self._epochs = epochs
        self.rewind = self._way_back(self._snapshot())  # to how the first epoch began
        self.order: Epochs | None = None  # of the training loader's samplers
        self.samplers: list[Any] = []

    def __bool__(self) -> bool:
        return bool(self.generators) or self.collate is not None

    def _snapshot(self) -> Snapshot:
        found = Reachable({"collate": self.collate})
        found.generators |= self.generators
        return Snapshot(found, small_tensors(found))

    def _way_back(self, snapshot: Snapshot) -> Callable[[], None]:
        """Return what restores a snapshot and its epochs, since `set_epoch` may draw numbers."""
        places = [(epochs, epochs.at) for epochs in self._epochs]

        def restore() -> None:
            for epochs, place in places:
                if place:
                    epochs.go_to(*place)
            snapshot.restore()

        return restore

    def leave(self) -> None:
        """End the run's use of the datasets and the sampler."""
        for epochs in filter(None, [self.order, *self._epochs]):  # the sampler moves the others
            epochs.leave()

    @contextmanager
    def kept(self) -> Iterator[Snapshot]:
        """Put back all that happens to it inside."""
        restore = self._way_back(snapshot := self._snapshot())
        try:
            yield snapshot
        finally:
            restore()
