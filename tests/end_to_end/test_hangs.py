"""Who is stuck is named, the run's status says so, and no process stays behind."""

import os
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest

from support import ROOT, TINY, Run, assert_same_run, finish, start, start_forked, tiered, wait_for
from truestep.utils import stalls

SOON = "distributed.timeout_minutes=0.02"


def hanging(how, workers=0):
    data = ("data._target_=support.hanging.Data", f"+data.how={how}", "data.val_fraction=0")
    sizes = ("trainer.batch_size=8", "trainer.epochs=9", "trainer.log_every=1", "model.width=4")
    return *data, *sizes, f"data.num_workers={workers}", "report=false"


def others_alive():
    found = {int(file.name.removeprefix("pid")) for file in Path().glob("pid*")} - {os.getpid()}
    return [pid for pid in found if psutil.pid_exists(pid) and not is_zombie(pid)]


def is_zombie(pid):
    return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("how", "workers"), tiered([("sleep", 0), ("swallow", 0), ("sleep", 2)], quick=[("sleep", 0)])
)
def test_an_item_that_hangs_is_named(train, monkeypatch, how, workers):
    monkeypatch.setattr(stalls, "WARN_AFTER", 0.3)
    run = train(*hanging(how, workers), SOON, expect=1)
    assert run.summary["status"] == "failed" and not others_alive()
    assert "Stuck in item 17 of the dataset (hanging.py, line" in run.summary["reason"]
    assert "s so far" in (run.path / "rank0.log").read_text()


@pytest.mark.slow
def test_a_worker_that_is_killed_is_named_and_the_others_end(train):
    run = train(*hanging("die", 2), expect=1)
    assert run.summary["status"] == "failed" and "DataLoader worker (pid" in run.summary["reason"]
    assert not others_alive()


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_a_signal_saves_a_run_that_is_stuck(train, resume, monkeypatch, workers):
    monkeypatch.setattr(stalls, "GRACE", 0.5)

    def stop_it():
        wait_for(Path("stuck").exists)  # a worker gets there some batches ahead of the run
        wait_for(lambda: (wait := stalls._current) and time.monotonic() - wait.since > 0.5)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop_it, daemon=True).start()
    run = train(*hanging("sleep", workers), expect=75)
    assert "received SIGTERM while stuck in" in run.summary["reason"] and not others_alive()
    Path("fixed").touch()
    assert_same_run(resume(run), train(*hanging("sleep")))


@pytest.mark.slow
def test_a_hang_that_python_cannot_interrupt_ends_the_process():
    run = finish(start_forked(*hanging("in_c"), SOON, "hydra.run.dir=run"), Path("run"))
    assert (run.status, run.summary["status"]) == (1, "failed")
    assert "Stuck in item 17" in run.summary["reason"]


@pytest.mark.slow
def test_a_stuck_worker_does_not_outlive_a_run_that_is_killed():
    process = start_forked(*hanging("in_c", 1), "hydra.run.dir=run")
    wait_for(Path("stuck").exists)
    process.kill()
    finish(process, timeout=30)
    wait_for(lambda: not others_alive(), 30)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "launch"), [("Model", start), ("ModelWithACollective", start_forked)]
)
def test_a_rank_that_hangs_is_named_even_if_it_is_the_one_that_writes(name, launch):
    model = (f"model._target_=support.hanging.{name}", "+model.rank=0", "trainer.checks=false")
    overrides = (TINY[0], *model, "device=cpu", "distributed.timeout_minutes=0.1")
    run = finish(launch(*overrides, "hydra.run.dir=run", ranks=2), Path("run"))
    assert run.status == 1 and run.summary["status"] == "failed" and "gloo" not in run.output
    assert "Rank 0 is stuck in hanging.py, line" in run.summary["reason"]


@pytest.mark.slow
def test_ranks_go_on_and_exit_although_gloo_is_late_to_free_a_tensor():
    result = finish(start(ranks=2, script=ROOT / "tests/support/late_gloo.py"))
    assert result.status == 0, result.output
    assert [Run(Path(f"run{index}")).summary["status"] for index in range(3)] == ["finished"] * 3
