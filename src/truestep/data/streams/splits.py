"""A stream as one of a run's splits, and the batch sampler that reads and resumes it."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from truestep.data.dataset_examples import DatasetExamples
from truestep.data.examples import AdaptedExamples, unwrapped
from truestep.data.labels import labels_of
from truestep.data.samplers import EqualBatches, Examples, GlobalBatch, Replaying
from truestep.data.streams import checks
from truestep.data.streams.reader import START, Chunk, Position, Stream
from truestep.errors import UsageError, listed
from truestep.task import Stateful
from truestep.utils.console import log
from truestep.utils.randomness import derive_seed

HEAD_SIZE = 64  # the first items, which are kept for checks and figures
SCANNED_CHUNKS = 160  # of that size, in which the classes are counted
LOOKAHEAD = 32  # items after a saved position, whose checksums confirm a resume
REPORT_EVERY = 16  # batches of a replay


@dataclass(kw_only=True)
class StreamExamples(DatasetExamples):
    """A stream's first items as numbered examples, for checks and figures."""

    stream: Stream

    def first_labels(self) -> np.ndarray:
        """Return the labels in the first few thousand examples, since all could take hours."""
        chunks = islice(self.stream.chunks(HEAD_SIZE), SCANNED_CHUNKS)
        parts = (replace(self, dataset=chunk.items) for chunk in chunks)
        labels = (labels_of(part, torch.arange(len(part.dataset))) for part in parts)
        return np.concatenate([np.unique(some) for some in labels])


def open_stream(dataset: Any, name: str, stored: dict[str, Any] | None) -> tuple[Stream, list[Any]]:
    """Return a stream and its first items. Check it, unless `stored` has earlier findings."""
    stream = Stream(dataset, name, checks.stated_length(dataset))
    head = next(stream.chunks(HEAD_SIZE)).items
    if stored is not None:
        size = stored["size"] if stream.size is None or name != "train" else stream.size
        is_exact = stored["has_exact_state"] and not checks.keeps_loaded_state(stream)
        return replace(stream, size=size, has_exact_state=is_exact), head
    positions = checks.refuse_unrepeatable(stream)
    if name == "train":
        has_state = isinstance(dataset, Stateful)
        stream.has_exact_state = has_state and checks.state_is_exact(stream, positions)
    else:
        stream.size = checks.count_held_out(stream)
    return stream, head


def stream_examples(stream: Stream, head: list[Any], reader: DatasetExamples) -> StreamExamples:
    """Return a stream's examples, collated with the settings of `reader`."""
    return StreamExamples(**vars(replace(reader, dataset=head)), stream=stream)


def stream_notes(stream: Stream, head: list[Any]) -> Iterator[str]:
    """Say how the train stream is read and resumed, and whether its items look like batches."""
    way = "a resume replays the current epoch"
    if stream.has_exact_state:
        way = "a resume uses its own state, which was seen to be exact"
    elif isinstance(stream.dataset, Stateful):
        way += ", since its own state was seen to be inexact or can't be saved"
    yield f"the train stream is read in its own order, and whole by each rank; {way}"

    parts = list(head[0].values()) if isinstance(head[0], Mapping) else head[0]
    if not isinstance(parts, list | tuple) or not all(map(_has_one_shape, parts)):
        return
    shapes = [list(part.shape) for part in parts]
    sizes = {shape[0] if shape else 1 for shape in shapes}
    # Only a note, since a sequence with a label per step looks the same.
    if len(shapes) > 1 and len(sizes) == 1 and sizes != {1} and max(map(len, shapes)) > 1:
        yield (
            f"each item of the stream ({listed(shapes, 3)}) is one example; "
            "if it is a ready batch, yield its examples one by one"
        )


