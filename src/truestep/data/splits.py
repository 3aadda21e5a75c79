"""Cutting examples into training, validation and test splits."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from truestep.data.samplers import Permutation
from truestep.errors import UsageError
from truestep.utils.console import counted
from truestep.utils.randomness import new_generator

Shares = dict[str, float]  # of the rows, by split
REGRESSION_STRATA = 10


@dataclass(frozen=True)
class LazyRows:
    """A split's rows as a stretch of a permutation, which needs no array."""

    permutation: Permutation
    start: int
    stop: int
    skipped: range = range(0)  # a part of the stretch that belongs to another split

    def __len__(self) -> int:
        return self.stop - self.start - len(self.skipped)

    def __getitem__(self, positions: Any) -> Any:
        places = self.start + np.atleast_1d(positions)
        rows = self.permutation[places + len(self.skipped) * (places >= self.skipped.start)]
        return rows if np.ndim(positions) else rows[0]


@dataclass(frozen=True)
class SplitPlan:
    """The config's settings for splitting, and the ways to cut rows by them."""

    val_fraction: float
    test_fraction: float | None  # None: as val_fraction, unless the data brings a split
    seed: int
    folds: int | None = None
    fold: int = 0

    def fractions(self, given: Collection[str] = ()) -> Shares:
        """Return the share of each held-out split that isn't `given`, and so has to be cut."""
        test_fraction = self.test_fraction
        if test_fraction is None:
            test_fraction = 0.0 if given else self.val_fraction
        asked = {"val": self.val_fraction, "test": test_fraction}
        fractions = {name: share for name, share in asked.items() if share and name not in given}
        if sum(fractions.values()) >= 1:
            raise UsageError("data.val_fraction and data.test_fraction must add up to less than 1.")
        if self.folds and "val" in given:
            raise UsageError(
                "data.folds makes the validation sets, but the data brings its own. Leave one out."
            )
        return fractions

    def cut(
        self,
        size: int,
        *,
        given: Collection[str] = (),
        targets: np.ndarray | None = None,
        groups: np.ndarray | None = None,
    ) -> dict[str, np.ndarray]:
        """Return the rows of `train` and of each split that isn't `given`, in ascending order.

        Every class, and every tenth of a numeric target, is shared out in the same proportions.
        Rows of one group stay together.
        """
        fractions, strata = self.fractions(given), _strata(targets, size)
        if not self.folds:
            return self._cut_at_random(fractions, strata, groups)
        # The test split is the one that a run without folds has.
        test = {}
        if "test" in fractions:
            test["test"] = self._cut_at_random(fractions, strata, groups)["test"]
        rest = np.setdiff1d(np.arange(size), test.get("test", []))
        own_groups = None if groups is None else groups[rest]
        is_val = _assign_folds(strata[rest], own_groups, self.folds, self.seed) == self.fold
        return {"train": rest[~is_val], "val": rest[is_val]} | test

    def cut_lazily(self, size: int, given: Collection[str] = ()) -> dict[str, LazyRows]:
        """Cut at random without stratifying, in constant memory."""
        fractions = self.fractions(given)
        counts = {name: max(1, round(share * size)) for name, share in fractions.items()}
        start = counts.get("test", 0)
        val = range(start, start + counts.get("val", 0))
        if self.folds:
            bounds = [start + (size - start) * n // self.folds for n in range(self.folds + 1)]
            val = range(bounds[self.fold], bounds[self.fold + 1])
        permutation = Permutation(size, "split", self.seed)
        rows = {
            "train": LazyRows(permutation, start, size, val),
            "val": LazyRows(permutation, val.start, val.stop),
            "test": LazyRows(permutation, 0, start),
        }
        return {name: own for name, own in rows.items() if len(own)}

    def cut_by_time(self, times: np.ndarray, given: Collection[str] = ()) -> dict[str, np.ndarray]:
        """Cut so that each split comes after the one before. Rows of one moment stay together.

        With folds, what precedes the test split is cut into one block more than there are folds.
        A fold validates on one block, and trains on all earlier ones.
        """
        fractions = self.fractions(given)
        if not self.folds:
            shares = [1 - sum(fractions.values()), *fractions.values()]
            return _rows_by_split(_blocks_in_time(times, shares), fractions)
        test = fractions.get("test", 0)
        shares = [(1 - test) / (self.folds + 1)] * (self.folds + 1)
        blocks = _blocks_in_time(times, [*shares, test] if test else shares)
        masks = {"train": blocks <= self.fold, "val": blocks == self.fold + 1}
        masks["test"] = blocks > self.folds
        return {name: np.flatnonzero(mask) for name, mask in masks.items() if mask.any()}

    def _cut_at_random(
        self, fractions: Shares, strata: np.ndarray, groups: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        if not fractions:
            return {"train": np.arange(len(strata))}
        if groups is None:
            split_of = self._assign_splits(strata, fractions, "examples")
        else:
            _, first_rows, group_of_row = np.unique(groups, return_index=True, return_inverse=True)
            mixed = (strata != strata[first_rows][group_of_row]).any()
            group_strata = np.zeros_like(first_rows) if mixed else strata[first_rows]
            split_of = self._assign_splits(group_strata, fractions, "groups")[group_of_row]
        return _rows_by_split(split_of, fractions)

    def _assign_splits(self, strata: np.ndarray, fractions: Shares, noun: str) -> np.ndarray:
        """Return for each example or group 0 for training, or its held-out split's number."""
        size = len(strata)
        ordered = _shuffle_within_strata(strata, new_generator("split", self.seed))
        # The first of each class stays in training, so that no class is unknown there.
        spare = ordered[np.flatnonzero(np.diff(strata[ordered]) == 0) + 1]
        split_of = np.zeros(size, dtype=np.int8)
        for number, fraction in enumerate(fractions.values(), start=1):
            count = max(1, round(fraction * size))
            if count > len(spare):
                raise UsageError(
                    f"{size} {noun} in {len(np.unique(strata))} classes are too few to split. Add "
                    "data, give a validation set, or set data.val_fraction=0."
                )
            # Evenly spaced in that order, so each class gives its share to within one.
            picked = ((np.arange(count) + 0.5) * len(spare) / count).astype(np.int64)
            split_of[spare[picked]] = number
            spare = np.delete(spare, picked)
        return split_of


def _rows_by_split(split_of: np.ndarray, held_out: Shares) -> dict[str, np.ndarray]:
    return {name: np.flatnonzero(split_of == i) for i, name in enumerate(["train", *held_out])}


def _blocks_in_time(times: np.ndarray, shares: list[float]) -> np.ndarray:
    """Return each row's block. A block has at least one moment, and about its share of rows."""
    _, moments, counts = np.unique(times, return_inverse=True, return_counts=True)
    if len(counts) < len(shares):
        raise UsageError(
            f"data.order_by has {counted(len(counts), 'different value')}, too few to cut into "
            f"{len(shares)} parts. Name a finer column."
        )
    middles, starts = (np.cumsum(counts) - counts / 2) / len(times), [0]
    for block, share_before in enumerate(np.cumsum(shares[:-1]), start=1):
        wanted = max(starts[-1] + 1, int(np.searchsorted(middles, share_before)))
        starts.append(min(wanted, len(counts) - (len(shares) - block)))
    return np.searchsorted(starts, moments, "right") - 1


def _strata(targets: np.ndarray | None, size: int) -> np.ndarray:
    """Return each row's stratum: its class, or its quantile bin of a numeric target."""
    if targets is None or targets.size != size:
        return np.zeros(size, dtype=np.int64)
    targets = targets.reshape(size)
    if targets.dtype.kind != "f":
        return targets.astype(np.int64) - int(targets.min())
    bins = max(1, min(REGRESSION_STRATA, size // 10))
    return np.searchsorted(np.quantile(targets, np.arange(1, bins) / bins), targets)


def stratification_target(targets: np.ndarray, task: str) -> np.ndarray:
    """Return one value for each row: its first target, or the rarest of its labels."""
    if task != "multilabel":
        return targets.reshape(len(targets), -1)[:, 0]
    labels = targets.reshape(len(targets), -1) > 0.5
    rarest_first = labels[:, np.argsort(labels.sum(0), kind="stable")]
    return np.where(rarest_first.any(1), rarest_first.argmax(1) + 1, 0)


def _shuffle_within_strata(strata: np.ndarray, generator: torch.Generator) -> np.ndarray:
    """Return all positions, stratum by stratum, and within each in random order."""
    shuffled = torch.randperm(len(strata), generator=generator).numpy()
    narrow = strata.astype(np.min_scalar_type(strata.max()))  # NumPy sorts these fastest
    return shuffled[np.argsort(narrow[shuffled], kind="stable")]


def _assign_folds(
    strata: np.ndarray, groups: np.ndarray | None, count: int, seed: int
) -> np.ndarray:
    """Return each row's fold."""
    units = len(strata if groups is None else np.unique(groups))
    noun = "examples" if groups is None else "groups"
    if units < count:
        raise UsageError(f"data.folds={count}, but there are only {units} {noun} to share out.")
    generator = new_generator("folds", seed)
    if groups is not None:
        return _folds_of_groups(strata, np.unique(groups, return_inverse=True)[1], count, generator)
    folds = np.empty(len(strata), dtype=np.int64)
    folds[_shuffle_within_strata(strata, generator)] = np.arange(len(strata)) % count
    return folds


def _folds_of_groups(
    strata: np.ndarray, groups: np.ndarray, count: int, generator: torch.Generator
) -> np.ndarray:
    """Put each group, largest first, into the fold that has least of its classes so far."""
    sizes, totals = np.bincount(groups), np.bincount(strata)
    members = np.split(strata[np.argsort(groups, kind="stable")], np.cumsum(sizes)[:-1])
    shuffled = torch.randperm(len(sizes), generator=generator).numpy()
    shares, filled = np.zeros((count, len(totals))), np.zeros(count)
    fold_of_group = np.empty(len(sizes), dtype=np.int64)
    for group in shuffled[np.argsort(-sizes[shuffled], kind="stable")]:
        classes = members[group]
        fold = np.lexsort((filled, shares[:, classes].sum(1).round(12)))[0]
        np.add.at(shares[fold], classes, 1 / totals[classes])
        filled[fold] += len(classes)
        fold_of_group[group] = fold
    return fold_of_group[groups]
