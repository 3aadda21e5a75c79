"""Finding examples that are copies of each other, which a random split would leak."""

import math
import os
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from truestep.data.spec import Caution

# Arrays with a row for each example, under names that are the same in every file.
Columns = Callable[[], Iterable[tuple[str, np.ndarray]]]

BLOCK = 2**20  # values that are hashed together
SAMPLED_ROWS, JUDGED_ROWS, JUDGED_COLUMNS = 2000, 32, 1024
SAMPLED_BYTES = 2**14  # from the middle of a file
BY_CHANCE = 0.05  # a row is no copy if chance alone would give it so many equals
SAME_TARGET = 0.9  # the share of repeated rows that must repeat their target too


def row_keys(columns: Columns) -> np.ndarray:
    """Return a hash of each row's values."""
    keys: Any = np.uint64(0)
    for name, column in columns():
        rows = column.reshape(len(column), -1)
        factors = np.random.default_rng(zlib.crc32(name.encode())).bit_generator
        odd, step = factors.random_raw(rows.shape[1]) | 1, max(1, BLOCK // rows.shape[1])
        blocks = (rows[start : start + step] for start in range(0, len(rows), step))
        keys = keys + np.concatenate([_mixed(block) @ odd for block in blocks])
    return keys


def _mixed(block: np.ndarray) -> np.ndarray:
    """Return the values' bits, with the high ones copied low, where a product keeps them."""
    bits = np.ascontiguousarray(block).view(f"u{min(8, block.itemsize)}").astype(np.uint64)
    return bits ^ (bits >> np.uint64(32)) if block.itemsize > 4 else bits


def groups_of_copies(
    columns: Columns, targets: np.ndarray | None, keys: np.ndarray | None = None
) -> np.ndarray | None:
    """Return a group for each row, in which its copies are too, or None if there are none.

    Rows of a few categories repeat by chance, and a row with other targets is a new measurement.
    """
    keys = row_keys(columns) if keys is None else keys
    if np.ndim(keys) == 0 or np.diff(np.sort(keys)).all():
        return None
    _, firsts, groups, sizes = np.unique(keys, True, True, True)
    is_copied = (sizes > 1) & (sizes <= max(10, len(keys) / 25))  # more make it a category
    repeats = np.setdiff1d(np.flatnonzero(is_copied[groups]), firsts)
    if not len(repeats):
        return None
    if targets is not None:
        agree = (targets[repeats] == targets[firsts[groups[repeats]]]).reshape(len(repeats), -1)
        if agree.all(1).mean() < SAME_TARGET:
            return None
    if np.median(_equals_by_chance(columns, _some(firsts[is_copied], JUDGED_ROWS))) > BY_CHANCE:
        return None
    return np.where(is_copied[groups], firsts[groups], np.arange(len(keys)))


def groups_of_equal_files(files: np.ndarray) -> np.ndarray | None:
    """Do the same for files. Only those that share their size are read, and only in part."""
    sizes = np.fromiter(map(os.path.getsize, files), np.int64)
    _, kinds, counts = np.unique(sizes, return_inverse=True, return_counts=True)
    groups, firsts = np.arange(len(files)), dict[tuple[int, int], int]()
    for row in np.flatnonzero(counts[kinds] > 1):
        with Path(os.fsdecode(files[row])).open("rb") as file:
            middle = os.pread(file.fileno(), SAMPLED_BYTES, max(0, sizes[row] - SAMPLED_BYTES) // 2)
        groups[row] = firsts.setdefault((sizes[row], zlib.crc32(middle)), int(row))
    is_copied = np.bincount(groups)[groups] <= max(10, len(files) / 25)
    groups = np.where(is_copied, groups, np.arange(len(files)))
    return groups if len(np.unique(groups)) < len(files) else None


def _some(values: np.ndarray, most: int) -> np.ndarray:
    return values[:: math.ceil(len(values) / most)]


def _equals_by_chance(columns: Columns, judged: np.ndarray) -> np.ndarray:
    """Return how many rows would equal each of these, if the columns were independent."""
    chances, size = np.ones(len(judged)), 0
    for _, column in columns():
        rows, size = column.reshape(len(column), -1), len(column)
        stride = math.ceil(rows.shape[1] / JUDGED_COLUMNS)
        sample = rows[np.random.default_rng(0).permutation(size)[:SAMPLED_ROWS], ::stride]
        for index, row in enumerate(rows[judged, ::stride]):
            equals = ((sample == row) | ((sample != sample) & (row != row))).sum(0)
            chances[index] *= (np.maximum(1, equals) / len(sample)).prod()
    return size * chances


def caution_about_windows(input_of: Callable[[int], Any], size: int, fix: str) -> list[Caution]:
    """Find examples that are overlapping windows on one series, which a random split leaks."""
    if size < 30:
        return []
    places = [size * eighth // 8 for eighth in (0, 1, 3, 5, 6)]
    if sum(_overlap(input_of(place), input_of(place + 1)) for place in places) < 4:
        return []
    evidence = (
        "Neighbouring examples are overlapping windows on one series, but are split at random, "
        "so the held-out ones would be nearly all in training."
    )
    return [Caution("the split", evidence, fix, "random_split")]


def _overlap(first: Any, second: Any) -> bool:
    """Tell whether the second input repeats at least half of the first, moved along an axis."""
    pair: Sequence[Any] = [
        one.detach().cpu().double().numpy() if isinstance(one, Tensor) else one
        for one in (first, second)
    ]
    if not all(isinstance(one, np.ndarray) for one in pair) or pair[0].shape != pair[1].shape:
        return False
    for axis in {0, pair[0].ndim - 1} if pair[0].ndim else ():
        before, after = (np.moveaxis(one, axis, 0).astype(float) for one in pair)
        starts = (before[: len(before) // 2 + 1] == after[0]).reshape(len(before) // 2 + 1, -1)
        for shift in np.flatnonzero(starts.all(1)[1:])[:8] + 1:
            # Constants and counters match in many ways.
            varies = len(np.unique(np.diff(before, axis=0).round(9))) >= 3
            if varies and np.array_equal(before[shift:], after[:-shift]):
                return True
    return False
