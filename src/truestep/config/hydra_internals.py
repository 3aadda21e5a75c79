"""All use of Hydra's private names. tests/test_architecture.py fails if one of them goes away.

`@hydra.main` is their public face, but it writes into the run folder before a start can be refused,
gives no way to check a sweep's trials ahead, and exits with statuses of its own.
"""

import pickle
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks as Callbacks
from hydra._internal.config_loader_impl import get_overrides_dirname
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra._internal.utils import get_args_parser as get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from truestep.config.interpolation import conceal_in, install_secrets


def start_hydra(main_folder: Path, more_folders: Sequence[Path]) -> Hydra:
    GlobalHydra.instance().clear()
    search_path = create_config_search_path(str(main_folder))
    for folder in more_folders:
        search_path.prepend("user", f"file://{folder}", SearchPathQuery(provider="schema"))
    hydra = Hydra.create_main_hydra2("truestep", search_path)
    install_secrets()
    loader: Any = hydra.config_loader
    load = loader.load_configuration  # which Hydra also calls by itself, for multirun.yaml
    loader.load_configuration = lambda *args, **kwargs: conceal_in(load(*args, **kwargs))
    return hydra


def expand_grid(overrides: list[Override]) -> list[list[str]]:
    """Return the overrides of each trial, as Hydra's basic sweeper will make them."""
    (grid,) = BasicSweeper.split_arguments(overrides, None)
    return grid


def cache_trial_configs(hydra: Hydra, master: DictConfig) -> None:
    """Make trials that choose the same options share one composition, which takes 0.1 s."""
    loader: Any = hydra.config_loader
    compose, parser = loader.load_sweep_config, OverridesParser.create()
    parse = cache(parser.parse_override)

    @cache
    def pickled_config(overrides: tuple[str, ...]) -> bytes:
        return pickle.dumps(compose(master, list(overrides)))

    def load_sweep_config(master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        parsed = list(map(parse, sweep_overrides))
        values = [override for override in parsed if _surely_sets_a_value(override, master)]
        others = [override for override in parsed if override not in values]
        if any(isinstance(one.value(), dict) or one.is_delete() for one in others):
            return compose(master, sweep_overrides)  # their order among the values matters
        composed = pickle.loads(pickled_config(tuple(one.input_line for one in others)))
        loader._apply_overrides_to_config(values, composed)
        own = [override for override in parsed if not override.is_hydra_override()]
        composed.hydra.overrides.task = [override.input_line for override in own]
        naming: Any = OmegaConf.to_container(composed.hydra.job.config.override_dirname)
        composed.hydra.job.override_dirname = get_overrides_dirname(own, **naming)
        return composed

    loader.load_sweep_config = load_sweep_config


def _surely_sets_a_value(override: Override, master: DictConfig) -> bool:
    """Tell whether an override is certain to set a key, and not to choose a group's option."""
    key = override.key_or_group
    if override.is_hydra_override() or override.package or "/" in key:
        return False
    may_be_a_group = override.is_add() or key in master.hydra.runtime.choices
    return "." in key or (key in ("seed", "report", "device") and not may_be_a_group)
