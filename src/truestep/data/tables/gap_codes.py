"""Numbers such as -999, which some tables write where a value is missing."""

import re
import shlex

import numpy as np

from truestep.data.spec import Caution
from truestep.data.tables.cells import spell_number
from truestep.errors import listed
from truestep.utils.keys import quoted

USUAL = re.compile(r"-?(9{2,}|8{3,})(\.9+)?|-9(\.9+)?|-[1-9]0{2,}|-1")
FEWEST_OTHER_VALUES = 10


def likely_code(numbers: np.ndarray) -> str | None:
    """A round extreme that recurs, and lies apart from all else."""
    for code in (np.fmin.reduce(numbers), np.fmax.reduce(numbers)):
        if not USUAL.fullmatch(word := spell_number(float(code))):
            continue
        others = np.unique(numbers[(numbers != code) & ~np.isnan(numbers)])
        if len(others) < FEWEST_OTHER_VALUES or np.count_nonzero(numbers == code) < 2:
            continue
        gap = np.abs(others - code).min()
        has_the_only_minus = code < 0 <= others[0] and gap > 10 * np.median(np.diff(others))
        if gap > np.ptp(others) or has_the_only_minus:
            return word
    return None


def likely_code_among(labels: list[str]) -> str | None:
    """Of classes that are numbered, such as 0, 1 and -999."""
    *others, last = sorted(labels, key=lambda label: abs(float(label)))
    is_apart = abs(float(last)) > 10 * max(1.0, *(abs(float(label)) for label in others))
    return last if is_apart and len(others) > 1 and USUAL.fullmatch(last) else None


def caution_about(codes: dict[str, str], stated: list[str]) -> list[Caution]:
    """`codes` has each column's; `stated` is data.missing."""
    if not codes:
        return []
    distinct = list(dict.fromkeys(codes.values()))
    override = f"data.missing=[{','.join(map(quoted, [*stated, *distinct]))}]"
    return [
        Caution(
            f"column {listed(list(codes), 4)}",
            f"{listed(distinct)} recurs far from all other values, and is trained on as a value.",
            f"If it stands for a gap, set {shlex.quote(override)}.",
        )
    ]
