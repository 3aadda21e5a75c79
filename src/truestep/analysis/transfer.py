"""Whether the best rate of a sweep's narrowest model is also the best of its wider ones."""

import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from truestep.analysis.ranking import RATE, Ranking, unequal_budgets
from truestep.analysis.settings import Setting, follows, grouped, values_of
from truestep.analysis.study import Study
from truestep.analysis.sweep_study import SweepStudy
from truestep.storage.runs import is_number
from truestep.utils.console import number
from truestep.utils.keys import MUP_BASE, key_of, show

LARGER = 4  # times the widest model that was tried, in the printed command


@dataclass
class Transfer:
    """The rankings of one model at rising widths."""

    key: str  # the width's
    sizes: list[str]  # that key, and those that move with it
    others: dict[str, object]  # the values of any further conditions
    rankings: list[Ranking]

    @property
    def tuned(self) -> Setting:
        """The narrowest model's best setting."""
        return self.rankings[0].ranked[0]

    def carried_to(self, ranking: Ranking) -> Setting | None:
        """Return a wider model's trial of that setting, if the sweep has one."""
        keys = [key for key in ranking.keys if key not in self.sizes]
        same = (
            s for s in ranking.settings if all(s.values[k] == self.tuned.values[k] for k in keys)
        )
        return next(same, None)

    def cost_at(self, ranking: Ranking) -> float:
        """Return how much worse it is there than that model's own best. NaN if that is unknown."""
        if (setting := self.carried_to(ranking)) and setting.is_broken:
            return math.inf
        is_known = setting is not None and setting.is_ranked
        return abs(setting.mean - ranking.ranked[0].mean) if setting and is_known else math.nan

    @property
    def holds(self) -> bool | None:
        """Whether it is within the seed noise of each wider model's best. None if that is open."""
        margins = [seed_noise(one) - cost for one in self.rankings if (cost := self.cost_at(one))]
        if any(margin < 0 for margin in margins) or math.inf in map(self.cost_at, self.rankings):
            return False
        return None if any(map(math.isnan, margins)) or self.is_on_the_edge else True

    @property
    def is_on_the_edge(self) -> bool:
        rates = self.rankings[0].values_of(RATE)
        return self.tuned.values[RATE] in (rates[0], rates[-1])

    @property
    def has_mup(self) -> bool:
        return bool(self.tuned.scored[0].config.get(MUP_BASE))


def seed_noise(ranking: Ranking) -> float:
    """Return twice the standard deviation of the best setting's seeds."""
    return 2 * ranking.ranked[0].spread


def transfers_in(study: Study) -> Iterator[Transfer]:
    """Yield a transfer for each value of the conditions beside the model's size, if that is one."""
    numbers = [key for key in study.by if all(map(is_number, values_of(study.settings, key)))]
    key = next((key for key in numbers if _sets_the_width(study, key)), None)
    if key is None or RATE not in study.keys:
        return
    sizes = [one for one in study.keys if follows(study.settings, one, key)]
    others = [one for one in study.by if one not in sizes]
    ranked = [one for one in study.rankings if one.best and RATE in one.keys]
    for values, own in grouped(ranked, lambda one: {k: one.condition[k] for k in others}):
        if len(own) > 1:
            yield Transfer(key, sizes, values, sorted(own, key=lambda one: one.condition[key]))


def _sets_the_width(study: Study, key: str) -> bool:
    by_value = {setting.values[key]: setting for setting in study.settings if setting.finished}
    return key.startswith("model.") and "parameters" in unequal_budgets(list(by_value.values()))


def describe_transfer(study: Study, transfer: Transfer) -> str:
    """Say whether the rate transfers, with the figures of the width at which it does worst."""
    narrow, *wider = transfer.rankings
    worst = max(reversed(wider), key=lambda one: _known(transfer.cost_at(one)))
    cost, noise, best = transfer.cost_at(worst), seed_noise(worst), worst.ranked[0]
    where = f"At {study.names.label(transfer.others)}, t" if transfer.others else "T"
    verdict = {True: "transfers", False: "does not transfer", None: "may or may not transfer"}
    here, there = (
        study.names.label({transfer.key: r.condition[transfer.key]}) for r in (narrow, worst)
    )
    text = (
        f"{where}he best rate {verdict[transfer.holds]}. {transfer.tuned.label} is best at {here}"
    )
    if cost == 0:
        text += ", and at each larger size too."
    elif math.isnan(cost):
        text += f", and has no result on all seeds at {there}."
    elif cost == math.inf:
        text += f", and breaks at {there}, where {best.label} is best."
    else:
        text += f". At {there} it is {number(cost)} behind {best.label}"
        known = f", and the seed noise is {number(noise)}."
        text += ", and one seed doesn't tell the noise." if math.isnan(noise) else known
    if transfer.is_on_the_edge:
        text += " That rate is on the edge of the grid, so widen the grid."
    if transfer.holds is False and not transfer.has_mup and MUP_BASE not in study.keys:
        sizes = {k.removeprefix("model."): transfer.tuned.values[k] for k in transfer.sizes}
        text += f" To try muP, sweep again with {shlex.quote(f'{MUP_BASE}={show(sizes)}')}."
    return text


def _known(cost: float) -> float:
    return math.inf if math.isnan(cost) else cost


def large_run_commands(study: SweepStudy) -> list[str]:
    """Return the command of a larger model at the narrowest one's setting, if that may hold."""
    hopeful = (
        one for one in transfers_in(study) if one.holds or (one.has_mup and one.holds is None)
    )
    return [_large_run_command(study, transfer) for transfer in hopeful]


def _large_run_command(study: SweepStudy, transfer: Transfer) -> str:
    narrow, wide = transfer.tuned, transfer.rankings[-1].ranked[0]
    ratio = wide.values[transfer.key] / narrow.values[transfer.key]
    overrides = []
    for override in narrow.scored[0].rerun_overrides():
        if (key := key_of(override)) in transfer.sizes:
            value, first = wide.values[key], narrow.values[key]
            grows_alike = is_number(value) and is_number(first) and value == ratio * first
            override = (
                f"{override.partition('=')[0]}={show(LARGER * value if grows_alike else value)}"
            )
        overrides.append(override)
    return study.command_with(overrides)
