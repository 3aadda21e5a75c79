"""Peak memory as data on the disk grows tenfold, and the start and the resume of large data.

python scripts/benchmarks/large_data.py [shards stream images billion replay]
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from measuring import measure, train
from PIL import Image

SOURCES = """
import json, pathlib, torch

class Lines(torch.utils.data.IterableDataset):
    def __init__(self, folder):
        self.folder = folder

    def __iter__(self):
        for file in sorted(pathlib.Path(self.folder).glob("*.jsonl")):
            for row in map(json.loads, file.open()):
                yield torch.tensor(row["x"]), row["y"]

class Billion(torch.utils.data.Dataset):
    def __len__(self):
        return 10**9

    def __getitem__(self, index):
        return torch.tensor([index / 1e9, index % 2.0]), index % 2

class Counting(torch.utils.data.IterableDataset):
    next = 0

    def __iter__(self):
        while True:
            self.next += 1
            yield torch.full([16], self.next % 2.0), self.next % 2

class WithState(Counting):
    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]
"""


def tenfold(name: str, scratch: Path, write: Callable[[Path, int], str], small: int) -> None:
    peaks = []
    for count in (small, 10 * small):
        (folder := scratch / str(count)).mkdir()
        peaks.append(train(scratch, f"{write(folder, count)} report=false").peak_mib)
        shutil.rmtree(folder)
    print(
        f"{name}: {peaks[0]:.0f} MiB, ten times as much {peaks[1]:.0f}: {peaks[1] / peaks[0]:.2f}×"
    )


def own(scratch: Path, name: str) -> str:
    (scratch / "sources.py").write_text(SOURCES)
    return f"data._target_=sources.{name}"


def shards(scratch: Path) -> None:
    def write(folder: Path, count: int) -> str:
        for number in range(count):
            np.random.default_rng(number).integers(65, size=10**7, dtype="u2").tofile(
                folder / f"{number}.bin"
            )
        data = f"data=text data.path={folder}/*.bin data.val_fraction={0.001 / count}"
        return f"{data} model=gpt model.depth=1 trainer.max_steps=50"

    tenfold("50 million tokens in 5 shards", scratch, write, 5)


def stream(scratch: Path) -> None:
    def write(folder: Path, count: int) -> str:
        for number in range(count):
            (folder / f"{number}.jsonl").write_text(
                f'{{"x": {[0.5] * 256}, "y": {number % 2}}}\n' * 4000
            )
        steps = f"trainer.max_steps={count * 4000 // 64}"
        return f"{own(scratch, 'Lines')} +data.folder={folder} data.classes=2 {steps}"

    tenfold("One pass over a stream of 8,000 rows", scratch, write, 2)


def images(scratch: Path) -> None:
    def write(folder: Path, count: int) -> str:
        for number in range(count):
            (own := folder / str(number % 10)).mkdir(exist_ok=True)
            Image.new("RGB", (32, 32), (number % 256, 25 * (number % 10), 0)).save(
                own / f"{number}.png"
            )
        data = f"data=images data.path={folder} data.size=224 data.val_fraction={32 / count}"
        return f"{data} model=cnn model.channels=[4] trainer.batch_size=16 trainer.max_steps=30"

    tenfold("2,000 images of 224 × 224", scratch, write, 2000)


def billion(scratch: Path) -> None:
    run = train(scratch, f"{own(scratch, 'Billion')} trainer.max_steps=10 report=false")
    size = sum(file.stat().st_size for file in run.folder.rglob("*")) / 2**20
    print(
        f"A billion items: 10 updates in {run.seconds:.0f} s, {run.peak_mib:.0f} MiB, "
        f"a folder of {size:.1f} MiB"
    )


def replay(scratch: Path) -> None:
    for name in ("Counting", "WithState"):
        run = train(
            scratch, f"{own(scratch, name)} data.classes=2 trainer.max_steps=2000 report=false"
        )
        trained = run.summary["train_seconds"]
        measure("-m", "truestep", "train", f"resume={run.folder}", "trainer.max_steps=2001")
        back = run.summary["train_seconds"] - trained
        print(f"{name}: 128,000 examples train in {trained:.1f} s; the way back takes {back:.2f} s")


if __name__ == "__main__":
    known = {part.__name__: part for part in (shards, stream, images, billion, replay)}
    if not set(sys.argv[1:]) <= set(known):
        sys.exit(__doc__)
    for chosen in sys.argv[1:] or known:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["PYTHONPATH"] = scratch
            known[chosen](Path(scratch))
