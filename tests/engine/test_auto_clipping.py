"""trainer.clip_norm=auto."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from support import TINY, assert_same_run
from support.engine import trainer_for
from support.sweeps import rows
from truestep.engine.clipping import Clipping

AUTO = (*TINY, "trainer.clip_norm=auto", "trainer.log_every=1")


def test_it_is_a_plain_loop_that_clips_at_a_quantile_of_the_last_norms():
    torch.manual_seed(0)
    model, x, y = nn.Linear(3, 1), torch.randn(40, 3), torch.randn(40, 1)
    reference, norms = copy.deepcopy(model), []
    settings = {"trainer.clip_norm": "auto", "optimizer.lr": 0.01, "trainer.batch_size": 4}
    trainer = trainer_for(model, (x, y), settings)
    optimizer = torch.optim.SGD(reference.parameters(), 0.01, momentum=0.9)
    for step in range(130):
        trainer.update()
        optimizer.zero_grad()
        batch = slice(step * 4 % 40, step * 4 % 40 + 4)
        nn.functional.mse_loss(reference(x[batch]), y[batch]).backward()
        limit = np.sort(norms[-100:])[len(norms[-100:]) // 5] if norms else np.inf
        norms.append(nn.utils.clip_grad_norm_(reference.parameters(), limit).item())
        optimizer.step()
    assert trainer.history.limit == pytest.approx(limit, rel=1e-4)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_phases_have_limits_of_their_own_which_a_zero_gradient_does_not_lower():
    clipping = Clipping("auto")
    for phase, norm in [("critic", 5.0), ("generator", 0.1), *[("critic", 0.0)] * 9]:
        clipping.remember(phase, norm)
    assert [clipping.limit(phase, 99.0) for phase in ("critic", "generator")] == [5.0, 0.1]


def test_it_resumes_exactly_whatever_the_micro_batches_and_is_drawn(train, resume, at_step):
    whole = train(*AUTO, report=True)
    at_step(7)
    assert_same_run(resume(train(*AUTO, expect=75)), whole)
    in_pieces = train(*AUTO, "trainer.micro_batch_size=5")
    assert len(set(limits := whole.logged("clip_norm"))) > 2
    assert in_pieces.logged("clip_norm") == pytest.approx(limits, rel=1e-4)
    assert (whole.path / "gradient_norm.png").exists() and not whole.summary["warnings"]


def test_a_run_can_change_to_it_and_back(train, resume):
    run = train(*TINY, "trainer.log_every=1")
    resume(run, "trainer.clip_norm=auto", "trainer.epochs=4")
    resume(run, "trainer.clip_norm=0.5", "trainer.epochs=5", "report=true")
    assert [line["step"] for line in run.lines if "clip_norm" in line] == list(range(19, 25))
    assert not run.summary["warnings"]


@pytest.mark.slow
def test_it_is_swept_beside_numbers(sweep):
    grid = ("trainer.clip_norm=0.1,1,auto,null", "optimizer.lr=0.01,1e20", "report=true")
    assert "with clipping at auto" in sweep(*TINY, *grid)
    assert [row["trainer.clip_norm"] for row in rows()[::2]] == ["0.1", "1.0", "auto", "null"]
    assert Path("sweep/clipped_updates.png").exists()
