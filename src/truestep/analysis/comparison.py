"""Comparing the settings of runs from anywhere, which need not make a grid."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from truestep.analysis.settings import (
    Setting,
    explain_folds,
    folds_in,
    group_into_settings,
    held_out_data_differ,
    mark_cuts,
    mark_objects,
    mark_versions,
    setting_keys,
    shown_key,
)
from truestep.analysis.significance import Verdict
from truestep.errors import UsageError, did_you_mean, listed
from truestep.storage.runs import Trial
from truestep.utils.console import counted
from truestep.utils.keys import is_validation, show, usual_mode


class Comparison:
    """Runs, grouped by the keys in which they differ. `settings` has the best first.

    `monitor` is the validation score that decides, and `metric` the one that was asked for.
    """

    def __init__(self, runs: Sequence[Trial], metric: str | None = None) -> None:
        self.notes: list[str] = []
        self.runs = self._ended_runs(runs)
        if folds := folds_in(self.runs):
            self.notes.append(explain_folds(folds))
        self.monitor, self.mode = self._choose_monitor(metric)
        self.sign = -1 if self.mode == "max" else 1
        self.metric = metric or self.monitor
        self._refuse_unknown(self.metric)
        counterpart = f"test/{self.monitor.partition('/')[2]}"
        shown = [self.monitor, self.metric if self.metric != self.monitor else counterpart]
        self.columns = list(filter(self._has_score, shown))
        self.keys = self._distinguishing_keys()
        self.settings = sorted(self._group(), key=self._sort_key)
        self.winner = self._find_winner()
        for setting in self.settings:
            allowed = {name for run in setting.trials for name in run.summary.get("allowed", ())}
            if allowed:
                self.notes.append(f"Trained with allow={show(sorted(allowed))}: {setting.name}.")

    def _has_score(self, metric: str) -> bool:
        return any(run.score(metric) is not None for run in self.runs)

    def _ended_runs(self, runs: Sequence[Trial]) -> list[Trial]:
        ended = [run for run in runs if run.config and run.status in ("finished", "diverged")]
        others = Counter(run.status for run in runs if run.status not in ("finished", "diverged"))
        counts = listed([f"{count} {status}" for status, count in others.items()])
        if not any(run.status == "finished" for run in ended):
            raise UsageError(f"None of these runs has finished ({counts or 'all diverged'}).")
        if others:
            self.notes.append(f"Left out, since they have no result: {counts}.")
        return ended

    def _choose_monitor(self, metric: str | None) -> tuple[str, str | None]:
        """Return the validation score that decides, and its direction if it has one."""
        modes = {
            run.summary.get("monitor", "val/loss"): run.summary.get("monitor_mode")
            for run in self.runs
        }
        wanted = f"val/{(metric or '').partition('/')[2]}"
        wanted = metric if metric and is_validation(metric) else wanted
        mode = modes.get(wanted) or usual_mode(wanted)
        if mode and self._has_score(wanted):
            return wanted, mode
        if None in modes:
            self.notes.append("With trainer.monitor=null no score decides; --metric names one.")
            return "val/loss", None
        if len(modes) > 1:
            self.notes.append(f"The runs monitor {listed(list(modes))}, so val/loss decides.")
            return "val/loss", "min"
        monitor, mode = modes.popitem()
        return monitor, mode or usual_mode(monitor)

    def _refuse_unknown(self, metric: str) -> None:
        known = list(dict.fromkeys(key for r in self.runs for key in r.best | r.test if "/" in key))
        if metric not in known:
            there = f"There are {listed(known, 12)}." if known else "They have no held-out score."
            raise UsageError(f"No run has {metric}.{did_you_mean(metric, known)} {there}")

    def _distinguishing_keys(self) -> list[str]:
        keys = setting_keys(self.runs)
        sentences = mark_versions(self.runs, lambda name: not name.endswith(".yaml"))
        self.notes += sentences.values()
        keys += mark_objects(self.runs)
        for key in sentences:  # a version is part of a name only where the config doesn't tell
            names = {(_name(run, _values(run, keys)), run.config[key]) for run in self.runs}
            if len(names) > len(dict(names)):
                keys.append(key)
        cuts = mark_cuts(self.runs, lambda run: _name(run, _values(run, keys)))
        self.notes += cuts.values()
        return [*keys, *cuts]

    def _group(self) -> list[Setting]:
        """Return the settings, each with the latest finished run of each seed, split and fold."""
        settings = []
        for one in group_into_settings(self.runs, lambda r: _values(r, self.keys), self.monitor):
            runs = sorted(one.trials, key=lambda run: (run.first_start.get("time", ""), run.name))
            latest = {run.replicate: run for run in runs if run.status == "finished"}
            runs = [run for run in runs if run.status == "diverged" or run in latest.values()]
            settings.append(Setting(one.values, runs, self.monitor, one.folds))
            settings[-1].name = _name(runs[-1], one.values)
        if repeated := len(self.runs) - sum(len(setting.trials) for setting in settings):
            self.notes.append(
                f"Left out, since a later run has the same setting, seed and split: "
                f"{counted(repeated, 'run')}."
            )
        return settings

    def _sort_key(self, setting: Setting) -> tuple[bool, float, str]:
        mean = self.sign * setting.mean if setting.results and self.mode else math.inf
        return bool(setting.diverged), mean, setting.name

    def _find_winner(self) -> Setting | None:
        """Return the winner if there is one, and add the verdict to the notes."""
        if unstable := [setting.name for setting in self.settings if setting.diverged]:
            self.notes.append(f"A setting with a diverged run can't win: {listed(unstable, 4)}.")
        if held_out_data_differ(self.runs):
            self.notes.append(
                "The runs' validation data differ, so their scores are not of the same thing, "
                "and none is named the winner."
            )
            return None
        data = [(r.value("data.split_seed"), r.fingerprint) for r in self.runs if r.fingerprint]
        if any(split == data[0][0] and fingerprint != data[0][1] for split, fingerprint in data):
            self.notes.append("The runs' training data differ.")
        rivals = [setting for setting in self.settings if setting.is_ranked]
        if len(rivals) < 2 or self.mode is None:
            return None
        verdict = Verdict.among(rivals, self.sign)
        outcome = "wins" if verdict.has_winner else "leads, but is no clear winner"
        self.notes.insert(0, f"By {self.monitor}, {rivals[0].name} {outcome}. {verdict}")
        return rivals[0] if verdict.has_winner else None


def _values(run: Trial, keys: list[str]) -> dict[str, Any]:
    return {key: run.config.get(key) for key in keys}


def _name(run: Trial, values: dict[str, Any]) -> str:
    """Name a run's setting by its values, without the keys that only another option has."""
    options = {key.partition(".")[0] for key in values if key.endswith(".name")}
    own = [key for key in values if key in run.config or key.partition(".")[0] not in options]
    return " ".join(f"{shown_key(key)}={show(values[key])}" for key in own) or "all runs"
