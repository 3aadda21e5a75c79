"""A sweep's settings, ranked, and what they show, in plain sentences."""

import math
import shlex
import statistics
from collections.abc import Iterator
from typing import Any

from truestep.analysis.settings import (
    Setting,
    explain_folds,
    folds_in,
    group_into_settings,
    held_out_data_differ,
    mark_cuts,
    mark_versions,
)
from truestep.analysis.significance import Verdict
from truestep.storage.migrate import first_loss
from truestep.storage.runs import SweepFolder, Trial, is_number, replicate_keys
from truestep.utils.console import counted, nearby, number
from truestep.utils.keys import show

SHARES = ("dropout", "momentum", "smoothing", "ema_decay", "pct_start", "_share", "factor")
RATE, CLIP = "optimizer.lr", "trainer.clip_norm"


class Ranking:
    """A sweep's trials, grouped by the swept keys. `settings` has the best first."""

    def __init__(self, folder: SweepFolder) -> None:
        self.folder = folder
        self.trials = folder.trials()
        self.test_keys = list(dict.fromkeys(key for trial in self.trials for key in trial.test))
        self.columns = folder.swept_keys(self.trials)
        self.versions = mark_versions(self.trials)  # a sentence for the code, and for the data
        self.folds = folds_in(self.trials)
        averaged = replicate_keys(bool(self.folds))
        keys = [key for key in [*self.columns, *self.versions] if key not in averaged]
        self.versions |= mark_cuts(self.trials, lambda run: repr(list(map(run.value, keys))))
        self.columns += self.versions
        self.keys = [key for key in self.columns if key not in averaged]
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


# The endings of keys whose values must stay below 1.


def findings(ranking: Ranking) -> list[str]:
    if not ranking.has_monitor:
        return ["With trainer.monitor=null no score decides, so the settings aren't ranked."]
    sentences = [f"{one} They count as other settings." for one in ranking.versions.values()]
    if ranking.is_cut_short:
        sentences += _savings(ranking)
    elif RATE in ranking.keys:  # rates can be compared only if all have run to their end
        sentences += [*_stable_rate(ranking), *_lr_sensitivity(ranking)]
    if ranking.best is None:
        how = " without diverging" if any(one.diverged for one in ranking.settings) else ""
        return [f"No setting has finished{how}, so none is best.", *sentences]
    about_best = [
        _describe_lead,
        _folds_won,
        _edges,
        _constant_clipping,
        _suitable_clip,
        _still_improving,
    ]
    return [sentence for find in about_best for sentence in find(ranking, ranking.best)] + sentences


def _describe_lead(ranking: Ranking, best: Setting) -> Iterator[str]:
    if len(ranking.ranked) < 2:
        return
    if held_out_data_differ([trial for setting in ranking.ranked for trial in setting.scored]):
        yield "The settings' validation data differ, so their scores are not of the same thing."
    else:
        yield str(Verdict.among(ranking.ranked, ranking.sign))


def _folds_won(ranking: Ranking, best: Setting) -> Iterator[str]:
    if not ranking.folds:
        return
    runner_up = ranking.ranked[1].scored if len(ranking.ranked) > 1 else []
    first, second = (
        {one.replicate: ranking.sign * one.best[ranking.monitor] for one in trials if one.has_folds}
        for trials in (best.scored, runner_up)
    )
    won = [first[key] < second[key] for key in first if key in second]
    ahead = f" The leader is ahead of the runner-up in {sum(won)} of {len(won)} folds."
    yield explain_folds(ranking.folds) + (ahead if won else "")


