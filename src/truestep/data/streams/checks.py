"""Trying a stream before training: whether it repeats, how long it is, and how it can resume."""

from collections.abc import Sized
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from truestep.data.items import checksum_of
from truestep.data.spec import Caution
from truestep.data.streams.reader import START, EmptyStream, Position, Stream
from truestep.errors import UsageError
from truestep.storage.state_dicts import refuse_unloadable

CHUNK_SIZE = 7  # no buffer or file is likely to be a multiple of this
CHUNKS = 40  # that are read for a check
CUTS = (1, 6, 19)  # the numbers of chunks after which a stream's own state is tried
LONGEST_HELD_OUT = 10**6
MOST_COMPARED = 20_000


def _positions(stream: Stream, count: int, start: Position = START) -> list[Position]:
    """Return the position after each of `count` chunks."""
    return [chunk.after for chunk in islice(stream.chunks(CHUNK_SIZE, start, endless=True), count)]


def _not_repeatable(stream: Stream, when: str, fix: str) -> UsageError:
    return UsageError(
        f"The {stream.name} stream ({type(stream.dataset).__name__}) is not repeatable: {when}, "
        f"it gives other examples, so ranks and resumed runs would too. {fix}"
    )


def refuse_unrepeatable(stream: Stream) -> list[Position]:
    """Raise unless the stream gives the same items twice, and return the positions passed."""
    with suppress(EmptyStream):  # it had items when it was opened, so that is a difference too
        if (positions := _positions(stream, CHUNKS)) == _positions(stream, CHUNKS):
            return positions
    fix = "Open its files in __iter__, and seed its shuffling or use the global generators."
    raise _not_repeatable(stream, "read twice from its start", fix)


def refuse_unrepeatable_build(stream: Stream, rebuilt: Any) -> None:
    """Raise if `rebuilt`, the same stream built a second time, gives other items."""
    if _positions(stream, 4) != _positions(replace(stream, dataset=rebuilt), 4):
        fix = "Give its shuffling a seed, as in shuffle(seed=0)."
        raise _not_repeatable(stream, "built a second time", fix)


def refuse_entangled(train: Stream, other: Stream) -> None:
    """Raise if reading `other` moves `train`, as when both share an open file."""
    chunks = train.chunks(CHUNK_SIZE, endless=True)
    interrupted = [next(chunks).after]
    _positions(other, 2)
    interrupted += [chunk.after for chunk in islice(chunks, 2)]
    if interrupted != _positions(train, 3):
        raise UsageError(
            f"Reading the {other.name} stream moves the train stream, so each evaluation would "
            "change what is trained on. Let each open its own files, in __iter__."
        )


def caution_about_moving_split(train: Stream, other: Stream) -> list[Caution]:
    """Warn if a held-out stream has other examples in its second epoch than in its first."""
    have_epochs = all(hasattr(one.dataset, "set_epoch") for one in (train, other))
    if not have_epochs or (other.size or 0) > MOST_COMPARED:
        return []
    # In `datasets`, set_epoch shuffles anew beneath `take` and `skip`.
    first, second = (_checksums_in(other, epoch) for epoch in (0, 1))
    evidence = (
        "It has other examples in another epoch, as take() has after shuffle(). If train is the "
        "rest of the same stream, it trains on these from its second epoch on."
    )
    fix = "Call take() and skip() before shuffle()."
    caution = Caution(f"the {other.name} stream", evidence, fix, "moving_split")
    return [] if first == second else [caution]


def state_is_exact(stream: Stream, expected: list[Position]) -> bool:
    """Return whether the stream's own `state_dict` resumes it as if it had never stopped."""
    try:
        saved = _positions(replace(stream, saves_state=True), max(CUTS))
        refuse_unloadable(saved[-1].state, "stream")
        is_exact = all(_positions(stream, CHUNKS - n, saved[n - 1]) == expected[n:] for n in CUTS)
        return is_exact and not keeps_loaded_state(stream)
    except Exception:  # a resume can still replay the stream
        return False


def keeps_loaded_state(stream: Stream) -> bool:
    """Return whether a later epoch would start where a loaded state does, as in `datasets`."""
    saved = _positions(replace(stream, saves_state=True), 2)
    first, second = (stream.starts_after_loading(position, CHUNK_SIZE) for position in saved)
    # One that goes on from where its last reading stopped has no start to get wrong.
    return first[0] != second[0] and first[0] == first[1]


def stated_length(dataset: object) -> int | None:
    try:
        return (len(dataset) or None) if isinstance(dataset, Sized) else None
    except (TypeError, NotImplementedError):  # how PyTorch's wrappers say that they have none
        return None


def count_held_out(stream: Stream) -> int:
    """Count a held-out stream's items, since its stated length may be wrong or absent."""
    count = 0
    most = 2 * stream.size + 10_000 if stream.size else LONGEST_HELD_OUT
    for chunk in stream.chunks(1024):
        if (count := chunk.after.items) > most:
            length = f"a length of {stream.size:,}, but" if stream.size else "no length, and"
            raise UsageError(
                f"The {stream.name} stream has {length} no end within {most:,} examples. "
                "Each evaluation reads all of it, so cut it short or give it its true __len__."
            )
    return count


def _checksums_in(stream: Stream, epoch: int) -> list[int]:
    chunks = stream.chunks(CHUNK_SIZE, Position(epoch))
    return sorted(checksum_of(item) for chunk in chunks for item in chunk.items)