def _has_one_shape(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (torch.is_tensor(value) and not value.is_nested)


def stream_of(examples: Examples) -> Stream | None:
    source = unwrapped(examples)
    return source.stream if isinstance(source, StreamExamples) else None


def size_of(examples: Examples) -> int | None:
    """Return a split's number of examples, or None for a stream of unknown length."""
    stream = stream_of(examples)
    return stream.size if stream else len(examples)


def _with_items(examples: Examples, items: list[Any], first: int) -> Examples:
    """Return examples that hold `items`, numbered from `first`, and collate as `examples` do."""
    if isinstance(examples, AdaptedExamples):
        return replace(examples, source=_with_items(examples.source, items, first))
    assert isinstance(examples, StreamExamples)
    return replace(examples, dataset=dict(enumerate(items, first)))


@dataclass
class StreamBatchSampler(EqualBatches):
    """The global batches of a stream. Each carries the stream state to resume from.

    They are counted by the stream's stated length. Without one, all count as full.
    """

    is_sequential = True

    stream: Stream
    examples: Examples
    batch_size: int
    seed: int = 0
    drop_last: bool = False
    endless: bool = True
    position: int = 0
    stream_state: dict[str, Any] | None = None  # stored as "bookmark"

    def __post_init__(self) -> None:
        self.size = self.stream.size

    @property
    def epoch(self) -> int:
        return self.stream_state["ahead"][0][0] if self.stream_state else 0  # of the next chunk

    def __iter__(self) -> Iterator[GlobalBatch | Replaying]:
        chunks = self._chunks_from_position(START)
        if not self.endless:
            yield from map(self._batch, chunks)
            return
        if self.stream_state:
            chunks = yield from self._resume(self.stream_state)
        ahead = deque(islice(chunks, -(-LOOKAHEAD // self.batch_size)))
        for later in chunks:
            ahead.append(later)
            chunk = ahead.popleft()
            state = {"place": chunk.after._asdict(), "ahead": _checksums(ahead)}
            self._warn_of_wrong_length(chunk, ahead[0].after)
            yield self._batch(chunk)._replace(stream_state=state)

    def _batch(self, chunk: Chunk) -> GlobalBatch:
        first = chunk.after.items - len(chunk.items)
        seed = derive_seed("epoch", self.seed, chunk.after.epoch)
        ids = torch.arange(first, chunk.after.items)
        return GlobalBatch(seed, ids, _with_items(self.examples, chunk.items, first))

    def _chunks_from_position(self, start: Position, goal: Position = START) -> Iterator[Chunk]:
        """Read chunks, one of which ends at `goal` even if batches had another size until then."""
        stream = replace(self.stream, saves_state=self.stream.has_exact_state, cut_at=goal)
        for chunk in stream.chunks(self.batch_size, start, self.seed, endless=self.endless):
            is_whole = len(chunk.items) == self.batch_size or chunk.after[:2] == goal[:2]
            if is_whole or not self.drop_last:
                yield chunk
            elif len(chunk.items) == chunk.after.items:
                raise UsageError(
                    f"data.drop_last=true leaves no batch: trainer.batch_size is "
                    f"{self.batch_size}, and the stream has {len(chunk.items)} examples."
                )

    def _warn_of_wrong_length(self, chunk: Chunk, following: Position) -> None:
        if self.size is None or chunk.after.epoch:
            return
        if chunk.after.items - len(chunk.items) <= self.size < chunk.after.items:
            given = "more"
        elif following.epoch and following.earlier < self.size:
            given = f"{following.earlier:,} examples"
        else:
            return
        log.warning(
            f"The train stream's length is {self.size:,}, but it gave {given}. "
            "The run's length in updates follows the first."
        )

    def _resume(self, state: dict[str, Any]) -> Generator[Replaying, None, Iterator[Chunk]]:
        """Return the chunks after a saved state, by the quickest way whose checksums match."""
        goal = Position(**state["place"])
        # Where the batch size changes, the checksums that follow are of other chunks.
        expected = state["ahead"] if self.position > self.origin.position else []
        if goal.state and self.stream.has_exact_state:
            with suppress(Exception):
                if chunks := _confirm(self._chunks_from_position(goal), expected):
                    return chunks
            log.info("The stream's own state doesn't lead back to where the run stopped.")
        # Replay this epoch. Failing that, replay all, since one epoch may affect the next.
        for start in dict.fromkeys([Position(goal.epoch, earlier=goal.earlier), START]):
            replayed = self._chunks_from_position(start, goal)
            has_arrived = yield from _replay(replayed, start, goal)
            if has_arrived and (chunks := _confirm(replayed, expected)):
                return chunks
        raise UsageError(
            f"The train stream has changed, or isn't repeatable: read again up to example "
            f"{goal.items:,} of epoch {goal.epoch + 1}, it gives other examples than before. "
            "Put the original back, or start a new run from these weights with init_from."
        )

    def advance(self, stream_state: dict[str, Any] | None) -> None:
        self.position, self.stream_state = self.position + 1, stream_state

    def state_dict(self) -> dict[str, Any]:
        return {"position": self.position, "bookmark": self.stream_state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.position, self.stream_state = state["position"], state["bookmark"]


def _checksums(chunks: Iterable[Chunk]) -> list[list[int]]:
    return [[chunk.after.epoch, chunk.after.items, chunk.after.checksum] for chunk in chunks]


def _confirm(chunks: Iterator[Chunk], expected: list[list[int]]) -> Iterator[Chunk] | None:
    """Return `chunks` as they are if they start with the expected checksums, or else None."""
    following = list(islice(chunks, len(expected)))
    return chain(following, chunks) if _checksums(following) == expected else None


def _replay(
    chunks: Iterator[Chunk], start: Position, goal: Position
) -> Generator[Replaying, None, bool]:
    """Read up to `goal` while yielding progress, and return whether the checksum there matches."""
    total = goal.earlier + goal.items - start.earlier
    yield Replaying(0, total)
    for number, (_, after) in enumerate(chunks, start=1):
        if (after.epoch, after.items) >= (goal.epoch, goal.items):
            break
        if number % REPORT_EVERY == 0:
            yield Replaying(after.earlier + after.items - start.earlier, total)
    yield Replaying(total, total)
    return (after.epoch, after.items, after.checksum) == (goal.epoch, goal.items, goal.checksum)
