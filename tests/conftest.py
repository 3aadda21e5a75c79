import gc
import itertools
import os
import signal
import sys

import pytest
import torch

from support import Run, die
from support import checkout as user_files
from truestep.commands.cli import main
from truestep.engine.loop import Trainer

os.environ.update(
    TRANSFORMERS_VERBOSITY="error",  # its handler would write to an earlier test's stream
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_X_DISABLE_STATS="true",
    WANDB_X_DISABLE_META="true",
)
os.environ.pop("OMP_NUM_THREADS", None)
torch.set_num_threads(1)  # as tiny models get, so that references round alike


gc.set_threshold(50_000, 20, 20)  # spares thousands of walks through torch and transformers


def pytest_collection_modifyitems(items):
    """Start with the SLURM tests: they take turns and mostly wait, so the rest runs beside them."""
    items.sort(key=lambda item: "cluster" not in item.fixturenames)


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRUESTEP_CACHE", str(tmp_path / ".cache"))


@pytest.fixture
def cli(capsys):
    """Run a truestep command in this process, and check its exit status."""

    def run(*arguments, expect=0):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments], exiting=False)
        captured = capsys.readouterr()
        output = captured.out + captured.err
        assert status == expect, output
        assert expect != 2 or "Traceback" not in output
        return output

    return run


@pytest.fixture
def train(cli, tmp_path):
    numbers = itertools.count()

    def run(*overrides, folder=None, expect=0, report=False):
        folder = folder or tmp_path / f"run{next(numbers)}"
        fixed = [f"hydra.run.dir={folder}", f"report={report}", "device=cpu"]
        return Run(folder, expect, cli("train", *fixed, *overrides, expect=expect))

    return run


@pytest.fixture
def refused(train):
    """Return the message of a refused start, and check that it left no folder."""

    def run(*overrides):
        attempt = train(*overrides, expect=2)
        assert not attempt.path.exists()
        return attempt.output

    return run


@pytest.fixture
def resume(cli):
    def run(earlier, *overrides, expect=0):
        return Run(
            earlier.path, expect, cli("train", f"resume={earlier.path}", *overrides, expect=expect)
        )

    return run


@pytest.fixture
def at_step(monkeypatch):
    """Make the next run that reaches a step receive a signal right after that update."""
    planned, update = {}, Trainer.update

    def update_then_act(trainer, *observers):
        update(trainer, *observers)
        if observers:  # which a rehearsal has none of
            planned.pop(trainer.history.step, lambda: None)()

    monkeypatch.setattr(Trainer, "update", update_then_act)

    def plan(step, number=signal.SIGTERM):
        planned[step] = die if number == signal.SIGKILL else lambda: signal.raise_signal(number)

    return plan


@pytest.fixture
def checkout(monkeypatch):
    """Write a user's model and configs to the working directory."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # which goes by whole seconds
    user_files.write(user_files.FILES)
    yield
    user_files.forget()


@pytest.fixture
def sweep(cli):
    def run(*overrides, folder="sweep", expect=0):
        fixed = ("report=false", "device=cpu", f"hydra.sweep.dir={folder}")
        return cli("train", "--multirun", *fixed, *overrides, expect=expect)

    return run
