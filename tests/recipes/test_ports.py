"""Whole scripts keep their optimizer, scheduler and loader, and give their plain loop's weights."""

import ast
import inspect
import textwrap
from pathlib import Path

import pytest

from support import Run, assert_same_run, largest_difference, recipes, tiered
from support.parity import StopAt
from support.short_runs import not_verified

LIMITED = {"ImageNet", "Dcgan", "Dino"}  # by BatchNorm, and by a centre that follows the batch


@pytest.mark.parametrize("name", tiered(recipes.RECIPES, quick=["ImageNet", "Dino"]))
def test_a_port_matches_its_plain_loop_also_after_a_resume(name):
    run = Run(recipes.ported(recipes.build(name), "run").folder)
    assert largest_difference(run.weights, expected := recipes.by_hand(name)) < 1e-5
    assert largest_difference(recipes.build(name).model.state_dict(), expected) > 1e-3
    assert not_verified(run) == ({"any_layout": "limited"} if name in LIMITED else {})
    assert run.summary["warnings"] == []
    for stop in (4, 6):  # at an epoch's end, and inside one
        stopped = recipes.ported(recipes.build(name), "resumed", observers=[StopAt(stop)])
        assert stopped.status == "interrupted"
    recipes.ported(recipes.build(name), "resumed")
    assert_same_run(Run(Path("resumed")), run)


@pytest.mark.slow
@pytest.mark.parametrize("name", recipes.RECIPES)
def test_the_same_objects_resume_as_in_a_notebook(name):
    script = recipes.build(name)
    assert recipes.ported(script, "run", observers=[StopAt(6)]).status == "interrupted"
    assert recipes.ported(script, "run").status == "finished"
    assert largest_difference(Run(Path("run")).weights, recipes.by_hand(name)) < 1e-5
    assert recipes.ported(script, "run").status == "finished"


@pytest.mark.parametrize("name", recipes.RECIPES)
def test_the_glue_is_short(name):
    """Count the statements, but not the headers of classes and methods."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(recipes.RECIPES[name].port)))
    statements = [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]
    assert sum(not isinstance(one, ast.FunctionDef | ast.ClassDef) for one in statements) <= 10
