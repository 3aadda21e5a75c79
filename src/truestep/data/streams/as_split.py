"""A stream among a run's splits. Checks and pictures see its first examples, by their number."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from itertools import islice
from typing import Any

import numpy as np
import torch

from truestep.data.dataset_examples import DatasetExamples
from truestep.data.examples import AdaptedExamples, unwrapped
from truestep.data.protocol import Examples
from truestep.data.streams import checks
from truestep.data.streams.reader import Place, Stream
from truestep.errors import listed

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
