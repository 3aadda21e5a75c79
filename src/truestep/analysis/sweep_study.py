"""A sweep's trials as a study, with what only a sweep knows: its plan and its commands."""

import shlex
from typing import Any

from truestep.analysis import differences
from truestep.analysis.scores import Scorer
from truestep.analysis.settings import Setting, by_keys, folds_in
from truestep.analysis.study import Study
from truestep.storage.lineage import changes_on_resume
from truestep.storage.runs import SweepFolder, Trial, replicate_keys
from truestep.utils.console import nearby
from truestep.utils.keys import key_of


class SweepStudy(Study):
    """A sweep's trials, grouped by the swept keys. `columns` has the seeds too."""

    def __init__(self, folder: SweepFolder) -> None:
        self.folder, self._plan, trials = folder, folder.plan(), folder.trials()
        self.test_keys = list(dict.fromkeys(key for trial in trials for key in trial.test))
        self.columns = folder.swept_keys(trials)
        averaged = replicate_keys(bool(folds_in(trials)))
        marks = differences.mark_versions(trials)
        marks |= differences.mark_histories(trials, changes_on_resume)  # a fork's are its keys
        keys = [key for key in [*self.columns, *marks] if key not in averaged]
        marks |= differences.mark_cuts(trials, lambda run: repr(list(map(run.value, keys))))
        self.columns += marks
        keys = [key for key in self.columns if key not in averaged]
        super().__init__(trials, keys, Trial.value, self._scorer(trials), self._plan.get("by", ()))
        self.notes += [f"{sentence} They count as other settings." for sentence in marks.values()]

        self.early_stopping: dict[str, Any] = self._plan.get("early_stopping") or {}
        self.is_search = self.early_stopping.get("sweeper") == "search"
        self.seeds = frozenset(map(tuple, self.early_stopping.get("seeds", ())))
        for _, rivals in by_keys(self.settings, self.by):
            stable = [setting for setting in rivals if not setting.is_broken]
            if any(self.seeds <= {trial.replicate for trial in one.scored} for one in stable):
                for setting in rivals:  # on fewer seeds it may have been lucky
                    setting.wanted = self.seeds
        has_few = any(s.scored and s.lacks_seeds and not s.is_broken for s in self.settings)
        has_stopped = any(setting.stopped for setting in self.settings)
        self.rank(is_cut_short=self.is_search or has_few or has_stopped)

    def _scorer(self, trials: list[Trial]) -> Scorer:
        summaries = [trial.summary for trial in trials if "monitor" in trial.summary]
        monitors: set[tuple[str, str]] = {(s["monitor"], s["monitor_mode"]) for s in summaries}
        rule = self._plan.get("score", "auto")
        if not all(monitor for monitor, _ in monitors):  # the loss is only shown
            return Scorer(mode=None, rule=rule)
        return Scorer(*monitors.pop(), rule) if len(monitors) == 1 else Scorer(rule=rule)

    def score_of(self, trial: Trial) -> float | None:
        return next((s.score_of(trial) for s in self.settings if trial in s.trials), None)

    def remark_on(self, trial: Trial) -> str | None:
        """Return why a trial has no result, or how it was ruined."""
        ruin = next((s.ruined[trial] for s in self.settings if trial in s.ruined), None)
        return f"Ruined: {ruin}." if ruin else trial.summary.get("reason")

    def rerun_command(self, setting: Setting) -> str:
        """Return the command that runs a setting's first seed again, on all of its folds."""
        first = setting.scored[0]
        trials = [one for one in setting.scored if one.seeds == first.seeds]
        # An experiment may choose the search, and the checkout may hold other code than it ran.
        searches_again = self.is_search and "hydra/sweeper" not in first.first_start.get(
            "command", ""
        )
        if searches_again or any("code" in one.typed_values for one in self.runs):
            folders = (str(nearby(trial.folder.path)) for trial in trials)
            return " && ".join(shlex.join(["truestep", "rerun", folder]) for folder in folders)
        overrides = first.rerun_overrides()
        if len(trials) > 1:
            folds = ",".join(str(trial.fold) for trial in trials)
            overrides = [
                f"{one.partition('=')[0]}={folds}" if key_of(one) == "data.fold" else one
                for one in ["--multirun", *overrides]
            ]
        return self.command_with(overrides)

    def command_with(self, overrides: list[str]) -> str:
        return f"{self._plan['program']} {shlex.join([*self._plan['flags'], *overrides])}"
