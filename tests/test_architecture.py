"""Imports run one way, and the loop stays short."""

import ast

import pytest

from support import ROOT

PACKAGE = ROOT / "src/truestep"
# A package may import its own layer and those below. Single modules at the top are the lowest.
LAYERS = {"app": 3} | dict.fromkeys(["diagnose", "inference", "reports", "observers"], 2)
LAYERS |= dict.fromkeys(["engine", "data", "models", "tasks", "runs"], 1)
ONLY_IN_APP = {"hydra", "omegaconf", "submitit", "pydantic"}


def imports_in(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)


def modules_of(package):
    if package:
        return list((PACKAGE / package).rglob("*.py"))
    return [path for path in PACKAGE.glob("*.py") if not path.name.startswith("__")]


def test_every_package_has_a_layer():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(LAYERS)


@pytest.mark.parametrize("package", ["", *LAYERS])
def test_imports_run_one_way(package):
    for path in modules_of(package):
        for library, *inner in imports_in(path):
            assert package == "app" or library not in ONLY_IN_APP, path
            if library == "truestep":
                assert LAYERS.get(inner[0], 0) <= LAYERS.get(package, 0), (path, inner)


def test_no_two_packages_import_each_other():
    uses = {
        (package, inner[0])
        for package in LAYERS
        for path in modules_of(package)
        for library, *inner in imports_in(path)
        if library == "truestep" and inner[0] != package
    }
    assert not uses & {pair[::-1] for pair in uses}


def test_the_loop_fits_two_screens():
    assert len((PACKAGE / "engine/loop.py").read_text().splitlines()) <= 125
