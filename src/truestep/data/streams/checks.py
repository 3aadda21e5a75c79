"""Trying a stream before training: whether it repeats, how long it is, and how it can resume."""

from collections.abc import Sized
from dataclasses import replace
from itertools import islice
from typing import Any

from truestep.data.spec import Caution
from truestep.data.streams.reader import EmptyStream, Place, Stream, checksum_of
from truestep.errors import UsageError
from truestep.storage.state_dicts import refuse_unloadable

# A size that no buffer or file is likely to be a multiple of.
DRAW_SIZE, DRAWS, CUTS = 7, 40, (0, 5, 18)
LONGEST_HELD_OUT = 10**6
MOST_COMPARED = 20_000


def _places(stream: Stream, start: Place, count: int, *, with_state: bool = False) -> list[Place]:
    draws = stream.draws(DRAW_SIZE, 0, start, endless=True, with_state=with_state)
    return [draw.after for draw in islice(draws, count)]


def refuse_unrepeatable(stream: Stream) -> list[Place]:
    """Returns the places that it passes."""
    try:
        first, second = (_places(stream, Place(), DRAWS) for _ in range(2))
    except EmptyStream:  # which it wasn't at first
        first, second = [], [Place()]
    if first != second:
        raise UsageError(
            f"The {stream.name} stream ({type(stream.dataset).__name__}) is not repeatable: read "
            "twice from its start, it gives other examples, so ranks and resumed runs would too. "
            "Open its files in __iter__, and seed its shuffling or use the global generators."
        )
    return first


def refuse_other_on_rebuilding(stream: Stream, rebuilt: Any) -> None:
    if _places(stream, Place(), 4) != _places(replace(stream, dataset=rebuilt), Place(), 4):
        raise UsageError(
            f"The {stream.name} stream ({type(stream.dataset).__name__}) is not repeatable: built "
            "a second time, it gives other examples, so ranks and resumed runs would too. "
            "Give its shuffling a seed, as in shuffle(seed=0)."
        )


def refuse_entangled(train: Stream, other: Stream) -> None:
    """Two that can't be copied may share an open file."""
    draws = train.draws(DRAW_SIZE, 0, Place(), endless=True)
    interrupted = [next(draws).after]
    _places(other, Place(), 2)
    interrupted += [draw.after for draw in islice(draws, 2)]
    if interrupted != _places(train, Place(), 3):
        raise UsageError(
            f"Reading the {other.name} stream moves the train stream, so each evaluation would "
            "change what is trained on. Let each open its own files, in __iter__."
        )


def caution_about_moving_split(train: Stream, other: Stream) -> list[Caution]:
    """In `datasets`, set_epoch shuffles anew beneath `take` and `skip`."""
    have_epochs = all(hasattr(one.dataset, "set_epoch") for one in (train, other))
    if not have_epochs or (other.size or 0) > MOST_COMPARED:
        return []
    first, second = (_checksums_in(other, epoch) for epoch in (0, 1))
    evidence = (
        "It has other examples in another epoch, as take() has after shuffle(). If train is the "
        "rest of the same stream, it trains on these from its second epoch on."
    )
    fix = "Call take() and skip() before shuffle()."
    return [] if first == second else [Caution(f"the {other.name} stream", evidence, fix)]


def state_is_exact(stream: Stream, expected: list[Place]) -> bool:
    """Whether its own `state_dict` leads on as if it had never stopped."""
    try:
        saved = _places(stream, Place(), max(CUTS) + 1, with_state=True)
        refuse_unloadable(saved[-1].state, "stream")
        return all(
            _places(stream, saved[cut], DRAWS - cut - 1) == expected[cut + 1 :] for cut in CUTS
        )
    except Exception:  # replaying needs none of this
        return False


def stated_length(dataset: object) -> int | None:
    try:
        return (len(dataset) or None) if isinstance(dataset, Sized) else None
    except (TypeError, NotImplementedError):  # as PyTorch's own wrappers say that they have none
        return None


def count_held_out(stream: Stream) -> int:
    """Its stated length may be wrong."""
    count, most = 0, 2 * stream.size + 10_000 if stream.size else LONGEST_HELD_OUT
    for draw in stream.draws(1024, 0, Place(), endless=False):
        if (count := draw.after.items) > most:
            length = f"a length of {stream.size:,}, but" if stream.size else "no length, and"
            raise UsageError(
                f"The {stream.name} stream has {length} no end within {most:,} examples. "
                "Each evaluation reads all of it, so cut it short or give it its true __len__."
            )
    return count


def _checksums_in(stream: Stream, epoch: int) -> list[int]:
    draws = stream.draws(DRAW_SIZE, 0, Place(epoch), endless=False)
    return sorted(checksum_of(item) for draw in draws for item in draw.items)
