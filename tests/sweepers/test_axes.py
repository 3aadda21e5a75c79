"""Zipped keys, conditions, lengths in examples or tokens, and what races go by."""

import json
import re
import shlex
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

from support import own_recipe as own
from support.sweeps import SMALL, rows, trial

HALVING, SEARCH = "hydra/sweeper=halving", "hydra/sweeper=search"
ZIPPED = ("model.width=4,8", "model.depth=1,2", "sweep.zip=[model.width,model.depth]")
SPIKE = "def shape(step, total_steps, height): return height if step == 56 else 1"


def test_zipped_keys_move_together_and_count_as_one(sweep):
    output = sweep(*SMALL, "optimizer.lr=0.001,0.01", *ZIPPED)
    assert [(row["model.width"], row["model.depth"]) for row in rows()] == [
        *2 * [("4", "1")],
        *2 * [("8", "2")],
    ]
    assert re.search(r"width=\d depth=\d +width=\d depth=\d +\d of 2", output)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "refusal"),
    [
        ((*ZIPPED, "model.depth=1,2,3"), "model.width has 2, model.depth has 3"),
        ((*ZIPPED, "model.depth=1"), "model.depth is not swept"),
        (("model.width=4,8", "sweep.by=[model.widht]"), "Did you mean model.width"),
        (("seed=0,1", "sweep.by=[seed]"), "averaged over"),
        (("sweep.by=model.width,model.depth",), "can't be swept"),
        (("seed=0,1", "sweep.score=mean"), "sweep.score=mean is not valid"),
        (("trainer.max_tokens=100",), "needs data=text"),
        (("trainer.max_examples=9", "trainer.max_steps=9"), "each set the length"),
    ],
)
def test_mistakes(sweep, words, refusal):
    assert refusal in sweep(*words, expect=2) and not Path("sweep/sweep.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize("sweeper", ["hydra/sweeper=basic", HALVING, SEARCH])
def test_each_condition_races_by_itself(sweep, cli, sweeper):
    more = ["hydra.sweeper.trials=5"] * (sweeper == SEARCH)
    grid = ("optimizer.lr=1e-6,1e-4,1e-2", "optimizer=adamw,sgd", "trainer.max_steps=10")
    output = sweep(*SMALL, sweeper, *more, *grid, "sweep.by=[optimizer]", "report=true")
    commands = output.partition("To run the best settings again:")[2]
    assert (
        re.findall(r"optimizer=(\w+)", commands) == ["adamw", "sgd"] and "sweep.by" not in commands
    )
    groups = json.loads(cli("compare", "sweep", "--format=json"))["groups"]
    assert [group["by"] for group in groups] == [{"optimizer": "adamw"}, {"optimizer": "sgd"}]
    assert "At optimizer=sgd" in Path("sweep/report.html").read_text()


@pytest.mark.slow
def test_a_search_proposes_zipped_keys_together(sweep):
    sweep(*SMALL, SEARCH, "hydra.sweeper.trials=6", "optimizer.lr=interval(0.01,0.1)", *ZIPPED)
    assert {(row["model.width"], row["model.depth"]) for row in rows()} == {("4", "1"), ("8", "2")}


@pytest.mark.slow
def test_another_question_to_a_finished_sweep_trains_nothing(sweep):
    sweep(*SMALL, "model.width=4,8")
    output = sweep(*SMALL, "model.width=4,8", "sweep.by=[model.width]", "sweep.score=last")
    assert output.count("finished earlier") == 2
    assert "Each at its best setting" in output and "parameters" in output


def test_a_length_in_examples_counts_short_batches(train, resume):
    run = train("data.points=100", "trainer.batch_size=32", "trainer.max_examples=1.5e2")
    size = json.loads((run.path / "run.json").read_text())["data"]["sizes"]["train"]
    assert size == 70 and (run.summary["step"], run.summary["examples"]) == (7, 172)
    assert resume(run, "trainer.max_examples=210").summary["step"] == 9


@pytest.mark.slow
def test_a_length_in_examples_follows_a_users_batches():
    loader = DataLoader(own.Rows(), batch_sampler=own.Buckets())
    run, seen = own.seen_by(train=loader, settings={"trainer.max_examples": 120})
    sizes = [len(ids) for _, _, ids, _ in seen]
    assert sum(sizes[:-1]) < 120 <= sum(sizes) == run.summary["examples"]


@pytest.mark.slow
def test_batch_sizes_are_compared_at_equal_tokens_or_the_table_says_so(sweep):
    Path("words.txt").write_text("a sweep's answer is right " * 400)
    text = ("data=text", "data.path=words.txt", "data.context=8", "model=gpt", "model.width=16")
    text += ("model.depth=1", "trainer.checks=false", "trainer.batch_size=2,8")
    assert "different amounts" not in sweep(*text, "trainer.max_tokens=630")
    assert [trial(row).summary["step"] for row in rows()] == [40, 10]
    output = sweep(*text, "trainer.max_steps=5", folder="unequal")
    assert re.search(r"seeds +tokens", output) and "different amounts of data" in output


@pytest.mark.slow
def test_a_ruined_trial_is_no_finalist_except_in_a_sweep_of_an_earlier_release(sweep):
    Path("spike.py").write_text(SPIKE)
    grid = ["data.points=400", "trainer.checks=false", "trainer.max_steps=60", "optimizer.lr=0.01"]
    grid += ["trainer.eval_every=5", "trainer.log_every=2", "trainer.diverge_factor=null"]
    grid += ["scheduler._target_=spike.shape", "+scheduler.height=100,1", HALVING, "seed=0,1"]
    grid += ["hydra.sweeper.keep=1"]
    assert "was then ruined can't win" in sweep(*grid)
    assert [row["scheduler.height"] for row in rows()] == ["100", "1", "1"]
    assert rows()[0]["reason"].startswith("Ruined") and rows()[0]["score"] == rows()[0]["last"]

    plan = json.loads(Path("sweep/sweep.json").read_text())
    del plan["early_stopping"]["score"]
    Path("sweep/sweep.json").write_text(json.dumps(plan))
    sweep(*grid)
    assert len(rows()) == 4


@pytest.mark.slow
def test_the_command_for_the_best_setting_runs_all_folds(sweep, cli):
    output = sweep(*SMALL, "data.folds=3", "optimizer.lr=0.001,0.01")
    command = shlex.split(output.partition("again:\n")[2].splitlines()[0])
    cli("train", *command[command.index("--multirun") :], "hydra.sweep.dir=again")
    assert [row["data.fold"] for row in rows("again")] == ["0", "1", "2"]
