"""Noticing spikes, and skipping them."""

import copy
import html
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import truestep
from support import Run, assert_same_bits, assert_same_run, largest_difference, tiered
from support.scaling_up import named
from truestep.engine.history import Outcome
from truestep.engine.spikes import LONGEST_STREAK, Spikes
from truestep.reports.spikes import bursts_in
from truestep.storage.run_folder import RunFolder

SHORT = ("data.points=400", "model.width=8", "trainer.batch_size=16", "trainer.max_steps=40")
COMMON = (*SHORT, "trainer.clip_norm=null", "trainer.checks=false")
SKIP = "trainer.skip_spikes=true"


def poisoned(*steps, task="Poisoned", factor=1e3):
    return named("task", task, steps=f"[{','.join(map(str, steps))}]", factor=factor)


def flagged(losses, norms=None, fullness=lambda step: 1.0):
    spikes = Spikes()
    for step, loss in enumerate(losses):
        spikes.expect(step, None)
        spikes.judge(Outcome(loss, 1.0 if norms is None else norms[step], {}), fullness(step))
    return spikes.steps


@pytest.mark.parametrize("seed", range(5))
def test_noise_is_no_spike_but_a_jump_in_a_falling_loss_is(seed):
    rng, steps = np.random.default_rng(seed), np.arange(3000)
    falling = 2.5 + 8 * np.exp(-steps / 60) + 0.05 * rng.normal(size=3000)
    skewed = np.exp(-steps / 150) + rng.exponential(0.01, 3000)
    assert flagged(falling) == flagged(skewed) == flagged(-falling + 5) == []
    falling[[100, 101, 2500]] += [6, 6, 1.5]
    assert flagged(falling) == [100, 101, 2500]


def test_the_norm_alone_can_spike_and_a_short_batch_may_be_noisy():
    norms = [1.0] * 50 + [6.0] + [1.0] * 9
    assert flagged([1.0] * 60, norms) == [50]
    assert flagged([1.0] * 60, norms, lambda step: 1 / 16 if step == 50 else 1) == []


def test_a_lasting_rise_becomes_the_new_level():
    assert flagged([1.0] * 50 + [9.0] * 100) == list(range(50, 50 + LONGEST_STREAK))


@pytest.mark.parametrize("poison", [1e4, float("nan")])
def test_skipping_equals_a_plain_loop_that_leaves_those_batches_out(poison):
    torch.manual_seed(0)
    x = torch.randn(240, 4)
    y, bad_rows = x.sum(1, keepdim=True), [163, 170, 229]  # in the updates 21, 22 and 29
    x[bad_rows] *= poison
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))
    y[bad_rows] *= 1e4
    plain = copy.deepcopy(model)
    optimizer = torch.optim.SGD(plain.parameters(), 0.02, momentum=0.9)
    for step in (step for step in range(30) if step + 1 not in (21, 22, 29)):
        optimizer.zero_grad()
        functional.mse_loss(plain(x[8 * step :][:8]), y[8 * step :][:8]).backward()
        optimizer.step()

    result = truestep.fit(
        model,
        torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 8),
        task=nn.MSELoss(),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.02, momentum=0.9),
        epochs=1,
        settings={"trainer.skip_spikes": True, "trainer.checks": False, "report": False},
    )
    assert largest_difference(model.state_dict(), plain.state_dict()) < 1e-5
    assert [line["skipped"] for line in result.history] == [0, 0, 3]
    spike = json.loads((result.folder / "details/spikes/29.json").read_text())
    assert spike["ids"] == list(range(224, 232)) and spike["worst"][0][0] == "item 229 of train"


SETUPS = {
    "adamw": ("trainer.ema_decay=0.9", "model.norm=batch", "trainer.clip_norm=auto"),
    "fp16": ("precision=fp16",),
    "lbfgs": ("optimizer._target_=torch.optim.LBFGS", "+optimizer.max_iter=2", "optimizer.lr=0.1"),
}


@pytest.mark.parametrize("setup", tiered(list(SETUPS), ["adamw"]))
def test_a_skipped_update_leaves_all_as_it_was(train, setup):
    kept = (*SHORT, "trainer.checks=false", "checkpoint.keep_every=1", "scheduler=constant")
    run = train(*kept, *SETUPS[setup], *poisoned(30), SKIP)
    assert run.summary["spikes"] == [30] and "Skipped step 30" in run.output
    before, after = run.checkpoint("step-29"), run.checkpoint("step-30")
    for part in ("model", "optimizer", "ema", "scaler", "clipping"):
        assert_same_bits(before.get(f"{part}_state_dict"), after.get(f"{part}_state_dict"), part)


def test_only_the_phase_that_spikes_is_skipped(train):
    run = train(*COMMON, "checkpoint.keep_every=1", *poisoned(30, task="PoisonedPhase"), SKIP)
    before, after = (run.checkpoint(f"step-{step}")["model_state_dict"] for step in (29, 30))
    assert {key for key in before if before[key].equal(after[key])} == {"head.weight", "head.bias"}


def test_a_run_without_spikes_is_bit_identical(train):
    plain, skipping = train(*COMMON, "model.dropout=0.2"), train(*COMMON, "model.dropout=0.2", SKIP)
    assert_same_bits(plain.weights, skipping.weights)
    assert skipping.logged("skipped") == [0] * 4 and not plain.logged("skipped")


@pytest.mark.parametrize("stop", tiered([24, 25, 26], [25]))
def test_it_resumes_exactly(train, resume, at_step, stop):
    overrides = (*COMMON, "model.dropout=0.2", *poisoned(25, 26, 33), SKIP)
    at_step(stop)
    run = resume(train(*overrides, expect=75))
    assert_same_run(run, train(*overrides))
    assert run.summary["spikes"] == [25, 26, 33]
    assert len(list(run.path.glob("details/spikes/*"))) == 3


def test_a_loss_that_stays_not_finite_still_ends_the_run(train):
    run = train(*COMMON, *poisoned(*range(5, 41), factor="nan"), SKIP, expect=3)
    assert f"At step {5 + LONGEST_STREAK} the loss is not finite" in run.summary["reason"]


def test_the_report_marks_a_spike_and_its_command_skips_it(train, cli):
    overrides = (*COMMON, *poisoned(25, 26), "checkpoint.keep_every=10")
    run = train(*overrides, report=True)
    assert "spiked at steps 25, 26" in run.output
    assert_same_run(run, train(*overrides))  # looking at the examples leaves no trace
    page = (run.path / "report.html").read_text()
    assert "Step 25 to 26" in page and "The 16 examples of its batch" in page
    command = shlex.split(html.unescape(re.search(r"<pre>(truestep train fork.*)</pre>", page)[1]))
    assert command[2].endswith("step-20.pt")
    cli(*command[1:], "hydra.run.dir=fork", "report=false")
    assert_same_bits(Run(Path("fork")).weights, train(*overrides, SKIP).weights)


def test_a_forks_report_goes_to_the_parent_for_a_spike_from_before_it(train, cli):
    parent = train(*COMMON, *poisoned(25), "checkpoint.keep_every=10")
    cli("train", f"fork={parent.path}/checkpoints/step-30.pt", "hydra.run.dir=fork")
    (burst,) = bursts_in(RunFolder(Path("fork")), Run(Path("fork")).summary)
    assert f"{parent.path.name}/checkpoints/step-20.pt" in burst.command
    parent.path.rename("elsewhere")
    assert bursts_in(RunFolder(Path("fork")), Run(Path("fork")).summary)[0].command is None
