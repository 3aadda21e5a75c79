"""Sharing examples out among the folds of a cross-validation."""

import numpy as np
import torch

from truestep.errors import UsageError
from truestep.randomness import new_generator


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
