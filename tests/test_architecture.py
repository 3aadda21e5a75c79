"""The shape of the source: imports run one way, names are unique, and the path is short."""

import ast
import graphlib
import inspect
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper

from support import ROOT, TINY
from truestep.config import hydra_internals
from truestep.config.compose import composing

PACKAGE = ROOT / "src/truestep"
FILES = [path for path in PACKAGE.rglob("*.py") if not path.name.startswith("__")]
# From the bottom. A package imports only those before it, and single modules at the top.
ORDER = [
    "utils",
    "storage",
    "analysis",
    "reports",
    "distributed",
    "data",
    "engine",
    "models",
    "tasks",
    "optim",
    "observers",
    "adapters",
    "doctor",
    "inference",
]
ORDER += ["config", "run", "sweep", "commands", "api"]
KNOW_HYDRA = {"config", "sweep", "commands"}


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
    package = name.split(".")[1]
    return ORDER.index(package) if package in ORDER else -1


def test_imports_run_one_way():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} | {"api"} == set(ORDER)
    for path in FILES:
        own = module_name(path)
        for name in imports_in(path):
            if name.startswith("truestep."):
                assert level(name) <= level(own), (own, name)
            if name.startswith(("hydra", "omegaconf")):
                assert own.split(".")[1] in KNOW_HYDRA, (own, name)


def test_there_is_no_import_cycle():
    modules = {module_name(path): path for path in FILES}
    uses = {
        name: {m for used in imports_in(path) for m in modules if f"{used}.".startswith(f"{m}.")}
        for name, path in modules.items()
    }
    assert len(list(graphlib.TopologicalSorter(uses).static_order())) == len(modules)


def test_no_two_modules_or_classes_share_a_name():
    classes = [n.name for path in FILES for n in nodes_in(path) if isinstance(n, ast.ClassDef)]
    counts = Counter([*classes, *(path.name for path in FILES)])
    assert not [name for name, count in counts.items() if count > 1]


def test_no_conditional_expression_is_nested():
    for path in FILES:
        for outer in (node for node in nodes_in(path) if isinstance(node, ast.IfExp)):
            nested = [node for node in ast.walk(outer) if isinstance(node, ast.IfExp)]
            assert nested == [outer], f"{path}:{outer.lineno}"


def test_the_way_from_train_py_to_the_loop_is_short():
    Path("counting.py").write_text(
        "import inspect, torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        names = [frame.function for frame in reversed(inspect.stack(0))]\n"
        "        if 'update' in names:\n"
        "            print('frames', names.index('update'))\n"
        "        return super().forward(x)\n"
    )
    overrides = [TINY[0], "model._target_=counting.Net", "trainer.max_steps=1", "report=false"]
    output = subprocess.check_output([sys.executable, ROOT / "train.py", *overrides], text=True)
    assert int(output.split("frames ")[1].split()[0]) <= 9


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