def _edges(ranking: Ranking, best: Setting) -> Iterator[str]:
    """Name the keys whose best value is at an end of those that were tried."""
    for key, (low, high) in ranking.early_stopping.get("edges", {}).items():
        if is_number(value := best.values.get(key)) and not low <= value <= high:
            yield f"The best {key}, {show(value)}, is near the end of its interval. Widen that."
    if ranking.is_search:
        return
    for key, value in best.values.items():
        tried = ranking.values_of(key)
        numbers = [v for v in tried if is_number(v)]
        tried = [v for v in tried if v != "auto"]
        is_on_edge = is_number(value) and value in (tried[0], tried[-1])
        if len(numbers) < 2 or not is_on_edge or key.endswith(("seed", "data.folds")):
            continue
        if value == numbers[0]:
            side, neighbour = "lowest", numbers[1]
        else:
            side, neighbour = "highest", numbers[-2]
        if further := _values_beyond(value, neighbour, key):
            yield (
                f"The best {key}, {show(value)}, is on the edge of the grid: "
                f"the {side} value tried. Next try {key}={','.join(map(show, further))}."
            )


def _values_beyond(edge: float, neighbour: float, key: str) -> list[float]:
    """Return two more values beyond the edge, in the grid's own stride."""
    if edge > 0 and neighbour > 0:
        further = [edge * (edge / neighbour) ** steps for steps in (1, 2)]
    else:
        further = [edge + (edge - neighbour) * steps for steps in (1, 2)]
    if key.endswith(SHARES):
        further = [v for v in further if v < 1] or [1 - (1 - edge) / 2]
    rounded = [round(v) if isinstance(edge, int) else float(f"{v:.3g}") for v in further]
    return [v for v in dict.fromkeys(rounded) if v > 0 and v != edge]


def _stable_rate(ranking: Ranking) -> Iterator[str]:
    by_limit = _by_clip_limit(ranking)
    breaks = {limit: _first_broken_rate(settings) for limit, settings in by_limit.items()}
    if all(map(math.isinf, breaks.values())):
        return
    parts = []
    for limit in by_limit:
        stable = [s.values[RATE] for s in by_limit[limit] if s.values[RATE] < breaks[limit]]
        rate = show(max(stable)) if stable else "none of those tried"
        or_more = " or more" if math.isinf(breaks[limit]) else ""
        parts.append(f"{rate}{or_more} {_describe_limit(limit)}")
    yield f"The largest stable rate is {'; '.join(parts)}."


def _first_broken_rate(settings: list[Setting]) -> float:
    """Return the lowest rate that diverged, or that learnt nothing where a lower one did best."""
    ranked = [setting for setting in settings if setting.is_ranked]  # the best comes first
    best = ranked[0].values[RATE] if any(not one.stalled for one in ranked) else math.inf
    broken = [s for s in settings if s.diverged or (s.stalled and s.values[RATE] > best)]
    return min((setting.values[RATE] for setting in broken), default=math.inf)


def _by_clip_limit(ranking: Ranking) -> dict[Any, list[Setting]]:
    """Group the settings that have ended, from the loosest limit to the tightest, then auto."""
    found: dict[Any, list[Setting]] = {}
    for setting in ranking.through_best(RATE, CLIP):
        if setting.scored or setting.diverged:
            limits = [trial.value(CLIP) for trial in setting.trials if trial.config]
            found.setdefault(limits[0] if limits else None, []).append(setting)
    order = sorted(found, key=lambda limit: 0 if limit == "auto" else -(limit or math.inf))
    return {limit: found[limit] for limit in order}


def _describe_limit(limit: Any) -> str:
    return "without clipping" if limit is None else f"with clipping at {show(limit)}"


def _lr_sensitivity(ranking: Ranking) -> Iterator[str]:
    """Give each clip limit's LR sensitivity, as in Wortsman et al. (arXiv 2309.14322)."""
    parts = []
    for limit, settings in _by_clip_limit(ranking).items():
        losses = [statistics.fmean(map(_capped_loss, s.trials)) for s in settings]
        has_all_rates = len(settings) == len(ranking.values_of(RATE)) > 1
        finished = [setting for setting in settings if setting.scored]
        if has_all_rates and finished and not any(map(math.isnan, losses)):
            sensitivity = statistics.fmean(losses) - min(losses)
            parts.append(f"{number(sensitivity)} {_describe_limit(limit)}")
            if all(setting.stalled for setting in finished):
                parts[-1] += " (where no rate learnt much, so it says little)"
    if parts:
        yield (
            f"The LR sensitivity is {'; '.join(parts)}. That is how far val/loss is above its "
            "best, on average over the rates: the lower, the less the rate matters."
        )


