"""hydra/sweeper=halving, against the full grid."""

import re
import signal
from pathlib import Path

import pytest

from support import TINY, Killed, assert_same_run, contents, own
from support.sweeps import SMALL, rows, table, trial
from truestep.engine.loop import Trainer

HALVING = "hydra/sweeper=halving"
RATES = "optimizer.lr=1e-5,1e-4,1e-3,1e-2,3e-2,1e-1,1e20"
# It pauses at steps 4 and 10, and evaluates at neither.
GRID = (*SMALL, "model.dropout=0.2", "trainer.max_steps=20", RATES, "seed=0,1,2")


@pytest.fixture
def updates(monkeypatch):
    done, update = [], Trainer.update
    monkeypatch.setattr(Trainer, "update", lambda *given: update(*given) or done.append(1))
    return done


@pytest.mark.slow
def test_survivors_are_the_grids_trials_and_the_grid_is_completed_without_redoing(sweep, updates):
    output = sweep(*GRID, HALVING, "report=true")
    steps = [(row["optimizer.lr"], row["status"], trial(row).summary["step"]) for row in rows()]
    assert [step for _, status, step in steps if status == "stopped"] == [4, 4, 4]
    survivors = {rate for rate, status, _ in steps if status == "finished"}
    assert [row["seed"] for row in rows()] == [*"0000000", *"111", *"22"]
    assert f"took {len(updates)} updates" in output and "of the 401" in output
    assert "stable rate" not in output and "sensitivity" not in output
    assert len(re.findall(r"(?m)^  \d ", output)) == 2 and "got no more seeds" in output
    page = Path("sweep/report.html").read_text()
    assert 'alt="stops"' in page and "At step 4 of 20" in page

    before = {path: one for path, one in contents("sweep").items() if path.parent.name != "sweep"}
    sweep(*GRID, HALVING)
    assert before.items() <= contents("sweep").items()

    assert "LR sensitivity" in sweep(*GRID)
    assert len(updates) == sum(trial(row).summary["step"] for row in rows())
    sweep(*GRID, folder="whole")
    assert table() == table("whole")
    for row in rows()[:18]:
        assert_same_run(trial(row), trial(row, "whole"))
    assert "stopped" not in sweep(*GRID, HALVING) and table() == table("whole")

    sweep(*GRID, "seed=0", "trainer.eval_every=4", folder="early")
    early = {r["optimizer.lr"]: trial(r, "early").logged("val/loss")[0] for r in rows("early")[:6]}
    assert survivors == set(sorted(early, key=early.get)[:3])


@pytest.mark.slow
def test_a_sweep_that_is_stopped_in_each_round_ends_on_the_same_table(sweep, at_step):
    grid = (*GRID, HALVING, "optimizer.lr=1e-5,1e-3,1e-2,1e20", "seed=0,1")
    grid += ("checkpoint.every_steps=6", "hydra.sweeper.finalists=1")
    at_step(3, signal.SIGINT)
    assert "To go on" in sweep(*grid, expect=75)
    for step in (7, 15):
        at_step(step, signal.SIGKILL)
        with pytest.raises(Killed):
            sweep(*grid)
    sweep(*grid)
    sweep(*grid, folder="unbroken")
    assert table() == table("unbroken")


@pytest.mark.slow
def test_new_settings_do_not_lose_to_the_final_scores_of_an_earlier_grid(sweep):
    common = (
        "data.points=300",
        "trainer.checks=false",
        "trainer.max_steps=40",
        "trainer.eval_every=40",
    )
    sweep(*common, "optimizer.lr=0.001,0.002,0.003")
    sweep(*common, HALVING, "optimizer.lr=0.001,0.002,0.003,0.01,0.02")
    assert [row["status"] for row in rows()] == ["finished"] * 5


@pytest.mark.slow
def test_only_settings_with_the_seeds_that_were_asked_for_are_ranked(sweep):
    grid = (*SMALL, HALVING, "optimizer.lr=0.001,0.01,0.1", "hydra.sweeper.pauses=[0.5]")
    sweep(*grid, "seed=0,1", "hydra.sweeper.keep=1")
    output = sweep(*grid, "seed=2,3")
    assert len(re.findall(r"(?m)^  \d ", output)) == 2


def test_a_score_that_is_to_rise_keeps_the_highest(sweep):
    sweep(HALVING, "trainer.monitor=val/accuracy", "optimizer.lr=0,0.01", "trainer.epochs=5")
    assert [row["status"] for row in rows()] == ["stopped", "finished"]


@pytest.mark.slow
def test_if_all_finalists_break_the_next_setting_gets_its_turn(sweep):
    Path("nets.py").write_text(
        "import torch\n"
        "def net(in_features, out_features, rate, seed):\n"
        "    assert not (rate and seed)\n"
        "    return torch.nn.Linear(in_features, out_features)\n"
    )
    model = ("model._target_=nets.net", "+model.rate=${optimizer.lr}", "+model.seed=${seed}")
    output = sweep(TINY[0], *model, HALVING, "optimizer.lr=0,0.1", "seed=0,1", expect=1)
    assert [row["status"] for row in rows()] == ["finished", "finished", "failed", "finished"]
    assert re.search(r"(?m)^  1 +0.0 ", output)


def test_a_model_that_would_not_resume_exactly_is_not_paused(sweep):
    model = ("model._target_=support.stateful.Annealing", "data._target_=support.short_runs.points")
    output = sweep(*model, HALVING, "optimizer.lr=0.01,0.1")
    assert output.count("trained without a pause") == 1
    assert [row["status"] for row in rows()] == ["finished"] * 2


def test_nothing_is_decided_while_a_trial_is_out_of_time(sweep):
    model = own("model", "Eventful", pause=0.01)
    grid = (TINY[0], *model, HALVING, "optimizer.lr=0.01,0.1", "trainer.max_minutes=1e-5")
    assert "To go on" in sweep(*grid, expect=75)
    assert [row["status"] for row in rows()] == ["interrupted"] * 2


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("trainer.monitor=null", "same trainer.monitor"),
        ("data.val_fraction=0", "validation score"),
        ("hydra.sweeper.keep=2", "hydra.sweeper.keep=2 is not valid"),
        ("hydra.sweeper.pauses=[0.5,0.2]", "must rise"),
        ("optimizer.weight_decay=interval(0,1)", "hydra/sweeper=search"),
    ],
)
def test_what_cannot_be_halved_is_refused_before_any_trial(sweep, override, words):
    assert words in sweep(*SMALL, HALVING, "optimizer.lr=0.1,1", override, expect=2)
    assert not Path("sweep").exists()
