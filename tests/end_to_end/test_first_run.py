import json
import os
import pty
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import yaml

from support import ROOT, Run, environment, finish, start


def test_the_default_run():
    result = finish(start())
    (folder,) = Path("outputs").iterdir()
    run = Run(folder)
    assert result.status == 0 and run.summary["last"]["val/accuracy"] >= 0.98
    banner = "\n".join(result.output.splitlines()[:5])
    assert all(
        words in banner
        for words in ("device ", "precision fp32", "17,283 parameters", "990 updates")
    )
    assert result.output.splitlines()[-1] == f"Report: {folder}/report.html"
    assert len(result.output.splitlines()) < 25 and not re.search("arning|\x1b|\r", result.output)

    assert run.summary["status"] == "finished" and run.summary["world_size"] == 1
    assert run.checkpoint()["config"] == yaml.safe_load((folder / "config.yaml").read_text())
    assert run.checkpoint()["epoch"] == 30 and run.checkpoint()["label_map"] == [
        "arm 0",
        "arm 1",
        "arm 2",
    ]
    (first,) = json.loads((folder / "run.json").read_text())["starts"]
    assert first["command"].endswith("train.py") and first["versions"]["torch"]
    assert sorted(np.concatenate(list(np.load(folder / "split.npz").values()))) == list(range(3000))
    figures = {
        "decision_regions",
        "precision_recall",
        "loss",
        "metrics",
        "learning_rate",
        "gradient_norm",
        "confusion_matrix",
    }
    assert {path.stem for path in folder.glob("*.png")} == figures
    assert (folder / "report.html").read_text().count("data:image/png") == len(figures)


@pytest.mark.slow
def test_amp_reaches_the_same_accuracy(train):
    assert train("optimizer=adamw", "precision=amp").summary["last"]["val/accuracy"] >= 0.98


def test_the_commit_and_its_state_are_recorded(train):
    Path("notes").write_text("a")
    git = ["git", "-c", "user.name=t", "-c", "user.email=t@example.org"]
    for words in ("init -q", "add notes", "commit -qm first"):
        subprocess.run([*git, *words.split()], check=True)
    Path("notes").write_text("b")
    record = json.loads((train("trainer.max_steps=1").path / "run.json").read_text())
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    assert record["starts"][0]["git"] == {"commit": commit, "dirty": True, "changed": ["notes"]}


@pytest.mark.slow
def test_a_terminal_gets_a_bar():
    reader, terminal = pty.openpty()
    command = [sys.executable, ROOT / "train.py", "report=false", "trainer.epochs=5"]
    process = subprocess.Popen(
        command, stdout=terminal, env=environment(TERM="xterm", COLUMNS="120")
    )
    os.close(terminal)
    shown = b""
    with open(reader, "rb", buffering=0) as screen:  # noqa: PTH123
        while b"Run folder" not in shown:
            shown += screen.read(4096)
        assert process.wait(60) == 0
    assert re.search(r"━.*165/165 +loss [\d.]+ .* lr .*/s .* left", shown.decode())
    assert b"step 165/165" not in shown


@pytest.mark.slow
def test_the_wheel_trains_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall("site")
    program = (
        "import truestep.commands.cli as c, truestep.config.compose as f; print(f.CONF); c.main()"
    )
    command = [sys.executable, "-c", program, "train", "trainer.max_steps=2", "hydra.run.dir=run"]
    output = subprocess.check_output(
        command, text=True, env=environment(PYTHONPATH=str(tmp_path / "site"))
    )
    assert (
        output.startswith(str(tmp_path / "site/truestep/conf")) and Path("run/report.html").exists()
    )
