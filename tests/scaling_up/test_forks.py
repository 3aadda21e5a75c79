"""Kept checkpoints, and new runs that go on from them."""

import itertools
import json
import random
import shutil
import signal
from pathlib import Path

import pytest
import torch

import truestep
from support import TINY, Killed, Run, assert_same_bits, assert_same_run, contents, die, tiered
from support.checkout import MINE, edit
from support.scaling_up import mlp, named
from support.sweeps import rows, trial
from truestep.data.samplers import IndexBatchSampler
from truestep.reports import study_figures
from truestep.storage import files

KEPT = (*TINY, "checkpoint.keep_every=5", "trainer.log_every=4", "trainer.checks=false")  # 18 steps


@pytest.fixture
def fork(cli, tmp_path):
    numbers = itertools.count()

    def run(parent, step, *overrides, expect=0, folder=None):
        source = parent.path / f"checkpoints/step-{step}.pt" if step else parent.path
        folder = folder or tmp_path / f"fork{next(numbers)}"
        output = cli(
            "train", f"fork={source}", f"hydra.run.dir={folder}", *overrides, expect=expect
        )
        return Run(folder, expect, output)

    return run


def kept_steps(run):
    return sorted(int(path.stem[5:]) for path in run.path.glob("checkpoints/step-*.pt"))


def test_a_series_is_kept_and_changes_no_bit(train, resume, at_step):
    plain, kept = train(*KEPT, "checkpoint.keep_every=null"), train(*KEPT)
    assert kept_steps(kept) == [5, 10, 15] and kept.checkpoint("step-10")["step"] == 10
    assert_same_run(plain, kept)
    at_step(10)
    assert kept_steps(resume(train(*KEPT, expect=75))) == [5, 10, 15]


def test_a_kept_checkpoint_serves_when_the_others_are_damaged(train, resume, at_step):
    at_step(17)
    run = train(*KEPT, expect=75)
    for name in ("last", "previous"):
        (path := run.path / f"checkpoints/{name}.pt").unlink()
        path.write_bytes(b"PK damaged")
    assert "Falling back to step-15.pt" in resume(run).output
    assert_same_run(run, train(*KEPT))


SETUPS = [
    ("model.dropout=0.2", "model.norm=batch", "trainer.ema_decay=0.9"),
    ("optimizer=sgd", "optimizer.lr=3.0", "scheduler=constant", "trainer.eval_every=2"),
    ("scheduler=plateau", "scheduler.patience=0", "precision=fp16", "trainer.clip_norm=auto"),
]


@pytest.mark.parametrize("setup", tiered([[one] for one in SETUPS], [[SETUPS[1]]]))
def test_a_fork_without_overrides_ends_as_its_parent(train, fork, setup):
    parent = train(*KEPT, *setup[0])
    before = contents(parent.path)
    for step in (5, 15, None):
        assert_same_run(fork(parent, step), parent)
    assert contents(parent.path) == before


def test_a_fork_keeps_a_best_checkpoint_that_its_parent_has_since_replaced(train, resume, fork):
    parent = train(*KEPT, "trainer.eval_every=2", "data.points=600", "trainer.max_steps=18")
    assert parent.summary["best"]["step"] > 5
    ruined = fork(parent, 5, "optimizer.lr=30", "trainer.diverge_factor=null")
    assert ruined.summary["best"]["step"] == ruined.checkpoint("best")["step"] == 4
    assert ruined.summary["test"]


def test_a_fork_with_changes_equals_a_resume_with_them(train, resume, fork, at_step):
    changes = ("optimizer.lr=0.05", "optimizer.momentum=0.5", "trainer.epochs=4")
    at_step(10)
    resumed = resume(train(*KEPT, "optimizer=sgd", expect=75), *changes)
    parent = train(*KEPT, "optimizer=sgd")
    forked = fork(parent, 10, *changes)
    assert_same_run(forked, resumed)
    origin = json.loads((forked.path / "run.json").read_text())["fork"]
    assert (origin["parent"], origin["step"]) == (str(parent.path), 10)
    assert {"key": "optimizer.lr", "old": 0.1, "new": 0.05, "step": 10} in origin["changes"]


