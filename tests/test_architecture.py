"""The shape of the source: imports run one way, and what must stand in one place does."""

import ast
import graphlib
import inspect
import re
from functools import cache

import pytest
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper

from support import ROOT
from truestep.config import hydra_internals
from truestep.config.compose import composing

PACKAGE = ROOT / "src/truestep"
FILES = [path for path in PACKAGE.rglob("*.py") if not path.name.startswith("__")]
# From the bottom. Each imports only those before it.
ORDER = [
    "errors",
    "utils",
    "observer",
    "task",
    "storage",
    "analysis",
    "reports",
    "state",
    "distributed",
    "data",
    "engine",
    "models",
    "tasks",
    "optim",
    "observers",
    "adapters",
    "verify",
    "doctor",
    "inference",
]
ORDER += ["config", "run", "sweep", "commands", "api"]
KNOW_HYDRA = ("truestep.config.", "truestep.sweep.", "truestep.commands.", "truestep.run.hydra_job")


@cache
def nodes_in(path):
    return list(ast.walk(ast.parse(path.read_text())))


def imports_in(path):
    """Also those inside functions, and those for type checking."""
    for node in nodes_in(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)


def level(name):
    return ORDER.index(name.split(".")[1])


def test_imports_run_one_way():
    for path in FILES:
        own = module_name(path)
        for name in imports_in(path):
            if name.startswith("truestep."):
                assert level(name) <= level(own), (own, name)
            if name.startswith(("hydra", "omegaconf")):
                assert own.startswith(KNOW_HYDRA), (own, name)


def test_there_is_no_import_cycle():
    modules = {module_name(path): path for path in FILES}
    uses = {
        name: {m for used in imports_in(path) for m in modules if f"{used}.".startswith(f"{m}.")}
        for name, path in modules.items()
    }
    assert len(list(graphlib.TopologicalSorter(uses).static_order())) == len(modules)


def test_only_the_migrations_compare_versions():
    for path in (path for path in FILES if path.name != "migrate.py"):
        for node in (node for node in nodes_in(path) if isinstance(node, ast.Compare)):
            text = ast.unparse(node)
            assert not re.search(r"reading_version|rules\.version|FORMAT_VERSION", text), (
                path,
                text,
            )


def test_hydras_private_names_stand_in_one_file():
    users = {
        path.name
        for path in (ROOT / "src").rglob("*.py")
        if any(name.startswith("hydra") and "._" in name for name in imports_in(path))
    }
    assert users == {"hydra_internals.py"}


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("hydra.compose_config", "config_name overrides run_mode"),
        ("hydra.get_mode", "config_name overrides"),
        ("callbacks.on_run_start", "config"),
        ("callbacks.on_run_end", "config"),
        ("utils.Callbacks", "config"),
        ("hydra.multirun", "config_name task_function overrides"),
        ("hydra.app_help", "config_name args_parser args"),
        ("hydra.hydra_help", "config_name args_parser args"),
        ("hydra.show_cfg", "config_name overrides cfg_type package resolve"),
        ("hydra.show_info", "info config_name overrides"),
        ("hydra.shell_completion", "config_name overrides"),
        ("loader.load_sweep_config", "master_config sweep_overrides"),
        ("loader._apply_overrides_to_config", "overrides cfg"),
        ("utils.get_overrides_dirname", "overrides exclude_keys item_sep kv_sep"),
        ("sweeper.split_arguments", "overrides max_batch_size"),
        ("utils.create_config_search_path", "search_path_dir"),
        ("utils.get_args_parser", ""),
    ],
)
def test_hydra_still_has_the_private_names_that_we_use(name, parameters):
    with composing() as composer:
        owners = {"hydra": composer.hydra, "loader": composer.hydra.config_loader}
        owners |= {"sweeper": BasicSweeper, "utils": hydra_internals}
        owners["callbacks"] = hydra_internals.Callbacks()
        owner, attribute = name.split(".")
        fix = f"This Hydra has changed {name}. Adapt truestep/config/hydra_internals.py."
        assert hasattr(owners[owner], attribute), fix
        taken = list(inspect.signature(getattr(owners[owner], attribute)).parameters)
        assert taken[: len(parameters.split())] == parameters.split(), fix
