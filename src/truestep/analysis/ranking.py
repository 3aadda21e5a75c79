"""Ranking the settings of a sweep."""

import math
import shlex
from typing import Any

from truestep.analysis.settings import Setting, folds_in, group_into_settings, mark_versions
from truestep.storage.runs import SweepFolder, is_number, replicate_keys
from truestep.utils.console import nearby
from truestep.utils.keys import show

RATE, CLIP = "optimizer.lr", "trainer.clip_norm"


class Ranking:
    """A sweep's trials, grouped by the swept keys. `settings` has the best first."""

    def __init__(self, folder: SweepFolder) -> None:
        self.folder = folder
        self.trials = folder.trials()
        self.test_keys = list(dict.fromkeys(key for trial in self.trials for key in trial.test))
        self.columns = folder.swept_keys(self.trials)
        self.versions = mark_versions(self.trials)  # a sentence for the code, and for the data
        self.columns += self.versions
        self.folds = folds_in(self.trials)
        self.keys = [key for key in self.columns if key not in replicate_keys(bool(self.folds))]
        summaries = [trial.summary for trial in self.trials if "monitor" in trial.summary]
        monitors: set[tuple[str, str]] = {(s["monitor"], s["monitor_mode"]) for s in summaries}
        self.has_monitor = all(monitor for monitor, _ in monitors)  # else the loss is only shown
        is_agreed = len(monitors) == 1 and self.has_monitor
        self.monitor, self.mode = monitors.pop() if is_agreed else ("val/loss", "min")
        self.sign = 1 if self.mode == "min" else -1
        self.early_stopping: dict[str, Any] = folder.plan().get("early_stopping") or {}
        self.is_search = self.early_stopping.get("sweeper") == "search"
        self.seeds = frozenset(map(tuple, self.early_stopping.get("seeds", ())))

        self.settings = group_into_settings(
            self.trials, lambda trial: {key: trial.value(key) for key in self.keys}, self.monitor
        )
        stable = [setting for setting in self.settings if not setting.diverged]
        if any(self.seeds <= {trial.replicate for trial in one.scored} for one in stable):
            for setting in self.settings:  # on fewer seeds it may have been lucky
                setting.wanted = self.seeds
        if self.has_monitor:
            self.settings.sort(key=self._sort_key)
        self.ranked = [one for one in self.settings if one.is_ranked and self.has_monitor]
        self.varied_keys = [key for key in self.keys if len(self.values_of(key)) > 1]
        self.best = self.ranked[0] if self.ranked else None

    def _sort_key(self, setting: Setting) -> tuple[bool, float, float]:
        mean = self.sign * setting.mean if setting.scored else math.inf
        return not setting.is_ranked, mean, -setting.progress if setting.stopped else 0.0

    @property
    def is_cut_short(self) -> bool:
        """Whether it lacks results that the whole grid would have, since trials were stopped."""
        has_few = any(s.scored and s.lacks_seeds and not s.diverged for s in self.settings)
        return self.is_search or has_few or any(setting.stopped for setting in self.settings)

    def values_of(self, key: str) -> list[Any]:
        """Return a key's values, numbers rising and null last, since no limit is the largest."""
        distinct = {show(s.values[key]): s.values[key] for s in self.settings}.values()
        numbers = sorted(filter(is_number, distinct))
        others = [value for value in distinct if not is_number(value)]
        return numbers + sorted(others, key=lambda value: value is None)

    def through_best(self, *free: str | None) -> list[Setting]:
        """Return the settings that agree with the leading one in all keys but these."""
        fixed = {key: value for key, value in self.settings[0].values.items() if key not in free}
        return [s for s in self.settings if all(s.values[key] == v for key, v in fixed.items())]

    def rerun_command(self) -> str | None:
        """Return the command that runs the best setting's first trial again."""
        if self.best is None:
            return None
        trial = self.best.scored[0]
        # An experiment may choose the search, and the checkout may hold other code than it ran.
        command = trial.first_start.get("command", "")
        searches_again = self.is_search and "hydra/sweeper" not in command
        if searches_again or any("code" in one.typed_values for one in self.trials):
            return shlex.join(["truestep", "rerun", str(nearby(trial.folder.path))])
        plan = self.folder.plan()
        return f"{plan['program']} {shlex.join([*plan['flags'], *trial.rerun_overrides()])}"
