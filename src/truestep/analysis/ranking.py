"""The settings that compete with each other, ranked, with the verdict among them."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from truestep.analysis.differences import held_out_data_differ
from truestep.analysis.effects import BestRate, Effect, effects_of, fit_best_rate
from truestep.analysis.scores import Scorer
from truestep.analysis.settings import Setting, by_keys, follows, in_order, values_of
from truestep.analysis.significance import Verdict
from truestep.storage.runs import is_number

RATE, CLIP = "optimizer.lr", "trainer.clip_norm"
BUDGETS = ("examples", "tokens", "parameters")
ALIKE = 0.02  # budgets within this share are equal, since a length is rounded to whole updates


class Ranking:
    """The settings of one condition, or all if there is none. `settings` has the best first."""

    def __init__(
        self,
        condition: dict[str, Any],
        settings: list[Setting],
        scorer: Scorer,
        is_cut_short: bool = False,  # trials were stopped, so the lucky ones are overrepresented
    ) -> None:
        self.condition, self.scorer, self.is_cut_short = condition, scorer, is_cut_short
        self.settings = sorted(settings, key=self._sort_key) if scorer.mode else settings
        self.ranked = [setting for setting in self.settings if setting.is_ranked]
        self.best = self.ranked[0] if self.ranked else None
        self.keys = [key for key in settings[0].values if len(self.values_of(key)) > 1]
        self.data_differ = held_out_data_differ([run for s in settings for run in s.scored])

    def _sort_key(self, setting: Setting) -> tuple[bool, bool, float, float]:
        mean = self.scorer.sign * setting.mean if setting.scored else math.inf
        return not setting.is_ranked, setting.is_broken, mean, -setting.progress

    def values_of(self, key: str) -> list[Any]:
        return values_of(self.settings, key)

    def through_best(self, *free: str | None) -> list[Setting]:
        """Return the settings that agree with the leading one in all keys but these."""
        return by_keys(self.settings, [key for key in self.keys if key not in free])[0][1]

    def tuned(self, key: str) -> list[Setting]:
        """Return the best setting for each value of a key, in the values' order."""
        bests = [own[0] for _, own in by_keys(self.settings, [key])]
        return sorted(bests, key=lambda setting: in_order(setting.values[key]))

    @cached_property
    def verdict(self) -> Verdict | None:
        if len(self.ranked) < 2 or self.data_differ:
            return None
        return Verdict({setting.label: setting.outcomes for setting in self.ranked})

    @property
    def winner(self) -> Setting | None:
        return self.best if self.verdict and self.verdict.has_winner else None

    @cached_property
    def contenders(self) -> list[Setting]:
        """The settings that may still be the best: the leader, and all that it doesn't beat."""
        if self.verdict is None:
            return self.ranked
        return [s for s in self.ranked if s is self.best or s.label in self.verdict.unclear]

    @cached_property
    def scaling_keys(self) -> list[str]:
        """The keys whose values get different amounts of data, or models of different sizes."""
        return [
            key
            for key in self.keys
            if key not in (RATE, CLIP) and any(map(unequal_budgets, self._along(key)))
        ]

    def _along(self, key: str) -> list[list[Setting]]:
        """Group the settings that differ only in a key, and in those that move with it."""
        others = [one for one in self.keys if not follows(self.settings, one, key)]
        return [own for _, own in by_keys(self.settings, others)]

    @cached_property
    def effects(self) -> list[Effect]:
        is_fair = self.scorer.mode and not (self.data_differ or self.is_cut_short)
        return effects_of(self.settings, self.keys) if is_fair else []

    @cached_property
    def best_rate(self) -> BestRate | None:
        """The fitted rate, with the other keys tuned, if the best has a sound one on each side."""
        if RATE not in self.keys or self.best is None or self.data_differ or self.is_cut_short:
            return None
        curve = [s for s in self.tuned(RATE) if is_number(s.values[RATE]) and s.values[RATE] > 0]
        if self.best not in curve[1:-1]:
            return None
        three = curve[curve.index(self.best) - 1 :][:3]
        if not all(setting.is_ranked for setting in three):
            return None
        return fit_best_rate([setting.values[RATE] for setting in three], three)


def unequal_budgets(settings: Sequence[Setting]) -> list[str]:
    """Name what the settings had different amounts of: tokens or else examples, and parameters."""
    amounts = {
        measure: [one for s in settings if not math.isnan(one := s.budget(measure))]
        for measure in BUDGETS
    }
    data = "tokens" if len(amounts["tokens"]) == len(amounts["examples"]) else "examples"
    return [
        measure
        for measure in (data, "parameters")
        if (own := amounts[measure]) and max(own) > (1 + ALIKE) * min(own)
    ]
