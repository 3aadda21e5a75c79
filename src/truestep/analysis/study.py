"""Runs as settings, with a ranking for each condition. A sweep and `compare` each make one."""

from collections.abc import Callable, Sequence
from typing import Any

from truestep.analysis.differences import disagreement, shown_key
from truestep.analysis.names import Names, short_keys
from truestep.analysis.ranking import Ranking, unequal_budgets
from truestep.analysis.scores import Scorer
from truestep.analysis.settings import (
    Setting,
    explain_folds,
    folds_in,
    grouped,
    in_their_order,
)
from truestep.errors import UsageError, did_you_mean, listed
from truestep.storage.runs import Trial, replicate_keys
from truestep.utils.console import counted
from truestep.utils.keys import show


class Study:
    """Groups runs by their values of `keys`, of which those in `by` are conditions."""

    def __init__(
        self,
        runs: Sequence[Trial],
        keys: list[str],
        value_of: Callable[[Trial, str], Any],
        scorer: Scorer,
        by: Sequence[str] = (),
    ) -> None:
        self.runs, self.scorer, self.folds = runs, scorer, folds_in(runs)
        self.monitor, self.by = scorer.monitor, list(by)
        self.keys = list(dict.fromkeys([*by, *keys]))
        self.notes = [explain_folds(self.folds)] if self.folds else []
        groups = grouped(runs, lambda run: {key: value_of(run, key) for key in self.keys})
        self.settings = [
            Setting(values, self._each_seed_once(own), scorer, self.folds) for values, own in groups
        ]
        if repeated := len(runs) - sum(len(setting.trials) for setting in self.settings):
            self.notes.append(
                "Left out, since a later run has the same setting, seed and split: "
                f"{counted(repeated, 'run')}."
            )
        self.names = Names(self.keys, (setting.values for setting in self.settings))
        self.budgets = unequal_budgets(self.settings)  # which tables show beside the scores
        self.rankings: list[Ranking] = []

    def rank(self, *, is_cut_short: bool) -> None:
        """Rank each condition's settings. `settings` then has them all in that order."""
        groups = in_their_order(self.settings, self.by)
        self.is_cut_short = is_cut_short
        self.rankings = [Ranking(*group, self.scorer, is_cut_short) for group in groups]
        self.settings = [setting for ranking in self.rankings for setting in ranking.settings]
        for ranking in self.rankings:
            for setting in ranking.settings:
                own = {k: v for k, v in own_values(setting).items() if k in ranking.keys}
                setting.label = self.names.label(own) or "the only setting"

    def _each_seed_once(self, runs: list[Trial]) -> list[Trial]:
        """Keep the latest finished run of each seed, split and fold. Note any that disagree."""
        ended = [run for run in runs if run.status in ("finished", "diverged")]
        ended.sort(key=lambda run: (run.first_start.get("time", ""), run.name))
        latest = {run.replicate: run for run in ended}
        counted_runs = {run.replicate: run for run in ended if run.status == "finished"}
        for run in ended:
            if run is not (last := latest[run.replicate]) and (how := disagreement(run, last)):
                self.notes.append(how)
        return [r for r in runs if r.status != "finished" or counted_runs[r.replicate] is r]

    def key_named(self, name: str, option: str) -> str:
        """Return the key in which the settings differ that has this full or short name."""
        if key := find_key(name, self.keys):
            return key
        known = list(map(shown_key, self.keys))
        raise UsageError(
            f"{option} {name}: the settings don't differ in that key.{did_you_mean(name, known)} "
            f"They differ in {listed(known) or 'none'}."
        )


def own_values(setting: Setting) -> dict[str, Any]:
    """Return a setting's values, without the keys that only another option has."""
    options = {key.partition(".")[0] for key in setting.values if key.endswith(".name")}
    config = setting.trials[-1].config
    return {
        key: value
        for key, value in setting.values.items()
        if key in config or key.partition(".")[0] not in options
    }


def find_key(name: str, keys: Sequence[str]) -> str | None:
    short = short_keys(keys)
    return next((key for key in keys if name in (key, shown_key(key), short[key])), None)


def refuse_seeds_as_conditions(by: Sequence[str], has_folds: bool, option: str) -> None:
    if averaged := [key for key in by if key in replicate_keys(has_folds)]:
        raise UsageError(f"{option} has {show(averaged)}, but scores are averaged over that.")
