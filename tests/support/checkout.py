"""A user's files in the working directory, which tests edit between commands."""

import importlib
import sys
from pathlib import Path

FILES = {
    "nets.py": '''"""A model."""
from pathlib import Path

from torch import nn


class Net(nn.Sequential):
    def __init__(self, in_features, out_features):
        width = int(Path(__file__).with_name("width.txt").read_text())
        super().__init__(nn.Linear(in_features, width), nn.Tanh(), nn.Linear(width, out_features))

    def forward(self, x):
        from parts.scaling import scaled

        return scaled(super().forward(x))
''',
    "parts/__init__.py": "",
    "parts/scaling.py": "from .constants import FACTOR\ndef scaled(x):\n    return FACTOR * x\n",
    "parts/constants.py": "FACTOR = 1.0\n",
    "parts/unused.py": "",
    "unused.py": "",
    "width.txt": "8",
    ".env": "TOKEN=hidden-token",
    "conf/experiment/unused.yaml": "",
    "conf/model/mine.yaml": "defaults: [custom]\n_target_: nets.Net\n",
    "conf/experiment/short.yaml": "# @package _global_\ndefaults: [sizes]\ntrainer: {epochs: 2}\n",
    "conf/experiment/sizes.yaml": "# @package _global_\ndata: {points: 120}\n"
    "trainer: {batch_size: 16}\n",
}
MINE = ("model=mine", "experiment=short")


def write(files):
    """Write files, and forget their modules, so that they are imported as in a new process."""
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    forget()


def edit(name="parts/constants.py", old="1.0", new="0.25"):
    assert old in Path(name).read_text()
    write({name: Path(name).read_text().replace(old, new)})


def forget():
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(Path.cwd())):
            del sys.modules[name]
    importlib.invalidate_caches()
