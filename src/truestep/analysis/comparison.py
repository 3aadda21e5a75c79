"""Runs from anywhere, grouped into settings and compared."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from truestep.analysis.settings import (
    comparable,
    held_out_data_differ,
    mark_objects,
    mark_versions,
    setting_keys,
    shown_key,
)
from truestep.analysis.significance import FoldMeans, Verdict, interval
from truestep.errors import UsageError, did_you_mean, listed
from truestep.storage.runs import Trial
from truestep.utils.console import counted
from truestep.utils.keys import is_validation, show, usual_mode


def score_of(run: Trial, metric: str) -> float | None:
    value = (run.best | run.test).get(metric)
    return value if isinstance(value, int | float) and math.isfinite(value) else None


@dataclass
class Variant:
    """One setting, and its finished runs, no two of which share seed, split and fold."""

    name: str
    values: dict[str, Any]
    folds: FoldMeans
    runs: list[Trial] = field(default_factory=list)
    diverged: int = 0

    def scores(self, metric: str) -> dict[Any, float]:
        return self.folds.of(self.runs, lambda run: score_of(run, metric))

    def describe_runs(self, metric: str) -> str:
        folds = self.folds.count(self.runs)
        count = (
            f"{len(self.scores(metric))} ({counted(folds, 'fold')})"
            if folds
            else str(len(self.runs))
        )
        return f"{count} and {self.diverged} diverged" if self.diverged else count

    def estimate(self, metric: str) -> dict[str, Any]:
        values = list(self.scores(metric).values())
        low, high = interval(values) or (None, None)
        mean = statistics.fmean(values) if values else None
        return {"count": len(values), "mean": mean, "low": low, "high": high}


class Comparison:
    def __init__(self, runs: Sequence[Trial], metric: str | None = None) -> None:
        self.notes: list[str] = []
        self.runs = self._that_have_ended(runs)
        self.folds = FoldMeans(self.runs)
        self.notes += [self.folds.explanation()] if self.folds else []
        self.criterion, self.mode = self._criterion(metric)
        self.metric = metric or self.criterion
        self._refuse_unknown(self.metric)
        counterpart = f"test/{self.criterion.partition('/')[2]}"
        shown = [self.criterion, self.metric if self.metric != self.criterion else counterpart]
        self.columns = [m for m in shown if any(score_of(r, m) is not None for r in self.runs)]
        self.settings = sorted(self._group(), key=self._place)
        self.winner = self._judge()

    def _that_have_ended(self, runs: Sequence[Trial]) -> list[Trial]:
        ended = [run for run in runs if run.config and run.status in ("finished", "diverged")]
        others = Counter(run.status for run in runs if run.status not in ("finished", "diverged"))
        counts = listed([f"{count} {status}" for status, count in others.items()])
        if not any(run.status == "finished" for run in ended):
            raise UsageError(f"None of these runs has finished ({counts or 'all diverged'}).")
        if others:
            self.notes.append(f"Left out, since they have no result: {counts}.")
        return ended

    def _criterion(self, metric: str | None) -> tuple[str, str | None]:
        """The validation score by which settings are chosen, and its direction if it has one."""
        modes = {run.summary.get("monitor", "val/loss"): run.summary for run in self.runs}
        wanted = f"val/{(metric or '').partition('/')[2]}"
        wanted = metric if metric and is_validation(metric) else wanted
        mode = modes.get(wanted, {}).get("monitor_mode") or usual_mode(wanted)
        if mode and any(score_of(run, wanted) is not None for run in self.runs):
            return wanted, mode
        if None in modes:
            self.notes.append("With trainer.monitor=null no score decides; --metric names one.")
            return "val/loss", None
        if len(modes) > 1:
            self.notes.append(f"The runs monitor {listed(list(modes))}, so val/loss decides.")
            return "val/loss", "min"
        ((monitor, summary),) = modes.items()
        return monitor, summary.get("monitor_mode") or usual_mode(monitor)

    def _refuse_unknown(self, metric: str) -> None:
        known = list(dict.fromkeys(key for r in self.runs for key in r.best | r.test if "/" in key))
        if metric not in known:
            there = f"There are {listed(known, 12)}." if known else "They have no held-out score."
            raise UsageError(f"No run has {metric}.{did_you_mean(metric, known)} {there}")

    def _group(self) -> list[Variant]:
        keys = setting_keys(self.runs)
        sentences = mark_versions(self.runs, lambda name: not name.endswith(".yaml"))
        self.notes += sentences.values()
        keys += mark_objects(self.runs)
        for key in sentences:  # a version is part of a name only where the config doesn't tell
            names = {(self._name(run, keys), run.config[key]) for run in self.runs}
            keys += [key] * (len(names) > len({name for name, _ in names}))
        self.keys = keys
        for key in keys:  # 1 and 1.0 get one spelling
            spellings: dict[str, Any] = {}
            for config in (run.config for run in self.runs if key in run.config):
                config[key] = spellings.setdefault(comparable(config[key]), config[key])
        settings: dict[str, Variant] = {}
        repeated = 0
        for run in sorted(self.runs, key=_started, reverse=True):
            name, values = self._name(run, keys), {key: run.config.get(key) for key in keys}
            setting = settings.setdefault(name, Variant(name, values, self.folds))
            if run.status == "diverged":
                setting.diverged += 1
            elif run.replicate in [other.replicate for other in setting.runs]:
                repeated += 1
            else:
                setting.runs.insert(0, run)
        if repeated:
            self.notes.append(
                f"Left out, since a later run has the same setting, seed and split: "
                f"{counted(repeated, 'run')}."
            )
        return list(settings.values())

    def _name(self, run: Trial, keys: list[str]) -> str:
        options = {k.partition(".")[0] for k in keys if k.endswith(".name")}
        own = [key for key in keys if key in run.config or key.partition(".")[0] not in options]
        return " ".join(f"{shown_key(k)}={show(run.config.get(k))}" for k in own) or "all runs"

    def _signed(self, setting: Variant) -> dict[Any, float]:
        sign = -1 if self.mode == "max" else 1
        return {key: sign * score for key, score in setting.scores(self.criterion).items()}

    def _place(self, setting: Variant) -> tuple[bool, float, str]:
        scores = self._signed(setting).values()
        mean = statistics.fmean(scores) if scores and self.mode else math.inf
        return bool(setting.diverged), mean, setting.name

    def _judge(self) -> Variant | None:
        if unstable := [setting.name for setting in self.settings if setting.diverged]:
            self.notes.append(f"A setting with a diverged run can't win: {listed(unstable, 4)}.")
        if held_out_data_differ(self.runs):
            self.notes.append(
                "The runs' validation data differ, so their scores are not of the same thing, "
                "and none is named the winner."
            )
            return None
        if len({repr(run.fingerprint) for run in self._of_first_split()}) > 1:
            self.notes.append("The runs' training data differ.")
        rivals = [one for one in self.settings if self._signed(one) and not one.diverged]
        if len(rivals) < 2 or self.mode is None:
            return None
        verdict = Verdict.of({setting.name: self._signed(setting) for setting in rivals})
        outcome = "wins" if verdict.has_winner else "leads, but is no clear winner"
        self.notes.insert(0, f"By {self.criterion}, {rivals[0].name} {outcome}. {verdict}")
        return rivals[0] if verdict.has_winner else None

    def _of_first_split(self) -> list[Trial]:
        known = [run for run in self.runs if run.fingerprint]
        return [r for r in known if r.value("data.split_seed") == known[0].value("data.split_seed")]


def _started(run: Trial) -> tuple[str, str]:
    return run.first_start.get("time", ""), run.name
