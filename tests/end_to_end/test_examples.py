import os
import runpy
from importlib.util import find_spec
from pathlib import Path

import pytest

from support import ROOT
from support.tables import write_clean

EXAMPLES = ROOT / "examples"


@pytest.fixture
def beside_the_examples(monkeypatch):
    monkeypatch.chdir(EXAMPLES)


def test_own_model(train, tmp_path, beside_the_examples):
    data = ("data=csv", f"data.path={write_clean(tmp_path / 'birds.csv')}", "data.target=species")
    run = train(*data, "model=custom", "model._target_=own_model.ResidualNet", "+model.width=32")
    assert run.summary["best"]["val/accuracy"] > 0.9 and len(run.weights["entry.weight"]) == 32


def test_sequences(train, cli, beside_the_examples):
    assert train("experiment=sequences").summary["test"]["test/accuracy"] > 0.98
    assert "Healthy" in cli("doctor", "experiment=sequences")


def test_notebook():
    cell = runpy.run_path(str(EXAMPLES / "notebook.py"))
    assert (
        cell["result"].test["test/rmse"] < 0.05
        and Path(cell["result"].folder, "report.html").exists()
    )


@pytest.mark.skipif(
    not (os.environ.get("TRUESTEP_SLOW") and find_spec("transformers")),
    reason="downloads DistilBERT: install transformers and set TRUESTEP_SLOW=1",
)
def test_fine_tune(train, beside_the_examples):
    assert train("experiment=fine_tune").summary["best"]["val/accuracy"] > 0.9
