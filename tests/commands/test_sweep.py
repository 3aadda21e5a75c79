"""`--multirun` with the grid sweeper, in turn and side by side."""

import gc
import os
import signal
import tracemalloc
from pathlib import Path

import pytest
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.types import RunMode
from omegaconf import OmegaConf

from support import (
    TINY,
    Killed,
    Run,
    assert_same_run,
    contents,
    finish,
    has_lines,
    own,
    start_forked,
    wait_for,
)
from support.sweeps import SMALL, OtherSweeper, rows, trial
from support.tables import write_clean
from truestep.config.compose import composing
from truestep.config.hydra_internals import cache_trial_configs
from truestep.data.tables import load
from truestep.engine.loop import Trainer
from truestep.storage.runs import SweepFolder
from truestep.sweep import coordinator

QUIET = ("report=false", "device=cpu")


@pytest.mark.slow
def test_sixteen_trials_end_in_an_answer_in_under_sixty_lines(sweep, cli, train):
    grid = ("optimizer.lr=1e-3,1e-2,1e-1,1e20", "trainer.clip_norm=1.0,null", "seed=0,1")
    output = sweep(*TINY, "model.dropout=0.2", *grid, "report=true")
    assert len(output.splitlines()) < 60 and "[16/16" in output
    table = rows()
    assert list(table[0])[:7] == [
        "run",
        "optimizer.lr",
        "trainer.clip_norm",
        "seed",
        "status",
        "reason",
        "val/loss",
    ]
    assert [row["status"] for row in table] == ["finished"] * 12 + ["diverged"] * 4
    assert all(trial(row).summary["step"] < 5 and row["reason"] for row in table[12:])
    page = Path("sweep/report.html").read_text()
    assert all(f'href="./{row["run"]}/rank0.log"' in page for row in table)
    assert page.count("data:image/png") == 5 and not list(Path("sweep").glob("*/*.png"))
    cli(*output.split("first trial:\n")[1].splitlines()[0].split()[1:])
    assert len(list(Path("sweep").glob("*/report.html"))) == 1

    means = {
        i: float(table[i]["val/loss"]) + float(table[i + 1]["val/loss"]) for i in range(0, 12, 2)
    }
    best = table[min(means, key=means.get)]
    command = output.split("again:\n")[1].splitlines()[0].split()
    assert_same_run(train(*command[2:]), trial(best))
    assert_same_run(
        train(*TINY, "model.dropout=0.2", "optimizer.lr=0.1", "trainer.clip_norm=null", "seed=1"),
        trial(table[11]),
    )


def test_every_config_is_checked_before_the_first_trial(sweep):
    assert "trainer.batch_size=0; none was started" in sweep("trainer.batch_size=8,0", expect=2)
    assert "belongs to optimizer=sgd" in sweep(
        "optimizer=sgd,adam", "optimizer.momentum=0.5", expect=2
    )
    assert "Choose 0 to 990" in sweep("scheduler.warmup_steps=5,1000", expect=2)
    assert "there is no nest.py" in sweep("model._target_=torch.nn.Linear,nest.Mine", expect=2)
    table = ("data=csv", f"data.path={write_clean('birds.csv')}")
    assert "Did you mean mass?" in sweep(*table, "data.target=species,mas", expect=2)
    assert not Path("sweep").exists()


def test_trials_that_crash_are_reported_and_the_rest_go_on(sweep):
    model = own("model", "Eventful", at=9)
    output = sweep(*TINY[:1], *TINY[2:], *model, "+model.event=raise,exit,explode,none", expect=1)
    assert [row["status"] for row in rows()] == ["failed", "failed", "diverged", "finished"]
    lines = output.splitlines()
    assert "planted failure" in lines[1] and "sys.exit(5)" in lines[2]
    assert all("Traceback" in (trial(row).path / "rank0.log").read_text() for row in rows()[:2])
    assert "model.event=none" in output.split("again:")[1]


def test_a_trial_is_known_by_its_config(sweep):
    sweep(*SMALL, "optimizer.lr=1e-3,1e-2")
    before = {path: v for path, v in contents("sweep").items() if path.parent.name != "sweep"}
    output = sweep(*SMALL, "seed=0,1", "optimizer.lr=0.1,0.010,0.001", "checkpoint.every_minutes=9")
    assert output.count("finished earlier") == 2 and len(rows()) == 6
    assert before.items() <= contents("sweep").items()
    assert {(row["optimizer.lr"], row["seed"]) for row in rows()} == {
        (lr, s) for lr in ("0.1", "0.01", "0.001") for s in "01"
    }


@pytest.mark.slow
def test_a_sweep_that_is_stopped_and_then_killed_ends_on_the_same_table(sweep, at_step):
    grid = (*SMALL, "trainer.epochs=1,3", "optimizer.lr=0.01,1e20", "checkpoint.every_steps=4")

    def assert_is_half_done():
        statuses = [one.status for one in SweepFolder(Path("sweep")).trials()]
        assert statuses == ["finished", "diverged", "interrupted", "waiting"]
        assert len(list(Path("sweep").glob("*/config.yaml"))) == 3

    at_step(10, signal.SIGINT)
    assert "To go on" in sweep(*grid, expect=75)
    assert_is_half_done()
    at_step(14, signal.SIGKILL)
    with pytest.raises(Killed):
        sweep(*grid)
    assert_is_half_done()
    sweep(*grid)
    sweep(*grid, folder="unbroken")
    assert Path("sweep/sweep.csv").read_text() == Path("unbroken/sweep.csv").read_text()


