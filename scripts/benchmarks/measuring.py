"""Running a command as a user would, and what it cost."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass
class Cost:
    seconds: float
    peak_mib: float
    folder: Path
    output: str

    @property
    def summary(self) -> dict[str, Any]:
        return json.loads((self.folder / "summary.json").read_text())

    @property
    def ms_per_update(self) -> float:
        return 1e3 * self.summary["train_seconds"] / self.summary["step"]


def measure(*arguments: str, folder: Path = Path()) -> Cost:
    """Of `python ARGUMENTS`, run in `folder`."""
    with tempfile.TemporaryFile("w+") as output:
        began = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *arguments], stdout=output, stderr=output, cwd=folder
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        output.seek(0)
        text = output.read()
    if status:
        sys.exit(text)
    peak_mib = usage.ru_maxrss / 2 ** (20 if sys.platform == "darwin" else 10)
    return Cost(seconds, peak_mib, folder, text)


def train(scratch: Path, overrides: str, ranks: int = 1) -> Cost:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    torchrun = f"-m torch.distributed.run --standalone --nproc_per_node={ranks} " * (ranks > 1)
    aim = f"hydra.{'sweep' if '--multirun' in overrides else 'run'}.dir={folder}"
    return measure(
        *f"{torchrun}-m truestep train device=cpu {overrides} {aim}".split(), folder=folder
    )
