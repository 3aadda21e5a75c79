"""A stream among a run's splits. Checks and pictures see its first examples, by their number."""

import logging
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from itertools import chain, count, islice
from typing import Any

import numpy as np
import torch

from truestep.data.dataset_examples import DatasetExamples
from truestep.data.examples import AdaptedExamples, unwrapped
from truestep.data.samplers import Examples, GlobalBatch, Replaying, count_batches
from truestep.data.streams import checks
from truestep.data.streams.reader import Draw, Place, Stream
from truestep.errors import UsageError, listed
from truestep.utils.randomness import derive_seed

HEAD_SIZE, SCANNED_DRAWS = 64, 160


@dataclass(kw_only=True)
class StreamExamples(DatasetExamples):
    stream: Stream

    def first_labels(self) -> np.ndarray:
        """Of some thousand examples: all could take hours."""
        draws = islice(self.stream.draws(HEAD_SIZE, 0, Place(), endless=False), SCANNED_DRAWS)
        batches = (
            replace(self, dataset=d.items).fetch(torch.arange(len(d.items)), 0) for d in draws
        )
        return torch.cat([batch.targets.flatten().long().unique() for batch in batches]).numpy()


def open_stream(dataset: Any, name: str, stored: dict[str, Any] | None) -> tuple[Stream, list[Any]]:
    """With its first items. `stored` is what the rehearsal found when the run began."""
    stream = Stream(dataset, name, checks.stated_length(dataset))
    head = next(stream.draws(HEAD_SIZE, 0, Place(), endless=False)).items
    if stored is not None:
        size = stored["size"] if stream.size is None or name != "train" else stream.size
        return replace(stream, size=size, has_exact_state=stored["has_exact_state"]), head
    places = checks.refuse_unrepeatable(stream)
    if name == "train":
        stream.has_exact_state = stream.has_state and checks.state_is_exact(stream, places)
    else:
        stream.size = checks.count_held_out(stream)
    return stream, head


def reading(stream: Stream, head: list[Any], reader: DatasetExamples) -> StreamExamples:
    settings = {field.name: getattr(reader, field.name) for field in fields(DatasetExamples)}
    return replace(StreamExamples(**settings, stream=stream), dataset=head)


def describe_stream(stream: Stream) -> str:
    way = "a resume replays the current epoch"
    if stream.has_exact_state:
        way = "a resume uses its own state, which was seen to be exact"
    elif stream.has_state:
        way += ", since its own state was seen to be inexact or can't be saved"
    return f"the train stream is read in its own order, and whole by each rank; {way}"


def note_on_ready_batches(item: Any) -> list[str]:
    """No more than a note, since a sequence with a label for each step looks the same."""
    parts = list(item.values()) if isinstance(item, Mapping) else item
    if not isinstance(parts, list | tuple) or not all(map(_has_one_shape, parts)):
        return []
    shapes = [list(part.shape) for part in parts]
    sizes = {shape[0] if shape else 1 for shape in shapes}
    if len(shapes) < 2 or len(sizes) > 1 or sizes == {1} or max(map(len, shapes)) < 2:
        return []
    return [
        f"each item of the stream ({listed(shapes, 3)}) is one example; "
        "if it is a ready batch, yield its examples one by one"
    ]


