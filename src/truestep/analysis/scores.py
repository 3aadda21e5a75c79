"""A run's score, read from its curve without rewarding luck, and whether the run was ruined.

The lowest of a hundred noisy evaluations is well below their level. So the steps at which a run is
scored are chosen on other runs' curves, and only then read on its own.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from truestep.storage.runs import Curve, Trial

Rule = Literal["auto", "best", "last"]
Span = tuple[float, float]  # the first and the last step of some evaluations

FEWEST_POINTS = 8  # on a shorter curve, noise can't be told from shape
WIDEST_SHARE = 0.1  # of the evaluations, that a score may be the mean of
DOUBT = 4  # standard errors that count against a stretch, so that a narrow one must earn its place
CLEAR = 4.5  # standard errors, which the best of many stretches doesn't gain by luck
SLIGHT = 0.05  # of a curve's size; to get worse by less is a trifle
LOST_SHARE = 0.25  # of what a run has learnt, beyond which it is ruined


def noise_of(values: np.ndarray) -> float:
    """Estimate the standard deviation around a curve's trend, from its second differences."""
    if len(values) < FEWEST_POINTS:
        return 0.0
    bends, changes = np.diff(values, 2), np.abs(np.diff(values))
    # These factors turn a median deviation into a standard one, and undo the differences.
    noise = float(1.4826 * np.median(np.abs(bends - np.median(bends))) / math.sqrt(6))
    # A score that moves in steps, as accuracy does, may look smooth between them.
    moves_in_steps = changes.any() and np.mean(changes == 0) > 0.25
    return max(noise, changes[changes > 0].min() / 2) if moves_in_steps else noise


def without_outliers(values: np.ndarray) -> np.ndarray:
    """Take running medians of three. They leave a curve that only rises or falls as it is."""
    if len(values) < FEWEST_POINTS:
        return values
    medians = np.median([values[:-2], values[1:-1], values[2:]], axis=0)
    return np.concatenate([values[:1], medians, values[-1:]])


def lowest_stretch(values: np.ndarray, noise: float) -> slice:
    """Return the neighbouring values whose mean is surely lowest.

    That is the curve's end, unless an earlier stretch is clearly lower. The noisier the curve, the
    wider the stretch.
    """
    candidates = []
    widest = max(1, int(WIDEST_SHARE * len(values)))
    for width in {round(widest**power) for power in (0, 0.5, 1)}:
        means = np.convolve(values, np.ones(width), "valid") / width
        bounds = means + DOUBT * noise / math.sqrt(width)
        bounds[:-1] += CLEAR * noise / math.sqrt(widest)
        start = len(bounds) - 1 - int(np.argmin(bounds[::-1]))  # the latest of equal ones
        candidates.append((bounds[start], width, start))
    _, width, start = min(candidates)
    return slice(start, start + width)


def _gain_and_loss(values: np.ndarray, first: float) -> tuple[float, float]:
    """Return how far a curve has fallen, and risen again by its end. A trifle counts as 0."""
    lowest, least = without_outliers(values).min(), CLEAR * noise_of(values)
    gain, loss = first - lowest, values[-1] - lowest
    is_lost = loss > max(least, SLIGHT * max(abs(first), abs(lowest)))
    return gain if gain > least else 0.0, loss if is_lost else 0.0


@dataclass(frozen=True)
class Scorer:
    """Scores runs by a validation metric. With no `mode`, the metric is only shown."""

    monitor: str = "val/loss"
    mode: str | None = "min"
    rule: Rule = "auto"

    @property
    def sign(self) -> int:
        """Return the factor that makes lower scores better."""
        return -1 if self.mode == "max" else 1

    def _share_lost(self, run: Trial, curve: Curve) -> float:
        """Return how much a run has lost of what it learnt, as a share.

        An overfitter's validation score gets worse too, but its training loss stays down.
        """
        values, training = self.sign * curve.values, run.curves.get("train/loss")
        gain, loss = _gain_and_loss(values, values[0])
        if not (loss and training and np.ptp(training.values)):
            # Only a jump to worse than the start is sure to be no overfitting.
            return float(loss > gain > 0 and np.diff(values).max() > loss / 2)
        first = max(run.summary.get("first_loss") or -math.inf, training.values[0])
        learnt, unlearnt = _gain_and_loss(training.values, first)
        if not learnt:  # it can have a setback, but no more
            return LOST_SHARE if unlearnt else 0.0
        return min(loss / (gain or loss), unlearnt / learnt)

    def ruin_of(self, run: Trial) -> str | None:
        """Say how a run has lost what it had learnt, or return None if it hasn't."""
        if self.mode is None or not (curve := run.curves.get(self.monitor)):
            return None
        if not (curve.ends_in_nan or self._share_lost(run, curve) > LOST_SHARE):
            return None
        values = self.sign * curve.values
        best_step = int(curve.steps[np.argmin(values)])
        last = "no number" if curve.ends_in_nan else f"{curve.values[-1]:.4g}"
        best = self.sign * values.min()
        return f"{self.monitor} was {best:.4g} at step {best_step:,}, and {last} at the end"

    def span_of(self, run: Trial, others: Sequence[Trial]) -> Span | None:
        """Return the steps at which a run is scored, or None for those of its best checkpoint."""
        curve = run.curves.get(self.monitor)
        if not curve or self.rule == "best":
            return None
        # After a setback in training itself, the earlier scores are no longer the run's.
        has_setback = curve.ends_in_nan or self._share_lost(run, curve)
        if self.rule == "last" or self.mode is None or has_setback:
            return curve.steps[-1], curve.steps[-1]
        guides = [np.interp(curve.steps, one.steps, one.values) for one in self._curves(others)]
        guide = self.sign * (np.mean(guides, axis=0) if guides else curve.values)
        stretch = lowest_stretch(guide if guides else without_outliers(guide), noise_of(guide))
        return curve.steps[stretch][0], curve.steps[stretch][-1]

    def _curves(self, runs: Sequence[Trial]) -> list[Curve]:
        return [curve for run in runs if (curve := run.curves.get(self.monitor))]

    def read(self, run: Trial, metric: str, span: Span | None, *, is_alone: bool) -> float | None:
        """Return a metric's mean over a span. Test metrics are those of the best checkpoint."""
        if span is None or not (curve := run.curves.get(metric)):
            return run.score(metric)
        values = without_outliers(curve.values) if is_alone else curve.values
        inside = values[(span[0] <= curve.steps) & (curve.steps <= span[1])]
        return float(inside.mean()) if len(inside) else None