def test_a_fork_resumes_without_its_parent(train, resume, fork, at_step):
    parent = train(*KEPT)
    whole = fork(parent, 5, "trainer.batch_size=10")
    at_step(7, signal.SIGKILL)
    with pytest.raises(Killed):
        fork(parent, 5, "trainer.batch_size=10", folder="killed")
    shutil.rmtree(parent.path)
    assert_same_run(resume(Run(Path("killed"))), whole)


@pytest.mark.slow
def test_a_fork_that_is_killed_at_any_write_ends_the_same(train, fork, monkeypatch):
    parent = train(*KEPT, "trainer.eval_every=2")
    whole = fork(parent, 5, "optimizer.lr=30", "trainer.diverge_factor=null")
    for fatal in range(1, 14):
        count, original = itertools.count(1), files.temporary_for
        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(
                files,
                "temporary_for",
                lambda path, c=count, f=fatal, o=original: die() if next(c) == f else o(path),
            )
            fork(parent, 5, "optimizer.lr=30", "trainer.diverge_factor=null", folder=f"k{fatal}")
        again = fork(
            parent, 5, "optimizer.lr=30", "trainer.diverge_factor=null", folder=f"k{fatal}"
        )
        assert_same_run(Run(Path(again.path)), whole)


@pytest.mark.parametrize("seed", range(30))
def test_other_batch_sizes_go_on_through_the_same_order(seed):
    draw = random.Random(seed)
    size, drop_last = draw.randint(9, 40), draw.random() < 0.4
    sizes = [draw.randint(1, 9) for _ in range(3)]
    ends = sorted(draw.sample(range(1, 30), 2))
    epoch, offset, expected = 0, 0, []
    for position in range(50):
        batch = sizes[sum(position >= end for end in ends)]
        if size - offset < (batch if drop_last else 1):
            epoch, offset = epoch + 1, 0
        expected.append((epoch, list(range(offset, min(size, offset + batch)))))
        offset += len(expected[-1][1])
        if size - offset < (batch if drop_last else 1):
            epoch, offset = epoch + 1, 0
    for position in (ends[1], ends[1] + 7):
        sampler = IndexBatchSampler(size, sizes[2], drop_last=drop_last, position=position)
        sampler.follow(list(zip(sizes, ends, strict=False)))
        found = [(one.epoch, one.ids.tolist()) for one in itertools.islice(sampler, 50 - position)]
        assert found == expected[position:]
        assert sampler.examples_before(50) == sum(len(ids) for _, ids in expected)


def stream(name):
    return (f"data._target_=support.streams.{name}", "trainer.monitor=null")


SOURCES = {
    "table": ("data.points=120", "trainer.epochs=2"),
    "replayed": (*stream("Sized"), "trainer.epochs=4"),
    "own state": (*stream("Exact"), "+data.size=50", "trainer.max_steps=12"),
}


@pytest.mark.parametrize("source", tiered(list(SOURCES), ["table", "replayed"]))
def test_a_larger_batch_goes_on_from_the_next_example(train, fork, source):
    common = (*named("task", "Noting"), "trainer.batch_size=8", "checkpoint.keep_every=3")
    parent = train(*SOURCES[source], *common, "trainer.checks=false")
    forked = fork(parent, 3, "trainer.batch_size=11")
    ours, theirs = (run.checkpoint()["task_state_dict"]["ids"] for run in (forked, parent))
    assert [len(ours[step]) for step in (2, 3)] == [8, 11]
    seen, order = (list(itertools.chain(*ids.values())) for ids in (ours, theirs))
    assert seen[: len(order)] == order
    if source != "own state":
        assert len(seen) == len(order) == forked.summary["examples"]
    assert_same_run(fork(forked, 6), forked)


