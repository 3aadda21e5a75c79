"""Applying overrides to a run's saved config."""

from collections.abc import Sequence
from typing import Any

from omegaconf import OmegaConf

from truestep.config.compose import Composer
from truestep.config.mistakes import unknown_key
from truestep.config.registry import GROUPS
from truestep.config.schema import Config, parse_config
from truestep.environment import is_launched, world_size
from truestep.errors import UsageError
from truestep.keys import flatten, key_of


def resumed_config(
    composer: Composer,
    saved: dict[str, Any],
    first_overrides: Sequence[str],
    overrides: Sequence[str],
) -> Config:
    """Overrides apply to the saved config: the defaults may be another optimizer's, or newer."""
    plain = parse_config(saved).plain()
    parsed = composer.parse([o for o in overrides if not key_of(o).startswith(("hydra", "resume"))])
    for override in sorted(parsed, key=lambda o: o.key_or_group not in GROUPS):
        key, line = override.key_or_group, str(override.input_line)
        if override.is_sweep_override() or override.is_delete():
            raise UsageError(f"{line}: a resumed run takes one value for each key.")
        if key == "experiment":
            if line not in first_overrides:
                raise UsageError(
                    f"{line} can't be applied to a run that has begun. Override single keys, or "
                    "start a new run from these weights with init_from."
                )
        elif key in GROUPS:
            chosen = composer.plain(composer.compose([line]))[key]
            name = chosen.get("name", "custom")
            is_repeated = line in first_overrides or override.value() == name
            if not (is_repeated and name == plain[key]["name"]):  # else its saved keys stay
                plain[key] = chosen
        elif key in flatten(plain) or override.is_add() or override.is_force_add():
            node = OmegaConf.create(plain)
            OmegaConf.update(node, key, override.value(), merge=False)
            plain = composer.plain(node)
        else:
            raise UsageError(unknown_key(key, plain))
    if "distributed" not in map(key_of, overrides) and not _can_run(plain["distributed"]["name"]):
        plain["distributed"]["name"] = "auto"  # the launch says how many ranks there are now
    config = parse_config(plain)
    if config.trainer.max_steps and config.trainer.epochs != saved["trainer"]["epochs"]:
        raise UsageError(
            f"trainer.epochs would have no effect: trainer.max_steps={config.trainer.max_steps} "
            "sets this run's length. Change that, or set it to null."
        )
    return config


def _can_run(distributed: str) -> bool:
    return world_size() == 1 if distributed == "single" else is_launched()
