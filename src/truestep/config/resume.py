"""Applying overrides to a run's saved config."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from truestep.config.compose import Composer
from truestep.config.interpolation import escaped
from truestep.config.mistakes import unknown_key
from truestep.config.registry import GROUPS
from truestep.config.schema import Config, parse_config
from truestep.errors import UsageError
from truestep.utils.environment import is_launched, world_size
from truestep.utils.keys import flatten, key_of


def resumed_config(
    composer: Composer, saved: dict[str, Any], record: Mapping[str, Any], overrides: Sequence[str]
) -> DictConfig:
    """Overrides apply to the saved config: the defaults may be another optimizer's, or newer."""
    first_overrides, incidental = record.get("overrides", []), record.get("incidental", {})
    for_hydra = [override for override in overrides if key_of(override).startswith("hydra")]
    node = OmegaConf.create(escaped(parse_config(saved).plain()))
    node.code = None  # only the command can ask for a folder's code
    for key, interpolation in incidental.items():
        OmegaConf.update(node, key, interpolation, merge=False)
    parsed = composer.parse([o for o in overrides if not key_of(o).startswith(("hydra", "resume"))])
    for override in sorted(parsed, key=lambda o: o.key_or_group not in GROUPS):
        key, line = override.key_or_group, str(override.input_line)
        shapes_the_config = key == "experiment" or override.package or override.is_delete()
        if line in first_overrides and (shapes_the_config or "${" in line):
            continue  # the saved config has its result
        if override.is_sweep_override() or override.is_delete():
            raise UsageError(f"{line}: a resumed run takes one value for each key.")
        plain: Any = OmegaConf.to_container(node)
        if shapes_the_config:
            raise UsageError(
                f"{line} can't be applied to a run that has begun. Override single keys, or "
                "start a new run from these weights with init_from."
            )
        if key in GROUPS:
            chosen: Any = OmegaConf.to_container(composer.compose([*for_hydra, line])[key])
            name = chosen.get("name", "custom")
            is_repeated = line in first_overrides or override.value() == name
            if not (is_repeated and name == plain[key]["name"]):  # else its saved keys stay
                node[key] = chosen
        elif key in flatten(plain) or override.is_add() or override.is_force_add():
            OmegaConf.update(node, key, override.value(), merge=False)
        else:
            raise UsageError(unknown_key(key, plain))
    if "distributed" not in map(key_of, overrides) and not _can_run(node.distributed.name):
        node.distributed.name = "auto"  # the launch says how many ranks there are now
    node.hydra = _hydra_node(composer, record.get("hydra", {}), for_hydra)
    return node


def refuse_idle_epochs(config: Config, saved: Mapping[str, Any]) -> None:
    if config.trainer.max_steps and config.trainer.epochs != saved["trainer"]["epochs"]:
        raise UsageError(
            f"trainer.epochs would have no effect: trainer.max_steps={config.trainer.max_steps} "
            "sets this run's length. Change that, or set it to null."
        )


def _hydra_node(composer: Composer, saved: Mapping[str, Any], overrides: list[str]) -> DictConfig:
    """Hydra's settings as at the last start, except for those that are typed again."""
    typed = composer.compose(overrides).hydra
    hydra = copy.deepcopy(typed)
    with open_dict(hydra):
        hydra.merge_with(saved)
        for override in overrides:
            key = key_of(override).replace("/", ".").removeprefix("hydra.")
            OmegaConf.update(hydra, key, _written(typed, key), merge=False)
    return hydra


def _written(node: DictConfig, key: str) -> Any:
    value: Any = OmegaConf.to_container(node, enum_to_str=True)
    for name in key.split("."):
        value = value.get(name)
    return value


def _can_run(distributed: str) -> bool:
    return world_size() == 1 if distributed == "single" else is_launched()
