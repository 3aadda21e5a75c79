"""Cutting examples into training, validation and test splits."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch

from truestep.errors import UsageError
from truestep.randomness import new_generator

REGRESSION_STRATA = 10


@dataclass(frozen=True)
class SplitPlan:
    val_fraction: float
    test_fraction: float | None  # None: as val_fraction, unless the data brings a split
    seed: int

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
        test_fraction = self.test_fraction
        if test_fraction is None:
            test_fraction = 0.0 if given else self.val_fraction
        asked = {"val": self.val_fraction, "test": test_fraction}
        fractions = {name: share for name, share in asked.items() if share and name not in given}
        if not fractions:
            return {"train": np.arange(size)}
        if sum(fractions.values()) >= 1:
            raise UsageError("data.val_fraction and data.test_fraction must add up to less than 1.")
        strata = _strata(targets, size)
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
        shuffled = torch.randperm(size, generator=new_generator("split", self.seed)).numpy()
        narrow = strata.astype(np.min_scalar_type(strata.max()))  # NumPy sorts these fastest
        lined_up = shuffled[np.argsort(narrow[shuffled], kind="stable")]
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


def _strata(targets: np.ndarray | None, size: int) -> np.ndarray:
    if targets is None or targets.size != size:
        return np.zeros(size, dtype=np.int64)
    targets = targets.reshape(size)
    if targets.dtype.kind != "f":
        return targets.astype(np.int64) - int(targets.min())
    bins = max(1, min(REGRESSION_STRATA, size // 10))
    return np.searchsorted(np.quantile(targets, np.arange(1, bins) / bins), targets)
