"""From a stream of example ids to micro-batches on the device."""

import logging
import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from truestep.contracts import Batch, Examples
from truestep.engine.stream import BatchStream, GlobalBatch, Layout
from truestep.randomness import CPU
from truestep.signals import children_shielded

log = logging.getLogger(__name__)


def is_out_of_memory(error: BaseException) -> bool:
    if not isinstance(error, RuntimeError) or isinstance(error, torch.OutOfMemoryError):
        return isinstance(error, torch.OutOfMemoryError | MemoryError)
    # The CPU and MPS allocators raise a plain RuntimeError.
    message = str(error).strip()
    if message.endswith("could not create a primitive"):  # oneDNN goes on if a kernel is missing
        return True
    return any(word in message for word in ("out of memory", "can't allocate memory", "bad_alloc"))


@dataclass
class _Slices(Dataset[list[Batch]]):
    """Maps a global batch to this rank's micro-batches."""

    examples: Examples
    layout: Layout
    collates_whole: bool  # and then slices; else each micro-batch is collated by itself

    def __getitem__(self, whole: GlobalBatch) -> list[Batch]:
        parts = self.layout.slices(whole.ids.shape[0])
        if self.collates_whole:
            take = self.examples.fetch(whole.ids, whole.seed)._rows
        else:
            take = partial(self._fetch, whole)
        return [
            take(rows) if rows.stop > rows.start else replace(take(slice(1)), filler=True)
            for rows in parts
        ]

    def _fetch(self, whole: GlobalBatch, rows: slice) -> Batch:
        return self.examples.fetch(whole.ids[rows], whole.seed)


def _unchanged(micro_batches: Any) -> Any:
    return micro_batches


class Loader:
    def __init__(
        self,
        examples: Examples,
        stream: BatchStream,
        layout: Layout | None = None,
        device: torch.device = CPU,
        *,
        workers: int = 0,
        may_shrink: bool = False,
        collates_whole: bool = False,
    ) -> None:
        self.examples = examples.near(device)
        self.stream = stream
        self.layout = layout or Layout()
        self._device = device
        self._workers = workers
        self.may_shrink = may_shrink
        self._collates_whole = collates_whole
        self._data_loader: DataLoader[Any] | None = None
        self._ahead: Generator[list[Batch], None, None] | None = None

    @property
    def epoch(self) -> int:
        return self.stream.epoch

    def __iter__(self) -> Generator[list[Batch], None, None]:
        on_cpu = self._device.type == "cpu"
        for micro_batches in self._fetched():
            yield micro_batches if on_cpu else [batch.to(self._device) for batch in micro_batches]

    def _fetched(self) -> Iterator[list[Batch]]:
        slices = _Slices(self.examples, self.layout, self._collates_whole)
        if self.examples.in_memory:
            return map(slices.__getitem__, self.stream)
        if self._data_loader is None:
            self._data_loader = DataLoader(
                slices,
                sampler=self.stream,
                batch_size=None,
                collate_fn=_unchanged,
                num_workers=self._workers,
                persistent_workers=self._workers > 0,
                pin_memory=self._device.type == "cuda",
                generator=torch.Generator(),  # or it would draw from the training generator
            )
        # A signal to the whole process group must not kill the workers before the run has saved.
        with children_shielded():
            return iter(self._data_loader)

    def take(self) -> list[Batch]:
        """This rank's micro-batches of the next global batch."""
        if self._ahead is None:
            self._ahead = iter(self)
        return next(self._ahead)

    def advance(self) -> None:
        """The batch that was taken has become an update."""
        self.stream.position += 1

    def shrink_after(self, error: BaseException) -> bool:
        """Halve the micro-batch if that is allowed and can mend `error`; whether it was."""
        size = self.layout.micro_batch_size or min(self.stream.batch_size, self.stream.size)
        if not (self.may_shrink and is_out_of_memory(error) and size > 1):
            return False
        self.layout.micro_batch_size = math.ceil(size / 2)
        log.warning(
            f"Out of memory: going on with micro-batches of {self.layout.micro_batch_size}."
        )
        self.close()
        return True

    def close(self) -> None:
        """Drop what was read ahead and end the workers. Reading goes on from the position."""
        if self._ahead is not None:
            self._ahead.close()
        if (workers := getattr(self._data_loader, "_iterator", None)) is not None:
            # Now, not when collected: a traceback may hold them, and they are deaf to TERM.
            workers._shutdown_workers()
        self._ahead = self._data_loader = None

    def state_dict(self) -> dict[str, Any]:
        shrunk_to = self.layout.micro_batch_size if self.may_shrink else None
        return {"stream": self.stream.state_dict(), "shrunk_to": shrunk_to}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.stream.load_state_dict(state["stream"])
        if self.may_shrink:
            self.layout.micro_batch_size = state["shrunk_to"]
