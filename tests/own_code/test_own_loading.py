"""Modules that take part in their own loading get what `load_state_dict(state_dict())` gives."""

import shutil

import pytest
import torch
from torch import nn
from torch.ao.quantization import FakeQuantize
from torch.utils.data import TensorDataset

import truestep
from support import Run, assert_same_bits, assert_same_run, parity

POINTS = TensorDataset(torch.linspace(-1, 1, 96).view(32, 3), torch.arange(32) % 2)
QUIET = {"report": False, "device": "cpu"}


class Versioned(nn.Linear):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *more):
        if metadata.get("version", 1) < 2:
            state[prefix + "weight"] = state[prefix + "weight"] / 4
        super()._load_from_state_dict(state, prefix, metadata, *more)


def versioned():
    torch.manual_seed(0)
    return nn.Sequential(Versioned(3, 4), FakeQuantize(eps=2**-6), Versioned(4, 2))


def fit(model, folder, settings=None, stop_at=None):
    common = {"epochs": 3, "batch_size": 16, "observers": [parity.StopAt(stop_at)]}
    settings = QUIET | {"trainer.checks": False} | (settings or {})
    return Run(truestep.fit(model, POINTS, folder=folder, settings=settings, **common).folder)


def strip_versions(file):
    checkpoint = torch.load(file)
    checkpoint["model_state_dict"] = dict(checkpoint["model_state_dict"])
    torch.save(checkpoint, file)


@pytest.mark.parametrize("settings", [{}, {"trainer.ema_decay": 0.5}])
def test_a_checkpoint_is_not_taken_for_an_older_version(settings):
    whole = fit(trained := versioned(), "whole", settings)
    fit(versioned(), "resumed", settings, stop_at=3)
    assert_same_run(fit(versioned(), "resumed", settings), whole)

    best = whole.checkpoint("best")
    saved, plain = best["ema_state_dict" if settings else "model_state_dict"], versioned()
    plain.load_state_dict(saved)
    for model in (plain, truestep.load("whole", versioned()).model):
        assert_same_bits(model.state_dict(), saved)
    assert trained[0].weight.equal(saved["0.weight"])  # its observer has seen the test split since
    assert float(trained[1].activation_post_process.eps) == 2**-6


def test_nor_is_one_that_holds_no_versions():
    fit(versioned(), "resumed", stop_at=3)
    strip_versions("resumed/checkpoints/last.pt")
    assert_same_bits(fit(versioned(), "resumed").weights, fit(versioned(), "whole").weights)


@pytest.mark.parametrize("source", ["wrapped", "old", "without", "run", "run without"])
def test_init_from_goes_by_the_files_versions(source):
    donor = versioned()
    state = nn.ModuleDict({"module": donor}).state_dict()
    if source == "old":
        state._metadata["module.0"]["version"] = 1
    torch.save(dict(state) if source == "without" else state, file := "weights.pt")
    if source.startswith("run"):
        file = fit(donor, "donor").path / "checkpoints/best.pt"
    if source == "run without":
        strip_versions(file)
    run = fit(versioned(), "run", {"init_from": str(file), "optimizer.lr": 0.0})
    assert run.weights["0.weight"].equal(
        donor[0].weight / (4 if source in ("old", "without") else 1)
    )


def test_a_tensor_that_a_module_keeps_does_not_change_with_the_file():
    class Adopting(nn.Linear):
        def __init__(self):
            super().__init__(3, 2)
            self.register_buffer("bank", torch.randn(5000))

        def _load_from_state_dict(self, state, prefix, *more):
            self.bank = state[prefix + "bank"]
            super()._load_from_state_dict(state, prefix, *more)

    first, other = fit(Adopting(), "first"), fit(Adopting(), "other")
    expected, loaded = first.weights["bank"], truestep.load("first", Adopting()).model
    shutil.copyfile(*(run.path / "checkpoints/best.pt" for run in (other, first)))
    assert loaded.bank.equal(expected) and not expected.equal(other.weights["bank"])