def test_what_a_fork_refuses(train, fork, resume, cli):
    parent = train(*KEPT)
    assert "can't fork with model.width: 8 → 9" in fork(parent, 5, "model.width=9", expect=2).output
    assert "kept step-5.pt, step-10.pt" in fork(parent, 7, expect=2).output
    assert "would have no effect" in fork(parent, None, "optimizer.lr=1", expect=2).output
    assert "holds a run with another config" in fork(parent, 5, folder=parent.path, expect=2).output
    assert "fork=" in resume(parent, "trainer.batch_size=4", expect=2).output
    assert "fork=" in cli("train", f"resume={parent.path}/checkpoints/best.pt", expect=2)
    assert not list(Path().glob("fork*"))


def test_a_checkpoint_by_itself_can_be_forked(train, cli):
    parent = train(*KEPT)
    shutil.copy(parent.path / "checkpoints/step-10.pt", "alone.pt")
    assert "chooses its best among its own" in cli("train", "fork=alone.pt", "hydra.run.dir=fork")
    assert_same_bits(Run(Path("fork")).weights, parent.weights)


def test_a_fork_asks_which_code_to_run(train, fork, cli, checkout):
    parent = train(*MINE, "checkpoint.keep_every=5")
    edit()
    assert "code=saved" in fork(parent, 5, expect=2).output
    assert_same_run(fork(parent, 5, "code=saved"), parent)
    assert fork(parent, 5, "code=current").lines != parent.lines
    swept = ("train", "-m", f"fork={parent.path}/checkpoints/step-5.pt", "hydra.sweep.dir=sweep")
    assert "The code has changed" in cli(*swept, "hydra.sweep.dir=other", expect=1)
    cli(*swept, "code=saved")
    assert_same_run(trial(rows()[0]), parent)


def test_a_sweep_of_forks_takes_the_parents_options(train, fork, cli):
    parent = train(*KEPT, "optimizer=sgd")
    source = f"fork={parent.path}/checkpoints/step-5.pt"
    cli("train", "-m", source, "optimizer.momentum=0.9,0.5", "hydra.sweep.dir=sweep")
    assert "history" not in rows()[0]
    assert_same_run(trial(rows()[0]), parent)
    assert_same_run(trial(rows()[1]), fork(parent, 5, "optimizer.momentum=0.5"))


def test_fit_forks():
    def fit(folder, **settings):
        torch.manual_seed(0)
        data = torch.utils.data.TensorDataset(torch.randn(60, 2), torch.arange(60) % 3)
        settings |= {"checkpoint.keep_every": 4, "report": False, "trainer.checks": False}
        truestep.fit(mlp(2, 3), data, epochs=3, batch_size=8, folder=folder, settings=settings)
        return Run(Path(folder))

    assert_same_run(fit("parent"), fit("fork", fork="parent/checkpoints/step-8.pt"))


def test_the_lineage_is_shown_and_the_trunk_drawn_once(train, fork, cli, monkeypatch):
    parent = train(*KEPT, "trainer.eval_every=2", folder=Path("runs/parent"))
    child = fork(parent, 10, "optimizer.lr=0.1", "report=true", folder=Path("runs/child"))
    fork(child, 15, "optimizer.lr=0.2", folder="runs/grandchild")
    assert "runs/parent at step 10" in cli("ls", "runs")
    assert json.loads(cli("ls", "runs/grandchild", "--json"))[0]["fork"]["step"] == 15
    assert "a fork of runs/parent at step 10" in (child.path / "report.html").read_text()

    drawn, draw = [], study_figures.draw
    spy = lambda axes, *rest: drawn.append(axes) or draw(axes, *rest)  # noqa: E731
    monkeypatch.setattr("truestep.reports.paper_figure.draw", spy)
    output = cli("compare", "runs", "--x", "step", "--out", "curves.png")
    assert "runs/child is a fork of runs/parent at step 10" in output
    assert "optimizer.lr 0.003 until step 10, optimizer.lr 0.1 until step 15" in output
    assert sorted(line.get_xdata()[0] for line in drawn[0].lines) == [10, 14, 14]
    (trunk,) = (one for one in drawn[0].collections if one.get_label() == "shared trunk")
    assert sorted(segment[0, 0] for segment in trunk.get_segments()) == [2, 4, 6, 8, 10, 12]
