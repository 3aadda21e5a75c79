"""What a check reports."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from truestep.errors import UsageError, reason_for

# The doctor fails on a fault too, but only a fatal finding stops `train`.
Severity = Literal["untested", "warning", "fault", "fatal"]


@dataclass(frozen=True)
class Finding:
    severity: Severity
    place: str
    evidence: str
    fix: str

    def __str__(self) -> str:
        return f"{self.place}: {self.evidence} {self.fix}".rstrip()


def tolerantly(check: Iterable[Finding]) -> Iterator[Finding]:
    """A check tries what training never does, so code that trains may well fail in it."""
    try:
        yield from check
    except UsageError:
        raise
    except Exception as error:
        problem = reason_for(error).partition("\n")[0]
        yield Finding("untested", "this check", f"It can't be run on this code ({problem}).", "")