def _has_one_shape(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (torch.is_tensor(value) and not value.is_nested)


def stream_of(examples: Examples) -> Stream | None:
    source = unwrapped(examples)
    return source.stream if isinstance(source, StreamExamples) else None


def size_of(examples: Examples) -> int | None:
    stream = stream_of(examples)
    return stream.size if stream else len(examples)


def holding(examples: Examples, items: list[Any], first: int) -> Examples:
    """Examples that are collated as these are, and numbered from `first` on."""
    if isinstance(examples, AdaptedExamples):
        return replace(examples, source=holding(examples.source, items, first))
    assert isinstance(examples, StreamExamples)
    return replace(examples, dataset=dict(enumerate(items, first)))


log = logging.getLogger(__name__)

WITNESSES = 32  # examples after a bookmark, by which a resume knows that it is in the right place
REPORT_EVERY = 16  # batches of a replay


@dataclass
class StreamBatchSampler:
    is_sequential = True

    stream: Stream
    examples: Examples
    batch_size: int
    seed: int = 0
    drop_last: bool = False
    endless: bool = True
    position: int = 0
    bookmark: dict[str, Any] | None = None

    @property
    def size(self) -> int | None:
        return self.stream.size

    @property
    def batches_per_epoch(self) -> int | None:
        return self.size and count_batches(self.size, self.batch_size, self.drop_last)

    @property
    def epoch(self) -> int:
        return self.bookmark["ahead"][0][0] if self.bookmark else 0

    def __iter__(self) -> Iterator[GlobalBatch | Replaying]:
        if not self.endless:
            yield from map(self._batch, self._draws(Place()))
            return
        draws = (yield from self._go_back(self.bookmark)) if self.bookmark else self._draws(Place())
        ahead = deque(islice(draws, -(-WITNESSES // self.batch_size)))
        for later in draws:
            ahead.append(later)
            draw = ahead.popleft()
            bookmark = {"place": draw.after._asdict(), "ahead": list(map(_witness, ahead))}
            self._warn_of_another_length(draw, ahead[0].after)
            yield self._batch(draw)._replace(bookmark=bookmark)

    def _batch(self, draw: Draw) -> GlobalBatch:
        first = draw.after.items - len(draw.items)
        seed, ids = (
            derive_seed("epoch", self.seed, draw.after.epoch),
            torch.arange(first, draw.after.items),
        )
        return GlobalBatch(seed, ids, holding(self.examples, draw.items, first))

    def _draws(self, start: Place) -> Iterator[Draw]:
        options = {"endless": self.endless, "with_state": self.stream.has_exact_state}
        for draw in self.stream.draws(self.batch_size, self.seed, start, **options):
            if len(draw.items) == self.batch_size or not self.drop_last:
                yield draw
            elif len(draw.items) == draw.after.items:
                raise UsageError(
                    f"data.drop_last=true leaves no batch: trainer.batch_size is "
                    f"{self.batch_size}, and the stream has {len(draw.items)} examples."
                )

    def _warn_of_another_length(self, draw: Draw, following: Place) -> None:
        if self.size is None or draw.after.epoch:
            return
        if draw.after.items - len(draw.items) <= self.size < draw.after.items:
            given = "more"
        elif following.epoch and following.earlier < self.size:
            given = f"{following.earlier:,} examples"
        else:
            return
        log.warning(
            f"The train stream's length is {self.size:,}, but it gave {given}. "
            "The run's length in updates follows the first."
        )

    def _go_back(self, bookmark: dict[str, Any]) -> Generator[Replaying, None, Iterator[Draw]]:
        """The draws after the bookmark, by the quickest way that is seen to arrive there."""
        goal, witnesses = Place(**bookmark["place"]), bookmark["ahead"]
        if goal.state:
            with suppress(Exception):
                if draws := _confirmed(self._draws(goal), witnesses):
                    return draws
            log.info("The stream's own state doesn't lead back to where the run stopped.")
        # From the first epoch, if the stream carries something over from one to the next.
        for start in dict.fromkeys([Place(goal.epoch, earlier=goal.earlier), Place()]):
            replayed = self._draws(start)
            reached = yield from _replay(replayed, start, goal)
            if _witness(reached) == list(goal[:3]) and (draws := _confirmed(replayed, witnesses)):
                return draws
        raise UsageError(
            f"The train stream has changed, or isn't repeatable: read again up to example "
            f"{goal.items:,} of epoch {goal.epoch + 1}, it gives other examples than before. "
            "Put the original back, or start a new run from these weights with init_from."
        )

    def advance(self, bookmark: dict[str, Any] | None) -> None:
        self.position, self.bookmark = self.position + 1, bookmark

    def state_dict(self) -> dict[str, Any]:
        return {"position": self.position, "bookmark": self.bookmark}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.position, self.bookmark = state["position"], state["bookmark"]


def _witness(draw: Draw) -> list[int]:
    return [draw.after.epoch, draw.after.items, draw.after.checksum]


def _confirmed(draws: Iterator[Draw], witnesses: list[list[int]]) -> Iterator[Draw] | None:
    following = list(islice(draws, len(witnesses)))
    return chain(following, draws) if list(map(_witness, following)) == witnesses else None


def _replay(draws: Iterator[Draw], start: Place, goal: Place) -> Generator[Replaying, None, Draw]:
    """Returns the draw that has reached the goal, or passed it."""
    total = goal.earlier + goal.items - start.earlier
    yield Replaying(0, total)
    for number in count(1):
        draw = next(draws)
        if (draw.after.epoch, draw.after.items) >= (goal.epoch, goal.items):
            break
        if number % REPORT_EVERY == 0:
            yield Replaying(draw.after.earlier + draw.after.items - start.earlier, total)
    yield Replaying(total, total)
    return draw
