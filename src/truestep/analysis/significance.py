"""Testing whether a setting's lead is more than the noise between seeds."""

import math
import statistics
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import scipy  # which imports `stats`, a second's work, only when that is used

from truestep.utils.console import counted, number

Scores = Mapping[Any, float]  # of one setting, by seed and split
LEVEL = 0.025  # of each one-sided test. Either of two equal settings may lead, which makes 5%.
POWER = 0.8  # with which the suggested seeds would show a lead of the size that was seen
MOST_SEEDS = 200
SAME_SEEDS = "If your code sets a seed of its own, take that out, since it hides the noise."


@cache  # a curve asks for it at each of its points
def errors_in_interval(count: int) -> float:
    """Return how many standard errors a 95% interval of so many values reaches to each side."""
    return float(scipy.stats.t.ppf(0.975, count - 1))


def estimate(scores: Scores) -> dict[str, Any]:
    """Return the count and the mean of the scores, and the ends of the mean's 95% interval."""
    values = list(scores.values())
    mean = statistics.fmean(values) if values else None
    low = high = None
    if len(values) > 1:
        half = errors_in_interval(len(values)) * scipy.stats.sem(values)
        low, high = float(mean - half), float(mean + half)
    return {"count": len(values), "mean": mean, "low": low, "high": high}


@dataclass
class Lead:
    """How far one setting is ahead of another, and how sure that is."""

    size: float
    p: float  # one-sided; NaN if there are too few seeds to tell
    is_paired: bool = False
    spread: float = math.nan  # of a difference between two runs
    seeds: int = 1


def lead_of(low: Scores, high: Scores) -> Lead:
    """Run a paired t-test where most runs share their seed and split, and else Welch's."""
    first, second = list(low.values()), list(high.values())
    size, seeds = statistics.fmean(second) - statistics.fmean(first), min(len(first), len(second))
    if seeds < 2:
        return Lead(size, math.nan)
    shared = [key for key in low if key in high]
    pairs = [low[key] for key in shared], [high[key] for key in shared]
    rounding = 1e-9 * max(map(abs, first + second))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about nearly equal values
        if len(shared) >= max(2, len(first) / 2, len(second) / 2):
            # Scores that move in steps, as accuracy does, may differ equally by chance.
            spread = statistics.stdev(a - b for a, b in zip(*pairs, strict=True))
            if spread > rounding:
                p = scipy.stats.ttest_rel(*pairs, alternative="less").pvalue
                return Lead(size, float(p), True, spread, len(shared))
        spread = math.hypot(statistics.stdev(first), statistics.stdev(second))
        if spread <= rounding:
            return Lead(size, 0.0 if size > rounding and seeds > 2 else 1.0, False, 0.0, seeds)
        p = scipy.stats.ttest_ind(first, second, equal_var=False, alternative="less").pvalue
    return Lead(size, float(p), False, spread, seeds)


class Verdict:
    """The leader wins if it beats each other setting in a two-sided test at 5%.

    That it must beat them all is what keeps false winners rare, so the level is not divided among
    them. No variance is pooled, since good settings and bad ones differ in their noise.
    """

    def __init__(self, settings: Mapping[str, Scores]) -> None:
        """Judge scores by their setting's name. Lower is better, and the leader comes first."""
        leader, *others = settings
        self.leads = {name: lead_of(settings[leader], settings[name]) for name in others}
        self.unclear = {name: lead for name, lead in self.leads.items() if not lead.p < LEVEL}
        self.has_winner = bool(self.leads) and not self.unclear
        self.knows_noise = not all(math.isnan(lead.p) for lead in self.leads.values())

    def more_seeds(self, lead: Lead) -> int | None:
        """Return how many more seeds of each would show a lead, or None if too many."""
        for seeds in range(lead.seeds + 1, MOST_SEEDS + 1):
            freedom = seeds - 1 if lead.is_paired else 2 * seeds - 2
            needed = scipy.stats.t.ppf([1 - LEVEL, POWER], freedom).sum()
            if lead.size * math.sqrt(seeds) > needed * lead.spread:
                return seeds - lead.seeds
        return None

    def __str__(self) -> str:
        name, lead = next(iter(self.leads.items()))
        opening = f"The lead over the runner-up ({name}) is {number(lead.size)}"
        if self.has_winner and not lead.spread:
            return f"{opening}, and the seeds of each agree exactly. {SAME_SEEDS}"
        if self.has_winner:
            return f"{opening}, more than the noise between seeds ({self._describe_test(lead)})."
        if name not in self.unclear:
            name, lead = next(iter(self.unclear.items()))
            opening = f"{opening}, which is clear. That over {name} is {number(lead.size)}"
        if math.isnan(lead.p):
            return (
                f"{opening}, but with only one seed its noise is unknown. Run more seeds of each."
            )
        if not lead.spread and lead.size and lead.seeds == 2:
            return f"{opening}, but two seeds that agree exactly don't show the noise. {SAME_SEEDS}"
        advice = f"If it is no larger, even {MOST_SEEDS} seeds would hardly show it."
        if more := self.more_seeds(lead):
            advice = f"If it is real, about {counted(more, 'more seed')} of each would show it."
        return f"{opening}, within the noise between seeds ({self._describe_test(lead)}). {advice}"

    def _describe_test(self, lead: Lead) -> str:
        test = "paired t-test" if lead.is_paired else "Welch's t-test"
        return f"{test}, p = {min(1.0, 2 * lead.p):.2g}"
