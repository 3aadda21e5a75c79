"""How a config differs from a run's saved one."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from truestep.config.registry import GROUPS
from truestep.config.schema import Config, parse_config
from truestep.utils.keys import flatten, show
from truestep.utils.options import OnResume


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any
    rule: OnResume = OnResume.FREE

    def __str__(self) -> str:
        return f"{self.key.removesuffix('.name')}: {show(self.old)} → {show(self.new)}"

    @property
    def alters_experiment(self) -> bool:
        return self.rule not in (OnResume.FREE, OnResume.MOVED)


def changes_between(
    saved: Mapping[str, Any], config: Config, incidental: Collection[str] = ()
) -> list[Change]:
    """The `incidental` keys follow the folder or the clock, and so may differ."""
    earlier = parse_config(saved)
    old, new = flatten(earlier.plain()), flatten(config.plain())
    swapped = {group for group in GROUPS if old[f"{group}.name"] != new[f"{group}.name"]}
    changes = []
    for key in old | new:
        follows_from_swap = key.partition(".")[0] in swapped and not key.endswith(".name")
        if old.get(key) == new.get(key) or follows_from_swap:
            continue
        rule = max(earlier.on_resume(key), config.on_resume(key))
        must_stay_set = rule in (OnResume.MOVED, OnResume.APPLIED_IF_SET)
        if must_stay_set and None in (old.get(key), new.get(key)):
            rule = OnResume.REFUSED
        if key in incidental and key in old:
            rule = OnResume.FREE
        changes.append(Change(key, old.get(key), new.get(key), rule))
    return changes
