"""What a sweep shows, in plain sentences. Each function gives its sentences, or none."""

import math
import statistics
from collections.abc import Iterator

from truestep.keys import show
from truestep.reports.ranking import CLIP, RATE, Ranking, Setting, is_number
from truestep.reports.significance import Verdict
from truestep.reports.versions import held_out_data_differ

SHARES = ("dropout", "momentum", "smoothing", "ema_decay", "pct_start", "_share", "factor")


def findings(ranking: Ranking) -> list[str]:
    if not ranking.has_monitor:
        return ["With trainer.monitor=null no score decides, so the settings aren't ranked."]
    apart = [f"{sentence} They count as other settings." for sentence in ranking.versions.values()]
    sentences = [*apart, *largest_stable_rate(ranking)]
    if ranking.best is None:
        return ["No setting has finished without diverging, so none is best.", *sentences]
    about_best = (lead_and_noise, on_the_edge, clipping_dominates, suitable_clip, still_improving)
    return [sentence for find in about_best for sentence in find(ranking, ranking.best)] + sentences


def lead_and_noise(ranking: Ranking, best: Setting) -> Iterator[str]:
    if len(ranking.ranked) < 2:
        return
    if held_out_data_differ([trial for setting in ranking.ranked for trial in setting.finished]):
        yield "The settings' validation data differ, so their scores are not of the same thing."
    else:
        yield str(Verdict.of({s.label: s.signed_scores(ranking.sign) for s in ranking.ranked}))


def on_the_edge(ranking: Ranking, best: Setting) -> Iterator[str]:
    for key, value in best.values.items():
        tried = ranking.values_of(key)
        numbers = [v for v in tried if is_number(v)]
        is_on_edge = is_number(value) and value in (tried[0], tried[-1])
        if len(numbers) < 2 or not is_on_edge or key.endswith("seed"):
            continue
        if value == numbers[0]:
            side, neighbour = "lowest", numbers[1]
        else:
            side, neighbour = "highest", numbers[-2]
        if further := _continued(value, neighbour, key):
            yield (
                f"The best {key}, {show(value)}, is on the edge of the grid: "
                f"the {side} value tried. Next try {key}={','.join(map(show, further))}."
            )


def _continued(edge: float, neighbour: float, key: str) -> list[float]:
    """Two more values beyond the edge, in the grid's own stride."""
    if edge > 0 and neighbour > 0:
        further = [edge * (edge / neighbour) ** steps for steps in (1, 2)]
    else:
        further = [edge + (edge - neighbour) * steps for steps in (1, 2)]
    if key.endswith(SHARES):
        further = [v for v in further if v < 1] or [1 - (1 - edge) / 2]
    rounded = [round(v) if isinstance(edge, int) else float(f"{v:.3g}") for v in further]
    return [v for v in dict.fromkeys(rounded) if v > 0 and v != edge]


def largest_stable_rate(ranking: Ranking) -> Iterator[str]:
    if RATE not in ranking.keys:
        return
    by_limit: dict[float | None, list[Setting]] = {}
    for setting in ranking.through_best(RATE, CLIP):
        if setting.finished or setting.diverged:
            limits = [trial.value(CLIP) for trial in setting.trials if trial.config]
            by_limit.setdefault(limits[0] if limits else None, []).append(setting)
    breaks = {limit: _first_broken_rate(settings) for limit, settings in by_limit.items()}
    if all(map(math.isinf, breaks.values())):
        return
    parts = []
    for limit in sorted(by_limit, key=lambda limit: -(limit or math.inf)):
        stable = [s.values[RATE] for s in by_limit[limit] if s.values[RATE] < breaks[limit]]
        rate = show(max(stable)) if stable else "none of those tried"
        clipping = "without clipping" if limit is None else f"with clipping at {show(limit)}"
        or_more = " or more" if math.isinf(breaks[limit]) else ""
        parts.append(f"{rate}{or_more} {clipping}")
    yield f"The largest stable rate is {'; '.join(parts)}."


def _first_broken_rate(settings: list[Setting]) -> float:
    """Too high a rate may kill a network without an explosion. So a trial is also broken if it
    learnt nothing where a lower rate did."""
    learning = [s.values[RATE] for s in settings if s.is_ranked and not s.stalled]
    lowest = min(learning, default=math.inf)
    broken = [s for s in settings if s.diverged or (s.stalled and s.values[RATE] > lowest)]
    return min((setting.values[RATE] for setting in broken), default=math.inf)


def clipping_dominates(ranking: Ranking, best: Setting) -> Iterator[str]:
    if best.clipped_share > 0.5:
        yield (
            f"In the best setting, clipping acts on most updates ({best.clipped_share:.0%}). "
            "There it is no guard against spikes: "
            "it rescales the gradient, and is really a smaller rate."
        )


def suitable_clip(ranking: Ranking, best: Setting) -> Iterator[str]:
    norms = [norm for lines in best.logged("grad_norm") for _, norm in lines]
    if len(norms) < 2 or not (high := statistics.quantiles(norms, n=10, method="inclusive")[-1]):
        return
    limit = best.finished[0].value(CLIP)
    if limit is None or not high / 2 <= limit <= high * 3:
        yield (
            f"A clip limit of about {float(f'{high:.2g}'):g} would suit the best setting: "
            "nine in ten of its logged gradient norms are below that "
            f"(median {statistics.median(norms):.2g})."
        )


def still_improving(ranking: Ranking, best: Setting) -> Iterator[str]:
    """The best score came in the last tenth, and the last quarter gained over 2%."""
    gains = []
    for lines in best.logged(ranking.monitor):
        signed = [(ranking.sign * value, step) for step, value in lines]
        earlier = [value for value, step in signed if step <= 0.75 * lines[-1][0]]
        if earlier:
            (final, step), before = min(signed), min(earlier)
            # A score near 1 that is to rise, such as accuracy, gains in what it still gets wrong.
            room = 1 + before if ranking.mode == "max" and -1 <= before <= 0 else abs(before)
            gains.append(step > 0.9 * lines[-1][0] and before - final > 0.02 * room)
    if sum(gains) > len(best.finished) / 2:
        yield (
            "The best trials were still improving at the end. "
            "A longer run may do better, and may rank the settings differently."
        )
