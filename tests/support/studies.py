"""Runs that are written by hand, with any curves."""

import json
from pathlib import Path

import numpy as np
import yaml

STEPS = np.arange(1, 101)
FALLING = 1 + np.exp(-STEPS / 10)


def write_run(curve, *, training=None, status="finished", record=None, **keys):
    """Write a run under `runs`. A key is written as optimizer__lr."""
    config = {"seed": 0, "data": {"name": "csv"}, "trainer": {"batch_size": 8}}
    for key, value in keys.items():
        group, _, name = key.rpartition("__")
        (config.setdefault(group, {}) if group else config)[name] = value
    curve = np.atleast_1d(curve).tolist()
    lines = [{"step": step, "val/loss": value} for step, value in enumerate(curve, start=1)]
    for line, loss in zip(lines, [] if training is None else training, strict=False):
        line["train/loss"] = loss
    summary = {"status": status, "step": len(curve), "monitor": "val/loss", "monitor_mode": "min"}
    summary["best"] = min(lines, key=lambda line: line["val/loss"])
    Path("runs").mkdir(exist_ok=True)
    (folder := Path("runs", f"{len(list(Path('runs').iterdir())):03}")).mkdir()
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    (folder / "summary.json").write_text(json.dumps(summary))
    (folder / "run.json").write_text(json.dumps(record or {}))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder
