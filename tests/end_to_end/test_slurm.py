"""Against the real cluster of scripts/local_slurm.sh, named by SLURM_CONF."""

import csv
import fcntl
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support import (
    ROOT,
    TINY,
    Run,
    assert_same_run,
    environment,
    finish,
    has_lines,
    own,
    start_forked,
    wait_for,
)
from support.checkout import FILES, MINE, edit, write
from support.sweeps import table

UNHURRIED = (
    *own("model", "Eventful", dropout=0.2, pause=0.03),
    "device=cpu",
    "trainer.threads=1",
    "report=false",
)
ONE_AT_A_TIME = "hydra.launcher.array_parallelism=1"
TWO_RANKS = "hydra.launcher.tasks_per_node=2"


def slurm(*command):
    return subprocess.check_output(command, text=True, env=environment()).strip()


@pytest.fixture
def cluster():
    """Hold the cluster for one test at a time, since a preemption would hit the others' jobs."""
    conf = Path(os.environ.get("SLURM_CONF", "/nowhere"))
    if not (shutil.which("sbatch") and conf.exists() and "ClusterName=local" in conf.read_text()):
        reason = "needs the loopback cluster: export SLURM_CONF=$(scripts/local_slurm.sh start)"
        (pytest.fail if os.environ.get("TRUESTEP_REQUIRE_SLURM") else pytest.skip)(reason)
    with conf.open() as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        yield
        slurm("scancel", "--quiet", "--partition=low")
        wait_for(lambda: not slurm("squeue", "--noheader"))


def submit(*overrides):
    """Start a sweep. Return the submitting process and the job array's id."""
    launcher = ("--multirun", "hydra/launcher=slurm", "hydra.sweep.dir=sweep")
    process = start_forked(*launcher, *overrides)
    return process, wait_for(lambda: re.search(r"SLURM job (\d+)\D", process.output))[1]


def state_of(job):
    return re.search(r"JobState=(\w+)", slurm("scontrol", "show", "job", job))[1]


def the_trial():
    return Run(wait_for(lambda: next(filter(has_lines, Path("sweep").glob("*")), None)))


def wait_for_more(run, starts):
    wait_for(lambda: (run.path / "rank0.log").read_text().count("truestep: ") == starts, 200)
    lines = len(run.lines)
    wait_for(lambda: has_lines(run.path, lines + 1))


