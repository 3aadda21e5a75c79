"""What a study shows, in plain sentences. Each states only what its numbers say."""

import math
import statistics
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from truestep.analysis.differences import held_out_data_differ
from truestep.analysis.ranking import CLIP, RATE, Ranking, unequal_budgets
from truestep.analysis.settings import Setting, grouped, in_their_order, mean_of, values_of
from truestep.analysis.significance import Verdict
from truestep.analysis.study import Study
from truestep.analysis.sweep_study import SweepStudy
from truestep.analysis.transfer import describe_transfer, transfers_in
from truestep.errors import listed, listed_apart
from truestep.storage.migrate import first_loss
from truestep.storage.runs import Trial, is_number
from truestep.utils.console import counted, number
from truestep.utils.keys import show

# The endings of keys whose values must stay below 1.
SHARES = ("dropout", "momentum", "smoothing", "ema_decay", "pct_start", "_share", "factor")
LITTLE = 0.1  # of the best setting's gain in training loss; a run with less has failed to learn


def findings(study: Study, ranking: Ranking) -> list[str]:
    """Return the sentences about one ranking."""
    if study.scorer.mode is None:
        return []
    sentences = [*_verdict(ranking), *_folds_won(ranking), *_broken(ranking)]
    if not isinstance(study, SweepStudy):
        return [*sentences, *_best_rates(study, ranking)]
    sentences += _edges(study, ranking)
    if RATE in ranking.keys and not study.is_cut_short:  # only if all rates ran to their end
        sentences += _best_rates(study, ranking)
        fixed = {k: ranking.settings[0].values[k] for k in ranking.keys if k not in (RATE, CLIP)}
        where = f" This is at {study.names.label(fixed)}." if fixed else ""
        sentences += [one + where for one in (*_stable_rate(ranking), *_lr_sensitivity(ranking))]
    return sentences


def general_findings(study: Study) -> list[str]:
    """Return the sentences about the whole study."""
    transfers = [describe_transfer(study, transfer) for transfer in transfers_in(study)]
    sentences = [*_among_conditions(study), *transfers, *study.notes]
    if isinstance(study, SweepStudy):
        if study.scorer.mode is None:
            return ["With trainer.monitor=null no score decides, so the settings aren't ranked."]
        if any(trial.status in ("running", "interrupted", "waiting") for trial in study.runs):
            sentences.append("The sweep isn't over, so the ranking may change.")
        elif study.is_cut_short:
            sentences += _savings(study)
        sentences += _shared_updates(study)
    return sentences


def all_findings(study: Study) -> list[str]:
    """Return the sentences of all rankings, each after its condition, and the general ones."""
    sentences = []
    for ranking in study.rankings:
        where = f"At {study.names.label(ranking.condition)}: " if study.by else ""
        sentences += [where + sentence for sentence in findings(study, ranking)]
    return [*sentences, *general_findings(study)]


def _verdict(ranking: Ranking) -> Iterator[str]:
    best, verdict = ranking.best, ranking.verdict
    if ranking.data_differ:
        yield (
            "The runs' validation data differ, so their scores are not of the same thing, "
            "and none is named the winner."
        )
    elif best is None:
        how = " without breaking" if any(one.is_broken for one in ranking.settings) else ""
        yield f"No setting has finished{how}, so none is best."
    elif verdict:
        outcome = "wins" if verdict.has_winner else "leads, but is no clear winner"
        budgets = _describe_budgets(ranking.ranked)
        yield f"By {ranking.scorer.monitor}, {best.label} {outcome}. {verdict}{budgets}"
        if verdict.knows_noise and not verdict.has_winner:
            labels = [setting.label for setting in ranking.contenders]
            share = f"{len(labels)} of {len(ranking.ranked)}"
            yield f"{share} may still be the best: {listed_apart(labels)}."


def _describe_budgets(ranked: list[Setting]) -> str:
    """Say how much the leader had of whatever the settings had different amounts of."""
    text = ""
    for measure in unequal_budgets(ranked):
        own, *others = (setting.budget(measure) for setting in ranked)
        if not math.isnan(own):
            known = [amount for amount in others if not math.isnan(amount)]
            ends = dict.fromkeys(f"{amount:,.0f}" for amount in (min(known), max(known)))
            unlike = "The models differ in size: the leader has"
            if measure != "parameters":
                unlike = "They saw different amounts of data: the leader"
            text += f" {unlike} {own:,.0f} {measure}, the others {' to '.join(ends)}."
    return text


