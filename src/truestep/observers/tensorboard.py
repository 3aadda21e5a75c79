"""TensorBoard's event files."""

from collections.abc import Mapping
from textwrap import indent
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.tensorboard import SummaryWriter

from truestep.observer import Observer
from truestep.observers.samples import decoded
from truestep.storage.run_folder import RunFolder


class TensorBoardLogger(Observer):
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        done = max((record["step"] for record in folder.metrics()), default=0)
        # TensorBoard hides what an earlier start logged after its last checkpoint.
        self._writer = SummaryWriter(str(folder.path / "tensorboard"), purge_step=done + 1)
        config = folder.config_file.read_text("utf-8")
        self._writer.add_text("config", f"```\n{config}```", done + 1)

    def on_record(self, record: Mapping[str, Any]) -> None:
        for key, value in record.items():
            if key != "step":
                self._writer.add_scalar(key, value, record["step"])

    def on_samples(self, step: int, samples: Mapping[str, Any], group: str = "samples") -> None:
        for name, sample in samples.items():
            if isinstance(value := decoded(sample), str):
                # Indented, or it would be read as Markdown.
                self._writer.add_text(f"{group}/{name}", indent(value, "    "), step)
            else:
                pixels = np.asarray(value)
                self._writer.add_image(f"{group}/{name}", pixels, step, dataformats="HWC")

    def on_end(self, summary: Mapping[str, Any]) -> None:
        step = summary["step"]
        for key, value in summary["test"].items():
            self._writer.add_scalar(key, value, step)
        self.on_samples(step, self._folder.final_details().get("samples", {}), "samples_of_best")
        for path in sorted(self._folder.path.glob("*.png")):
            with Image.open(path) as picture:
                pixels = np.asarray(picture.convert("RGB"))
            self._writer.add_image(f"report/{path.stem}", pixels, step, dataformats="HWC")
        self._writer.add_text("status", summary["status"], step)
        self._writer.close()
