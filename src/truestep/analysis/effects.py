"""What one key does over a whole grid: its effect in matched pairs, and the best rate's fit."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from truestep.analysis.settings import Setting, by_keys, in_order
from truestep.analysis.significance import errors_in_interval, estimate
from truestep.storage.runs import is_number

FEWEST_PAIRS = 6  # whose range holds the median with a chance of over 95%
MOST_VALUES = 12  # of a key that gets an effect


@dataclass
class Effect:
    """Two values of a key, in pairs of runs that agree in all other keys and in the seed."""

    better: dict[str, Any]  # the value that won more pairs; keys that move together come together
    worse: dict[str, Any]
    won: int
    pairs: int
    broken: int  # pairs that a diverged or ruined run decided, which have no size
    median: float | None  # of the better one's advantage
    low: float | None
    high: float | None


def effects_of(settings: Sequence[Setting], keys: Sequence[str]) -> list[Effect]:
    effects = []
    for factor in _moving_together(settings, keys):
        others = [key for key in keys if key not in factor]
        levels = sorted(by_keys(settings, factor), key=lambda one: in_order(one[0][factor[0]]))
        for first, second in _contrasts([values[factor[0]] for values, _ in levels]):
            cells = by_keys([*levels[first][1], *levels[second][1]], others)
            pairs = [pair for _, pair in cells if len(pair) == 2]
            effects.append(_effect(levels[first][0], levels[second][0], pairs))
    return [effect for effect in effects if effect.pairs > 1]


def _moving_together(settings: Sequence[Setting], keys: Sequence[str]) -> list[list[str]]:
    """Group the keys that divide the settings in the same way, as zipped keys do."""
    factors = defaultdict(list)
    for key in keys:
        factors[tuple(tuple(own) for _, own in by_keys(settings, [key]))].append(key)
    return list(factors.values())


def _contrasts(values: list[Any]) -> Iterator[tuple[int, int]]:
    """Yield the places of the values to compare. That choice must not depend on the scores."""
    if len(values) > MOST_VALUES:
        return
    if all(map(is_number, values)):
        yield from itertools.pairwise(range(len(values)))
    else:
        base = len(values) - 1 if values[-1] is None else 0
        yield from ((place, base) for place in range(len(values)) if place != base)


def _effect(first: dict[str, Any], second: dict[str, Any], pairs: list[list[Setting]]) -> Effect:
    leads = [
        (seed, theirs.outcomes[seed] - outcome)
        for ours, theirs in pairs
        for seed, outcome in ours.outcomes.items()
        if seed in theirs.outcomes and min(outcome, theirs.outcomes[seed]) < math.inf
    ]
    total = sum(lead for _, lead in leads if math.isfinite(lead))  # which settles a tie
    if (sum(np.sign(lead) for _, lead in leads) or total) < 0:
        first, second, leads = second, first, [(seed, 0 - lead) for seed, lead in leads]
    sized = [(seed, lead) for seed, lead in leads if math.isfinite(lead)]
    won, broken = sum(lead > 0 for _, lead in leads), len(leads) - len(sized)
    median = statistics.median(lead for _, lead in sized) if sized else None
    return Effect(first, second, won, len(leads), broken, median, *_interval(sized))


def _interval(leads: list[tuple[Any, float]]) -> tuple[float | None, float | None]:
    """Return a 95% interval of the median lead, from the sign test or else from Student's t.

    Pairs of one seed may share its luck, so the interval also covers that of the seeds' medians.
    """
    by_seed = defaultdict(list)
    for seed, lead in leads:
        by_seed[seed].append(lead)
    ordered = sorted(lead for _, lead in leads)
    if len(ordered) < FEWEST_PAIRS:
        few = estimate(dict(enumerate(ordered)))
        return few["low"], few["high"]
    outside = max(0, int(scipy.stats.binom.ppf(0.025, len(ordered), 0.5)) - 1)
    ends = [ordered[outside], ordered[-1 - outside]]
    if len(by_seed) > 2:
        of_seeds = estimate({seed: statistics.median(own) for seed, own in by_seed.items()})
        ends += [of_seeds["low"], of_seeds["high"]]
    return min(ends), max(ends)


@dataclass
class BestRate:
    """The lowest point of a parabola in log rate, through the best rate and its neighbours."""

    value: float
    low: float | None  # of a 95% interval; None where that reaches the neighbour, or is unknown
    high: float | None
    between: tuple[float, float]  # the neighbours
    seeds: int


def fit_best_rate(rates: Sequence[float], three: Sequence[Setting]) -> BestRate | None:
    """Fit three settings, of which the middle one is best, on the seeds that they share.

    The interval holds the rates at which the seeds' slopes don't differ from 0 (Fieller's method).
    """
    seeds = [seed for seed in three[1].outcomes if all(seed in one.outcomes for one in three)]
    if not seeds:
        return None
    places = np.log(rates)
    scores = [[setting.outcomes[seed] for seed in seeds] for setting in three]
    bends, tilts, _ = np.polyfit(places, scores, 2)
    if (
        bends.mean() <= 0
        or not places[0] < (lowest := -tilts.mean() / bends.mean() / 2) < places[2]
    ):
        return None
    best = BestRate(math.exp(lowest), None, None, (rates[0], rates[2]), len(seeds))
    if len(seeds) > 1:
        tried = np.append(np.linspace(places[0], places[2], 1001), lowest)
        slopes = 2 * np.outer(tried, bends) + tilts
        error = slopes.std(axis=1, ddof=1) / math.sqrt(len(seeds))
        is_level = np.abs(slopes.mean(axis=1)) <= errors_in_interval(len(seeds)) * error
        level = np.append(tried[is_level], lowest)
        best.low = math.exp(level.min()) if level.min() > places[0] else None
        best.high = math.exp(level.max()) if level.max() < places[2] else None
    return best
