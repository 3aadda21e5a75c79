"""Remembering what Hydra reads and merges of config files, by the files' content.

That work is a third of a tiny run. Overrides are handled anew each time. Import `cached_hydra` into
a test module to use it there.
"""

import pickle
from pathlib import Path

import pytest
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository

_pickled = {}
_load, _merge = ConfigRepository.load_config, ConfigLoaderImpl._compose_config_from_defaults_list


def _remembered(repository, paths, key, compute):
    for path in paths:
        source = next((one for one in repository.get_sources() if one.is_config(path)), None)
        if source and source.scheme() == "file":
            file = Path(source.path, path.removesuffix(".yaml") + ".yaml")
            key = key, source.provider, file, file.read_bytes()
        elif not (source and source.provider in ("hydra", "schema")):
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