def test_another_sweeper_gets_the_monitored_metric(sweep, monkeypatch):
    name = "hydra_plugins.other.OtherSweeper"
    monkeypatch.setitem(Plugins.instance().class_name_to_class, name, OtherSweeper)
    sweep(*SMALL, "trainer.monitor=val/accuracy", f"hydra.sweeper._target_={name}")
    assert OtherSweeper.returned == [float(rows()[0]["val/accuracy"]), float("-inf")]


@pytest.mark.parametrize(
    "overrides",
    [
        "optimizer.lr=0.1 optimizer=sgd seed=1 +a.b=[1,2] ++model.width=${seed} ~trainer.epochs",
        "trainer.epochs=2 trainer={epochs:3} experiment=lr_clip_sweep report=false",
    ],
)
def test_a_trial_is_composed_as_hydra_would(overrides):
    with composing() as composer:
        master = composer.compose(["hydra.job.config.override_dirname.kv_sep=_"], RunMode.MULTIRUN)
        loader = composer.hydra.config_loader
        expected = loader.load_sweep_config(master, overrides.split())
        cache_trial_configs(composer.hydra, master)
        loader.load_sweep_config(master, overrides.replace("1", "2").split())
        composed = loader.load_sweep_config(master, overrides.split())
    assert OmegaConf.to_yaml(composed) == OmegaConf.to_yaml(expected)


@pytest.mark.slow
def test_a_group_may_be_named_like_a_key(cli):
    Path("conf/device").mkdir(parents=True)
    Path("conf/device/laptop.yaml").write_text("# @package _global_\ndevice: cpu\nreport: false\n")
    assert "[1/1" in cli("train", "-m", *TINY, "+device=laptop")


def test_a_trial_of_built_in_parts_is_a_hydra_job_too(sweep, monkeypatch):
    folders, run = [], Trainer.run

    def watched(*arguments):
        folders.append(Path(HydraConfig.get().runtime.output_dir))
        run(*arguments)

    monkeypatch.setattr(Trainer, "run", watched)
    sweep(*SMALL, "seed=0,1")
    assert folders == [trial(row).path.absolute() for row in rows()]


def test_data_is_parsed_once(sweep, monkeypatch):
    reads, read = [], load.read_table
    monkeypatch.setattr(load, "read_table", lambda *a, **k: reads.append(1) or read(*a, **k))
    sweep(
        "data=csv",
        f"data.path={write_clean('birds.csv')}",
        "data.target=species",
        "trainer.epochs=1",
        "seed=0,1",
    )
    assert len(reads) == 1


@pytest.mark.slow
def test_nothing_is_left_behind_by_a_trial(sweep, monkeypatch):
    states, run_trial = [], coordinator.run_trial

    def watched(job, stop):
        tracemalloc.start()
        summary = run_trial(job, stop)
        gc.collect()
        kept = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        tensors = sum(type(thing).__name__ in ("Tensor", "Parameter") for thing in gc.get_objects())
        states.append((kept, tensors, len(os.listdir("/dev/fd")), signal.getsignal(signal.SIGTERM)))  # noqa: PTH208
        return summary

    monkeypatch.setattr(coordinator, "run_trial", watched)
    sweep(*TINY, "trainer.max_steps=2", "seed=range(4)")
    assert len({state[1:] for state in states[1:]}) == 1 and states[-1][0] < 100_000


def alive_in_group(leader):
    stats = [
        path.read_text().rpartition(")")[2].split()
        for path in Path("/proc").glob("[0-9]*/stat")
        if path.exists()
    ]
    return [fields for fields in stats if int(fields[2]) == leader and fields[0] != "Z"]


@pytest.mark.slow
def test_the_parallel_launcher_stops_resumes_and_outlives_a_dead_worker(train, cli):
    model = own("model", "Eventful", dropout=0.2, pause=0.01, at=50)
    common = (*QUIET, *model, "trainer.max_steps=100", "trainer.threads=1")
    command = (
        "-m",
        "hydra/launcher=parallel",
        "hydra.launcher.workers=2",
        "hydra.sweep.dir=sweep",
        *common,
        "+model.event=none,SIGKILL,other",
    )
    process = start_forked(*command)
    wait_for(lambda: any(map(has_lines, Path("sweep").glob("*"))))
    os.killpg(process.pid, signal.SIGINT)
    assert finish(process).status == 75
    wait_for(lambda: not alive_in_group(process.pid), timeout=10)
    assert [Run(file.parent).summary["status"] for file in Path("sweep").glob("*/config.yaml")] == [
        "interrupted"
    ] * 2

    cli("train", *command, "hydra.launcher.workers=1", expect=1)
    assert [row["status"] for row in rows()] == ["finished", "failed", "finished"]
    assert "process died" in rows()[1]["reason"]
    assert_same_run(trial(rows()[0]), train(*common, "++model.pause=0"))