@pytest.mark.slow
def test_a_sweep_with_a_trial_that_fails(cluster, train):
    common = (
        *TINY[:1],
        *TINY[2:],
        *own("model", "Eventful", event="raise"),
        "report=false",
        "device=cpu",
    )
    launcher = ("hydra.launcher.array_parallelism=2", "hydra.launcher.cpus_per_task=1")
    process, array = submit(*common, "+model.at=0,9", "seed=1", *launcher)
    result = finish(process)
    script = next(Path("sweep/.submitit").glob(".submission_file_*.sh")).read_text()
    assert re.search(r"(?m)^srun .*--cpus-per-task=1 ", script)
    with Path("sweep/sweep.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["status"] for row in rows] == ["finished", "failed"]
    assert result.status == 1 and result.output.count("planted failure") == 1
    assert "Traceback" in Path("sweep", rows[1]["run"], "rank0.log").read_text()
    assert [state_of(f"{array}_{n}") for n in (0, 1)] == ["COMPLETED", "FAILED"]
    assert_same_run(Run(Path("sweep", rows[0]["run"])), train(*common, "+model.at=0", "seed=1"))


@pytest.mark.slow
def test_halving_submits_an_array_for_each_round(cluster, sweep):
    grid = (*TINY, "hydra/sweeper=halving", "hydra.sweeper.pauses=[0.5]", "optimizer.lr=0,0.01")
    assert sweep(*grid, "hydra/launcher=slurm").count("Submitted") == 2
    sweep(*grid, folder="here")
    assert table() == table("here") and "stopped" in table()


@pytest.mark.slow
def test_branching_submits_the_trunk_and_then_its_branches(cluster, sweep):
    grid = (*TINY, "scheduler=wsd", "scheduler.warmup_steps=2", "trainer.max_steps=10,20,40")
    output = sweep(*grid, "hydra/sweeper=branching", "hydra/launcher=slurm")
    assert output.count("Submitted") == 2 and "took 44 updates instead of 70" in output
    sweep(*grid, folder="here")
    assert table() == table("here")


DETACHED = ("hydra/launcher=slurm", "hydra.launcher.wait=false")
EVENTFUL = (TINY[0], *TINY[2:], *own("model", "Eventful", event="raise"), "trainer.checks=false")
WITH_ROUNDS = {
    # The first setting passes its pause and then fails, which a replay must not see too early.
    "halving": (*EVENTFUL, "hydra.sweeper.pauses=[0.5]", "+model.at=14,0", "optimizer.lr=0.01,0"),
    "branching": (*TINY, "scheduler=wsd", "scheduler.warmup_steps=2", "trainer.max_steps=10,20,40"),
}


@pytest.mark.slow
@pytest.mark.parametrize("sweeper", WITH_ROUNDS)
def test_a_sweep_that_is_not_waited_for_decides_the_same(cluster, sweep, cli, sweeper):
    grid = (*WITH_ROUNDS[sweeper], f"hydra/sweeper={sweeper}")
    folder = Path("100% of a sweep")
    assert "scancel --name=" in sweep(*grid, *DETACHED, folder=folder)
    assert "waiting" in cli("ls", folder) and not (folder / "sweep.csv").exists()
    assert "still going on" in sweep(*grid, folder=folder, expect=2)
    sweep(*grid, folder="here", expect=int(sweeper == "halving"))
    wait_for(lambda: not slurm("squeue", "--noheader"), 200)
    assert "Report:" in (log := (folder / "slurm.log").read_text()), log
    assert table(folder) == table("here")
    submissions = json.loads((folder / "slurm.json").read_text())["submissions"]
    assert len({one["job_id"].partition("_")[0] for one in submissions}) == 2


@pytest.mark.slow
def test_the_printed_command_cancels_all_of_a_detached_sweep(cluster, sweep, cli):
    output = sweep(*UNHURRIED, "trainer.max_steps=5000", "seed=0,1", *DETACHED, ONE_AT_A_TIME)
    run = the_trial()
    listed = {one["status"]: one for one in json.loads(cli("ls", "sweep", "--json"))}
    assert 0 < listed["running"]["step"] < listed["running"]["total_steps"] == 5000
    assert listed["waiting"]["differs"] == {"seed": 1}
    slurm(*shlex.split(output.splitlines()[-1]))
    wait_for(lambda: not slurm("squeue", "--noheader"))
    assert run.summary["status"] == "interrupted" and not Path("sweep/slurm.log").exists()


@pytest.mark.slow
def test_a_coordinator_that_slurm_refuses_leaves_no_trial_behind(cluster, sweep):
    misplaced = "+hydra.launcher.coordinator.partition=nowhere"
    assert "coordinator.partition" in sweep(*TINY, "seed=0,1", *DETACHED, misplaced, expect=2)
    wait_for(lambda: not slurm("squeue", "--noheader"))
    assert not list(Path("sweep").glob("*/metrics.jsonl"))


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("TRUESTEP_LONG_TESTS"), reason="waits for a long update")
def test_the_sbatch_file_waits_for_an_update_of_40_seconds(cluster, monkeypatch):
    monkeypatch.setenv("PYTHON", sys.executable)
    slow = (*own("model", "Eventful", pause=40), *UNHURRIED[-3:], "trainer.checks=false")
    script = str(ROOT / "scripts/torchrun.sbatch")
    job = slurm("sbatch", "--parsable", script, *slow, "trainer.log_every=1")
    run = Run(Path(f"outputs/slurm-{job}"))
    wait_for(lambda: has_lines(run.path), 200)
    slurm("scancel", "--signal=USR2", job)
    wait_for(lambda: "Restarts=1" in slurm("scontrol", "show", "job", job))
    assert run.checkpoint()["step"] == 2


@pytest.mark.slow
def test_a_two_node_trial_survives_the_time_limits_warning_and_a_preemption(cluster):
    overrides = (*UNHURRIED, "trainer.max_steps=200")
    process, job = submit(*overrides, "hydra.launcher.nodes=2")
    run = the_trial()
    slurm("scancel", "--signal=USR2", job)  # what SLURM sends as the limit nears
    wait_for_more(run, starts=2)
    slurm(
        "sbatch",
        "--partition=high",
        "--nodes=2",
        "--exclusive",
        "--output=/dev/null",
        "--wrap=true",
    )
    assert finish(process).status == 0
    log = (run.path / "rank0.log").read_text()
    assert "received SIGUSR2" in log and "received SIGTERM" in log and log.count("Resuming at") == 2
    assert (
        finish(
            start_forked(*overrides, "++model.pause=0", "hydra.run.dir=unbroken", ranks=2)
        ).status
        == 0
    )
    assert run.summary["world_size"] == 2
    assert_same_run(run, Run(Path("unbroken")))


