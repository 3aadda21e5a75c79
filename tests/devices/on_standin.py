"""Tests on the stand-in device. test_standin.py runs this file in a process of its own."""

import itertools
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.data import TensorDataset

import truestep
from support import (
    TINY,
    Run,
    assert_same_run,
    largest_difference,
    make_npz,
    parts,
    standin,
    steps,
    tiered,
)
from support.engine import trainer_for
from truestep.data import loader
from truestep.utils.devices import choose_device, widest_float

THERE = "device=auto"


@pytest.fixture
def has_float64():
    """Most tests run on the stricter device alone. Those that parametrize this run on both."""
    return False


@pytest.fixture(autouse=True)
def _auto_is_the_standin(has_float64, monkeypatch):
    import truestep.commands.doctor
    import truestep.run.saved_run  # noqa: F401

    def choose(name, *ranks):
        return choose_device(name, *ranks) if name == "cpu" else standin.DEVICE

    for name, module in list(sys.modules.items()):
        if name.startswith("truestep.") and hasattr(module, "choose_device"):
            monkeypatch.setattr(module, "choose_device", choose)
    read = loader._Slices.__getitem__  # pinned, as a DataLoader does for a GPU
    monkeypatch.setattr(loader._Slices, "__getitem__", lambda *a: read(*a).pin_memory())
    standin.state.has_float64 = has_float64
    widest_float.cache_clear()
    with standin.Factories(), torch.autograd.set_multithreading_enabled(False):
        yield
    for name, module in list(sys.modules.items()):  # those that were imported meanwhile
        if name.startswith("truestep.") and getattr(module, "choose_device", None) is choose:
            module.choose_device = choose_device


def set_up(kind):
    short = ("trainer.max_steps=4", "trainer.batch_size=8", "optimizer=sgd", "optimizer.lr=0.01")
    if kind == "text":
        Path("text.txt").write_text("to be or not to be, that is the question. " * 12)
        small = ("model=gpt", "model.depth=1", "model.width=8", "model.heads=2", "data.context=4")
        return "data=text", "data.path=text.txt", *small, *short
    if kind == "images":
        images = np.random.default_rng(0).integers(256, size=(40, 6, 6), dtype="u1")
        np.savez("images.npz", x=images, y=np.arange(40) % 2)
        small = ("model=cnn", "model.channels=[2]", "model.width=4")
        return "data=npz", "data.path=images.npz", *small, *short
    return *make_npz("data.npz", regression=kind == "regression")[0], "model.width=4", *short


KINDS = list(itertools.product(["classes", "regression", "images", "text"], [False, True]))


@pytest.mark.parametrize(("kind", "has_float64"), tiered(KINDS, quick=[("classes", False)]))
def test_a_run_resumes_agrees_with_the_cpu_and_can_be_used(train, resume, at_step, cli, kind):
    common = (*set_up(kind), "trainer.ema_decay=0.5", "trainer.micro_batch_size=4")
    whole = train(*common, THERE)
    assert whole.summary["device"] == "standin"
    assert largest_difference(whole.weights, train(*common).weights) < 1e-5
    at_step(2)
    assert_same_run(resume(train(*common, THERE, expect=75)), whole)

    scores = json.loads(cli("evaluate", whole.path, "--json"))
    assert scores["val/loss"] == pytest.approx(whole.summary["best"]["val/loss"])
    source = {"text": "to be", "images": "images.npz"}.get(kind, "x.npy")
    np.save("x.npy", np.ones((3, 5), "f4"))
    for device in ("auto", "cpu"):
        cli("predict", whole.path, source, f"--out={device}.npy", f"--device={device}")
    np.testing.assert_allclose(np.load("auto.npy"), np.load("cpu.npy"), atol=1e-5)


@pytest.mark.slow
def test_a_run_is_exported_by_the_command_and_from_the_device(train, cli):
    run, x = train(*set_up("classes"), THERE), torch.randn(3, 5)
    cli("export", run.path, "--format=pt2", "--out=command.pt2")
    loaded = truestep.load(run.path)
    loaded.model.to(standin.DEVICE)
    loaded.export("python.pt2")
    for file in ("command.pt2", "python.pt2"):
        torch.testing.assert_close(torch.export.load(file).module()(x), loaded.predict(x))


