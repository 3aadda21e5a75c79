"""From the ids of a global batch to this rank's micro-batches, on the device."""

import itertools
import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from truestep.data.samplers import Examples, GlobalBatch, IndexBatchSampler, Replaying
from truestep.data.streams.splits import StreamBatchSampler
from truestep.distributed.layout import Layout, MicroBatchSlice
from truestep.distributed.ranks import Ranks
from truestep.errors import UsageError
from truestep.task import Batch, Progress
from truestep.utils import stalls
from truestep.utils.console import log
from truestep.utils.devices import has_streams, is_out_of_memory
from truestep.utils.randomness import CPU
from truestep.utils.signals import children_shielded

BatchSampler = IndexBatchSampler | StreamBatchSampler  # gives the global batches of a run


@dataclass(slots=True)
class LocalBatch:
    """What one rank holds of a global batch."""

    micro_batches: list[Batch]
    slices: list[MicroBatchSlice]  # where each of them lies in the global batch
    whole: Batch | None = None  # the global batch, if it is split and its loss compares examples
    size: int = 0  # of the global batch
    stream_state: dict[str, Any] | None = None

    def at(self, progress: Progress, phase: str | None = None) -> "LocalBatch":
        """Tell each batch the run's progress and the phase, and return self."""
        for batch in [*self.micro_batches, self.whole] if self.whole else self.micro_batches:
            batch.at(progress, phase)
        return self

    @property
    def parts(self) -> list[int | None]:
        return [one.part for one in self.slices]

    def pin_memory(self) -> "LocalBatch":
        return self.map(Batch.pin_memory)

    def map(self, change: Callable[[Batch], Batch]) -> "LocalBatch":
        whole = change(self.whole) if self.whole else None
        return replace(self, micro_batches=list(map(change, self.micro_batches)), whole=whole)


@dataclass
class _Slices(Dataset[LocalBatch]):
    """Maps a global batch to this rank's micro-batches."""

    examples: Examples
    layout: Layout
    collates_whole: bool  # collate the global batch and slice it, not each micro-batch by itself
    keeps_whole: bool  # also keep the global batch, for a loss that compares examples
    seed: int

    def __getitem__(self, drawn: GlobalBatch) -> LocalBatch:
        if drawn.epoch is not None:
            self.examples.set_epoch(self.seed, drawn.epoch)
        slices = self.layout.slices(drawn.ids.shape[0])
        # With virtual ranks, a batch takes the same path on any number of real ones.
        is_split = len(slices) > 1 or (self.layout.virtual_ranks or self.layout.world_size) > 1
        keeps_whole = self.keeps_whole and is_split
        whole = self._fetch(drawn, slice(None)) if self.collates_whole or keeps_whole else None
        take = whole.rows if whole and self.collates_whole else partial(self._fetch, drawn)
        micro_batches = [
            take(rows) if rows.stop > rows.start else replace(take(slice(1)), is_dummy=True)
            for rows, _ in slices
        ]
        kept = whole if keeps_whole else None
        return LocalBatch(micro_batches, slices, kept, drawn.ids.shape[0], drawn.stream_state)

    def _fetch(self, drawn: GlobalBatch, rows: slice) -> Batch:
        examples = self.examples if drawn.examples is None else drawn.examples
        is_whole = rows == slice(0, len(drawn.ids))  # the usual case, on every update's path
        return examples.fetch(drawn.ids if is_whole else drawn.ids[rows], drawn.seed)


@dataclass
class _InSequence(IterableDataset[LocalBatch | Replaying | UsageError]):
    """Reads a stream in order, in this process or in a single worker."""

    batches: BatchSampler
    slices: _Slices

    def __iter__(self) -> Iterator[LocalBatch | Replaying | UsageError]:
        # A stream that knew it was in a worker might deal out or seed its examples otherwise.
        torch.utils.data._utils.worker._worker_info = None  # no public way
        try:
            for drawn in self.batches:
                yield drawn if isinstance(drawn, Replaying) else self.slices[drawn]
        except UsageError as mistake:  # the DataLoader would wrap it in a traceback
            yield mistake


