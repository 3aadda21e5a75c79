"""Real torchrun on CPU ranks. Every process has a time-out, through `finish`."""

import itertools
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from torch.nn import functional

from support import (
    TINY,
    Run,
    assert_same_run,
    environment,
    finish,
    has_lines,
    largest_difference,
    make_npz,
    on_ranks,
    own,
    parts,
    start,
    start_forked,
    tiered,
    wait_for,
)

MODES = ("ddp", "zero", "fsdp")
CPU = ("device=cpu", "trainer.threads=1")


def launch(ranks, commands, expect=0):
    """`commands` maps a folder to its overrides. Returns the runs by folder."""
    aimed = [
        (*CPU, *c, *([] if str(c[0]).startswith("resume") else [f"hydra.run.dir={name}"]))
        for name, c in commands.items()
    ]
    statuses, output = on_ranks(ranks, aimed)
    expected = expect if isinstance(expect, list) else [expect] * len(commands)
    assert statuses == [expected] * ranks, output
    return {name: Run(Path(name), output=output) for name in commands}


def assert_close(run, reference):
    assert largest_difference(run.weights, reference.weights) < 1e-5
    assert len(run.lines) == len(reference.lines)
    for ours, theirs in zip(
        [*run.lines, run.summary["test"]],
        [*reference.lines, reference.summary["test"]],
        strict=True,
    ):
        assert ours == pytest.approx(theirs, abs=1e-5)
        assert ours.get("val/accuracy") == theirs.get("val/accuracy")


def test_torchrun_stops_both_ranks_on_a_signal_to_one_and_one_process_goes_on(train, resume):
    model = own("model", "Eventful", event="SIGTERM", at=5, rank=1)
    common = (*CPU, *model, TINY[0], "optimizer=sgd", "trainer.max_steps=8", "report=false")
    common += ("trainer.checks=false",)  # their forward passes would reach the event
    run = finish(start(*common, "hydra.run.dir=run", ranks=2), Path("run"))
    assert run.summary["status"] == "interrupted", run.output
    assert (run.summary["step"], run.summary["world_size"]) == (5, 2)
    assert_close(resume(run), train(*common))


# The mode and the micro-batch size, by the number of ranks.
LAYOUTS = {
    1: [("ddp", 3), ("zero", "null"), ("fsdp", "null")],
    2: [("ddp", "null"), ("zero", 3), ("fsdp", 3)],
    3: list(itertools.product(MODES, ("null", 3))),
}


@pytest.mark.parametrize("ranks", tiered(LAYOUTS, quick=[2]))
def test_every_layout_is_the_same_experiment(train, ranks):
    # 33 in batches of 16 leaves one example for all ranks, and 13 doesn't divide either.
    data, _ = make_npz("data.npz", train=33, val=13)
    common = (*data, "model.width=7", "optimizer=sgd", "trainer.batch_size=16", "trainer.epochs=4")
    common += ("trainer.clip_norm=0.3", "task.class_weights=[1,3,0.5]", "trainer.ema_decay=0.5")
    common += (
        "trainer.log_every=2",
        "trainer.eval_batch_size=4",
        "scheduler=plateau",
        "scheduler.patience=0",
        "scheduler.threshold=0.05",
    )
    runs = launch(
        ranks,
        {
            f"{m}-{n}": (*common, f"distributed={m}", f"trainer.micro_batch_size={n}")
            for m, n in LAYOUTS[ranks]
        },
    )
    reference = train(*common)
    assert np.mean(reference.logged("clip_fraction")) > 0 and len(set(reference.logged("lr"))) > 1
    for run in runs.values():
        assert_close(run, reference)
        assert run.summary["world_size"] == ranks
        momenta = [
            {
                k: v["momentum_buffer"]
                for k, v in r.checkpoint()["optimizer_state_dict"]["state"].items()
            }
            for r in (run, reference)
        ]
        assert largest_difference(*momenta) < 1e-5


@pytest.mark.slow
def test_a_run_resumes_under_any_other_layout(train, resume):
    data, _ = make_npz("data.npz", train=33)
    common = (*data, *own("model", "Eventful", event="SIGTERM", at=5, rank=1), "optimizer=sgd")
    common += ("trainer.batch_size=16", "trainer.epochs=4", "trainer.ema_decay=0.5")
    common += ("trainer.checks=false",)  # their forward passes would reach the event
    targets = {"ddp": "fsdp", "zero": "ddp", "fsdp": "zero"}
    stopped = launch(2, {f"{m}-to-1": (*common, f"distributed={m}") for m in MODES}, 75)
    for mode in MODES:
        shutil.copytree(f"{mode}-to-1", f"{mode}-to-3")
    assert {run.summary["step"] for run in stopped.values()} == {5}
    resumed = launch(
        3, {f"{m}-to-3": (f"resume={m}-to-3", f"distributed={targets[m]}") for m in MODES}
    )
    resumed |= {m: resume(stopped[f"{m}-to-1"]) for m in MODES}
    reference = train(*common)
    for run in resumed.values():
        assert_close(run, reference)


