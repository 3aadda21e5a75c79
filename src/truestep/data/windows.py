"""A text's tokens as examples: windows, each with the next tokens as its targets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from truestep.data.examples import unwrapped
from truestep.data.samplers import Examples
from truestep.data.tokens import TokenFiles
from truestep.task import IGNORE_INDEX, Batch


@dataclass
class Windows(Examples):
    """Consecutive windows of tokens, each with the same window one token on as its target.

    For evaluation the last one may be short, so that every token but the first is scored once.
    For training (`moving`) all are full, and they move by a random offset each epoch.
    """

    tokens: np.ndarray | TokenFiles
    context: int
    ignore_index: int = IGNORE_INDEX
    moving: bool = False
    pads: bool = True  # or else a short window is fetched by itself, as it is

    @property
    def in_memory(self) -> bool:
        return isinstance(self.tokens, np.ndarray)

    def __len__(self) -> int:
        whole, rest = divmod(len(self.tokens) - 1, self.context)
        return whole + 1 if rest and not self.moving else max(1, whole)

    def fetch(self, ids: Tensor, seed: int) -> Batch:
        starts, last = ids.numpy() * self.context, len(self.tokens) - 1
        if self.moving:
            starts = np.minimum(starts + seed % self.context, max(0, last - self.context))
        length = self.context if self.pads else min(self.context, last - int(starts.min()))
        positions = starts[:, None] + np.arange(length + 1)
        window = self._tokens_at(np.minimum(positions, last))
        targets = np.where(positions[:, 1:] <= last, window[:, 1:], self.ignore_index)
        return Batch(torch.from_numpy(window[:, :-1].copy()), torch.from_numpy(targets), ids)

    def padded_with(self, label: int | None) -> "Windows":
        return self if label in (None, self.ignore_index) else replace(self, ignore_index=label)

    def unpadded(self) -> "Windows":
        return replace(self, pads=False) if self.pads else self

    def short_ids(self) -> list[int]:
        is_short = len(self) * self.context >= len(self.tokens)
        return [len(self) - 1] if is_short and not self.pads else []

    def batch_ends(self, size: int) -> list[int] | None:
        return _ends_around(self.short_ids(), len(self), size)

    def _tokens_at(self, positions: np.ndarray) -> np.ndarray:
        if isinstance(self.tokens, np.ndarray):
            return self.tokens[positions].astype(np.int64)
        rows = [self.tokens[row[0] : row[-1] + 1].read()[row - row[0]] for row in positions]
        return np.stack(rows)


@dataclass
class JoinedWindows(Examples):
    """The windows of several sources, one source after the other."""

    parts: Sequence[Windows]

    @property
    def in_memory(self) -> bool:
        return all(part.in_memory for part in self.parts)

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def place(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return each example's source, and its number there."""
        starts = torch.tensor([0, *map(len, self.parts)]).cumsum(0)
        sources = torch.searchsorted(starts, ids.contiguous(), right=True) - 1
        return sources, ids - starts[sources]

    def fetch(self, ids: Tensor, seed: int) -> Batch:
        sources, own_ids = self.place(ids)
        if len(ids) == 1:  # which may be short
            return replace(self.parts[int(sources)].fetch(own_ids, seed), ids=ids)
        inputs, targets = (ids.new_empty(len(ids), self.parts[0].context) for _ in range(2))
        for source in sources.unique().tolist():
            rows = sources == source
            batch = self.parts[source].fetch(own_ids[rows], seed)
            inputs[rows], targets[rows] = batch.inputs, batch.targets
        return Batch(inputs, targets, ids)

    def padded_with(self, label: int | None) -> "JoinedWindows":
        return JoinedWindows([part.padded_with(label) for part in self.parts])

    def unpadded(self) -> "JoinedWindows":
        # In training, a source that is shorter than one window shares batches with the others.
        return JoinedWindows([part if part.moving else part.unpadded() for part in self.parts])

    def short_ids(self) -> list[int]:
        starts = accumulate(map(len, self.parts), initial=0)
        by_part = zip(starts, self.parts, strict=False)
        return [start + one for start, part in by_part for one in part.short_ids()]

    def batch_ends(self, size: int) -> list[int] | None:
        return _ends_around(self.short_ids(), len(self), size)


def short_windows(examples: Examples) -> list[int]:
    """Return the ids of a text's windows that are neither whole nor padded."""
    source = unwrapped(examples)
    return source.short_ids() if isinstance(source, Windows | JoinedWindows) else []


def _ends_around(singles: list[int], count: int, size: int) -> list[int] | None:
    """Return the ends of batches of up to `size` examples, in which the `singles` stand alone."""
    ends = {*range(size, count, size), count, *singles, *(one + 1 for one in singles)}
    return sorted(ends - {0}) if singles else None
