"""What commit 562bb41 wrote opens and goes on, with the results that it would have given."""

import csv
import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from support import ROOT, Run, contents
from truestep import UsageError

SAVED = ROOT / "tests/fixtures/release_562bb41"
OUTCOMES = json.loads((SAVED / "outcomes.json").read_text())
FILES = {
    "table_with_ema": "plain.csv",
    "time_of_day": "times.csv",
    "category_none": "none.csv",
    "cyrillic_table": "cyrillic.csv",
    "cyrillic_text": "cyrillic.txt",
}


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path):
    shutil.copytree(SAVED, tmp_path, dirs_exist_ok=True)


def close(expected):
    return pytest.approx(expected, rel=1e-4, abs=1e-6)


def assert_ends_as(run, expected):
    assert (run.summary["status"], run.summary["step"]) == (expected["status"], expected["step"])
    for key in ("last", "best", "test"):
        assert run.summary[key] == close(expected[key]), key


def predicted(cli, name):
    cli("predict", name, FILES[name], "--out", "out.npy")
    return np.load("out.npy")[:2].flatten()[:6].tolist()


def assert_is_usable(cli, run):
    best = {key: value for key, value in run.summary["best"].items() if key != "step"}
    assert json.loads(cli("evaluate", run.path, "--json")) == close(best)
    cli("export", run.path, "--format", "pt2", "--out", "model.pt2")
    sidecar = json.loads(Path("model.pt2.json").read_text())
    assert sidecar["label_map"] == run.checkpoint("best")["label_map"]


def test_a_finished_run_predicts_exports_and_is_made_longer(cli, resume):
    run, expected = Run(Path("table_with_ema")), OUTCOMES["finished table"]
    assert predicted(cli, "table_with_ema") == close(expected["outputs"])
    scores = json.loads(cli("evaluate", run.path, "--data", "plain.csv", "--json"))
    rows = list(csv.DictReader(Path("plain.csv").read_text().splitlines()))
    labels = [run.checkpoint()["label_map"].index(row["kind"]) for row in rows]
    loss = torch.nn.functional.cross_entropy(torch.tensor(np.load("out.npy")), torch.tensor(labels))
    assert scores["test/loss"] == close(loss.item())
    assert "Finished, at step 12" in cli("report", run.path)
    assert "already finished" in resume(run).output

    resume(run, "data.path=plain.csv", "trainer.epochs=5")
    assert_ends_as(run, OUTCOMES["table_with_ema"])
    assert_is_usable(cli, run)


@pytest.mark.parametrize(
    ("name", "is_reported"),
    [
        pytest.param("time_of_day", False, marks=pytest.mark.slow),
        pytest.param("category_none", False, marks=pytest.mark.slow),
        pytest.param("cyrillic_table", True, marks=pytest.mark.slow),
        pytest.param("cyrillic_text", True, marks=pytest.mark.slow),
        ("ignored_label", True),
        pytest.param("float64_items", False, marks=pytest.mark.slow),
    ],
)
def test_a_run_keeps_the_reading_with_which_it_began(cli, resume, at_step, name, is_reported):
    run = Run(Path(name))
    earlier, stored = run.lines, run.checkpoint()
    if is_reported:
        assert "Interrupted, at step 7" in cli("report", name)
    at_step(9)  # so that it also resumes from a checkpoint of today
    resume(run, *([f"data.path={FILES[name]}"] if name in FILES else []), expect=75)
    resume(run)
    assert run.lines[: len(earlier)] == earlier
    assert run.checkpoint()["label_map"] == stored["label_map"]
    assert_ends_as(run, OUTCOMES[name])
    assert_is_usable(cli, run)
    if "outputs" in OUTCOMES[name]:
        assert predicted(cli, name) == close(OUTCOMES[name]["outputs"])


@pytest.mark.slow
def test_a_run_of_two_ranks_goes_on_with_one(cli, resume):
    run = resume(Run(Path("two_ranks")))
    assert run.summary["step"] == 18
    assert_is_usable(cli, run)


@pytest.mark.parametrize(
    ("name", "command", "extension"),
    [
        pytest.param("sweep", "SWEEP", "seed=2", marks=pytest.mark.slow),
        ("own_sweep", "OWN_SWEEP", "++model.width=5"),
    ],
)
def test_a_half_done_sweep_is_finished_and_extended(cli, name, command, extension):
    arguments = runpy.run_path("write.py")[command].split()
    finished = Path(name, next(iter(OUTCOMES[name])))
    before = contents(finished / "checkpoints")
    assert "1 interrupted" in cli("report", name)
    assert cli("train", *arguments).count("finished earlier") == 1
    assert {file.parent.name for file in Path(name).glob("*/config.yaml")} == set(OUTCOMES[name])
    for trial, expected in OUTCOMES[name].items():
        assert_ends_as(Run(Path(name, trial)), expected)

    cli("train", *arguments, extension)
    rows = list(csv.DictReader(Path(name, "sweep.csv").read_text().splitlines()))
    assert len(rows) == len(OUTCOMES[name]) * 3 // 2
    assert {row["status"] for row in rows} == {"finished"}
    assert contents(finished / "checkpoints") == before


@pytest.mark.parametrize(
    ("folder", "outcome"),
    [pytest.param("fresh", "program", marks=pytest.mark.slow), ("made_by_fit", "program, resumed")],
)
def test_a_program_written_against_the_release_gives_its_results(cli, folder, outcome):
    """Its task uses two names that became hooks. Each is refused until its user gives it up."""
    program = runpy.run_path("program.py", run_name="program")
    for name in ("score", "samples"):
        with pytest.raises(UsageError, match=f"Weighted.{name} is not a method"):
            program["main"](folder)
        delattr(program["Weighted"], name)
    result = program["main"](folder)
    for key, expected in OUTCOMES[outcome].items():
        is_measured = key in ("best", "test", "outputs", "plain")
        assert result[key] == (close(expected) if is_measured else expected), key
    assert "Finished, at step 12" in cli("report", folder)