@pytest.mark.slow
def test_the_same_layout_resumes_bit_identically():
    common = (*own("data", "Noisy"), *own("model", "Shaky", dropout=0.3), "trainer.batch_size=10")
    common += ("trainer.max_steps=10", "trainer.ema_decay=0.9", "trainer.micro_batch_size=3")
    extras = {"ddp": (), "zero": ("precision=bf16",), "fsdp": ("precision=fp16",)}
    settings = {mode: (*common, f"distributed={mode}", *extras[mode]) for mode in MODES}
    commands = [(*CPU, *settings[m], f"hydra.run.dir={m}-unbroken") for m in MODES]
    for mode in MODES:  # two starts of one update each, and then the rest
        commands += [
            (*CPU, *settings[mode], f"hydra.run.dir={mode}", "trainer.max_minutes=1e-9")
        ] * 2
        commands += [(f"resume={mode}", "trainer.max_minutes=null")]
    statuses, output = on_ranks(3, commands)
    assert statuses == [[0] * 3 + [75, 75, 0] * 3] * 3, output
    for mode in MODES:
        assert_same_run(Run(Path(mode)), Run(Path(f"{mode}-unbroken")))


@pytest.mark.slow
def test_exact_metrics_and_joint_decisions_on_two_ranks(train):
    x, y = np.tile(np.float32([1, 0]), (5, 1)), np.array([0, 1, 1, 1, 1])
    np.savez("five.npz", x_train=x, y_train=y, x_val=x, y_val=y)
    data, arrays = make_npz("data.npz", train=33)
    sequences = (
        *own("data", "sequences"),
        "data.collate=support.parts.pad",
        *own("model", "Tagger"),
        *own("task", "PerToken"),
    )
    sequences += ("optimizer=sgd", "trainer.batch_size=9", "trainer.epochs=2")
    images = np.random.default_rng(0).integers(256, size=(40, 6, 6, 3), dtype="u1")
    np.savez("images.npz", x=images, y=np.arange(40) % 2)
    eight_bits = ("data=npz", "data.path=images.npz", "model=cnn", "model.channels=[4,4]")
    eight_bits += ("optimizer=adamw8bit", "trainer.max_steps=3")
    commands = {
        "five": ("data=npz", "data.path=five.npz", *own("model", "Echo"), "trainer.max_steps=1"),
        "norm": (
            *data,
            *own("model", "plain", batch_norm=True),
            "trainer.batch_size=16",
            "trainer.epochs=3",
        ),
        "early": (*TINY, "optimizer.lr=0", "trainer.patience=1"),
        "padded": (*sequences, "trainer.micro_batch_size=2"),
        "muon": (*TINY, "optimizer=muon", "distributed=zero"),
        "figures": (
            *TINY,
            "distributed=fsdp",
            "trainer.activation_checkpointing=true",
            "report=true",
        ),
        "diverged": (*TINY, "optimizer.lr=1e20", "distributed=fsdp"),
        "clipped": (*TINY, "trainer.clip_norm=auto", "distributed=fsdp"),
        "8bit-zero": (*eight_bits, "distributed=zero"),
        "8bit-ddp": (*eight_bits, "distributed=ddp"),
        "single": ("distributed=single",),
        "auto": ("trainer.micro_batch_size=auto",),
    }
    runs = launch(2, commands, [0, 0, 0, 0, 0, 0, 3, 0, 0, 0, 2, 2])
    assert runs["five"].summary["last"]["val/accuracy"] == 0.2
    model = parts.plain(5, 3, batch_norm=True).eval()
    model.load_state_dict(runs["norm"].weights)
    loss = functional.cross_entropy(model(arrays["x_val"]), arrays["y_val"]).item()
    assert runs["norm"].summary["last"]["val/loss"] == pytest.approx(loss)
    assert runs["early"].summary["step"] == 12 and runs["diverged"].summary["status"] == "diverged"
    assert_close(runs["clipped"], train(*TINY, "trainer.clip_norm=auto"))
    assert_close(runs["8bit-zero"], runs["8bit-ddp"])
    assert_close(runs["padded"], train(*sequences))
    assert Path("figures/decision_regions.png").exists() and not Path("single").exists()


@pytest.mark.slow
def test_gradients_are_reduced_once_per_update():
    common = (*TINY, "debug=profile")
    runs = launch(
        2, {f"micro-{n}": (*common, f"trainer.micro_batch_size={n}") for n in ("null", 2)}
    )
    traces = [(run.path / "profile/trace.json").read_text() for run in runs.values()]
    assert traces[0].count('"gloo:all_reduce"') == traces[1].count('"gloo:all_reduce"') > 0


