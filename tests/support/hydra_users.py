"""Own code that uses Hydra's features. Run as a script, it is the plain Hydra to compare with."""

import json
import logging
import os
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from omegaconf import OmegaConf


def recording_model(in_features, out_features, where=None, tag=None, fail=False):
    """Build a model, and write its arguments and surroundings to Hydra's output folder."""
    import torch

    folder = HydraConfig.get().runtime.output_dir
    seen = {"where": where, "tag": tag, "folder": folder, "cwd": str(Path.cwd())}
    Path(folder, "seen.json").write_text(json.dumps(seen | {"colour": os.environ.get("COLOUR")}))
    logging.getLogger("mine").info("a line of mine")
    if fail:
        raise ValueError("planted failure")
    return torch.nn.Linear(in_features, out_features)


def echo(*args, **kwargs):
    return "echo", args, kwargs


def scaled_loss(outputs, targets, scale=1.0):
    import torch

    return scale * torch.nn.functional.cross_entropy(outputs, targets)


class Diary(Callback):
    def __init__(self, file):
        self.file = Path(file)

    def note(self, line):
        with self.file.open("a") as file:
            print(line, file=file)

    def on_run_start(self, config, **_):
        self.note("run start")

    def on_run_end(self, config, **_):
        self.note("run end")

    def on_multirun_start(self, config, **_):
        self.note("multirun start")

    def on_multirun_end(self, config, **_):
        self.note("multirun end")

    def on_job_start(self, config, **_):
        self.note(f"job start {config.seed}")

    def on_job_end(self, config, job_return, **_):
        self.note(f"job end {job_return.status.name}")


@hydra.main(str(Path(__file__).parents[2] / "conf"), "config", version_base="1.3")
def plain_hydra(config):
    folder = Path(HydraConfig.get().runtime.output_dir)
    (folder / "config.yaml").write_text(OmegaConf.to_yaml(config, resolve=True))


if __name__ == "__main__":
    plain_hydra()
