"""What a check reports, and helpers for wording it."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from truestep.adapters.probe import Probe
from truestep.errors import UsageError, first_line, listed, refuse_unless_allowed
from truestep.tasks.reduced_loss import ReducedLoss

# The doctor fails on a fault too, but only a fatal finding stops `train`. A guarantee that is
# limited under a rule of its own is no problem.
Severity = Literal["untested", "limited", "warning", "fault", "fatal"]


@dataclass(frozen=True)
class Finding:
    """A problem that a check found: where it is, what shows it, and how to fix it."""

    severity: Severity
    place: str
    evidence: str
    fix: str
    name: str | None = None  # in `allow=`, if it refuses a new run until it is allowed

    def __str__(self) -> str:
        return f"{self.place}: {self.evidence} {self.fix}".rstrip()

    def refuse_unless(self, allow: Collection[str]) -> None:
        if self.name:
            refuse_unless_allowed(self.name, allow, str(self))


def tolerantly(check: Iterable[Finding]) -> Iterator[Finding]:
    """Run a check. If it raises, report it as untested: it tries what training never does."""
    try:
        yield from check
    except UsageError:
        raise
    except Exception as error:
        evidence = f"It can't be run on this code ({first_line(error)})."
        yield Finding("untested", "this check", evidence, "")


def place_of_loss(probe: Probe, term: str | None = None) -> str:
    """Name the loss for a message, with its term and phase if it has any."""
    place = "the loss"
    if not isinstance(probe.task, ReducedLoss):
        place = f"the task's loss ({type(probe.task).__name__})"
    if term:
        place = f"the term {term} of {place}"
    return f"{place} in the phase {probe.moment.phase.name}" if probe.moment.phase.name else place


def modules_of(names: list[str]) -> str:
    """List the modules that hold the named parameters, for a message."""
    return listed(list(dict.fromkeys(name.rpartition(".")[0] or name for name in names)), 6)
