"""Composing from a saved run's config, for `resume=`, `fork=` and `rerun`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from truestep.config.compose import Composer, unresolved
from truestep.config.interpolation import escaped
from truestep.config.mistakes import unknown_key
from truestep.config.registry import GROUPS
from truestep.errors import UsageError
from truestep.storage.run_folder import RunFolder, began_in_fit, first_start
from truestep.utils.concealing import REFERENCE, conceal
from truestep.utils.environment import expanded, is_launched, quieten_torch, world_size
from truestep.utils.keys import LENGTH_KEYS, flatten, key_of


def is_typed(overrides: Sequence[str], key: str) -> bool:
    """Tell whether the overrides give a key another value than null."""
    return [f"{key}=null", *(o for o in overrides if key_of(o) == key)][-1] != f"{key}=null"


def for_defaults(overrides: Sequence[str]) -> list[str]:
    """Return the overrides that Hydra can compose. A fork's options aren't those of conf/."""
    if not is_typed(overrides, "fork"):
        return list(overrides)
    return [one for one in overrides if key_of(one).partition(".")[0] not in GROUPS]


def typed_path(composer: Composer, overrides: Sequence[str], key: str) -> Path | None:
    """Return the path that the overrides give this key, if they give one."""
    asked = composer.parse([override for override in overrides if key_of(override) == key])
    if asked and asked[-1].is_sweep_override():
        raise UsageError(f"{asked[-1].input_line} has several values. Quote a path with a comma.")
    if not asked or asked[-1].value() is None:
        return None
    typed = str(asked[-1].input_line).partition("=")[2]  # as a number, 007 would lose its zeros
    return expanded(str(asked[-1].value()) if typed.startswith(("'", '"')) else typed)


@dataclass
class SavedConfig:
    """A run's config, at its last start or at one of its checkpoints."""

    run: RunFolder
    plain: dict[str, Any]
    began: Path  # the working directory of then
    step: float = float("inf")

    @classmethod
    def of_run(cls, run: RunFolder) -> "SavedConfig":
        if began_in_fit(record := run.record()):
            raise _needs_fit(run, "with that folder, it resumes")
        return cls(run, run.config(), Path(first_start(record).get("directory", ".")).absolute())

    @classmethod
    def to_fork(cls, named: Path) -> "SavedConfig":
        quieten_torch()
        from truestep.storage import checkpoint_files  # which needs torch

        file = checkpoint_files.checkpoint_to_fork(named)
        checkpoint = checkpoint_files.read_run_checkpoint(file)
        run = checkpoint_files.run_around(file)
        if checkpoint["from_python"]:
            raise _needs_fit(run, 'with "fork" in its settings, it forks')
        began = first_start(run.record()).get("directory") or checkpoint["code_directory"] or "."
        plain = conceal(checkpoint["config"])
        return cls(run, plain, Path(began).absolute(), checkpoint["step"])

    def compose(self, composer: Composer, overrides: Sequence[str]) -> DictConfig:
        saved, record = self.run.with_moved_paths(self.plain), self.run.record()
        quieten_torch(profiling="debug=profile" in [*overrides, *record.get("overrides", [])])
        return _with_overrides(composer, saved, record, overrides)


def _needs_fit(run: RunFolder, way: str) -> UsageError:
    return UsageError(
        f"truestep.fit began {run.path}, on objects that its config can't rebuild. "
        f"Call it again; {way}."
    )


def _with_overrides(
    composer: Composer, saved: dict[str, Any], record: Mapping[str, Any], overrides: Sequence[str]
) -> DictConfig:
    """Apply overrides to a saved config, and not to the defaults, which may differ from it."""
    from truestep.config.schema import parse_config

    first_overrides = record.get("overrides", [])
    for_hydra = [override for override in overrides if key_of(override).startswith("hydra")]
    node = OmegaConf.create(escaped(parse_config(saved).plain()))
    node.code = None  # only the command can ask for a folder's code
    for key, interpolation in record.get("incidental", {}).items():
        OmegaConf.update(node, key, interpolation, merge=False)
    parsed = composer.parse([o for o in overrides if not key_of(o).startswith(("hydra", "resume"))])
    for override in sorted(parsed, key=lambda o: o.key_or_group not in GROUPS):
        key, line = override.key_or_group, str(override.input_line)
        shapes_the_config = key == "experiment" or override.package or override.is_delete()
        # A secret is resolved again, since its reference may stand for another one now.
        is_settled = "${" in line and not REFERENCE.search(str(unresolved(node).get(key)))
        if line in first_overrides and (shapes_the_config or is_settled):
            continue  # the saved config has its result
        if override.is_sweep_override() or override.is_delete():
            raise UsageError(f"{line}: a resumed run takes one value for each key.")
        plain: Any = OmegaConf.to_container(node)
        if shapes_the_config:
            raise UsageError(
                f"{line} can't be applied to a run that has begun. Override single keys, or "
                "start a new run from these weights with init_from."
            )
        if key == "fork" and (path := typed_path(composer, [line], key)):
            node.fork = escaped(str(path))
        elif key in GROUPS:
            chosen: Any = OmegaConf.to_container(composer.compose([*for_hydra, line])[key])
            name = chosen.get("name", "custom")
            is_repeated = line in first_overrides or override.value() == name
            if not (is_repeated and name == plain[key]["name"]):  # else its saved keys stay
                node[key] = chosen
        elif key in flatten(plain) or override.is_add() or override.is_force_add():
            OmegaConf.update(node, key, override.value(), merge=False)
        else:
            raise UsageError(unknown_key(key, plain))
    _refuse_idle_epochs(node.trainer, saved["trainer"])
    fits_launch = world_size() == 1 if node.distributed.name == "single" else is_launched()
    if not fits_launch and "distributed" not in map(key_of, overrides):
        node.distributed.name = "auto"  # the launch says how many ranks there are now
    node.hydra = _hydra_node(composer, record.get("hydra", {}), for_hydra)
    return node


def _refuse_idle_epochs(trainer: DictConfig, saved: Mapping[str, Any]) -> None:
    lengths = [key for key in LENGTH_KEYS if trainer[key]]
    if lengths and trainer.epochs != saved["epochs"]:
        raise UsageError(
            f"trainer.epochs would have no effect: trainer.{lengths[0]}={trainer[lengths[0]]} "
            "sets this run's length. Change that, or set it to null."
        )


def _hydra_node(composer: Composer, saved: Mapping[str, Any], overrides: list[str]) -> DictConfig:
    """Return Hydra's settings as at the last start, except for those that are typed again."""
    hydra = composer.compose(overrides).hydra
    typed: Any = OmegaConf.to_container(hydra, enum_to_str=True)  # with interpolations unresolved
    with open_dict(hydra):
        hydra.merge_with(saved)
        for override in overrides:
            key = key_of(override).replace("/", ".").removeprefix("hydra.")
            OmegaConf.update(hydra, key, reduce(dict.get, key.split("."), typed), merge=False)
    return hydra
