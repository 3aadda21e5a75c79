"""What a large model must not cost. The benchmark has the figures; these count copies and calls."""

import ctypes
import gc
import json
import pickle
import re
import sys
import zipfile
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import TensorDataset

import truestep
from support import (
    TINY,
    Run,
    assert_same_bits,
    assert_same_run,
    call_on_ranks,
    finish,
    large,
    largest_difference,
    parity,
    start,
    steps,
    tiered,
)
from truestep.data.array_files import pickle_memmaps_by_name
from truestep.engine.loop import Trainer
from truestep.state import kept_tensors
from truestep.storage.checkpoint_files import read_checkpoint
from truestep.storage.state_dicts import load_weights

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
POINTS = TensorDataset(torch.linspace(-1, 1, 96).view(32, 3), torch.arange(32) % 2)
SIZES = []  # of micro-batches; the checks would put back a list that a model holds
QUIET = {"report": False, "device": "cpu"}


class LargestNewTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not (op.is_view or op._schema.is_mutable):
            self.size = max(self.size, result.numel())
        return result


@pytest.fixture
def all_is_large(monkeypatch):
    monkeypatch.setattr(kept_tensors, "COPIED_BYTES", 0)


def test_a_whole_run_and_its_resume_never_copy_a_large_frozen_weight(monkeypatch):
    monkeypatch.setattr(kept_tensors, "COPIED_BYTES", 2**14)
    model = nn.Sequential(nn.Linear(3, 256), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 2))
    model[1].requires_grad_(False)
    with LargestNewTensor() as largest:
        for observers in ([parity.StopAt(1)], []):
            result = truestep.fit(
                model, POINTS, epochs=3, folder="run", settings=QUIET, observers=observers
            )
    assert result.status == "finished" and 0 < largest.size < model[1].weight.numel()


@pytest.mark.parametrize("name", ["embedding_with_a_largest_norm", "tied_and_repeated_blocks"])
def test_the_checks_put_back_what_forward_writes_to_a_large_weight(all_is_large, name):
    checked = parity.fit(name, "checked")
    parity.assert_parity(checked, name)
    assert not checked.summary["warnings"]


@pytest.mark.parametrize("name", tiered(steps.WITH_REFERENCE, quick=["teacher"]))
def test_and_what_a_tasks_hooks_write(all_is_large, name):
    checked = steps.fit(name, "checked")
    assert_same_run(checked, steps.fit(name, "unchecked", {"trainer.checks": False}))
    assert not checked.summary["warnings"]


@pytest.mark.parametrize("export", [torch.Tensor.numpy, np.asarray, np.from_dlpack])
def test_and_what_forward_writes_through_numpy(all_is_large, export):
    if not export(torch.ones(1)).flags.writeable:
        pytest.skip("this NumPy can't write through it")

    class Banked(nn.Linear):
        def __init__(self):
            torch.manual_seed(0)
            super().__init__(3, 2)
            self.register_buffer("bank", torch.ones(3000, 3))

        def forward(self, x):
            if self.training:
                export(self.bank)[1] *= 0.5
            return super().forward(x + self.bank[1])

    checked, unchecked = (
        Run(truestep.fit(Banked(), POINTS, epochs=2, settings=QUIET | more).folder)
        for more in ({}, {"trainer.checks": False})
    )
    assert checked.weights["bank"][1].tolist() == [0.25] * 3
    assert_same_run(checked, unchecked)


def test_a_write_that_cannot_be_put_back_is_named(all_is_large):
    class Sly(nn.Linear):
        def forward(self, x):
            ctypes.memset(self.weight.data_ptr(), 0, 4)
            return super().forward(x)

    result = truestep.fit(Sly(3, 2), POINTS, epochs=1, settings=QUIET)
    assert "changed model.weight from outside PyTorch" in Run(result.folder).summary["warnings"][0]


@pytest.mark.slow
def test_faults_are_still_found_in_a_large_model(monkeypatch, cli):
    monkeypatch.setattr(kept_tensors, "COPIED_BYTES", 2**10)
    model = nn.Sequential(nn.Linear(3, 64), nn.Linear(64, 64), nn.Linear(64, 2), nn.Softmax(1))
    with pytest.raises(truestep.UsageError, match="from a softmax"):
        truestep.fit(model, POINTS, settings=QUIET)
    assert "no fault, 0 warnings" in cli("doctor", "data.points=120")


def test_without_checks_one_example_is_all_that_runs_before_training():
    SIZES.clear()
    model = nn.Linear(3, 2)
    model.register_forward_pre_hook(lambda _, inputs: SIZES.append(len(inputs[0])))
    settings = QUIET | {"trainer.checks": False, "data.val_fraction": 0.0}
    truestep.fit(model, POINTS, epochs=2, batch_size=32, settings=settings)
    assert SIZES == [1, 32, 32]


@pytest.mark.slow
def test_predict_does_not_import_the_compiler(train):
    """Which takes seconds, and as much memory as 17 million weights."""
    Path("row.csv").write_text("x,y\n0.5,0.5\n")
    arguments = ["predict", str(train(*TINY).path), "row.csv", "--out=out.csv", "--device=cpu"]
    Path("predicting.py").write_text(
        "import sys\nfrom truestep.commands.cli import main\n"
        f"print(main({arguments!r}, exiting=False), 'torch._dynamo' in sys.modules)"
    )
    assert finish(start(script="predicting.py")).output.split()[-2:] == ["0", "False"]


