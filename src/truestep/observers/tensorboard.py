"""TensorBoard's event files."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.tensorboard import SummaryWriter

from truestep.contracts import Observer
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

    def on_end(self, summary: Mapping[str, Any]) -> None:
        step = summary["step"]
        for key, value in summary["test"].items():
            self._writer.add_scalar(key, value, step)
        for path in sorted(self._folder.path.glob("*.png")):
            with Image.open(path) as picture:
                pixels = np.asarray(picture.convert("RGB"))
            self._writer.add_image(f"report/{path.stem}", pixels, step, dataformats="HWC")
        self._writer.add_text("status", summary["status"], step)
        self._writer.close()
