"""The real clients, offline, read back with their own readers."""

import json
import os
import signal
import socket
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.util import get_core_path

from support import TINY, Killed, assert_same_run, finish, own, start_forked, steps
from support.hydra_cache import cached_hydra  # noqa: F401


@pytest.fixture(autouse=True)
def _wandb_keeps_to_itself(monkeypatch, tmp_path):
    """Give wandb a home of its own, and as its server a socket that is bound but not listening."""
    monkeypatch.setenv("HOME", str(tmp_path))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        yield
        wandb.teardown()


def read_back(folder):
    """Return, for each start of a run, its labels, config, history, summary and exit code."""
    starts = []
    for file in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb")):
        # What `wandb leet inspect` runs, without the seconds that importing wandb takes.
        core = os.environ.get("WANDB_READER") or get_core_path()  # an old wandb has no such command
        inspect = [core, "leet", "inspect", "--no-observability", "--json"]
        text = subprocess.check_output([*inspect, "--run-file", file, file.parents[1]], text=True)
        records = [json.loads(line) for line in text.splitlines()]
        found = {
            kind: [r[kind] for r in records if kind in r]
            for kind in ("run", "history", "summary", "exit", "preempting")
        }
        starts.append(
            {
                **found["run"][0],
                "tags": found["run"][-1].get("tags", []),
                "config": found["run"][0]["config"]["update"],
                "history": [line["item"] for line in found["history"]],
                "summary": {k: v for s in found["summary"] for k, v in s.get("update", {}).items()},
                "is_preempted": bool(found["preempting"]),
                "exit": found["exit"][0].get("exit_code", 0) if found["exit"] else None,
            }
        )
    return starts


@pytest.mark.slow
def test_wandb_gets_everything_and_a_resume_continues_the_run(train, resume, at_step, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "from-the-shell")
    at_step(8)
    run = resume(train(*TINY, "logger=wandb", "trainer.log_every=3", expect=75, report=True))
    first, second = read_back(run.path)
    assert first["run_id"] == second["run_id"] and first["config"]["optimizer"]["lr"] == 0.003
    assert (first["exit"], second["exit"], first["project"]) == (75, 0, "from-the-shell")
    assert (first["is_preempted"], second["is_preempted"]) == (True, False)
    *history, figures = first["history"] + second["history"]
    assert [
        {key: line[key] for key in ours} for line, ours in zip(history, run.lines, strict=True)
    ] == run.lines
    assert any(key.startswith("report/decision_regions") for key in figures)
    assert second["summary"].items() >= ({"status": "finished"} | run.summary["test"]).items()


@pytest.mark.slow
def test_a_sweep_is_one_group_and_bad_runs_are_marked(cli):
    model = own("model", "Eventful")
    swept = ("+model.event=none,raise,poison", "+model.at=1", "trainer.max_steps=4", "report=false")
    cli("train", "-m", *model, *swept, "logger=wandb", "hydra.sweep.dir=study", expect=1)
    runs = {
        run["display_name"]: run for folder in Path("study").glob("*/") for run in read_back(folder)
    }
    assert {run["run_group"] for run in runs.values()} == {"study"} and len(
        {r["run_id"] for r in runs.values()}
    ) == 3
    assert {name: (run["exit"], run["tags"]) for name, run in runs.items()} == {
        "model.event=none": (0, []),
        "model.event=raise": (1, ["failed"]),
        "model.event=poison": (3, ["diverged"]),
    }


@pytest.mark.slow
def test_with_no_login_it_logs_offline_and_only_from_rank_0(monkeypatch):
    for name in ("WANDB_MODE", "WANDB_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    overrides = (*TINY, "logger=wandb", "report=false", "device=cpu", "hydra.run.dir=run")
    result = finish(start_forked(*overrides, ranks=2))
    assert result.status == 0 and "not logged in" in result.output and "wandb sync" in result.output
    assert len(read_back("run")) == 1


@pytest.mark.slow
def test_an_older_login_is_tried_and_a_silent_server_means_offline(train, monkeypatch):
    for name in ("WANDB_API_KEY", "NETRC"):
        monkeypatch.delenv(name, raising=False)
    Path(".netrc").write_text(f"default login user password {'0' * 40}")  # under another name
    monkeypatch.setattr("truestep.observers.loggers.SECONDS_TO_CONNECT", 2)
    run = train(*TINY, "logger=wandb", "logger.mode=online")
    assert "can't be reached" in run.output and "wandb sync" in run.output
    assert len(read_back(run.path)[0]["history"]) == len(run.lines)


def test_a_dead_wandb_service_does_not_cost_the_run(train, monkeypatch):
    log = wandb.Run.log

    def kill_then_log(run, values):
        if values["step"] == 6:
            service = wandb.setup()._connection._proc._proc  # which this process started
            os.kill(service.pid, signal.SIGKILL)
            service.wait()
        log(run, values)

    monkeypatch.setattr(wandb.Run, "log", kill_then_log)
    run = train(*TINY, "logger=wandb")
    assert "wandb failed and is now off" in run.output
    assert_same_run(run, train(*TINY))


@pytest.mark.slow
def test_tensorboard_has_each_step_once_after_a_kill(train, at_step, tmp_path):
    overrides = (*TINY, "logger=tensorboard", "trainer.log_every=1", "checkpoint.every_steps=5")
    at_step(9, signal.SIGKILL)
    with pytest.raises(Killed):
        train(*overrides, folder=tmp_path / "run")
    run = train(*overrides, folder=tmp_path / "run", report=True)
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == list(range(1, 19))
    assert [event.value for event in events.Scalars("val/loss")] == pytest.approx(
        run.logged("val/loss")
    )
    assert "report/loss" in events.Tags()["images"]


class Sampling(steps.Elbo):
    def samples(self, model):
        return {"pictures": torch.rand(3, 1, 4, 4), "words": "*a* <b>"}


def test_terms_and_samples_reach_both_loggers():
    def fit(logger):
        study = replace(steps.build("vae"), task=Sampling())
        return steps.fit(study, logger, {"logger": logger, "trainer.sample_every": 3})

    events = EventAccumulator(str(fit("tensorboard").path / "tensorboard")).Reload()
    assert len(events.Scalars("train/kl")) == 6 and len(events.Scalars("val/kl")) == 2
    assert [(image.step, image.width) for image in events.Images("samples/pictures")] == [
        (3, 16),
        (6, 16),
    ]
    (text,) = events.Tensors("samples_of_best/words/text_summary")
    assert text.tensor_proto.string_val == [b"    *a* <b>"]

    (logged,) = read_back((run := fit("wandb")).path)
    assert [one["train/kl"] for one in logged["history"] if "lr" in one] == run.logged("train/kl")
    pictures = [one for one in logged["history"] if "samples/pictures" in str(list(one))]
    assert [one["step"] for one in pictures] == [3, 6]
    assert "*a* &lt;b&gt;" in next(run.path.rglob("media/html/samples/*.html")).read_text()
