"""truestep replaces only its own files, and no failure of the disk or the data costs a result."""

import errno
import io
import json
import os
import random
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch

import truestep
from support import TINY, Killed, Run, assert_same_run, contents, on_ranks, tables
from support.short_runs import fit, linear, points
from truestep.commands.cli import main


class FailingDisk:
    """Counts the file operations under a folder, and makes one of them fail."""

    folder = None

    def __init__(self):
        sys.addaudithook(lambda event, arguments: self.folder and self.see(event, arguments))

    def watch(self, folder, failing=None):
        self.folder, self.failing, self.count = folder and str(folder), failing, 0

    def see(self, event, arguments):
        is_of_a_file = event == "open" or event.startswith("os.")
        if event == "sync" or (is_of_a_file and self.folder in str(arguments[:1])):
            self.count += 1
            if self.count == self.failing:
                number = random.Random(self.count).choice([errno.EIO, errno.ESTALE, errno.ENOSPC])
                raise OSError(number, os.strerror(number))


DISK = FailingDisk()


@pytest.fixture
def disk(monkeypatch):
    """Python announces most operations by itself. These are the others."""

    def announcing(call, event):
        def announced(*arguments, **keywords):
            if DISK.folder:
                DISK.see(event, arguments)
            return call(*arguments, **keywords)

        return announced

    monkeypatch.setattr(os, "fsync", announcing(os.fsync, "sync"))
    monkeypatch.setattr(os, "stat", announcing(os.stat, "os.stat"))
    monkeypatch.setattr(torch, "load", announcing(torch.load, "os.load"))
    monkeypatch.setattr(torch, "save", announcing(torch.save, "sync"))
    yield DISK
    DISK.watch(None)


def small_run(folder, stop_at=None):
    """Its best step is 2, so that a lost best.pt could not be made again from a later one."""
    x, y = points(20, seed=1).tensors
    settings = {"trainer.max_steps": 5, "trainer.eval_every": 2, "trainer.log_every": 1}
    settings |= {"checkpoint.every_steps": 3, "trainer.checks": False}
    val = torch.utils.data.TensorDataset(x, 1 - y)
    return fit(linear, settings, val=val, folder=folder, stop_at=stop_at)


@pytest.mark.parametrize("start", ["first", "resumed"])
@pytest.mark.parametrize("most", [5, pytest.param(None, marks=pytest.mark.slow)])
def test_an_error_in_any_file_operation_loses_nothing(disk, tmp_path, start, most):
    unbroken, folder = small_run("unbroken"), tmp_path / "watched"
    assert unbroken.summary["best"]["step"] == 2
    stopped = small_run("stopped", stop_at=3)

    def attempt(failing):
        shutil.rmtree(folder, ignore_errors=True)
        if start == "resumed":
            shutil.copytree(stopped.path, folder)
        disk.watch(folder, failing)
        try:
            small_run(folder)
        except (truestep.UsageError, OSError):
            assert failing
        count = disk.count
        disk.watch(None)
        return count

    numbers = range(1, attempt(None) + 1)
    assert len(numbers) > 60
    for failing in random.Random(0).sample(numbers, most) if most else numbers:
        attempt(failing)
        if start == "resumed" or (folder / "checkpoints/last.pt").exists():
            assert Run(folder).checkpoint("best")["step"] == 2, failing
        assert_same_run(small_run(folder), unbroken)
        assert not list(folder.rglob("*damaged*")), failing


def test_a_checkpoint_that_cannot_be_read_is_left_alone(monkeypatch):
    stopped, load = small_run("run", stop_at=3), torch.load
    before = contents(stopped.path / "checkpoints")

    def stale(path, **keywords):
        if str(path).endswith("best.pt"):
            raise OSError(errno.ESTALE, "Stale file handle")
        return load(path, **keywords)

    monkeypatch.setattr(torch, "load", stale)
    with pytest.raises(truestep.UsageError, match=r"Could not read .*best\.pt: Stale"):
        small_run("run")
    assert contents(stopped.path / "checkpoints") == before


@pytest.mark.parametrize("name", ["checkpoints/last.pt", "checkpoints/best.pt", "run.json"])
def test_a_damaged_file_is_set_aside(name):
    small_run("run", stop_at=4)
    Path("run", name).write_bytes(b"PK, and no more")
    assert small_run("run").summary["status"] == "finished"
    assert Path("run", f"{name}.damaged-1").read_bytes() == b"PK, and no more"


def test_a_finished_run_with_only_its_best_checkpoint_is_not_extended(train, resume):
    run = train(*TINY)
    (run.path / "checkpoints/last.pt").unlink()
    before = contents(run.path)
    assert "init_from=" in resume(run, "trainer.epochs=8", expect=2).output
    assert contents(run.path) == before


def test_a_run_that_was_killed_before_its_first_save_goes_on_from_its_best(train, resume, at_step):
    at_step(8, signal.SIGKILL)
    with pytest.raises(Killed):
        train(*TINY, folder="killed")
    resumed = resume(Run(Path("killed")))
    assert "Resuming at step 6" in resumed.output
    assert_same_run(resumed, train(*TINY))


