"""Taking a user's dataset or sampler to any epoch, as a plain loop would find it there."""

from collections.abc import Callable, Sized
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from torch import nn
from torch.utils.data import Dataset

from truestep.data.items import ItemReader
from truestep.errors import UsageError
from truestep.state.generators import is_unseeded, seed_anew
from truestep.state.reachable import MOST_ITEMS, Reachable, held_by
from truestep.state.snapshot import Snapshot
from truestep.utils import randomness

KEPT_BYTES = 2**26  # a tensor or an array up to this size may be an order that is shuffled in place


class Epochs:
    """Begins an object's epochs in turn, each with global generators that follow from the seed.

    An epoch may depend on the earlier ones, through a counter or a private generator. So none is
    skipped, and the way back leads through the state in which the object was given.
    """

    def __init__(
        self,
        owner: object,
        begin: Callable[[int, int], Any],  # takes the seed and the epoch
        observe: Callable[[Any], object],  # tells epochs apart, given what `begin` returned
    ) -> None:
        self.owner, self._begin, self._observe = owner, begin, observe
        self.at: tuple[int, int] | None = None  # the seed and the epoch
        self._as_given = self._snapshot()
        self.generators = self._as_given.found.generators
        self.first = observe(self.go_to(0, 0))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_as_given": None}  # a worker stays in its epoch

    def _snapshot(self) -> Snapshot:
        roots = {"it": self.owner}
        others = held_by(
            roots, nn.Module if isinstance(self.owner, Dataset) else nn.Module | Dataset
        )
        found = Reachable(roots, shared=False, skipped=others)
        found.generators = Reachable(roots, skipped=others).private_generators()
        found.arrays = {path: array for path, array in found.arrays.items() if array.ndim <= 2}
        small = {t for t in found.tensors.values() if t.ndim <= 2 and t.nbytes < KEPT_BYTES}
        return Snapshot(found, small, KEPT_BYTES)

    def go_to(self, seed: int, epoch: int) -> Any:
        """Return what `begin` returns for this epoch of a run with this seed."""
        if self.at and (self.at[0] != seed or self.at[1] > epoch):
            self.rewind()
        for number in range(self.at[1] + 1 if self.at else 0, epoch + 1):
            self.enter(seed, number)
        return self._result

    def enter(self, seed: int, epoch: int) -> Any:
        """Begin an epoch whatever came before. That suits an object that carries nothing over."""
        own_seed = randomness.derive_seed("start of an epoch", seed, epoch)
        for number, generator in enumerate(filter(is_unseeded, self.generators.values())):
            seed_anew(generator, own_seed + number)
        with randomness.forked(seed=own_seed):
            self._result = self._begin(seed, epoch)
        self.at = seed, epoch
        return self._result

    def rewind(self) -> None:
        self._as_given.restore()
        self.at = None

    def repeats(self) -> bool:
        self.rewind()
        return self._observe(self.go_to(0, 0)) == self.first

    def leave(self) -> None:
        """Put the object back if it would begin otherwise now, so that `fit` can take it again."""
        now, is_alike = self._snapshot(), False
        with suppress(Exception):
            is_alike = self._observe(self.enter(0, 0)) == self.first
        (now if is_alike else self._as_given).restore()


def parts_of(wrapper: Any, is_part: Callable[[Any], bool]) -> list[Any]:
    """List the datasets or samplers that a wrapper holds, by themselves or in a container."""
    parts: list[Any] = []
    for value in getattr(wrapper, "__dict__", {}).values():
        members = value.values() if isinstance(value, dict) else value
        is_container = isinstance(value, dict | list | tuple)
        parts += islice(members, MOST_ITEMS) if is_container else [value]
    return list(filter(is_part, parts))


def has_set_epoch(value: Any) -> bool:
    return callable(getattr(type(value), "set_epoch", None))


def with_set_epoch(dataset: Any) -> list[Any]:
    """Return a dataset if it has `set_epoch`, or else the outermost ones in it that have."""

    def is_dataset(value: Any) -> bool:
        is_map = isinstance(value, Sized) and hasattr(type(value), "__getitem__")
        return is_map and (isinstance(value, Dataset) or has_set_epoch(value))

    found, owners = [dataset], []
    for one in found:
        if callable(getattr(one, "set_epoch", None)):
            owners.append(one)
        else:
            seen = set(map(id, found))
            found += {id(p): p for p in parts_of(one, is_dataset) if id(p) not in seen}.values()
    return owners


def epochs_of(dataset: Any) -> Epochs:
    """Take a dataset that has `set_epoch` to its first epoch."""
    return Epochs(dataset, partial(_set_epoch, dataset, len(dataset)), partial(_sample, dataset))


def _set_epoch(dataset: Any, size: int, _seed: int, epoch: int) -> None:
    dataset.set_epoch(epoch)
    if len(dataset) != size:
        raise UsageError(
            f"set_epoch({epoch}) has changed the dataset's length from {size:,} to "
            f"{len(dataset):,}. Keep it, and let a DataLoader's sampler choose the examples."
        )


def _sample(dataset: Any, _: None) -> int | None:
    return ItemReader().digest_of_sample(dataset)
