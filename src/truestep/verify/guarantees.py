"""What a rehearsal finds: how each guarantee stands, and what follows from that for the run."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from truestep.errors import first_line

# What makes the result depend on the cut, which is how ranks and micro-batches divide a batch.
Cause = Literal["batch_norm", "batch", "attributes", "evaluation"]


@dataclass(frozen=True)
class Guarantee:
    status: Literal["verified", "limited", "unverified"]
    reason: str
    is_rounding: bool = False  # it is limited, but only in the last bits


def verified(reason: str) -> Guarantee:
    return Guarantee("verified", reason)


def limited(reason: str) -> Guarantee:
    return Guarantee("limited", reason)


def unverified(reason: str | Exception) -> Guarantee:
    if isinstance(reason, Exception):
        reason = f"The rehearsal failed on this code ({first_line(reason)})."
    return Guarantee("unverified", reason)


@dataclass(frozen=True)
class Verdict:
    """The four guarantees, and what the run must do to keep them."""

    repeatable: Guarantee
    resumable: Guarantee
    any_layout: Guarantee
    exact_metrics: Guarantee
    causes: tuple[Cause, ...] = ()
    undoes_each_batch: bool = False  # of evaluation, which makes the metrics exact
    finding: str | None = None  # for which inexact metrics are refused, by its name in `allow=`
    changing: tuple[str, ...] = ()  # the attributes that training changes
    needless: tuple[str, ...] | None = None  # those that aren't saved, and that no resume needs

    def guarantees(self) -> dict[str, Guarantee]:
        return {name: one for name, one in vars(self).items() if isinstance(one, Guarantee)}

    def with_guarantees(self, guarantees: Mapping[str, Any]) -> "Verdict":
        return replace(self, **guarantees)

    def for_summary(self) -> dict[str, Any]:
        found = self.guarantees().items()
        return {name: {"status": one.status, "reason": one.reason} for name, one in found}
