import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from support import finish, largest_difference, own, parts, patients, start


def planted(monkeypatch, middle):
    """A model whose `middle` is this function, on data in which row 31 alone is marked."""
    x = np.random.default_rng(0).uniform(1, 2, (64, 2)).astype("f4")
    x[31, 1] = 0
    np.savez("data.npz", x_train=x, y_train=np.arange(64) % 2, x_val=x[:8], y_val=np.arange(8) % 2)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(2))
            self.first = patients.Apply(lambda x: x * self.gain)
            self.middle, self.head = patients.Apply(middle), nn.Linear(2, 2)

        def forward(self, x):
            return self.head(self.middle(self.first(x)))

    monkeypatch.setattr(parts, "Net", Net, raising=False)
    return (
        "data=npz",
        "data.path=data.npz",
        *own("model", "Net"),
        "data.shuffle=false",
        "trainer.batch_size=8",
    )


@pytest.mark.parametrize("micro", [pytest.param("null", marks=pytest.mark.slow), 3])
@pytest.mark.parametrize(
    ("middle", "words"),
    [
        (torch.log, "first output that went bad is that of"),
        (torch.sqrt, "gradient first went bad in"),
    ],
)
def test_the_module_and_the_example_are_named(train, monkeypatch, middle, words, micro):
    run = train(
        *planted(monkeypatch, middle), f"trainer.micro_batch_size={micro}", expect=3, report=True
    )
    reason = run.summary["reason"]
    assert reason.startswith("At step 4") and f"{words} middle (Apply), for " in reason
    assert "x_train, row 31." in reason and "an operation in the model" in reason
    assert reason in run.output and "row 31" in (run.path / "report.html").read_text()


def test_the_data_is_blamed(train):
    overrides = ("data._target_=support.patients.data", "+data.change=gap", "model.dropout=0.5")
    reason = train(*overrides, expect=3).summary["reason"]
    assert (
        "hidden.0.0 (Linear), for item 123 of the dataset" in reason
        and "cause is the data" in reason
    )


def test_the_rate_is_blamed(train):
    reason = train("optimizer=sgd", "optimizer.lr=1e4", "trainer.clip_norm=null", expect=3).summary[
        "reason"
    ]
    assert "too high a learning rate" in reason and ("hidden." in reason or "head" in reason)


def test_fp16_is_blamed(train, monkeypatch):
    overrides = planted(monkeypatch, lambda x: 1e5 * x)
    reason = train(*overrides, "precision=fp16", expect=3).summary["reason"]
    assert "head (Linear)" in reason and "cause is fp16" in reason


GREEDY = """
import resource, torch

class Net(torch.nn.Linear):
    capped = False

    def forward(self, x):
        if self.training and len(x) > 8 and not Net.capped:  # 600 MB more than it has now
            Net.capped = True
            size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (size + 600 * 2**20, resource.RLIM_INFINITY))
        if Net.capped:
            torch.empty(len(x), 25 * 2**20, dtype=torch.uint8)
        return super().forward(x)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
@pytest.mark.slow
def test_a_real_allocation_failure(train, tmp_path):
    Path("greedy.py").write_text(GREEDY)
    common = ("optimizer=sgd", "trainer.max_steps=12", "report=false", "device=cpu")
    greedy = ("model._target_=greedy.Net", *common)
    auto, fixed = (
        start(*greedy, f"trainer.micro_batch_size={n}", f"hydra.run.dir={n}") for n in ("auto", 64)
    )
    auto, fixed = finish(auto, tmp_path / "auto"), finish(fixed, tmp_path / "64")
    assert auto.status == 0 and "micro-batches of 16" in auto.output, auto.output
    assert auto.checkpoint()["loader_state_dict"]["shrunk_to"] == 16
    assert (
        largest_difference(auto.weights, train("model._target_=torch.nn.Linear", *common).weights)
        < 1e-6
    )
    assert (
        fixed.status == 2
        and "Traceback" not in fixed.output
        and fixed.summary["status"] == "failed"
    )
    assert "micro_batch_size=auto" in fixed.output and "precision=amp" in fixed.output
    assert "adamw8bit" not in fixed.output, "no remedy for SGD"


@pytest.mark.parametrize("optimizer", ["adamw", pytest.param("sgd", marks=pytest.mark.slow)])
def test_the_found_rate_trains_the_spiral(cli, train, optimizer):
    output = cli("lr-find", f"optimizer={optimizer}", "device=cpu", "hydra.run.dir=found")
    suggestion = output.split()[-1]
    assert (
        suggestion
        == f"optimizer.lr={json.loads(Path('found/lr_find.json').read_text())['suggestion']:g}"
    )
    assert Path("found/lr_find.png").exists()
    found, default = (
        train(f"optimizer={optimizer}", *rate).summary["last"] for rate in ([suggestion], [])
    )
    assert found["val/accuracy"] >= default["val/accuracy"] - 0.01


@pytest.mark.slow
def test_no_rate_is_suggested_for_a_model_that_cannot_learn(cli):
    output = cli(
        "lr-find", "model._target_=support.patients.model", "+model.change=blind", expect=1
    )
    assert "did not fall" in output