def _among_conditions(study: Study) -> Iterator[str]:
    """Compare the conditions, each at its own best setting."""
    bests = {study.names.label(one.condition): one.best for one in study.rankings if one.best}
    if len(bests) < 2 or held_out_data_differ([run for s in bests.values() for run in s.scored]):
        return
    order = sorted(bests, key=lambda label: study.scorer.sign * bests[label].mean)
    verdict = Verdict({label: bests[label].outcomes for label in order})
    scores = listed_apart([f"{number(bests[label].mean)} for {label}" for label in order])
    budgets = _describe_budgets([bests[label] for label in order])
    yield f"Each at its best setting, {study.monitor} is {scores}. {verdict}{budgets}"


def _folds_won(ranking: Ranking) -> Iterator[str]:
    if len(ranking.ranked) < 2:
        return
    first, second = (
        {t.replicate: ranking.scorer.sign * (s.score_of(t) or 0) for t in s.scored if t.has_folds}
        for s in ranking.ranked[:2]
    )
    if won := [first[key] < second[key] for key in first if key in second]:
        yield f"The leader is ahead of the runner-up in {sum(won)} of {len(won)} folds."


def _broken(ranking: Ranking) -> Iterator[str]:
    if unstable := [setting.label for setting in ranking.settings if setting.diverged]:
        yield f"A setting with a diverged run can't win: {listed_apart(unstable)}."
    ruined = [s for s in ranking.settings if s.ruined]
    if cases := [f"{s.label} ({next(iter(s.ruined.values()))})" for s in ruined]:
        yield f"A setting with a run that learnt and was then ruined can't win: {listed(cases, 3)}."


def _best_rates(study: Study, ranking: Ranking) -> Iterator[str]:
    """Give the best rate, for each size of model or batch if there are several."""
    if RATE not in ranking.keys or ranking.is_cut_short:
        return
    if not ranking.scaling_keys:
        yield from _best_rate(ranking)
        return
    for values, settings in in_their_order(ranking.settings, ranking.scaling_keys):
        own = Ranking(values, settings, study.scorer)
        if (best := own.best) and RATE in own.keys:
            tried = (
                f"At {study.names.label(values)}, the best rate tried is {show(best.values[RATE])}."
            )
            yield " ".join([tried, *_best_rate(own)])


def _best_rate(ranking: Ranking) -> Iterator[str]:
    if not (rate := ranking.best_rate):
        return
    tuned = ", with the other keys tuned" if len(ranking.keys) > 1 else ""
    below, above = map(show, rate.between)
    low = f"{rate.low:.2g}" if rate.low else f"{below} or less"
    high = f"{rate.high:.2g}" if rate.high else f"{above} or more"
    interval = f"95% interval {low} to {high}" if rate.seeds > 1 else "one seed gives no interval"
    yield (
        f"The fitted best rate is {rate.value:.2g} ({interval}), "
        f"from a parabola through the rates from {below} to {above}{tuned}."
    )


def _edges(study: SweepStudy, ranking: Ranking) -> Iterator[str]:
    """Name the keys whose best value is at an end of those that were tried."""
    if (best := ranking.best) is None:
        return
    for key, (low, high) in study.early_stopping.get("edges", {}).items():
        if is_number(value := best.values.get(key)) and not low <= value <= high:
            yield f"The best {key}, {show(value)}, is near the end of its interval. Widen that."
    for key in [] if study.is_search else ranking.keys:
        value, tried = best.values[key], [v for v in ranking.values_of(key) if v != "auto"]
        numbers = [v for v in tried if is_number(v)]
        is_on_edge = is_number(value) and value in (tried[0], tried[-1])
        if len(numbers) < 2 or not is_on_edge or not _says_where_to_go(ranking, key):
            continue
        side, neighbour = (
            ("lowest", numbers[1]) if value == numbers[0] else ("highest", numbers[-2])
        )
        if further := _values_beyond(value, neighbour, key):
            yield (
                f"The best {key}, {show(value)}, is on the edge of the grid: "
                f"the {side} value tried. Next try {key}={','.join(map(show, further))}."
            )


def _says_where_to_go(ranking: Ranking, key: str) -> bool:
    """Tell whether a key's best value is more than noise, and more than a larger budget."""
    if key in ranking.scaling_keys or key.endswith(("seed", "data.folds")):
        return False
    if not (ranking.verdict and ranking.verdict.knows_noise):
        return key != CLIP  # limits that all act, or all don't, differ only by chance
    contending = len(values_of(ranking.contenders, key))
    return contending == 1 or (key == RATE and contending < len(ranking.values_of(key)))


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
    parts, has_any_broken, by_limit = [], False, _by_clip_limit(ranking)
    for limit, settings in by_limit.items():
        broken = [s for s in settings if s.is_broken or _has_stalled(s, ranking)]
        first_broken = min((setting.values[RATE] for setting in broken), default=math.inf)
        stable = [s.values[RATE] for s in settings if s.values[RATE] < first_broken]
        rate = show(max(stable)) if stable else "none of those tried"
        parts.append(f"{rate}{'' if broken else ' or more'}{_describe_limit(limit, by_limit)}")
        has_any_broken |= bool(broken)
    if has_any_broken:
        yield (
            f"The largest stable rate is {'; '.join(parts)}. "
            "The next one had a run that diverged, was ruined or hardly learnt."
        )


