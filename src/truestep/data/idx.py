"""The IDX files of the MNIST family, gzipped or not."""

import math
import re
from pathlib import Path

import numpy as np

from truestep.data.arrays import Pair, assemble
from truestep.data.images.pixels import AugmentedConfig
from truestep.data.source import FileConfig, digest, existing_path, open_bytes
from truestep.data.spec import Data, DataRequest
from truestep.errors import UsageError, listed
from truestep.utils.options import Fraction, Names

DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
SPLIT_NAMES = {"train": "train", "val": "val|valid", "test": "t10k|test"}


class IdxConfig(FileConfig, AugmentedConfig):
    val_fraction: Fraction = 0.1
    labels: Names | None = None

    def load(self, request: DataRequest) -> Data:
        folder = existing_path(str(self.path))
        if not folder.is_dir():
            raise UsageError(f"data.path must be the folder with the IDX files, not {folder}.")
        found = {split: _find(folder, names) for split, names in SPLIT_NAMES.items()}
        if found["train"] is None:
            content = listed(sorted(entry.name for entry in folder.iterdir())) or "nothing"
            raise UsageError(
                f"{folder} has no file like train-images-idx3-ubyte or train-images-idx3-ubyte.gz. "
                f"It holds {content}."
            )
        pairs = {split: read_idx_pair(images) for split, images in found.items() if images}
        fingerprint = {"data.path": digest(a for pair in pairs.values() for a in (pair.x, pair.y))}
        return assemble(
            pairs, fingerprint, self.split_plan, request, self.augmentation, self.labels
        )


def _find(folder: Path, split_names: str) -> Path | None:
    pattern = re.compile(rf"(?<![a-z])({split_names})[-_.]images", re.IGNORECASE)
    files = [file for file in sorted(folder.iterdir()) if file.is_file() and file.name[0] != "."]
    files = [file for file in files if pattern.search(file.name)]
    if len({re.split("images", file.name.lower())[0] for file in files}) > 1:
        raise UsageError(
            f"{folder} holds several data sets ({listed([file.name for file in files])}). "
            "Put the one that you want in a folder of its own."
        )
    return files[0] if files else None


def read_idx_pair(images: Path) -> Pair:
    """The images in a file, with the labels in the file of the matching name."""
    start = images.name.lower().split("images")[0] + "labels"
    siblings = sorted(images.parent.iterdir())
    labels = [file for file in siblings if file.is_file() and file.name.lower().startswith(start)]
    if not labels:
        raise UsageError(f"{images} has no file {start}-idx1-ubyte beside it.")
    return Pair(read_idx(images), read_idx(labels[0]), str(images), str(labels[0]))


def read_idx(path: Path) -> np.ndarray:
    with open_bytes(path) as file:
        content = file.read()
    if len(content) < 8 or content[:2] != b"\0\0" or content[2] not in DTYPES:
        raise UsageError(f"{path} is not an IDX file.")
    dtype, start = np.dtype(DTYPES[content[2]]), 4 + 4 * content[3]
    shape = [int.from_bytes(content[i : i + 4], "big") for i in range(4, start, 4)]
    if len(content) != start + math.prod(shape) * dtype.itemsize:
        raise UsageError(
            f"{path} is damaged: its {len(content):,} bytes don't fit the shape {shape} in its "
            "header. Download it again."
        )
    return np.frombuffer(content, dtype, offset=start).reshape(shape)