@dataclass(eq=False)
class Loader:
    """Gives this rank's share of each global batch, through workers if there are any."""

    examples: Examples
    sampler: BatchSampler
    layout: Layout = field(default_factory=Layout)
    device: torch.device = CPU
    workers: int = 0
    may_shrink: bool = False  # whether running out of memory halves the micro-batches
    collates_whole: bool = False
    keeps_whole: bool = False
    keeps_its_cut: bool = False  # once there is an update, since the result depends on the cut
    on_replay: Callable[[Replaying], None] = lambda _: None
    seed: int = 0  # the run's, from which a dataset's epochs follow
    last_position: int | None = None  # beyond which workers don't read ahead

    def __post_init__(self) -> None:
        self.examples = self.examples.near(self.device)
        if self.sampler.is_sequential:
            self.workers = min(self.workers, 1)
        self._slices = _Slices(
            self.examples, self.layout, self.collates_whole, self.keeps_whole, self.seed
        )
        self._data_loader: DataLoader[Any] | None = None
        self._ahead: Generator[LocalBatch, None, None] | None = None
        self._taken: LocalBatch | None = None
        self.examples_done, self.seconds_waited = 0, 0.0  # in this process

    def __iter__(self) -> Generator[LocalBatch, None, None]:
        on_cpu = self.device.type == "cpu"
        for local in self._fetch_batches():
            if isinstance(local, UsageError):
                raise local
            if isinstance(local, Replaying):
                self.on_replay(local)
            else:
                yield local if on_cpu else local.map(lambda batch: batch.to(self.device))

    def _fetch_batches(self) -> Iterator[Any]:
        is_direct = not (self.workers or self.sampler.is_sequential or has_streams(self.device))
        if self.examples.in_memory or is_direct:
            yield from map(self._slices.__getitem__, cast(Iterable[GlobalBatch], self.sampler))
            return
        sampler = self.sampler
        drawn, position = iter(sampler) if sampler.endless else sampler, sampler.position
        while True:
            ends = [self.last_position, self._begin_epoch_at(position)]
            end = min((one for one in ends if one is not None), default=None)
            yield from self._load(drawn if end is None else itertools.islice(drawn, end - position))
            if end is None or end == self.last_position:
                return
            self._end_workers()
            position = end

    def _begin_epoch_at(self, position: int) -> int | None:
        """Call a dataset's `set_epoch`, and return the position at which new workers are due.

        They mustn't read ahead into another epoch, since they may share memory with this process.
        """
        sampler = self.sampler
        if not (isinstance(sampler, IndexBatchSampler) and sampler.endless):
            return None
        epoch = sampler.epoch_at(position)
        follows_epochs = self.examples.set_epoch(self.seed, epoch)
        return sampler.start_of(epoch + 1) if follows_epochs and sampler.batches_per_epoch else None

    def _load(self, drawn: Iterable[Any]) -> Iterator[Any]:
        batches = self._start_loading(drawn)
        while self.workers:
            # A worker that is stuck knows in which item, so it gets time to say so first.
            with stalls.waiting_for("a wait for the loader's workers", allowance=3 * stalls.GRACE):
                try:
                    local = next(batches, None)
                except (OSError, EOFError):
                    # A dying worker's sockets close before PyTorch raises the error that names it.
                    time.sleep(0.5)
                    raise
            if local is None:
                return
            yield local
        yield from batches

    def _start_loading(self, drawn: Iterable[Any]) -> Iterator[LocalBatch]:
        if self._data_loader is None:
            in_sequence = self.sampler.is_sequential
            self._data_loader = DataLoader(
                _InSequence(self.sampler, self._slices) if in_sequence else self._slices,
                sampler=None if in_sequence else drawn,
                batch_size=None,
                num_workers=self.workers,
                persistent_workers=self.workers > 0,
                worker_init_fn=stalls.watch_for_workers(),
                pin_memory=has_streams(self.device),
                generator=torch.Generator(),  # or it would draw from the training generator
            )
        # A signal to the whole process group must not kill the workers before the run has saved.
        with children_shielded():
            return iter(self._data_loader)

    def set_epoch(self, epoch: int) -> None:
        """Take held-out examples that share training's dataset to one of its epochs."""
        if self.examples.set_epoch(self.seed, epoch):
            self.close()  # the workers have copies

    def take(self) -> LocalBatch:
        """Return this rank's share of the next global batch: the same one until `advance`."""
        if self._taken is None:
            self._taken = self.read_next()
        return self._taken

    def fullness(self) -> float:
        """Return the next global batch's size, as a share of the usual one."""
        return self.take().size / self.sampler.batch_size

    def read_next(self) -> LocalBatch:
        if self._ahead is None:
            self._ahead = iter(self)
        began = time.perf_counter()
        local = next(self._ahead)
        self.seconds_waited += time.perf_counter() - began
        return local

    def advance(self) -> bool:
        """Move on, once the batch has become an update. Return whether that ends an epoch."""
        taken, epoch = self._taken or self.take(), self.sampler.epoch
        self.examples_done += taken.size
        self.sampler.advance(taken.stream_state)
        self._taken = None
        return self.sampler.epoch != epoch

    def refuse_drift(self, ranks: Ranks) -> None:
        """Raise if the ranks are at different places in a stream, which each reads for itself."""
        if not self.sampler.is_sequential:
            return
        state = self.sampler.state_dict()
        stream_state, step = state["bookmark"], state["position"]
        places = ranks.gather(stream_state and stream_state["place"] | {"state": None})
        if apart := [rank for rank, place in enumerate(places) if place != places[0]]:
            raise UsageError(
                f"By update {step:,}, the train stream has given rank {apart[0]} "
                "other examples than rank 0. It must give every rank the same ones, so it can't "
                "skip what one of them fails to read."
            )

    def shrink_after(self, error: BaseException) -> bool:
        """Halve the micro-batch if allowed and `error` calls for it. Return whether it did."""
        largest = min(self.sampler.batch_size, self.sampler.size or self.sampler.batch_size)
        size = self.layout.micro_batch_size or largest
        if not (self.may_shrink and is_out_of_memory(error) and size > 1):
            return False
        if self.keeps_its_cut and self.sampler.position:
            log.warning("The micro-batches can't shrink: their cut is part of this experiment.")
            return False
        self.layout.micro_batch_size = smaller = math.ceil(size / 2)
        log.warning(f"Out of memory: going on with micro-batches of {smaller}.")
        self.close()
        return True

    def close(self) -> None:
        """Drop what was read ahead and end the workers. Reading goes on from the position."""
        if self._ahead is not None:
            self._ahead.close()
        self._end_workers()
        self._ahead = self._taken = None

    def _end_workers(self) -> None:
        if (workers := getattr(self._data_loader, "_iterator", None)) is not None:
            # Now, not when collected: a traceback may hold them, and they ignore SIGTERM.
            with suppress(RuntimeError):  # a spawned one may abort as it leaves, which is harmless
                workers._shutdown_workers()
            for worker in workers._workers:  # one that is stuck is still there
                worker.kill()
                worker.join()
        self._data_loader = None

    def state_dict(self) -> dict[str, Any]:
        shrunk_to = self.layout.micro_batch_size if self.may_shrink else None
        return {"stream": self.sampler.state_dict(), "shrunk_to": shrunk_to}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sampler.load_state_dict(state["stream"])
        if self.may_shrink:
            self.layout.micro_batch_size = state["shrunk_to"]
