"""The keys under `sweep`: which swept keys move together, and which are conditions."""

from collections.abc import Collection, Sequence
from typing import Any

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from truestep.analysis.study import refuse_seeds_as_conditions
from truestep.config.compose import unresolved
from truestep.config.hydra_internals import expand_grid
from truestep.errors import UsageError, did_you_mean, listed
from truestep.utils.keys import key_of


def key_in(override: Override) -> str:
    return key_of(override.get_key_element())


class Axes:
    """A sweep's `by`, `zip` and `score`, checked against its overrides."""

    def __init__(self, master: DictConfig, overrides: Sequence[Override]) -> None:
        swept = {key_in(one): one for one in overrides if one.is_sweep_override()}
        for key in (key for key in swept if key.startswith("sweep.")):
            raise UsageError(f"{key} can't be swept. For several keys, write '{key}=[a,b]'.")
        node: Any = OmegaConf.to_container(master.sweep) if "sweep" in master else {}
        self.by, self.zip = (_as_keys(node.get(name)) for name in ("by", "zip"))
        self.score: str = node.get("score", "auto")
        written = unresolved(master)
        known = [*swept, *written, *master.hydra.runtime.choices]
        _refuse_unknown("sweep.by", self.by, known, "no key of this sweep's config")
        _refuse_unknown("sweep.zip", self.zip, swept, "not swept")
        refuse_seeds_as_conditions(self.by, written.get("data.folds") is not None, "sweep.by")
        for line in (swept[key].input_line for key in self.zip if swept[key].is_interval_sweep()):
            raise UsageError(f"sweep.zip: {line} has no values to pair. List some.")
        columns = [[only for (only,) in expand_grid([swept[key]])] for key in self.zip]
        if len(set(map(len, columns))) > 1:
            counts = [f"{key} has {len(own)}" for key, own in zip(self.zip, columns, strict=True)]
            raise UsageError(f"sweep.zip needs equally many values of each key: {listed(counts)}.")
        self.zipped = [list(row) for row in zip(*columns, strict=True)]  # their overrides

    def is_condition(self, key: str) -> bool:
        """Tell whether a key is in `by`, or moves together with one that is."""
        return key in self.by or (key in self.zip and not set(self.zip).isdisjoint(self.by))

    def expand(self, overrides: list[Override]) -> list[list[str]]:
        """Return the overrides of each trial of a grid, in the order in which they were typed."""
        others = expand_grid([one for one in overrides if key_in(one) not in self.zip])
        if not any(key_in(one) in self.zip for one in overrides):
            return others
        order = list(map(key_in, overrides))
        trials = ([*together, *own] for together in self.zipped for own in others)
        return [sorted(trial, key=lambda one: order.index(key_of(one))) for trial in trials]


def _as_keys(value: Any) -> list[str]:
    keys = value if isinstance(value, list) else [value] if value else []
    return list(dict.fromkeys(key_of(str(key)) for key in keys))


def _refuse_unknown(option: str, keys: list[str], known: Collection[str], problem: str) -> None:
    for key in (key for key in keys if key not in known):
        raise UsageError(f"{option}: {key} is {problem}.{did_you_mean(key, known)}")
