"""A folder of images per class."""

import logging
import math
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from truestep.data.arrays import Pair, assemble
from truestep.data.examples import OnDemand, usual_workers
from truestep.data.pixels import AugmentedConfig
from truestep.data.source import (
    SplitFilesConfig,
    digest,
    digest_file,
    memory_limit,
    refuse_if_too_large,
)
from truestep.data.spec import Data, DataRequest
from truestep.errors import UsageError, listed
from truestep.utils.console import counted
from truestep.utils.environment import usable_cores
from truestep.utils.options import Count

log = logging.getLogger(__name__)

EXTENSIONS = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}
)
SPLIT_OF_FOLDER = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
LARGEST_DERIVED_SIDE = 64
MOST_HELD = 2**28  # bytes; more images than that are decoded batch by batch
FILES_AT_ONCE, FINGERPRINTED = 256, 256
EXIF_ORIENTATION = 0x0112


class ImagesConfig(SplitFilesConfig, AugmentedConfig):
    size: Count | None = None

    def is_quick_to_read(self) -> bool:
        return False

    def load(self, request: DataRequest) -> Data:
        held_out = self.split_paths()
        root = held_out.pop("train")
        folders = _split_folders(root) | held_out
        files = {split: files_by_class(folder) for split, folder in folders.items()}
        labels = list(files["train"])
        if len(labels) < 2:
            raise UsageError(
                f"{folders['train']} needs a folder of images for each of 2 or more classes."
            )
        stored = request.stored
        shape = stored.input_shape if stored else None
        shape = shape or _common_shape(_all_of(files["train"]), self.size)
        count = sum(len(group) for by_class in files.values() for group in by_class.values())
        on_demand = stored.encoding.get("on_demand", False) if stored else is_too_much(count, shape)
        if not on_demand:  # which only a run that began so can still be refused for
            fix = "Start a new run from its weights, with init_from."
            refuse_if_too_large(count * math.prod(shape), f"{count:,} images of shape {shape}", fix)
        elif not stored:
            for split in files.keys() - {"train"}:
                _common_shape(_all_of(files[split]), self.size)  # which names unreadable files
        pairs = {split: read_classes(own, labels, shape, on_demand) for split, own in files.items()}
        contents = [part for pair in pairs.values() for part in (*_content(pair.x), pair.y)]
        fingerprint = {"data.path": digest([repr(labels).encode(), *contents])}
        data = assemble(pairs, fingerprint, self.split_plan, request, self.augmentation, labels)
        if on_demand:
            data.spec.encoding["on_demand"] = True
            workers = counted(self.num_workers or usual_workers(data.splits["train"]), "worker")
            data.notes.append(f"decoded batch by batch, in {workers} (data.num_workers sets this)")
        return data


@dataclass
class ImageFiles(OnDemand):
    """Stands in for the array of all images, and decodes those that are asked for."""

    files: np.ndarray  # of paths, as bytes
    image_shape: Sequence[int]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.files), *self.image_shape

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return _decode_all(self.files[rows], self.image_shape)


def is_too_much(count: int, shape: Sequence[int]) -> bool:
    return count * math.prod(shape) > min(MOST_HELD, memory_limit())


def _content(images: Any) -> list[Any]:
    """For the fingerprint. Of files that stay on the disk: all sizes, and some contents."""
    if not isinstance(images, ImageFiles):
        return [images]
    sizes = np.fromiter(map(os.path.getsize, images.files), np.int64)
    sample = images.files[:: math.ceil(len(images) / FINGERPRINTED)]
    return [sizes, *(digest_file(_as_path(file)).encode() for file in sample)]


def _as_path(file: bytes) -> Path:
    return Path(os.fsdecode(file))


def as_names(files: Sequence[Path]) -> np.ndarray:
    """A million Path objects would take as much memory as a model."""
    return np.array(list(map(os.fsencode, files)), dtype=bytes)


def _all_of(by_class: dict[str, np.ndarray]) -> np.ndarray:
    return np.concatenate(list(by_class.values()))


def _is_hidden(path: Path) -> bool:
    return any(part.startswith(".") or part == "__MACOSX" for part in path.parts)


