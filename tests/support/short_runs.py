"""Runs of 12 updates on a few points, for tests that vary the model, the task or the data."""

import tempfile

import torch
from torch import nn
from torch.utils.data import TensorDataset

import truestep
from support import Run
from support.parity import StopAt

SETTINGS = {"optimizer": "sgd", "scheduler": "constant", "report": False, "device": "cpu"}
SETTINGS |= {"trainer.max_steps": 12, "trainer.clip_norm": None}


def points(count=48, seed=0):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, (x[:, 0] + x[:, 1] > 0).long())


def linear():
    return nn.Linear(4, 2)


def fit(make=linear, settings=None, *, train=None, val=None, stop_at=None, folder=None, **more):
    """Train what `make` builds from a fixed seed. `task` may be a class of tasks."""
    torch.manual_seed(0)
    if isinstance(more.get("task"), type):
        more["task"] = more["task"]()
    result = truestep.fit(
        make(),
        points() if train is None else train,
        points(20, seed=1) if val is None else val,
        folder=folder or tempfile.mkdtemp(dir="."),
        settings=SETTINGS | (settings or {}),
        observers=[StopAt(stop_at)],
        **{"batch_size": 16, "lr": 0.05} | more,
    )
    return Run(result.folder)


def resumed(make=linear, settings=None, *, at=5, **more):
    stopped = fit(make, settings, stop_at=at, **more)
    assert stopped.summary["status"] == "interrupted"
    return fit(make, settings, folder=stopped.path, **more)


def statuses(run):
    return {name: one["status"] for name, one in run.summary["guarantees"].items()}


def not_verified(run):
    return {name: status for name, status in statuses(run).items() if status != "verified"}


def reason(run, guarantee):
    return run.summary["guarantees"][guarantee]["reason"]
