"""A sweep's trials as settings, ranked. Trials that differ only in seed or fold are one setting."""

import csv
import io
import math
import shlex
import statistics
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from truestep.analysis.settings import comparable, mark_versions
from truestep.analysis.significance import FoldMeans
from truestep.storage.files import write_text
from truestep.storage.runs import SweepFolder, Trial, replicate_keys
from truestep.utils.console import as_cell, nearby, number
from truestep.utils.keys import key_of, show

RATE, CLIP = "optimizer.lr", "trainer.clip_norm"


@dataclass
class Setting:
    values: dict[str, Any]  # of the swept keys, without the seed and the split
    trials: list[Trial]
    monitor: str
    wanted: frozenset[tuple[Any, ...]] = frozenset()  # seeds and splits that only finalists get
    folds: FoldMeans = field(default_factory=FoldMeans)

    @cached_property
    def finished(self) -> list[Trial]:
        scored = [trial for trial in self.trials if trial.best.get(self.monitor) is not None]
        return [trial for trial in scored if trial.status == "finished"]

    @cached_property
    def scores(self) -> list[float]:
        """One for each seed and split."""
        if not self.folds:
            return [trial.best[self.monitor] for trial in self.finished]
        return list(self.signed_scores(1).values())

    def signed_scores(self, sign: int) -> dict[Any, float]:
        return self.folds.of(self.finished, lambda trial: sign * trial.best[self.monitor])

    def test_mean(self, key: str) -> float:
        scores = self.folds.of(self.finished, lambda trial: trial.test.get(key)).values()
        return statistics.fmean(scores) if scores else math.nan

    @property
    def diverged(self) -> int:
        return sum(trial.status == "diverged" for trial in self.trials)

    @property
    def stopped(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.status == "stopped"]

    @property
    def progress(self) -> float:
        """The share of its updates that its furthest trial has done."""
        summaries = [trial.summary for trial in self.trials if trial.summary.get("total_steps")]
        return max((one["step"] / one["total_steps"] for one in summaries), default=0.0)

    @property
    def missing(self) -> frozenset[tuple[Any, ...]]:
        return self.wanted - {trial.replicate for trial in self.finished}

    @property
    def is_ranked(self) -> bool:
        return bool(self.scores) and not (self.diverged or self.missing)

    @property
    def mean(self) -> float:
        """While it lacks folds, and so has no rank, that of the ones it has."""
        scores = self.scores or [trial.best[self.monitor] for trial in self.finished]
        return statistics.fmean(scores) if scores else math.nan

    @property
    def spread(self) -> float:
        """The standard deviation over seeds."""
        return statistics.stdev(self.scores) if len(self.scores) > 1 else math.nan

    @property
    def label(self) -> str:
        pairs = [f"{key}={show(value)}" for key, value in self.values.items()]
        return " ".join(pairs) or "this setting"

    @property
    def note(self) -> str:
        if self.stopped and len(self.trials) == 1:
            return f"stopped at step {self.stopped[0].summary['step']:,}"
        others = Counter(trial.status for trial in self.trials if trial.status != "finished")
        if not others and not self.is_ranked and self.finished:
            return "got no more seeds" if self.scores else "lacks folds"
        return ", ".join(f"{count} {status}" for status, count in others.items())

    def logged(self, key: str) -> list[list[tuple[int, float]]]:
        """Per finished trial, the steps and values of a key of metrics.jsonl."""
        logs = [trial.folder.metrics() for trial in self.finished]
        return [[(r["step"], r[key]) for r in log if r.get(key) is not None] for log in logs]

    @cached_property
    def stalled(self) -> bool:
        """Whether a finished trial's training loss ended about where it began, or above."""
        curves = [[loss for _, loss in lines] for lines in self.logged("train/loss")]
        return any(len(c) > 2 and min(c[-3:]) > c[0] - 0.1 * abs(c[0]) for c in curves)

    @cached_property
    def clipped_share(self) -> float:
        """Of the finished trials' updates. A line's value is the mean since the line before."""
        clipped = total = 0.0
        for lines in self.logged("clip_fraction"):
            for (before, _), (step, share) in zip([(0, 0.0), *lines], lines, strict=False):
                clipped += share * (step - before)
                total += step - before
        return clipped / total if total else math.nan


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