FOREIGN = ["checkpoints/best.pt", "report.html", "summary.json", "loss.png", "code/nets.py"]


@pytest.mark.parametrize("name", FOREIGN)
def test_a_folder_with_anothers_file_of_one_of_our_names_is_refused(train, sweep, name):
    (file := Path("mine", name)).parent.mkdir(parents=True)
    file.write_text('{"mine": 1}')
    before = contents("mine")
    assert name in train(*TINY, folder="mine", expect=2).output
    assert name in sweep(*TINY, "seed=0,1", folder="mine", expect=2)
    assert contents("mine") == before


def test_files_of_other_names_stay_through_a_run_and_its_resume(train, resume, at_step):
    names = ["slurm-7.out", ".draft.tmp", ".draft.12.tmp", ".lock", "photo.png"]
    names += ["checkpoints/mine.pt", "checkpoints/best-at-last.pt", "details/notes/99.json"]
    for name in names:
        (file := Path("mine", name)).parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
    at_step(3)
    resume(train(*TINY, "checkpoint.every_steps=2", folder=Path("mine"), expect=75))
    assert [name for name in names if Path("mine", name).read_text() != "mine"] == []


def test_resume_refuses_a_checkpoint_that_it_would_not_load(train, cli):
    run = train(*TINY)
    asked = ("train", "trainer.epochs=4")
    assert "best.pt" in cli(*asked, f"resume={run.path}/checkpoints/best.pt", expect=2)
    assert "Resuming at step 18" in cli(*asked, f"resume={run.path}/checkpoints/last.pt")


def test_a_folder_that_is_renamed_in_training_fails_and_resumes_there():
    class Renaming(truestep.Observer):
        def on_update(self, step):
            if step == 7:
                Path("run").rename("renamed")

    torch.manual_seed(0)
    same = {"val": points(20, seed=1), "batch_size": 16, "epochs": 4, "settings": {"report": False}}
    with pytest.raises(truestep.UsageError, match="was moved or deleted"):
        truestep.fit(linear(), points(), folder="run", observers=[Renaming()], **same)
    assert not Path("run").exists()
    for folder in ("renamed", "unbroken"):
        torch.manual_seed(0)
        truestep.fit(linear(), points(), folder=folder, **same)
    assert_same_run(Run(Path("renamed")), Run(Path("unbroken")))


FRAGILE = ["data._target_=support.stateful.fragile", "model.dropout=0.2", "data.shuffle=false"]
FRAGILE += ["data.classes=2", "trainer.batch_size=10", "trainer.epochs=1"]


@pytest.mark.parametrize(("split", "step"), [("train", 17), ("val", 20)])
def test_an_exception_in_the_data_saves_the_last_whole_update(train, resume, split, step):
    Path(f"{split} is broken").touch()
    failed = train(*FRAGILE, expect=1)
    assert failed.summary["status"] == "failed" and failed.checkpoint()["step"] == step
    Path(f"{split} is broken").unlink()
    assert_same_run(resume(failed), train(*FRAGILE))


@pytest.mark.slow
def test_so_it_does_where_only_one_rank_meets_it():
    Path("train is broken").touch()
    statuses, output = on_ranks(2, [[*FRAGILE, "device=cpu", "hydra.run.dir=run"]])
    assert min(statuses[0] + statuses[1]) > 0, output
    assert Run(Path("run")).checkpoint()["step"] == 17


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_result_that_cannot_be_printed_is_a_failure(train, monkeypatch):
    run = train(*TINY)
    for command in (["evaluate", "--json"], ["ls"], ["compare"]):
        with Path("/dev/full").open("wb", buffering=0) as full, monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", io.TextIOWrapper(full, write_through=True))
            assert main([*command, str(run.path)], exiting=False) == 2


def test_predict_does_not_overwrite_the_training_data(train, cli):
    tables.write_clean("birds.csv")
    shutil.copy("birds.csv", "new.csv")
    run = train("data=csv", "data.path=birds.csv", "data.target=species", "trainer.epochs=1")
    assert "overwrite" in cli("predict", run.path, "new.csv", "--out=birds.csv", expect=2)


def test_a_checkout_that_moved_with_its_table_still_works(train, cli, at_step, monkeypatch):
    Path("here").mkdir()
    monkeypatch.chdir("here")
    tables.write_clean("birds.csv")
    words = ("data=csv", "data.path=birds.csv", "data.target=species", "trainer.epochs=3")
    at_step(1)
    train(*words, folder="outputs/run", expect=75)
    monkeypatch.chdir("..")
    Path("here").rename("there")
    cli("train", "resume=there/outputs/run")
    scores = json.loads(cli("evaluate", "there/outputs/run", "--json"))
    assert scores["val/loss"] == Run(Path("there/outputs/run")).summary["best"]["val/loss"]
    assert "is bit-identical" in cli("rerun", "there/outputs/run")