@pytest.mark.slow
def test_trials_end_on_the_code_as_submitted_through_an_edit_and_a_requeue(
    cluster, checkout, train
):
    pause = "\nimport os, time\nif 'SLURM_JOB_ID' in os.environ:\n"
    pause += "    Net.__call__ = lambda self, x: time.sleep(0.02) or self.forward(x)\n"
    write({"nets.py": FILES["nets.py"] + pause})
    common = (*MINE, "trainer.max_steps=120", "device=cpu", "trainer.threads=1", "report=false")
    alone = [train(*common, f"seed={seed}") for seed in (0, 1)]
    process, array = submit(*common, "seed=0,1", "hydra.launcher.array_parallelism=1")
    edit("nets.py", "nn.Tanh()", "nn.ReLU()")
    first = the_trial()
    shutil.rmtree("parts")
    slurm("scancel", "--signal=USR2", f"{array}_0")
    assert finish(process).status == 0
    assert "Resuming at" in (first.path / "rank0.log").read_text()
    for folder, expected in zip(sorted(Path("sweep").glob("seed-*")), alone, strict=True):
        assert_same_run(Run(folder), expected)
        assert not Run(folder).summary["warnings"]


@pytest.mark.slow
@pytest.mark.skipif(
    not os.environ.get("TRUESTEP_LONG_TESTS"), reason="takes minutes: set TRUESTEP_LONG_TESTS=1"
)
@pytest.mark.timeout(900)
def test_a_two_rank_trial_survives_a_real_time_limit(cluster):
    overrides = (*UNHURRIED, "trainer.max_steps=3300")
    process, _ = submit(
        *overrides, TWO_RANKS, "hydra.launcher.timeout_min=2", "hydra.launcher.signal_delay_s=30"
    )
    assert finish(process, timeout=800).status == 0
    run = the_trial()
    assert "received SIGUSR2" in (run.path / "rank0.log").read_text()
    assert (
        finish(
            start_forked(*overrides, "++model.pause=0", "hydra.run.dir=unbroken", ranks=2)
        ).status
        == 0
    )
    assert_same_run(run, Run(Path("unbroken")))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["scancel", "ctrl-c"])
def test_a_cancelled_trial_saves_and_stays_cancelled(cluster, how):
    process, job = submit(
        *UNHURRIED, "trainer.epochs=10000", *([TWO_RANKS] if how == "scancel" else [])
    )
    run = the_trial()
    slurm("scancel", job) if how == "scancel" else process.send_signal(signal.SIGINT)
    assert finish(process).status == 75
    assert (
        run.summary["status"] == "interrupted" and run.checkpoint()["step"] == run.summary["step"]
    )
    assert state_of(job) == "CANCELLED"


@pytest.mark.slow
def test_a_job_that_vanishes_is_not_waited_for(cluster):
    process, _ = submit(*UNHURRIED, "hydra.launcher.setup=['exit 9']")
    result = finish(process, timeout=60)
    assert result.status == 1 and "ended without a result" in result.output


@pytest.mark.slow
def test_mistakes_are_caught_before_anything_is_submitted(cluster, cli):
    sweep = ("train", "--multirun", "hydra/launcher=slurm")
    assert "none was started" in cli(*sweep, "optimizer.lr=0.1,-1", expect=2)
    assert not Path("outputs").exists()
    assert "SLURM refused the job" in cli(*sweep, "hydra.launcher.partition=nope", expect=2)


def test_without_sbatch_the_error_says_so(cli, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    assert "needs sbatch" in cli("train", "--multirun", "hydra/launcher=slurm", expect=2)


@pytest.mark.slow
def test_the_sbatch_file_runs_and_requeues(cluster, monkeypatch):
    monkeypatch.setenv("PYTHON", sys.executable)
    job = slurm(
        "sbatch",
        "--parsable",
        str(ROOT / "scripts/torchrun.sbatch"),
        *UNHURRIED,
        "trainer.max_steps=100",
    )
    run = Run(Path(f"outputs/slurm-{job}"))
    wait_for(lambda: has_lines(run.path))
    slurm("scancel", "--signal=USR2", job)
    wait_for(lambda: state_of(job) in ("COMPLETED", "FAILED"), 200)
    output = Path(f"slurm-{job}.out").read_text()
    assert state_of(job) == "COMPLETED" and "Resuming at step" in output, output
    assert (run.summary["status"], run.summary["world_size"]) == ("finished", 2)