class Ranking:
    def __init__(self, folder: SweepFolder) -> None:
        self.folder = folder
        self.trials = folder.trials()
        self.columns = folder.swept_keys(self.trials)
        self.versions = mark_versions(self.trials)  # a sentence for the code, and for the data
        self.columns += self.versions
        self.folds = FoldMeans(self.trials)
        self.keys = [key for key in self.columns if key not in replicate_keys(bool(self.folds))]
        monitors: set[tuple[str, str]] = {
            (trial.summary["monitor"], trial.summary["monitor_mode"])
            for trial in self.trials
            if "monitor" in trial.summary
        }
        self.has_monitor = all(monitor for monitor, _ in monitors)  # else the loss is only shown
        is_agreed = len(monitors) == 1 and self.has_monitor
        self.monitor, self.mode = monitors.pop() if is_agreed else ("val/loss", "min")
        self.sign = 1 if self.mode == "min" else -1
        by_values: dict[str, Setting] = {}
        for trial in self.trials:
            values = {key: trial.value(key) for key in self.keys}
            setting = by_values.setdefault(
                comparable(list(values.values())),
                Setting(values, [], self.monitor, folds=self.folds),
            )
            setting.trials.append(trial)
        self.settings, self.ranked = list(by_values.values()), list[Setting]()
        self.early_stopping: dict[str, Any] = folder.plan().get("early_stopping") or {}
        self.seeds = frozenset(map(tuple, self.early_stopping.get("seeds", ())))
        stable = [setting for setting in self.settings if not setting.diverged]
        if any(self.seeds <= {trial.replicate for trial in one.finished} for one in stable):
            for setting in self.settings:  # on fewer seeds it may have been lucky
                setting.wanted = self.seeds
        if self.has_monitor:
            self.settings.sort(key=self._place)
            self.ranked = [setting for setting in self.settings if setting.is_ranked]
        self.best = self.ranked[0] if self.ranked else None

    def _place(self, setting: Setting) -> tuple[bool, float, float]:
        mean = self.sign * setting.mean if setting.finished else math.inf
        return not setting.is_ranked, mean, -setting.progress if setting.stopped else 0.0

    @property
    def is_search(self) -> bool:
        return self.early_stopping.get("sweeper") == "search"

    @property
    def is_cut_short(self) -> bool:
        """Whether it lacks results that the whole grid would have, since trials were stopped."""
        has_few = any(s.finished and s.missing and not s.diverged for s in self.settings)
        return self.is_search or has_few or any(setting.stopped for setting in self.settings)

    def values_of(self, key: str) -> list[Any]:
        """Distinct values, numbers rising and null last, since a null limit is the largest."""
        distinct = {show(s.values[key]): s.values[key] for s in self.settings}.values()
        numbers = sorted(filter(is_number, distinct))
        others = [value for value in distinct if not is_number(value)]
        return numbers + sorted(others, key=lambda value: value is None)

    def through_best(self, *free: str) -> list[Setting]:
        """The settings that agree with the leading one in all keys but these."""
        fixed = {key: value for key, value in self.settings[0].values.items() if key not in free}
        return [s for s in self.settings if all(s.values[key] == v for key, v in fixed.items())]

    def rows(self) -> list[list[str]]:
        """The ranked table, with its header."""
        rows = [["rank", *self.keys, self.monitor, "spread", "seeds", "note"]]
        rows[0][-1:-1] = ["folds"] if self.folds else []
        for place, setting in enumerate(self.settings, start=1):
            scores = [number(setting.mean), number(setting.spread), str(len(setting.scores))]
            scores += [str(self.folds.count(setting.finished))] if self.folds else []
            values = map(show, setting.values.values())
            rows.append(
                [str(place) if place <= len(self.ranked) else "–", *values, *scores, setting.note]
            )
        return rows

    @property
    def test_keys(self) -> list[str]:
        return list(dict.fromkeys(key for trial in self.trials for key in trial.test))

    def rows_with_test(self) -> list[list[str]]:
        """The test metrics' means stand before the note. They never decide the rank."""
        means = [[number(s.test_mean(key)) for key in self.test_keys] for s in self.settings]
        pairs = zip(self.rows(), [self.test_keys, *means], strict=True)
        return [[*row[:-1], *test, row[-1]] for row, test in pairs]

    def rerun_command(self) -> str | None:
        if self.best is None:
            return None
        command = self.best.finished[0].first_start.get("command", "")
        searches_again = self.is_search and "hydra/sweeper" not in command  # by its experiment
        # Or the checkout may hold other code than the best trial ran.
        if searches_again or any(map(_chooses_code, self.trials)):
            return shlex.join(["truestep", "rerun", str(nearby(self.best.finished[0].folder.path))])
        plan = self.folder.plan()
        overrides = self.best.finished[0].rerun_overrides()
        return f"{plan['program']} {shlex.join([*plan['flags'], *overrides])}"


def _chooses_code(trial: Trial) -> bool:
    return "code" in map(key_of, trial.overrides)


def write_sweep_table(ranking: Ranking) -> None:
    keys = dict.fromkeys(key for trial in ranking.trials for key in trial.best)
    metrics = [key for key in keys if key != "step"]
    rows: list[list[Any]] = [["run", *ranking.columns, "status", "reason", *metrics, "best_step"]]
    rows[0] += (test_keys := ranking.test_keys)
    for trial in ranking.trials:
        values = [trial.value(key) for key in ranking.columns]
        values = [v if is_number(v) else show(v) for v in values]
        outcome = [trial.status, trial.summary.get("reason")]
        rows.append([trial.name, *values, *outcome, *map(trial.best.get, [*metrics, "step"])])
        rows[-1] += map(trial.test.get, test_keys)
    csv.writer(text := io.StringIO()).writerows([map(as_cell, row) for row in rows])
    write_text(ranking.folder.table_file, text.getvalue())