def _subfolders(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder. Images need a folder for each class.")
    return sorted(p for p in folder.iterdir() if p.is_dir() and not _is_hidden(Path(p.name)))


def _split_folders(root: Path) -> dict[str, Path]:
    named = {SPLIT_OF_FOLDER.get(folder.name.lower(), ""): folder for folder in _subfolders(root)}
    # "train" may also be a class, as among vehicles. A split holds folders; a class holds images.
    if "train" in named and _subfolders(named["train"]):
        return {split: folder for split, folder in named.items() if split and _is_labelled(folder)}
    return {"train": root}


def _is_labelled(folder: Path) -> bool:
    if not _subfolders(folder):
        log.warning(f"{folder} has no class folders, and is left out.")
    return bool(_subfolders(folder))


def image_files(folder: Path) -> list[Path]:
    files = [f for f in folder.rglob("*") if f.is_file() and not _is_hidden(f.relative_to(folder))]
    if stray := sorted(file.name for file in files if file.suffix.lower() not in EXTENSIONS):
        log.info(f"{folder}: left out as not images: {listed(stray, 3)}.")
    return sorted(file for file in files if file.suffix.lower() in EXTENSIONS)


def files_by_class(folder: Path) -> dict[str, np.ndarray]:
    by_class = {own.name: as_names(image_files(own)) for own in _subfolders(folder)}
    if empty := [name for name, files in by_class.items() if not len(files)]:
        log.warning(f"{folder}: no images in {listed(empty)}, so that is no class.")
    if len(empty) == len(by_class):
        raise UsageError(f"{folder} has no folders with images. Each class needs a folder there.")
    return {name: files for name, files in by_class.items() if len(files)}


def read_classes(
    by_class: dict[str, np.ndarray],
    labels: list[str],
    shape: Sequence[int],
    on_demand: bool | None = None,
) -> Pair:
    for name, group in by_class.items():
        if name not in labels:
            raise UsageError(
                f"{_as_path(group[0])} is in the class {name}, "
                f"which training doesn't have: {listed(labels)}."
            )
    files = _all_of(by_class)
    y = np.repeat([labels.index(name) for name in by_class], list(map(len, by_class.values())))
    images = read_images(files, shape, on_demand)
    return Pair(images, y, "images", "classes", lambda row: os.fsdecode(files[row]))


def read_images(files: np.ndarray, shape: Sequence[int], on_demand: bool | None = None) -> Any:
    """An array, or what stands in for one."""
    if is_too_much(len(files), shape) if on_demand is None else on_demand:
        return ImageFiles(files, shape)
    return _decode_all(files, shape)


def _common_shape(files: np.ndarray, side: int | None) -> list[int]:
    """Grey if all are grey. The most common size, shrunk to a side that trains quickly."""
    sizes, are_grey = Counter[tuple[int, int]](), True
    for size, is_grey in _for_each(files, _header):
        sizes[size] += 1
        are_grey &= is_grey
    height, width = sizes.most_common(1)[0][0]
    shrink = min(1.0, LARGEST_DERIVED_SIDE / max(height, width))
    sides = [side, side] if side else [max(1, round(n * shrink)) for n in (height, width)]
    return [1 if are_grey else 3, *sides]


def _header(file: Path) -> tuple[tuple[int, int], bool]:
    with Image.open(file) as image:
        on_its_side = image.getexif().get(EXIF_ORIENTATION, 1) > 4
        size = image.size if on_its_side else (image.height, image.width)
        return size, image.mode[0] in "1LIF"


def _decode_all(files: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    images = np.empty((len(files), *shape), dtype=np.uint8)
    for index, pixels in enumerate(_for_each(files, lambda file: _decode(file, shape))):
        images[index] = pixels
    return images


def _decode(file: Path, shape: Sequence[int]) -> np.ndarray:
    """Upright, on white, scaled to cover the shape and cropped to it around the centre."""
    channels, height, width = shape
    with Image.open(file) as opened:
        opened.draft(None, (2 * max(height, width),) * 2)  # a large JPEG decodes faster when small
        image = ImageOps.exif_transpose(opened)
    if image.mode.startswith("I"):  # 16-bit grey, which a plain conversion would clip to white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) // 257).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = ImageOps.fit(image.convert("L" if channels == 1 else "RGB"), (width, height))
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


def _for_each(files: np.ndarray, read: Any) -> Iterable[Any]:
    """`read` of each file, in order. At the end, all files that couldn't be read are named."""

    def guarded(file: Path) -> Any:
        try:
            return read(file)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
            return None

    unreadable = []
    with ThreadPoolExecutor(usable_cores()) as pool:
        for start in range(0, len(files), FILES_AT_ONCE):
            paths = list(map(_as_path, files[start : start + FILES_AT_ONCE]))
            for file, result in zip(paths, pool.map(guarded, paths), strict=True):
                if result is None:
                    unreadable.append(file)
                elif not unreadable:
                    yield result
    if unreadable:
        raise UsageError(f"Can't be read as an image: {listed(unreadable, 5)}. Fix or remove it.")
