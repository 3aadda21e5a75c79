"""Comparing the settings of runs from anywhere, which need not make a grid."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from truestep.analysis import differences
from truestep.analysis.differences import shown_key
from truestep.analysis.scores import Rule, Scorer
from truestep.analysis.settings import as_overrides
from truestep.analysis.study import Study, find_key, own_values, refuse_seeds_as_conditions
from truestep.errors import UsageError, did_you_mean, listed
from truestep.storage.runs import SweepFolder, Trial
from truestep.utils.keys import is_validation, show, usual_mode


class Comparison(Study):
    """Runs, grouped by the keys in which they differ.

    `monitor` is the validation score that decides, and `metric` the one that was asked for.
    Without `by` or `score`, those of the runs' sweep apply.
    """

    def __init__(
        self,
        runs: Sequence[Trial],
        metric: str | None = None,
        by: Sequence[str] | None = None,
        score: Rule | None = None,
    ) -> None:
        self._notes: list[str] = []
        has_stopped = any(run.status == "stopped" for run in runs)
        self.runs = runs = self._ended_runs(runs)
        monitor, mode = self._choose_monitor(metric)
        self.metric = metric or monitor
        self._refuse_unknown(self.metric)
        counterpart = f"test/{monitor.partition('/')[2]}"
        shown = [monitor, self.metric if self.metric != monitor else counterpart]
        self.columns = list(filter(self._has_score, shown))
        keys = self._distinguishing_keys()
        if by is None:
            by = [key for name in self._of_sweep("by") or () if (key := find_key(name, keys))]
        conditions = [self._condition(name, keys) for name in by]
        scorer = Scorer(monitor, mode, score or self._of_sweep("score") or "auto")
        super().__init__(runs, keys, lambda run, key: run.config.get(key), scorer, conditions)
        for setting in self.settings:
            named = {shown_key(key): value for key, value in own_values(setting).items()}
            setting.name = as_overrides(named) or "all runs"
            allowed = {name for run in setting.trials for name in run.summary.get("allowed", ())}
            if allowed:
                self.notes.append(f"Trained with allow={show(sorted(allowed))}: {setting.name}.")
        self.settings.sort(key=lambda setting: setting.name)
        self.rank(is_cut_short=has_stopped)
        self.notes += self._notes
        parents = differences.parents_of(runs).items()
        if forks := [
            f"{run.name} is {run.fork.describe(name)}" for run, name in parents if run.fork
        ]:
            self.notes.append(f"Lineage: {listed(forks, 6)}.")
        data = [(r.value("data.split_seed"), r.fingerprint) for r in runs if r.fingerprint]
        differs = any(split == data[0][0] and sources != data[0][1] for split, sources in data)
        if differs and not differences.held_out_data_differ(runs):
            self.notes.append("The runs' training data differ.")

    def _of_sweep(self, key: str) -> Any:
        """Return one of the keys under `sweep`, if all runs are of sweeps that agree in it."""
        folders = {run.folder.path.absolute().parent for run in self.runs}
        first, *others = (SweepFolder(folder).plan().get(key) for folder in folders)
        return first if all(other == first for other in others) else None

    def _condition(self, name: str, keys: list[str]) -> str:
        """Return the key that --by names. All runs may have the same value of it."""
        known = list(dict.fromkeys(key for run in self.runs for key in run.config))
        if not (key := find_key(name, keys) or find_key(name, known)):
            hint = did_you_mean(name, map(shown_key, known))
            raise UsageError(f"--by {name}: no run here has that key.{hint}")
        refuse_seeds_as_conditions([key], any(run.has_folds for run in self.runs), "--by")
        return key

    def _has_score(self, metric: str) -> bool:
        return any(run.score(metric) is not None for run in self.runs)

    def _ended_runs(self, runs: Sequence[Trial]) -> list[Trial]:
        ended = [run for run in runs if run.config and run.status in ("finished", "diverged")]
        others = Counter(run.status for run in runs if run.status not in ("finished", "diverged"))
        counts = listed([f"{count} {status}" for status, count in others.items()])
        if not any(run.status == "finished" for run in ended):
            raise UsageError(f"None of these runs has finished ({counts or 'all diverged'}).")
        if others:
            self._notes.append(f"Left out, since they have no result: {counts}.")
        if failed := [run.name for run in runs if run.status == "failed"]:
            self._notes[-1] += f" Failed: {listed(failed, 4)}."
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
            self._notes.append("With trainer.monitor=null no score decides; --metric names one.")
            return "val/loss", None
        if len(modes) > 1:
            self._notes.append(f"The runs monitor {listed(list(modes))}, so val/loss decides.")
            return "val/loss", "min"
        monitor, mode = modes.popitem()
        return monitor, mode or usual_mode(monitor)

    def _refuse_unknown(self, metric: str) -> None:
        known = list(dict.fromkeys(key for r in self.runs for key in r.best | r.test if "/" in key))
        if metric not in known:
            there = f"There are {listed(known, 12)}." if known else "They have no held-out score."
            raise UsageError(f"No run has {metric}.{did_you_mean(metric, known)} {there}")

    def _distinguishing_keys(self) -> list[str]:
        runs = self.runs
        keys = differences.setting_keys(runs)

        def setting_of(run: Trial) -> str:
            return repr([differences.comparable(run.config.get(key)) for key in keys])

        sentences = differences.mark_versions(runs, lambda name: not name.endswith(".yaml"))
        keys += differences.mark_objects(runs)
        for key in sentences:  # a version is part of a name only where the config doesn't tell
            names = {(setting_of(run), run.config[key]) for run in runs}
            if len(names) > len(dict(names)):
                keys.append(key)
        marks = differences.mark_histories(runs)
        keys += marks
        cuts = differences.mark_cuts(runs, setting_of)
        self._notes += (sentences | marks | cuts).values()
        return [*keys, *cuts]