@pytest.mark.slow
@pytest.mark.skipif(
    not os.environ.get("TRUESTEP_LONG_TESTS"),
    reason="compiles for a minute: set TRUESTEP_LONG_TESTS=1",
)
def test_compiled_ranks_are_the_same_experiment(train):
    data, _ = make_npz("data.npz", train=32)
    common = (
        *data,
        *own("model", "plain"),
        "optimizer=sgd",
        "trainer.batch_size=16",
        "trainer.epochs=3",
    )
    runs = launch(
        2, {mode: (*common, f"distributed={mode}", "trainer.compile=true") for mode in MODES}
    )
    for run in runs.values():
        assert_close(run, train(*common))


@pytest.mark.slow
def test_an_exception_on_one_rank_ends_all_of_them():
    model = own("model", "Eventful", event="raise", at=30, rank=1)
    process = start(*CPU, *model, "trainer.epochs=100000", "hydra.run.dir=run", ranks=2)
    wait_for(lambda: has_lines("run"))
    began = time.monotonic()
    run = finish(process, Path("run"))
    assert time.monotonic() - began < 25, "torchrun kills at 30 s"
    assert run.status == 1 and run.output.count('raise ValueError("planted failure")') == 1
    assert (run.summary["status"], run.summary["reason"]) == (
        "failed",
        "Rank 1: ValueError: planted failure",
    )
    assert "Traceback" in (run.path / "rank1.log").read_text()


@pytest.mark.slow
def test_a_restart_by_torchrun_resumes_by_itself():
    model = own("model", "Eventful", event="SIGKILL", at=14, rank=1, dropout=0.2)
    overrides = (*CPU, *model, "trainer.max_steps=20", "checkpoint.every_steps=5", "report=false")
    overrides += ("trainer.checks=false",)  # or the rehearsal would reach the 14th pass
    result = finish(start(*overrides, ranks=2, launcher=["--max-restarts=1"]))
    (folder,) = Path("outputs").iterdir()
    assert result.status == 0 and "Resuming at step 10" in result.output, result.output
    assert (
        finish(start_forked(*overrides, "hydra.run.dir=unbroken", ranks=2, UNEVENTFUL="1")).status
        == 0
    )
    assert_same_run(Run(folder), Run(Path("unbroken")))


@pytest.mark.slow
def test_two_nodes_that_start_seconds_apart_share_one_folder_and_stop_together():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    nodes = []
    for node in (0, 1):
        command = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nnodes=2",
            f"--node-rank={node}",
        ]
        command += [
            "--master-addr=127.0.0.1",
            f"--master-port={port}",
            "-m",
            "truestep",
            "train",
            *CPU,
            "trainer.epochs=10000",
        ]
        nodes.append(
            subprocess.Popen(
                command,
                env=environment(),
                text=True,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        )
        time.sleep(1.5)
    try:
        folder = wait_for(lambda: next(filter(has_lines, Path().glob("outputs/*")), None))
    finally:
        nodes[1].send_signal(signal.SIGTERM)
        outputs = [finish(node).output for node in nodes]
    assert list(Path("outputs").iterdir()) == [folder]
    assert [output.count("truestep: ") for output in outputs] == [1, 0]
    assert Run(folder).summary["status"] == "interrupted"
    assert Run(folder).summary["step"] == Run(folder).checkpoint()["step"]
    assert {path.name for path in folder.glob("*.log")} == {"rank0.log", "rank1.log"}


@pytest.mark.slow
def test_a_sweep_under_torchrun_runs_every_trial_on_all_ranks():
    model = own("model", "Eventful", event="raise", rank=1)[:-1]
    swept = (
        "+model.rank=1",
        "+model.at=0,9,-1",
        "distributed=ddp,fsdp",
        "report=false",
        "trainer.max_steps=12",
    )
    result = finish(
        start_forked("--multirun", *CPU, *model, *swept, "hydra.sweep.dir=sweep", ranks=2)
    )
    lines = [
        line
        for line in result.output.splitlines()
        if line.startswith(("[1/", "[2/", "[3/", "[4/", "[5/", "[6/"))
    ]
    assert ["failed" in line for line in lines] == [False, False, True, True, False, False], (
        result.output
    )
    assert "planted failure" in lines[2] and "rank1.log" in lines[2]
    runs = [Run(path.parent) for path in Path("sweep").glob("*/summary.json")]
    assert (
        sorted((r.summary["status"], r.summary["world_size"]) for r in runs)
        == [("failed", 2)] * 2 + [("finished", 2)] * 4
    )
