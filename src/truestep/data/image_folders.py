"""`data=images`: a folder of images for each class, held in memory or decoded on demand."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from truestep.data import source
from truestep.data.arrays import Pair, assemble
from truestep.data.examples import OnDemand, usual_workers
from truestep.data.pixels import AugmentedConfig
from truestep.data.spec import Data, DataRequest
from truestep.errors import UsageError, listed
from truestep.utils.console import counted, log
from truestep.utils.environment import usable_cores
from truestep.utils.options import Count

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
FILES_AT_ONCE = 256
FINGERPRINTED = 256  # files whose content is read for the fingerprint
EXIF_ORIENTATION = 0x0112


class ImagesConfig(source.SplitFilesConfig, AugmentedConfig):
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
        shape = shape or _common_shape(_all_files(files["train"]), self.size)
        count = sum(len(group) for by_class in files.values() for group in by_class.values())
        on_demand = (
            stored.encoding.get("on_demand", False) if stored else _too_big_to_hold(count, shape)
        )
        if not on_demand:  # a run that began in memory stays there, even on a smaller machine
            what = f"{count:,} images of shape {shape}"
            fix = "Start a new run from its weights, with init_from."
            source.refuse_if_too_large(count * math.prod(shape), what, fix)
        elif not stored:
            for split in files.keys() - {"train"}:
                _common_shape(_all_files(files[split]), self.size)  # to name unreadable files
        pairs = {split: read_classes(own, labels, shape, on_demand) for split, own in files.items()}
        contents = [part for pair in pairs.values() for part in (*_to_digest(pair.x), pair.y)]
        fingerprint = {"data.path": source.digest([repr(labels).encode(), *contents])}
        data = assemble(self, pairs, fingerprint, request, labels)
        if on_demand:
            data.spec.encoding["on_demand"] = True
            workers = counted(self.num_workers or usual_workers(data.splits["train"]), "worker")
            data.notes.append(f"decoded batch by batch, in {workers} (data.num_workers sets this)")
        return data


def _too_big_to_hold(count: int, shape: Sequence[int]) -> bool:
    return count * math.prod(shape) > min(MOST_HELD, source.memory_limit())


def _to_digest(images: Any) -> list[Any]:
    """Return what to fingerprint: an array, or all files' sizes and some of their contents."""
    if not isinstance(images, OnDemand):
        return [images]
    sizes = np.fromiter(map(os.path.getsize, images.files), np.int64)
    sample = images.files[:: math.ceil(len(images) / FINGERPRINTED)]
    return [sizes, *(source.digest_file(_as_path(file)).encode() for file in sample)]


def _as_path(file: bytes) -> Path:
    return Path(os.fsdecode(file))


def as_names(files: Sequence[Path]) -> np.ndarray:
    """Pack paths into an array of bytes, since a million Path objects take much memory."""
    return np.array(list(map(os.fsencode, files)), dtype=bytes)


def _all_files(by_class: dict[str, np.ndarray]) -> np.ndarray:
    return np.concatenate(list(by_class.values()))


def _is_hidden(path: Path) -> bool:
    return any(part.startswith(".") or part == "__MACOSX" for part in path.parts)


def _subfolders(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder. Images need a folder for each class.")
    return sorted(p for p in folder.iterdir() if p.is_dir() and not _is_hidden(Path(p.name)))


def _split_folders(root: Path) -> dict[str, Path]:
    """Return the folder of each split under `root`, or `root` itself as `train`."""
    named = {SPLIT_OF_FOLDER.get(folder.name.lower(), ""): folder for folder in _subfolders(root)}
    # "train" may also be a class, as among vehicles. A split holds folders; a class holds images.
    if "train" not in named or not _subfolders(named["train"]):
        return {"train": root}
    for split, folder in list(named.items()):
        if split and not _subfolders(folder):
            log.warning(f"{named.pop(split)} has no class folders, and is left out.")
    return {split: folder for split, folder in named.items() if split}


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
    """Pair each class's images with that class's number among `labels`."""
    for name, group in by_class.items():
        if name not in labels:
            raise UsageError(
                f"{_as_path(group[0])} is in the class {name}, "
                f"which training doesn't have: {listed(labels)}."
            )
    files = _all_files(by_class)
    y = np.repeat([labels.index(name) for name in by_class], list(map(len, by_class.values())))
    images = read_images(files, shape, on_demand)
    return Pair(images, y, "images", "classes", lambda row: os.fsdecode(files[row]))


def read_images(files: np.ndarray, shape: Sequence[int], on_demand: bool | None = None) -> Any:
    """Decode images into an array, or return an `OnDemand` that decodes them on demand."""
    if _too_big_to_hold(len(files), shape) if on_demand is None else on_demand:
        return OnDemand(files, (len(files), *shape), partial(_decode_all, shape=shape))
    return _decode_all(files, shape)


def _common_shape(files: np.ndarray, side: int | None) -> list[int]:
    """Return the shape to train on: grey if all are, and `side` or the commonest size, shrunk."""
    sizes, are_grey = Counter[tuple[int, int]](), True
    for size, is_grey in _read_each(files, _read_header):
        sizes[size] += 1
        are_grey &= is_grey
    height, width = sizes.most_common(1)[0][0]
    shrink = min(1.0, LARGEST_DERIVED_SIDE / max(height, width))
    sides = [side, side] if side else [max(1, round(n * shrink)) for n in (height, width)]
    return [1 if are_grey else 3, *sides]


def _read_header(file: Path) -> tuple[tuple[int, int], bool]:
    """Return an image's height and width when upright, and whether it is grey."""
    with Image.open(file) as image:
        on_its_side = image.getexif().get(EXIF_ORIENTATION, 1) > 4
        size = image.size if on_its_side else (image.height, image.width)
        return size, image.mode[0] in "1LIF"


def _decode_all(files: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    images = np.empty((len(files), *shape), dtype=np.uint8)
    for index, pixels in enumerate(_read_each(files, lambda file: _decode(file, shape))):
        images[index] = pixels
    return images


def _decode(file: Path, shape: Sequence[int]) -> np.ndarray:
    """Decode an image upright and on white, scaled to cover the shape and cropped centrally."""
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


def _read_each(files: np.ndarray, read: Any) -> Iterable[Any]:
    """Yield `read(file)` for each file in order, then raise with all unreadable ones."""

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
