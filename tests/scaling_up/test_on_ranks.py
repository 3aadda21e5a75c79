"""Forks, branches, spikes and muP under torchrun."""

from pathlib import Path

import pytest

from support import Run, assert_same_run, largest_difference, on_ranks
from support.scaling_up import named, some_text
from support.sweeps import SMALL, rows, trial

pytestmark = pytest.mark.slow
MODES = ("ddp", "zero", "fsdp")
CPU = ("device=cpu", "trainer.threads=1", "report=false")


def test_mup_and_skipping_give_one_ranks_result(train):
    gpt = (*some_text(), "model=gpt", "model.width=32", "model.depth=1", "trainer.max_steps=8")
    poisoned = named("task", "Poisoned", steps="[25,26]")
    studies = {
        "mup": (*gpt, "model.mup_base={width:8}", "trainer.clip_norm=0.1", "optimizer.eps=1e-4"),
        "spikes": (*SMALL, *poisoned, "trainer.max_steps=30", "trainer.skip_spikes=true"),
    }
    commands = [
        (*CPU, *overrides, f"distributed={mode}", f"hydra.run.dir={name}-{mode}")
        for name, overrides in studies.items()
        for mode in MODES
    ]
    statuses, output = on_ranks(2, commands)
    assert statuses == [[0] * 6] * 2, output
    for name, overrides in studies.items():
        alone = train(*overrides)
        for run in (Run(Path(f"{name}-{mode}")) for mode in MODES):
            assert largest_difference(run.weights, alone.weights) < 1e-5
            assert run.summary["spikes"] == ([25, 26] if name == "spikes" else [])
            assert run.logged("grad_norm") == pytest.approx(alone.logged("grad_norm"), rel=1e-4)


def test_forks_and_branches_are_bit_identical():
    common = (*CPU, *SMALL, "model.dropout=0.2", "scheduler=wsd", "scheduler.warmup_steps=2")
    grid = ("-m", *common, "distributed=zero", "trainer.max_steps=10,20")
    commands = [
        (*common, "distributed=fsdp", "checkpoint.keep_every=7", "hydra.run.dir=parent"),
        ("fork=parent/checkpoints/step-7.pt", "hydra.run.dir=fork"),
        (*grid, "hydra.sweep.dir=grid"),
        (*grid, "hydra/sweeper=branching", "hydra.sweep.dir=sweep"),
    ]
    statuses, output = on_ranks(2, commands)
    assert statuses == [[0] * 4] * 2 and "took 21 updates instead of 30" in output, output
    assert_same_run(Run(Path("fork")), Run(Path("parent")))
    for row in rows():
        assert_same_run(trial(row), trial(row, "grid"))
