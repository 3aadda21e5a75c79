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

REGRESSION_STRATA = 10


@dataclass(frozen=True)
class LazyRows:
    """A split's rows as a stretch of a permutation, which needs no array."""

    permutation: Permutation
    start: int
    stop: int
    gap: range = range(0)  # inside the stretch, which another split has

    def __len__(self) -> int:
        return self.stop - self.start - len(self.gap)

    def __getitem__(self, positions: Any) -> Any:
        places = self.start + np.atleast_1d(positions)
        rows = self.permutation[np.where(places < self.gap.start, places, places + len(self.gap))]
        return rows if np.ndim(positions) else rows[0]


@dataclass(frozen=True)
class SplitPlan:
    val_fraction: float
    test_fraction: float | None  # None: as val_fraction, unless the data brings a split
    seed: int
    folds: int | None = None
    fold: int = 0

    def fractions(self, given: Collection[str] = ()) -> dict[str, float]:
        """Of each held-out split that has to be cut."""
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
        """The rows of `train` and of each split that isn't `given`, in their original order.

        Every class, and every tenth of a numeric target, is shared out in the same proportions.
        Rows of one group stay together.
        """
        fractions, strata = self.fractions(given), _strata(targets, size)
        if not self.folds:
            return self._at_random(fractions, strata, groups)
        # The test split is the one that a run without folds has.
        held_out = self._at_random(fractions, strata, groups) if "test" in fractions else {}
        test = {name: rows for name, rows in held_out.items() if name == "test"}
        rest = np.setdiff1d(np.arange(size), test.get("test", []))
        own_groups = None if groups is None else groups[rest]
        is_val = assign_folds(strata[rest], own_groups, self.folds, self.seed) == self.fold
        return {"train": rest[~is_val], "val": rest[is_val]} | test

    def cut_lazily(self, size: int, given: Collection[str] = ()) -> dict[str, LazyRows]:
        """At random, without regard to the classes."""
        counts = {
            name: max(1, round(share * size)) for name, share in self.fractions(given).items()
        }
        permutation, start = Permutation(size, "split", self.seed), counts.get("test", 0)
        val = range(start, start + counts.get("val", 0))
        if self.folds:
            ends = [
                start + (size - start) * fold // self.folds for fold in (self.fold, self.fold + 1)
            ]
            val = range(*ends)
        rows = {
            "train": LazyRows(permutation, start, size, val),
            "val": LazyRows(permutation, val.start, val.stop),
            "test": LazyRows(permutation, 0, start),
        }
        return {name: own for name, own in rows.items() if len(own)}

    def cut_by_time(self, times: np.ndarray, given: Collection[str] = ()) -> dict[str, np.ndarray]:
        """Each split comes after the one before. Rows of one moment stay together.

        With folds, what precedes the test split is cut into one block more than there are folds.
        A fold validates on one block, and trains on all earlier ones.
        """
        fractions = self.fractions(given)
        shares = [1 - sum(fractions.values()), *fractions.values()]
        if self.folds:
            shares = [(1 - fractions.get("test", 0)) / (self.folds + 1)] * (self.folds + 1)
            shares += [fractions["test"]] if "test" in fractions else []
        blocks = _blocks_in_time(times, shares)
        if not self.folds:
            return {
                name: np.flatnonzero(blocks == i) for i, name in enumerate(["train", *fractions])
            }
        chosen = {"train": blocks <= self.fold, "val": blocks == self.fold + 1}
        chosen |= {"test": blocks > self.folds} if "test" in fractions else {}
        return {name: np.flatnonzero(is_own) for name, is_own in chosen.items()}

    def _at_random(
        self, fractions: dict[str, float], strata: np.ndarray, groups: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        if not fractions:
            return {"train": np.arange(len(strata))}
        if groups is None:
            homes = self._assign(strata, list(fractions.values()), "examples")
        else:
            _, first_rows, group_of_row = np.unique(groups, return_index=True, return_inverse=True)
            mixed = (strata != strata[first_rows][group_of_row]).any()
            group_strata = np.zeros_like(first_rows) if mixed else strata[first_rows]
            homes = self._assign(group_strata, list(fractions.values()), "groups")[group_of_row]
        return {name: np.flatnonzero(homes == i) for i, name in enumerate(["train", *fractions])}

    def _assign(self, strata: np.ndarray, fractions: list[float], noun: str) -> np.ndarray:
        """Per unit, 0 for training or the number of its held-out split."""
        size = len(strata)
        lined_up = line_up(strata, new_generator("split", self.seed))
        # The first of each class stays in training, so that no class is unknown there.
        spare = lined_up[np.flatnonzero(np.diff(strata[lined_up]) == 0) + 1]
        homes = np.zeros(size, dtype=np.int8)
        for number, fraction in enumerate(fractions, start=1):
            count = max(1, round(fraction * size))
            if count > len(spare):
                raise UsageError(
                    f"{size} {noun} in {len(np.unique(strata))} classes are too few to split. Add "
                    "data, give a validation set, or set data.val_fraction=0."
                )
            # Evenly spaced along the line, so each class gives its share to within one.
            picked = ((np.arange(count) + 0.5) * len(spare) / count).astype(np.int64)
            homes[spare[picked]] = number
            spare = np.delete(spare, picked)
        return homes


def _blocks_in_time(times: np.ndarray, shares: list[float]) -> np.ndarray:
    """Each row's block. Each block has at least one moment, and about its share of the rows."""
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
    if targets is None or targets.size != size:
        return np.zeros(size, dtype=np.int64)
    targets = targets.reshape(size)
    if targets.dtype.kind != "f":
        return targets.astype(np.int64) - int(targets.min())
    bins = max(1, min(REGRESSION_STRATA, size // 10))
    return np.searchsorted(np.quantile(targets, np.arange(1, bins) / bins), targets)


def one_to_stratify_by(targets: np.ndarray, task: str) -> np.ndarray:
    """Of several targets the first, or of several labels the rarest that a row has."""
    if task != "multilabel":
        return targets.reshape(len(targets), -1)[:, 0]
    labels = targets.reshape(len(targets), -1) > 0.5
    rarest_first = labels[:, np.argsort(labels.sum(0), kind="stable")]
    return np.where(rarest_first.any(1), rarest_first.argmax(1) + 1, 0)


def line_up(strata: np.ndarray, generator: torch.Generator) -> np.ndarray:
    """All positions, class by class, and within a class at random."""
    shuffled = torch.randperm(len(strata), generator=generator).numpy()
    narrow = strata.astype(np.min_scalar_type(strata.max()))  # NumPy sorts these fastest
    return shuffled[np.argsort(narrow[shuffled], kind="stable")]


def assign_folds(
    strata: np.ndarray, groups: np.ndarray | None, count: int, seed: int
) -> np.ndarray:
    """Each row's fold."""
    units, noun = (
        (len(strata), "examples") if groups is None else (len(np.unique(groups)), "groups")
    )
    if units < count:
        raise UsageError(f"data.folds={count}, but there are only {units} {noun} to share out.")
    generator = new_generator("folds", seed)
    if groups is not None:
        return _by_groups(strata, np.unique(groups, return_inverse=True)[1], count, generator)
    folds = np.empty(len(strata), dtype=np.int64)
    folds[line_up(strata, generator)] = np.arange(len(strata)) % count
    return folds


def _by_groups(
    strata: np.ndarray, groups: np.ndarray, count: int, generator: torch.Generator
) -> np.ndarray:
    """From the largest on, each group joins the fold that has least of its classes so far."""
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
