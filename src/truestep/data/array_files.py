"""`data=npz` and `data=idx`: NumPy archives, folders of .npy files, and MNIST's IDX files."""

import math
import re
import zipfile
import zlib
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from truestep.data import source
from truestep.data.arrays import Pair, assemble
from truestep.data.pixels import AugmentedConfig
from truestep.data.spec import SPLITS, Data, DataRequest
from truestep.errors import UsageError, listed
from truestep.utils.options import AtLeastTwo, Fraction, Names

MAP_FROM = 256 * 2**20  # bytes; smaller arrays are read into memory
IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
IDX_SPLIT_NAMES = {"train": "train", "val": "val|valid", "test": "t10k|test"}


class NpzConfig(source.SplitFilesConfig, AugmentedConfig):
    classes: AtLeastTwo | None = None

    def load(self, request: DataRequest) -> Data:
        given = {split: Archive(path) for split, path in self.split_paths().items()}
        inside = [split for split in SPLITS if f"x_{split}" in given["train"].names]
        archives = dict.fromkeys(inside, given["train"]) | given
        pairs = {split: archive.pair(split) for split, archive in archives.items()}
        fingerprint = {source.PATH_KEYS[split]: own.digest() for split, own in given.items()}
        return assemble(self, pairs, fingerprint, request, classes=self.classes)


class Archive:
    """Arrays by name, in any letter case. A single .npy file is an archive that holds `x`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._zipped = zipfile.is_zipfile(path) and path.suffix != ".npy"
        if self._zipped:
            with zipfile.ZipFile(path) as archive:
                members = [name for name in archive.namelist() if name.endswith(".npy")]
            self.names = {Path(member).stem.lower(): member for member in members}
        elif path.is_dir():
            self.names = {file.stem.lower(): str(file) for file in sorted(path.glob("*.npy"))}
        elif path.suffix == ".npy":
            self.names = {"x": str(path)}
        else:
            raise UsageError(f"{path} is not an .npz archive, or is damaged. Tables need data=csv.")

    def digest(self) -> str:
        files = [self.path] if self._zipped else map(Path, self.names.values())
        return " ".join(map(source.digest_file, files))

    def pair(self, split: str) -> Pair:
        """Return a split's `x_SPLIT` and `y_SPLIT`, or else `x` and `y`."""
        suffix = f"_{split}" if f"x_{split}" in self.names else ""
        x, y = f"x{suffix}", f"y{suffix}"
        return Pair(self[x], self[y], f"{self.path}: {x}", f"{self.path}: {y}")

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.names:
            raise UsageError(
                f"{self.path} has no array {name}; it has {listed(list(self.names)) or 'none'}. "
                "It needs x and y, or x_train and y_train with any of x_val, y_val, x_test, y_test."
            )
        try:
            if self._zipped:
                return self._read_member(self.names[name])
            file = Path(self.names[name])
            return np.load(file, mmap_mode="r" if file.stat().st_size >= MAP_FROM else None)
        except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise UsageError(
                f"{self.path}: {name} is damaged, or holds Python objects instead of numbers "
                f"({str(error).split('. ')[0]})."
            ) from error

    def _read_member(self, member: str) -> np.ndarray:
        """Read an array from the zip file, or memory-map it if it is large and uncompressed."""
        with zipfile.ZipFile(self.path) as archive, archive.open(member) as content:
            entry = archive.getinfo(member)
            if entry.file_size < MAP_FROM or entry.compress_type != zipfile.ZIP_STORED:
                fix = "Save it with np.savez, not np.savez_compressed, and it is memory-mapped."
                source.refuse_if_too_large(entry.file_size, f"{self.path}: {member}", fix)
                return npy.read_array(content)
            first_version = npy.read_magic(content) == (1, 0)
            read_header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
            shape, fortran_order, dtype = read_header(content)
            start = content.tell()
            end = start + math.prod(shape) * dtype.itemsize
            if dtype.hasobject or end > entry.file_size:
                raise ValueError("its header doesn't fit its content")
        # In the zip file, a member starts with 30 bytes, its name and an extra field.
        lengths = np.fromfile(self.path, "<u2", 2, offset=entry.header_offset + 26).tolist()
        offset = entry.header_offset + 30 + sum(lengths) + start
        return np.memmap(self.path, dtype, "r", offset, shape, "F" if fortran_order else "C")


def pickle_memmaps_by_name() -> None:
    """Make read-only memory maps pickle as their file's name, so that workers don't copy them."""
    ForkingPickler.register(np.memmap, _reduce_memmap)


def _reduce_memmap(array: np.memmap) -> Any:
    whole = array
    while isinstance(whole.base, np.memmap):
        whole = whole.base
    if whole.mode != "r" or whole.filename is None or not Path(whole.filename).exists():
        return array.__reduce__()
    start = array.ctypes.data - whole.ctypes.data
    place = (whole.filename, whole.offset, whole.nbytes)
    return _map_again, (place, array.shape, array.dtype, start, array.strides)


def _map_again(place: tuple[str, int, int], shape: Any, dtype: Any, *view: Any) -> np.memmap:
    file, offset, size = place
    whole = np.memmap(file, "u1", "r", offset, size)
    return np.ndarray.__new__(np.memmap, shape, dtype, whole, *view)


class IdxConfig(source.FileConfig, AugmentedConfig):
    val_fraction: Fraction = 0.1
    labels: Names | None = None

    def load(self, request: DataRequest) -> Data:
        folder = Path(str(self.path))
        if not folder.is_dir():
            raise UsageError(f"data.path must be the folder with the IDX files, not {folder}.")
        found = {split: _find_idx_images(folder, names) for split, names in IDX_SPLIT_NAMES.items()}
        if found["train"] is None:
            content = listed(sorted(entry.name for entry in folder.iterdir())) or "nothing"
            raise UsageError(
                f"{folder} has no file like train-images-idx3-ubyte or train-images-idx3-ubyte.gz. "
                f"It holds {content}."
            )
        pairs = {split: read_idx_pair(images) for split, images in found.items() if images}
        digest = source.digest(array for pair in pairs.values() for array in (pair.x, pair.y))
        return assemble(self, pairs, {"data.path": digest}, request, self.labels)


def _find_idx_images(folder: Path, split_names: str) -> Path | None:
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
    """Read an IDX file of images, and the labels in the file of the matching name."""
    start = images.name.lower().split("images")[0] + "labels"
    siblings = sorted(images.parent.iterdir())
    labels = [file for file in siblings if file.is_file() and file.name.lower().startswith(start)]
    if not labels:
        raise UsageError(f"{images} has no file {start}-idx1-ubyte beside it.")
    return Pair(read_idx(images), read_idx(labels[0]), str(images), str(labels[0]))


def read_idx(path: Path) -> np.ndarray:
    with source.open_bytes(path) as file:
        content = file.read()
    if len(content) < 8 or content[:2] != b"\0\0" or content[2] not in IDX_DTYPES:
        raise UsageError(f"{path} is not an IDX file.")
    dtype, start = np.dtype(IDX_DTYPES[content[2]]), 4 + 4 * content[3]
    shape = [int.from_bytes(content[i : i + 4], "big") for i in range(4, start, 4)]
    if len(content) != start + math.prod(shape) * dtype.itemsize:
        raise UsageError(
            f"{path} is damaged: its {len(content):,} bytes don't fit the shape {shape} in its "
            "header. Download it again."
        )
    return np.frombuffer(content, dtype, offset=start).reshape(shape)