def _capped_loss(trial: Trial) -> float:
    """Return val/loss, capped at the untrained loss, which a diverged run gets. NaN if unknown."""
    first = first_loss(trial.summary, trial.folder.metrics())
    loss = first if trial.status == "diverged" else trial.best.get("val/loss")
    if first is None or loss is None or trial.status not in ("finished", "diverged"):
        return math.nan
    return min(first, loss)


def _savings(ranking: Ranking) -> Iterator[str]:
    """Say how many updates the sweeper saved by stopping trials."""
    if any(trial.status in ("running", "interrupted") for trial in ranking.trials):
        yield "The sweep isn't over, so the ranking may change."
        return
    spent, saved = sum(trial.summary["step"] for trial in ranking.trials), 0
    for setting in ranking.settings:
        length = max(trial.summary.get("total_steps") or 0 for trial in setting.trials)
        saved += sum(length - trial.summary["step"] for trial in setting.stopped)
        saved += length * len(ranking.seeds - {trial.replicate for trial in setting.trials})
    stopped = sum(bool(setting.stopped) for setting in ranking.settings)
    if saved:
        yield (
            f"The sweeper stopped {stopped:,} of {counted(len(ranking.settings), 'setting')} "
            f"early. The sweep took {spent:,} updates, {spent / (spent + saved):.0%} of the "
            f"{spent + saved:,} that all settings could take on all seeds: it saved {saved:,}."
        )
    more = "" if ranking.is_search else " The same command without the sweeper completes the grid."
    yield f"Only settings that ran to their end on all seeds are ranked.{more}"


def _constant_clipping(ranking: Ranking, best: Setting) -> Iterator[str]:
    if best.clipped_share > 0.5 and best.scored[0].value(CLIP) != "auto":
        yield (
            f"In the best setting, clipping acts on most updates ({best.clipped_share:.0%}). "
            "There it is no guard against spikes: "
            "it rescales the gradient, and is really a smaller rate."
        )


def _suitable_clip(ranking: Ranking, best: Setting) -> Iterator[str]:
    norms = [norm for trial in best.scored for norm in trial.logged("grad_norm").values()]
    limit = best.scored[0].value(CLIP)
    if len(norms) < 2 or limit == "auto":
        return
    high = statistics.quantiles(norms, n=10, method="inclusive")[-1]
    if high and (limit is None or not high / 2 <= limit <= high * 3):
        yield (
            f"A clip limit of about {float(f'{high:.2g}'):g} would suit the best setting: "
            "nine in ten of its logged gradient norms are below that "
            f"(median {statistics.median(norms):.2g})."
        )


def _still_improving(ranking: Ranking, best: Setting) -> Iterator[str]:
    """Say if the best score came in the last tenth, and the last quarter gained over 2%."""
    gains = []
    for trial in best.scored:
        signed = [(ranking.sign * v, step) for step, v in trial.logged(ranking.monitor).items()]
        earlier = [value for value, step in signed if step <= 0.75 * signed[-1][1]]
        if earlier:
            (final, step), before = min(signed), min(earlier)
            # A score near 1 that is to rise, such as accuracy, gains in what it still gets wrong.
            room = 1 + before if ranking.mode == "max" and -1 <= before <= 0 else abs(before)
            gains.append(step > 0.9 * signed[-1][1] and before - final > 0.02 * room)
    if sum(gains) > len(best.scored) / 2:
        yield (
            "The best trials were still improving at the end. "
            "A longer run may do better, and may rank the settings differently."
        )
