"""What devices and clusters used to get wrong."""

import json
import os
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import truestep
from support import TINY, Run, devices, largest_difference, on_ranks, parity, parts
from support.sweeps import SMALL, rows
from truestep.engine.loop import Trainer
from truestep.utils.devices import global_switches

CPU = ("device=cpu", "trainer.threads=1", "report=false")


def model(name):
    return f"model._target_=support.devices.{name}"


@pytest.mark.slow
def test_fsdp_holds_one_nested_block_and_a_share_of_each_gradient(train):
    common = (*CPU, TINY[0], model("Nested"), "optimizer=sgd", "optimizer.lr=0.01")
    common += ("trainer.max_steps=2", "trainer.batch_size=16", "trainer.micro_batch_size=4")
    statuses, output = on_ranks(2, [(*common, "distributed=fsdp", "hydra.run.dir=run")])
    assert statuses == [[0]] * 2, output
    seen = list(map(json.loads, Path("held1.jsonl").read_text().splitlines()))
    # In an update's second micro-batch, the first one's gradients are shards already.
    assert [reduced for _, reduced in seen] == [False, True] * 2
    assert all({name[0] for name in whole} <= {"1"} for whole, _ in seen)
    assert largest_difference(Run(Path("run")).weights, train(*common).weights) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("when", ["trainer.eval_every=25", "checkpoint.keep_every=22"])
def test_a_late_write_to_a_weight_stops_the_run_and_is_never_saved(when):
    common = (*CPU, TINY[0], model("Drifting"), "task._target_=support.devices.Late", when)
    rarely = ("trainer.eval_every=100", "trainer.max_steps=60", "hydra.run.dir=run")
    statuses, output = on_ranks(2, [(*rarely, *common)])
    summary = Run(Path("run")).summary
    assert [0] not in statuses and "rank 1 has another net.0.bias" in summary["reason"], output
    assert summary["step"] == int(when[-2:]) and not list(Path("run").glob("checkpoints/*.pt"))


@pytest.mark.slow
def test_buffers_that_are_not_contiguous_are_shared():
    common = (*CPU, TINY[0], model("Transposed"), "trainer.max_steps=4")
    ways = {"fsdp": "distributed=fsdp", "parts": "trainer.virtual_ranks=2"}
    statuses, output = on_ranks(2, [(*common, w, f"hydra.run.dir={n}") for n, w in ways.items()])
    assert statuses == [[0] * 2] * 2, output
    assert largest_difference(*(Run(Path(name)).weights for name in ways)) < 1e-4


@pytest.mark.slow
def test_fsdp_gathers_bf16_in_training_and_scores_the_saved_weights(cli):
    common = (*CPU, *TINY, "precision=bf16", "optimizer=sgd", "optimizer.lr=0.01")
    commands = [(*common, f"distributed={m}", f"hydra.run.dir={m}") for m in ("ddp", "fsdp")]
    statuses, output = on_ranks(2, commands)
    assert statuses == [[0] * 2] * 2, output
    ddp, fsdp = Run(Path("ddp")), Run(Path("fsdp"))
    assert largest_difference(ddp.weights, fsdp.weights) < 1e-3
    scores = json.loads(cli("evaluate", fsdp.path, "--json"))
    assert scores["val/loss"] == pytest.approx(fsdp.summary["best"]["val/loss"], rel=1e-6)


def test_a_frozen_bf16_backbone_with_an_fp32_head_trains_and_is_used(train, cli):
    run = train(TINY[0], model("half_backbone"), "precision=bf16", "trainer.epochs=2")
    scores = json.loads(cli("evaluate", run.path, "--json"))
    assert scores["val/loss"] == pytest.approx(run.summary["best"]["val/loss"], rel=1e-6)
    loaded, x = truestep.load(run.path), torch.randn(5, 2)
    assert loaded.predict(x).isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [(), ("hydra/launcher=parallel", "hydra.launcher.workers=1")])
def test_a_trial_that_ruins_its_device_costs_no_other(sweep, launcher):
    grid = (TINY[0], SMALL[-1], "trainer.epochs=1", model("Ruining"), "+model.ruins=0,1,false")
    sweep(*grid, *launcher, expect=1)
    statuses = {row["model.ruins"].lower(): row["status"] for row in rows()}
    assert statuses == {"0": "finished", "1": "failed", "false": "finished"}
    assert Path(f"ruined-{os.getpid()}").exists() == (not launcher)


@pytest.mark.slow
def test_every_padded_batch_runs_compiled_and_resumes_bit_identically():
    def fit(folder, stop_at=None):
        torch.manual_seed(0)
        settings = {"trainer.compile": True, "data.val_fraction": 0.0, "data.test_fraction": 0.0}
        result = truestep.fit(
            devices.CountingCompiled(),
            torch.utils.data.DataLoader(devices.long_sequences(), 3, collate_fn=parts.pad),
            task=parts.PerToken(),
            epochs=1,
            folder=folder,
            settings=settings | {"report": False, "device": "cpu"},
            observers=[parity.StopAt(stop_at)],
        )
        return Run(result.folder)

    whole = fit("whole")
    assert whole.weights["passes"].tolist() == [0, 20]
    assert fit("stopped", stop_at=9).summary["status"] == "interrupted"
    assert fit("stopped").lines == whole.lines
    assert largest_difference(Run(Path("stopped")).weights, whole.weights) == 0


@pytest.mark.parametrize("deterministic", [False, True])
def test_cublas_gets_a_fixed_workspace_only_in_a_deterministic_run(monkeypatch, deterministic):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    with global_switches(torch.device("cuda"), deterministic):
        assert ("CUBLAS_WORKSPACE_CONFIG" in os.environ) == deterministic


def test_the_autotuner_can_be_turned_off_alone(train, monkeypatch):
    seen, cudnn, update = set(), torch.backends.cudnn, Trainer.update

    def look_then_update(*arguments):
        seen.add((cudnn.benchmark, cudnn.deterministic))
        update(*arguments)

    monkeypatch.setattr(Trainer, "update", look_then_update)
    train(*SMALL, "trainer.cudnn_benchmark=false")
    assert seen == {(False, False)}
    train(*SMALL)
    assert seen == {(False, False), (True, False)}