def resident_kib(file):
    sections = re.split(r"(?m)^(?=[0-9a-f]+-[0-9a-f]+ )", Path("/proc/self/smaps").read_text())
    return [int(re.search(r"Rss: +(\d+)", one)[1]) for one in sections if str(file) in one]


@on_linux
def test_loading_hands_back_the_pages_that_it_has_read(tmp_path):
    saved, model = nn.Linear(2048, 4096), nn.Linear(2048, 4096)
    torch.save(saved.state_dict(), file := tmp_path / "weights.pt")
    state = read_checkpoint(file)
    load_weights(model, state)
    assert resident_kib(file)[0] < saved.weight.nbytes / 1024 / 4
    for loaded in (model.state_dict(), state):  # the file gives them again
        assert_same_bits(loaded, saved.state_dict())


@pytest.mark.slow
@on_linux
def test_a_resumed_run_and_a_loaded_one_let_go_of_the_file(train, resume, at_step, monkeypatch):
    at_step(2)
    run, mapped, update = train(*TINY, "trainer.ema_decay=0.5", expect=75), [], Trainer.update

    def look_then_update(trainer, *observers):
        mapped.extend(resident_kib(run.path))
        update(trainer, *observers)

    monkeypatch.setattr(Trainer, "update", look_then_update)
    loaded = truestep.load(resume(run).path)
    gc.collect()
    assert loaded.model and not mapped + resident_kib(run.path)


def test_a_checkpoint_that_was_zipped_again_with_compression_gives_its_weights():
    torch.save({"weight": torch.arange(5000.0)}, "stored.pt")
    with (
        zipfile.ZipFile("stored.pt") as stored,
        zipfile.ZipFile("packed.pt", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in stored.namelist():
            packed.writestr(name, stored.read(name))
    assert read_checkpoint(Path("packed.pt"))["weight"].equal(torch.arange(5000.0))


@pytest.mark.slow
def test_ranks_neither_pickle_nor_hold_a_checkpoint_and_large_layers_are_sharded(train):
    common = ["model._target_=support.large.Flat", TINY[0], "device=cpu", "report=false"]
    common += ["optimizer=sgd", "optimizer.lr=0.01", "trainer.max_steps=4", "trainer.ema_decay=0.5"]
    commands = []
    for mode in ("ddp", "zero", "fsdp"):
        first = [*common, f"distributed={mode}", f"hydra.run.dir={mode}"]
        commands += [[*first, "trainer.max_minutes=1e-9"], first]
    ([main], [other]), output = call_on_ranks(2, large.train_and_watch, [(commands,)])
    assert main["statuses"] == other["statuses"] == [75, 0] * 3, output
    layer = 4 * large.WIDTH**2
    assert max(main["pickled"], other["pickled"]) < layer / 10
    assert main["held"] > 6 * layer and other["held"] < layer / 10

    whole = json.loads(Path("whole1.json").read_text())
    assert "borrowed.weight" in whole and "apart.weight" not in whole
    alone = train(*common)
    for mode in ("ddp", "zero", "fsdp"):
        assert largest_difference(Run(Path(mode)).weights, alone.weights) < 1e-5
        assert Run(Path(mode)).summary["test"] == pytest.approx(alone.summary["test"], abs=1e-5)


@pytest.mark.parametrize(("classes", "largest_micro_batch"), [(10, 16), (2**21, 4)])
def test_evaluation_takes_larger_micro_batches_only_while_they_are_small(
    classes, largest_micro_batch
):
    class Wide(nn.Linear):
        def forward(self, x):
            SIZES.append(len(x))
            return super().forward(x).expand(-1, classes)

    class First(truestep.Task):
        def loss(self, outputs, batch):
            return outputs[:, 0].square()

    SIZES.clear()
    settings = QUIET | {"trainer.checks": False, "trainer.max_steps": 1}
    model = Wide(3, 1)
    result = truestep.fit(model, POINTS, POINTS, task=First(), batch_size=4, settings=settings)
    truestep.load(result.folder, model, task=First()).predict(POINTS.tensors[0])
    assert max(SIZES) == largest_micro_batch


@pytest.mark.slow
def test_figures_cost_a_share_of_the_run(train, monkeypatch):
    monkeypatch.setattr("truestep.observers.samples.FREE_WORK", 0)
    common = (TINY[1], "trainer.batch_size=1000", "data.drop_last=true")
    longer = train(*common, "trainer.max_steps=20", report=True)
    regions = json.loads((longer.path / "details/final.json").read_text())["regions"]["winner"]
    assert 0.04 < 6 * len(regions) ** 2 / (3 * 20 * 1000) <= 0.05
    assert (longer.path / "decision_regions.png").exists()
    short = train(*common, "trainer.max_steps=2", report=True)
    assert "leaves out the decision regions" in short.output
    assert (short.path / "report.html").exists() and not (short.path / "details/regions").exists()


def test_a_memory_map_reaches_a_spawned_worker_by_its_name():
    np.save("x.npy", np.asfortranarray(np.arange(60_000).reshape(-1, 6)))
    whole = np.load("x.npy", mmap_mode="r")
    pickle_memmaps_by_name()
    for part in (whole, whole[100:9000], whole[::-2, 3]):
        sent = ForkingPickler.dumps(part)
        assert len(sent) < 1000 and np.array_equal(arrived := pickle.loads(sent), part)
        assert isinstance(arrived, np.memmap)
    assert np.array_equal(pickle.loads(ForkingPickler.dumps(whole + 1)), whole + 1)
