"""What commit 0c26845 wrote opens and goes on, with the results that it would have given."""

import csv
import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import truestep
from support import ROOT, Run, checkout, contents
from truestep.storage import provenance
from truestep.utils.keys import flatten

SAVED = ROOT / "tests/fixtures/release_0c26845"
OUTCOMES = json.loads((SAVED / "outcomes.json").read_text())
WRITTEN = runpy.run_path(str(SAVED / "write.py"))
RUNS, INPUTS, SWEEPS = WRITTEN["INTERRUPTED"], WRITTEN["INPUTS"], WRITTEN["SWEEPS"]
moved = WRITTEN["moved"]
SLOW_RUNS = ("virtual_ranks", "replayed_stream", "language_model")

# What the release inferred about the user's objects, as paths into a checkpoint's `preprocessing`.
INFERRED = {
    "replayed_stream": {"loss_usage/divisor/kind": "labels"},
    "stream_with_state": {
        "loss_usage/divisor/kind": "labels",
        "loss_usage/divisor/ignore_index": 0,
        "encoding/streams/train/has_exact_state": True,
    },
    "trainable_only": {
        "loss_usage/divisor/kind": "shifted_labels",
        "loss_usage/metrics": "language_model",
    },
    "closure_and_casts": {
        "casts": {"inputs": "float32", "targets": "float32"},
        "encoding/inputs_as": "one",
    },
    "padded_dicts": {
        "loss_usage/divisor/kind": "mask",
        "loss_usage/divisor/mask": 1,
        "loss_usage/metrics": "regression",
        "collates_whole": True,
    },
}


@pytest.fixture(autouse=True)
def _as_if_truestep_were_committed(monkeypatch):
    """A sweep refuses to go on if truestep's own source has edits that it didn't begin with."""
    monkeypatch.setattr(provenance, "_originals_in_git", dict)
    provenance.own_edits.cache_clear()
    yield
    provenance.own_edits.cache_clear()


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    shutil.copytree(SAVED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    checkout.forget()


@pytest.fixture
def program(monkeypatch):
    """The names in the script that called `fit`."""
    monkeypatch.syspath_prepend(Path.cwd())
    return runpy.run_path("program.py")


def slow(name):
    return pytest.param(name, marks=pytest.mark.slow)


def close(expected):
    """Allow for another processor's rounding in every float, at any depth."""
    if isinstance(expected, dict):
        return {key: close(value) for key, value in expected.items()}
    if isinstance(expected, list):
        return [close(value) for value in expected]
    return pytest.approx(expected, rel=1e-4, abs=1e-6) if isinstance(expected, float) else expected


def assert_ends_as(run, expected):
    assert {key: run.summary[key] for key in expected} == close(expected)


def assert_inferred(run, name):
    preprocessing = run.checkpoint()["preprocessing"]
    for path, expected in INFERRED.get(name, {}).items():
        value = preprocessing
        for key in path.split("/"):
            value = value[key]
        assert value == expected, path


def assert_keeps_its_keys(run, stored):
    now = run.checkpoint()
    assert now.keys() >= stored.keys()
    assert flatten(now["preprocessing"]).keys() >= flatten(stored["preprocessing"]).keys()


def assert_trials_end_as(sweep, stage):
    """A new trial's name ends in a digest of its data's path, so only the words are compared."""
    found, expected = WRITTEN["trials"](sweep), OUTCOMES[sweep][stage]
    assert [name[:-8] for name in found] == [name[:-8] for name in expected]
    assert list(found.values()) == close(list(expected.values()))


def assert_is_extended_and_compared(cli, sweep):
    """Trials of the release and of today must count as seeds of one setting."""
    cli("train", *SWEEPS[sweep].split(), WRITTEN["MORE_SEEDS"][sweep])
    assert_trials_end_as(sweep, "extended")
    rows = csv.DictReader(Path(sweep, "sweep.csv").read_text().splitlines())
    assert {row["run"] for row in rows} == set(WRITTEN["trials"](sweep))

    compared = json.loads(cli("compare", sweep, "--format", "json"))
    expected = OUTCOMES[sweep]["compared"]
    assert compared["winner"] == expected["winner"]
    for ours, theirs in zip(compared["settings"], expected["settings"], strict=True):
        for key in ("name", "count", "mean"):
            assert ours[key] == close(theirs[key]), key


def evaluated(cli, *arguments):
    """Return the scores, which are printed before any warning."""
    return json.JSONDecoder().raw_decode(cli("evaluate", *arguments, "--json"))[0]


def edit_the_model():
    checkout.edit("stored_net.py", "SCALE = 1.0", "SCALE = 0.5")


def test_ls_lists_every_run(cli):
    keys = ("status", "step", "monitor", "score")
    listed = json.loads(cli("ls", ".", "--json"))
    assert {run["folder"]: {key: run[key] for key in keys} for run in listed} == OUTCOMES["listed"]


@pytest.mark.parametrize("name", [slow(name) if name in SLOW_RUNS else name for name in RUNS])
def test_an_interrupted_run_is_evaluated_predicts_resumes_and_is_extended(cli, resume, name):
    run, expected = Run(Path(name)), OUTCOMES[name]
    stored = run.checkpoint()
    assert_inferred(run, name)
    data = ["--data", "words.txt"] if moved(name) else []
    assert evaluated(cli, name, *data) == close(expected["evaluated"])
    if name in INPUTS:
        cli("predict", name, INPUTS[name], "--out", "out.npy")
        assert np.load("out.npy").flatten()[:6].tolist() == close(expected["outputs"])

    output = resume(run, *moved(name), "report=false").output
    assert "Resuming at step 7" in output and "starts fresh" not in output
    assert run.lines == close(expected["lines"])
    assert_ends_as(run, expected["resumed"])
    assert_inferred(run, name)
    assert_keeps_its_keys(run, stored)
    assert run.weights.keys() == stored["model_state_dict"].keys()

    assert_ends_as(resume(run, WRITTEN["longer"](name)), expected["extended"])


@pytest.mark.slow
@pytest.mark.parametrize("name", [*INFERRED, "phases", "hooks"])
def test_a_rerun_infers_and_ends_as_the_release_did(cli, name):
    cli("rerun", name, "report=false", "hydra.run.dir=again")
    again = Run(Path("again"))
    assert_inferred(again, name)
    assert again.lines == close(OUTCOMES[name]["lines"])
    assert_ends_as(again, OUTCOMES[name]["resumed"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["closure_and_casts", "trainable_only", "replayed_stream"])
def test_an_exported_model_gives_the_releases_outputs(cli, name):
    cli("export", name, "--format", "pt2", "--out", "model.pt2")
    inputs = torch.tensor(np.load(INPUTS[name]))
    inputs = inputs.float() if inputs.is_floating_point() else inputs
    outputs = torch.export.load("model.pt2").module()(inputs)
    assert outputs.flatten()[:6].tolist() == close(OUTCOMES[name]["outputs"])


@pytest.mark.slow
def test_samples_are_kept_and_taken_again_after_a_resume(resume):
    samples = Path("hooks/details/samples")
    before = contents(samples)
    assert_ends_as(resume(Run(Path("hooks"))), OUTCOMES["hooks"]["resumed"])
    assert before.items() <= contents(samples).items()
    assert {file.stem for file in samples.iterdir()} == {"1", "2", "5", "9"}
    page = Path("hooks/report.html").read_text()
    for file in samples.iterdir():
        assert json.loads(file.read_text())["map"]["png"] in page


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("phases", "Interrupted, at step 7"),
        ("folds", "No setting has finished"),
        ("halving", "stopped at step 9"),
    ],
)
def test_a_report_is_written(cli, name, expected):
    assert expected in cli("report", name)
    assert Path(name, "report.html").exists()