def _has_stalled(setting: Setting, ranking: Ranking) -> bool:
    """Tell whether a rate above the best one has learnt next to nothing in one of its runs."""
    if ranking.best is None or setting.values[RATE] <= ranking.best.values[RATE]:
        return False
    usual = mean_of(map(_gain_in_training, ranking.best.scored))
    return usual > 0 and any(_gain_in_training(run) < LITTLE * usual for run in setting.scored)


def _gain_in_training(trial: Trial) -> float:
    if not (curve := trial.curves.get("train/loss")):
        return math.nan
    return (trial.summary.get("first_loss") or curve.values[0]) - curve.values[-3:].min()


def _by_clip_limit(ranking: Ranking) -> dict[Any, list[Setting]]:
    """Group the settings that have ended, from the loosest limit to the tightest, then auto."""
    ended = [s for s in ranking.through_best(RATE, CLIP) if s.scored or s.diverged]
    groups = grouped(
        [setting for setting in ended if is_number(setting.values[RATE])],
        lambda s: {CLIP: next((trial.value(CLIP) for trial in s.trials if trial.config), None)},
    )
    found = {values[CLIP]: settings for values, settings in groups}
    order = sorted(found, key=lambda limit: 0 if limit == "auto" else -(limit or math.inf))
    return {limit: found[limit] for limit in order}


def _describe_limit(limit: Any, limits: Collection[Any]) -> str:
    """Name a clip limit if it was swept. Otherwise it may not even apply, as under LBFGS."""
    if len(limits) == 1:
        return ""
    return " without clipping" if limit is None else f" with clipping at {show(limit)}"


def _lr_sensitivity(ranking: Ranking) -> Iterator[str]:
    """Give each clip limit's LR sensitivity, as in Wortsman et al. (arXiv 2309.14322)."""
    parts, by_limit = [], _by_clip_limit(ranking)
    for limit, settings in by_limit.items():
        losses = [statistics.fmean(_capped_loss(s, trial) for trial in s.trials) for s in settings]
        has_all_rates = len(settings) == len(ranking.values_of(RATE)) > 1
        if has_all_rates and any(s.scored for s in settings) and not any(map(math.isnan, losses)):
            sensitivity = statistics.fmean(losses) - min(losses)
            parts.append(f"{number(sensitivity)}{_describe_limit(limit, by_limit)}")
    if parts:
        yield (
            f"The LR sensitivity is {'; '.join(parts)}. That is how far val/loss is above the "
            "best rate's, on average over the rates, counting none as worse than untrained."
        )


def _capped_loss(setting: Setting, trial: Trial) -> float:
    """Return val/loss, capped at the untrained loss, which a diverged run gets. NaN if unknown."""
    first = first_loss(trial.summary, trial.folder.metrics())
    loss = first if trial.status == "diverged" else setting.score_of(trial, "val/loss")
    return math.nan if first is None or loss is None else min(first, loss)


def _savings(study: SweepStudy) -> Iterator[str]:
    """Say how many updates the sweeper saved by stopping trials."""
    spent, saved = sum(trial.summary["step"] for trial in study.runs), 0
    for setting in study.settings:
        length = max(trial.summary.get("total_steps") or 0 for trial in setting.trials)
        saved += sum(length - trial.summary["step"] for trial in setting.stopped)
        saved += length * len(study.seeds - {trial.replicate for trial in setting.trials})
    stopped = sum(bool(setting.stopped) for setting in study.settings)
    if saved:
        yield (
            f"The sweeper stopped {stopped:,} of {counted(len(study.settings), 'setting')} "
            f"early. The sweep took {spent:,} updates, {spent / (spent + saved):.0%} of the "
            f"{spent + saved:,} that all settings could take on all seeds: it saved {saved:,}."
        )
    more = "" if study.is_search else " The same command without the sweeper completes the grid."
    yield f"Only settings that ran to their end on all seeds are ranked.{more}"


def _shared_updates(study: SweepStudy) -> Iterator[str]:
    """Say what a branching sweep computed only once, and why trials shared less than they might."""
    branches = [run.fork for run in study.runs if run.fork and run.fork.is_branch]
    if shared := sum(branch.step for branch in branches):
        total = sum(run.summary["step"] for run in study.runs)
        yield (
            f"{counted(len(branches), 'trial')} went on from a trunk, so the sweep took "
            f"{total - shared:,} updates instead of {total:,}."
        )
    reasons = Counter(run.folder.branch_details().get("unshared") for run in study.runs)
    for reason in filter(None, reasons):
        yield f"{counted(reasons[reason], 'trial')} couldn't share updates: {reason}."
