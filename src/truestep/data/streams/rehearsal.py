"""Trying a stream before training: whether it repeats, how long it is, and how it can resume."""

from collections.abc import Sized
from itertools import islice

from truestep.data.streams.reader import EmptyStream, Place, Stream
from truestep.engine.checkpoint import refuse_unloadable
from truestep.errors import UsageError

# A size that no buffer or file is likely to be a multiple of.
DRAW_SIZE, DRAWS, CUTS = 7, 40, (0, 5, 18)
LONGEST_HELD_OUT = 10**6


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
        return len(dataset) if isinstance(dataset, Sized) else None
    except (TypeError, NotImplementedError):  # as PyTorch's own wrappers say that they have none
        return None


def count_held_out(stream: Stream) -> int:
    count = 0
    for draw in stream.draws(1024, 0, Place(), endless=False):
        if (count := draw.after.items) > LONGEST_HELD_OUT:
            raise UsageError(
                f"The {stream.name} stream has no length, and no end within {LONGEST_HELD_OUT:,} "
                "examples. Each evaluation reads all of it, so cut it short or give it __len__."
            )
    return count
