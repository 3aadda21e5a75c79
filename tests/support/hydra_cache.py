"""Remembering what Hydra reads and merges of the built-in config files, which no test changes.

That work is a third of a tiny run. A user's files and all overrides are handled anew each time.
Import `cached_hydra` into a test module to use it there.
"""

import pickle

import pytest
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository

from truestep.utils.environment import CONF

_pickled = {}
_load, _merge = ConfigRepository.load_config, ConfigLoaderImpl._compose_config_from_defaults_list


def _remembered(repository, paths, key, compute):
    for path in paths:
        source = next((one for one in repository.get_sources() if one.is_config(path)), None)
        if source is None or not (
            source.provider in ("hydra", "schema") or source.path == str(CONF)
        ):
            return compute()
    if key not in _pickled:
        _pickled[key] = pickle.dumps(compute())
    return pickle.loads(_pickled[key])


def _cached_load(repository, config_path):
    return _remembered(
        repository, [config_path], config_path, lambda: _load(repository, config_path)
    )


def _cached_merge(loader, defaults, repo):
    paths = [default.config_path for default in defaults]
    return _remembered(repo, paths, repr(defaults), lambda: _merge(loader, defaults, repo))


@pytest.fixture(autouse=True)
def cached_hydra(monkeypatch):
    monkeypatch.setattr(ConfigRepository, "load_config", _cached_load)
    monkeypatch.setattr(ConfigLoaderImpl, "_compose_config_from_defaults_list", _cached_merge)