def test_a_module_that_a_task_holds_moves_with_the_model():
    class Distilling(truestep.Task):
        def __init__(self):
            self.teacher = nn.Linear(3, 2).requires_grad_(False)

        def loss(self, outputs, batch):
            return (outputs - self.teacher(batch.inputs)).square()

    data, settings = TensorDataset(torch.randn(16, 3), torch.zeros(16)), {"report": False}
    result = truestep.fit(nn.Linear(3, 2), data, task=Distilling(), epochs=2, settings=settings)
    assert (result.status, Run(result.folder).summary["device"]) == ("finished", "standin")


class AsOnMps(TorchFunctionMode):
    """Records what MPS gets wrong or refuses."""

    def __init__(self):
        super().__init__()
        self.is_safe = []

    def __torch_function__(self, func, _types, args=(), kwargs=None):
        if func is functional.batch_norm:
            self.is_safe.append(args[0].is_contiguous())
        if func is functional.scaled_dot_product_attention and kwargs["dropout_p"]:
            self.is_safe.append(args[0].requires_grad)
        return func(*args, **(kwargs or {}))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["images", "text"])
def test_neither_channels_last_nor_attention_dropout_without_a_graph_is_used(train, kind):
    with AsOnMps() as seen:
        train(*set_up(kind), "model.dropout=0.1", THERE)
    assert seen.is_safe and all(seen.is_safe)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extra", "has_float64"),
    [
        ("debug=layers", False),
        ("debug=profile", False),
        ("report=true", False),
        ("precision=fp16", True),  # GradScaler avoids float64 only on a device that is named mps
    ],
)
def test_the_instruments_run(train, extra):
    assert train(*TINY, "trainer.max_steps=12", THERE, extra).summary["status"] == "finished"


@pytest.mark.slow
def test_the_doctor_says_what_it_says_on_the_cpu(cli):
    outputs = [cli("doctor", "data.points=120", device) for device in (THERE, "device=cpu")]
    there, here = ([line.split()[:1] for line in output.splitlines()] for output in outputs)
    assert there == here and there.count(["ok"]) > 10


@pytest.mark.slow
@pytest.mark.parametrize("name", [*steps.WITH_REFERENCE, "corpus_score"])
def test_each_task_feature_agrees_with_the_cpu(name):
    there, here = (steps.fit(name, device, {"device": device}) for device in ("auto", "cpu"))
    assert there.summary["device"] == "standin"
    assert largest_difference(there.weights, here.weights) < 1e-4


def test_data_that_is_on_the_device_already_trains():
    x = torch.randn(16, 3).to(standin.DEVICE)
    model, settings = nn.Linear(3, 1), {"report": False}
    result = truestep.fit(model, TensorDataset(x, x[:, :1]), epochs=1, settings=settings)
    assert Run(result.folder).summary["device"] == "standin"
    run = truestep.load(result.folder, model)
    torch.testing.assert_close(run.predict(x).cpu(), model(x).cpu())


@pytest.mark.parametrize("kind", ["numpy", "on the device", "expanded"])
def test_items_of_any_kind_train_as_float32_tensors_do(kind):
    x = torch.randn(16, 1, generator=torch.Generator().manual_seed(0)).expand(16, 3)
    convert = {
        "numpy": lambda row: row.double().numpy(),
        "on the device": lambda row: row.to(standin.DEVICE),
        "expanded": lambda row: row,
    }[kind]

    def expanding(items):
        rows, targets = torch.utils.data.default_collate(items)
        return rows[:, :1].expand(-1, 3), targets

    def fit(convert, collate=None):
        torch.manual_seed(0)
        items = [(convert(row), 2 * row[0].item()) for row in x]  # with Python's floats
        data = torch.utils.data.DataLoader(items, 8, collate_fn=collate)
        return Run(truestep.fit(nn.Linear(3, 1), data, epochs=2, settings={"report": False}).folder)

    run = fit(convert, expanding if kind == "expanded" else None)
    assert run.summary["device"] == "standin"
    assert largest_difference(run.weights, fit(torch.clone).weights) < 1e-6


@pytest.mark.parametrize("has_float64", [False, True])
def test_an_update_waits_for_the_host_once():
    data = torch.randn(64, 3), torch.randint(0, 2, (64,))
    settings = {
        "trainer.micro_batch_size": 16,
        "trainer.clip_norm": "auto",
        "trainer.ema_decay": 0.5,
    }
    trainer = trainer_for(parts.plain(3, 2), data, settings, device=standin.DEVICE)
    trainer.update()
    before = standin.state.waits
    trainer.update()
    assert standin.state.waits - before == 1
