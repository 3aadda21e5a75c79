"""All use of Hydra's private names. tests/test_architecture.py fails if one of them goes away.

`@hydra.main` is their public face, but it writes into the run folder before a start can be refused,
gives no way to check a sweep's trials ahead, and exits with statuses of its own.
"""

import argparse
import pickle
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig

__all__ = [
    "Callbacks",
    "Hydra",
    "cache_trial_configs",
    "command_line_parser",
    "expand_grid",
    "start_hydra",
]


def command_line_parser() -> argparse.ArgumentParser:
    return get_args_parser()


def start_hydra(main_folder: Path, more_folders: Sequence[Path]) -> Hydra:
    search_path = create_config_search_path(str(main_folder))
    for folder in more_folders:
        search_path.prepend("user", f"file://{folder}", SearchPathQuery(provider="schema"))
    return Hydra.create_main_hydra2("truestep", search_path)


def expand_grid(overrides: list[Override]) -> list[list[str]]:
    """The overrides of each trial, as Hydra's basic sweeper will make them."""
    (grid,) = BasicSweeper.split_arguments(overrides, None)
    return grid


def cache_trial_configs(hydra: Hydra, master: DictConfig) -> None:
    """Our check, Hydra's sweeper and the launcher would each spend 0.1 s composing every trial."""
    loader: Any = hydra.config_loader
    compose = loader.load_sweep_config

    @cache
    def packed(overrides: tuple[str, ...]) -> bytes:
        return pickle.dumps(compose(master, list(overrides)))

    def load_sweep_config(master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        return pickle.loads(packed(tuple(sweep_overrides)))

    loader.load_sweep_config = load_sweep_config