def test_the_copy_of_the_code_runs_after_the_users_file_was_edited(cli, resume):
    run, expected = Run(Path("code_copy")), OUTCOMES["code_copy"]
    stored = run.summary
    assert "code has changed" not in cli("evaluate", run.path)
    edit_the_model()
    assert "code has changed since this run: stored_net.py" in cli("evaluate", run.path, expect=2)
    assert evaluated(cli, run.path, "--code", "current") == close(expected["edited"])
    best = {key: value for key, value in stored["best"].items() if key != "step"}
    assert evaluated(cli, run.path, "--code", "saved") == close(best)

    cli("rerun", run.path, "hydra.run.dir=again")
    assert_ends_as(Run(Path("again")), {key: stored[key] for key in expected["extended"]})
    assert_ends_as(resume(run, "trainer.epochs=5", "code=saved"), expected["extended"])


@pytest.mark.slow
def test_a_half_done_sweep_over_folds_is_finished_extended_and_compared(cli):
    before = contents("folds/fold-0-1aedf034/checkpoints")
    interrupted = Run(Path("folds/fold-1-a4dd5ac1"))
    stored = interrupted.checkpoint()
    cli("train", *SWEEPS["folds"].split())
    assert_keeps_its_keys(interrupted, stored)
    assert_trials_end_as("folds", "resumed")
    assert_is_extended_and_compared(cli, "folds")
    assert before and contents("folds/fold-0-1aedf034/checkpoints") == before


@pytest.mark.slow
def test_a_half_done_halving_sweep_goes_on_with_its_copy_and_is_extended(cli):
    arguments, original = SWEEPS["halving"].split(), Path("stored_net.py").read_text()
    edit_the_model()
    assert "changed since this sweep began: stored_net.py" in cli("train", *arguments, expect=2)
    cli("train", *arguments, "code=saved")
    assert_trials_end_as("halving", "resumed")

    checkout.write({"stored_net.py": original})
    assert_is_extended_and_compared(cli, "halving")


def test_an_interrupted_fit_is_loaded_and_resumed(program):
    expected, data = OUTCOMES["fit_with_hooks"], program["stored_data"]
    loaded = truestep.load("fit_with_hooks", program["stored_models"].Taught())
    assert loaded.predict(data.point(0)[None]).flatten().tolist() == close(expected["outputs"])
    assert loaded.evaluate(data.points()) == close(expected["evaluated"])

    earlier = Path("fit_with_hooks/metrics.jsonl").read_text()
    result = program["fit_with_hooks"]()
    assert (result.folder / "metrics.jsonl").read_text().startswith(earlier)
    assert_ends_as(Run(result.folder), expected["resumed"])


def test_a_finished_fit_is_loaded_recognised_and_repeated(program):
    expected, data = OUTCOMES["fit_with_collate"], program["stored_data"]
    loaded = truestep.load("fit_with_collate", program["stored_models"].Pooling())
    batch = data.pad(data.series()[:2])
    del batch["targets"]
    assert loaded.predict(batch).flatten().tolist() == close(expected["outputs"])
    assert loaded.evaluate(data.series()) == close(expected["evaluated"])

    stored, before = Run(Path("fit_with_collate")), contents("fit_with_collate/checkpoints")
    assert program["fit_with_collate"]().test == stored.summary["test"]
    assert contents("fit_with_collate/checkpoints") == before
    assert Run(program["fit_with_collate"]("fresh").folder).lines == close(stored.lines)
