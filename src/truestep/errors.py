"""The exceptions that end a run early, and helpers for wording their messages."""

import difflib
from collections.abc import Collection, Iterable, Sequence

# The findings that `allow=` can accept. docs/guarantees.md says what each is.
ALLOWABLE = (
    "inexact_resume",
    "other_cut",
    "batch_metric",
    "evaluation_leak",
    "rounded_steps",
    "misspelt_hook",
    "random_split",
    "time_order",
    "ungrouped_rows",
    "moving_split",
    "missing_code",
    "target_leak",
    "unused_input",
    "mean_loss",
    "other_classes",
    "unscaled_layer",
)


class UsageError(Exception):
    """A mistake that the user can fix. Its message names the cause and the fix."""


class Diverged(Exception):
    """Training produced a value that is not finite, or a loss that exploded and stayed so."""


class Interrupted(Exception):
    """The run was asked to stop, and can be resumed."""


class Paused(Interrupted):
    """A trial has trained as far as its sweeper asked for now."""


class AnotherRankFailed(Exception):
    """This rank ends because of another, which shows the error."""

    def __init__(self, rank: int, reason: str) -> None:
        super().__init__(reason)
        self.rank = rank


def refuse_unless_allowed(finding: str, allow: Collection[str], problem: str) -> None:
    """Raise with the problem's cause and fix, unless the user has accepted this finding."""
    assert finding in ALLOWABLE
    if finding not in allow:
        raise UsageError(f"{problem}\nTo go on all the same, add allow=[{finding}].")


def reason_for(error: BaseException) -> str:
    """Return an error's message, led by its type unless truestep worded it."""
    is_worded = isinstance(error, UsageError | AnotherRankFailed)
    return str(error) if is_worded else f"{type(error).__name__}: {error}"


def first_line(error: Exception) -> str:
    return reason_for(error).partition("\n")[0]


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence with the nearest choice, led by a space, or "" if none is near."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[nearest[0]]}?" if nearest else ""


def listed(items: Sequence[object], most: int = 8) -> str:
    """Join items by commas, with a count in place of a long tail."""
    shown = ", ".join(str(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def listed_apart(items: Sequence[object], most: int = 6) -> str:
    """Join items that may hold commas by semicolons, with a count in place of a long tail."""
    shown = "; ".join(str(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown}; and {len(items) - most:,} more"


def missing_extra(feature: str, extra: str) -> UsageError:
    return UsageError(
        f"{feature} needs the {extra} extra. In truestep's checkout, run: pip install '.[{extra}]'"
    )


def add_note(error: Exception, note: str) -> None:
    """Add a line to an error's traceback, as `error.add_note` does from Python 3.11 on."""
    vars(error).setdefault("__notes__", []).append(note)
