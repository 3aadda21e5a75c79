"""A folder of images per class."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from truestep.data.arrays import Pair, assemble
from truestep.data.paths import digest, refuse_if_too_large
from truestep.data.pixels import AugmentedConfig
from truestep.data.source import SplitFilesConfig
from truestep.data.spec import Data, DataRequest
from truestep.errors import UsageError, listed
from truestep.options import Count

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
        training_files = [file for group in files["train"].values() for file in group]
        shape = _common_shape(training_files, self.size)
        count = sum(len(group) for by_class in files.values() for group in by_class.values())
        mend = "Lower data.size, or read them on demand with data=custom."
        refuse_if_too_large(count * math.prod(shape), f"{count:,} images of shape {shape}", mend)
        pairs = {split: read_classes(by_class, labels, shape) for split, by_class in files.items()}
        arrays = [array for pair in pairs.values() for array in (pair.x, pair.y)]
        fingerprint = {"data.path": digest([repr(labels).encode(), *arrays])}
        return assemble(pairs, fingerprint, self.split_plan, request, self.augmentation, labels)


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


def files_by_class(folder: Path) -> dict[str, list[Path]]:
    by_class = {subfolder.name: image_files(subfolder) for subfolder in _subfolders(folder)}
    if empty := [name for name, files in by_class.items() if not files]:
        log.warning(f"{folder}: no images in {listed(empty)}, so that is no class.")
    if not any(by_class.values()):
        raise UsageError(f"{folder} has no folders with images. Each class needs a folder there.")
    return {name: files for name, files in by_class.items() if files}


def read_classes(by_class: dict[str, list[Path]], labels: list[str], shape: Sequence[int]) -> Pair:
    for name, group in by_class.items():
        if name not in labels:
            raise UsageError(
                f"{group[0]} is in the class {name}, which training doesn't have: {listed(labels)}."
            )
    files = [file for group in by_class.values() for file in group]
    y = np.repeat([labels.index(name) for name in by_class], list(map(len, by_class.values())))
    return Pair(read_images(files, shape), y, "images", "classes", lambda row: str(files[row]))


def _common_shape(files: list[Path], side: int | None) -> list[int]:
    """Grey if all are grey. The most common size, shrunk to a side that trains quickly."""
    headers = list(_for_each(files, _header))
    height, width = Counter(size for size, _ in headers).most_common(1)[0][0]
    shrink = min(1.0, LARGEST_DERIVED_SIDE / max(height, width))
    sides = [side, side] if side else [max(1, round(n * shrink)) for n in (height, width)]
    return [1 if all(grey for _, grey in headers) else 3, *sides]


def _header(file: Path) -> tuple[tuple[int, int], bool]:
    with Image.open(file) as image:
        on_its_side = image.getexif().get(EXIF_ORIENTATION, 1) > 4
        size = image.size if on_its_side else (image.height, image.width)
        return size, image.mode[0] in "1LIF"


def read_images(files: list[Path], shape: Sequence[int]) -> np.ndarray:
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


def _for_each(files: list[Path], read: Any) -> Iterable[Any]:
    """`read` of each file, in order. At the end, all files that couldn't be read are named."""

    def guarded(file: Path) -> Any:
        try:
            return read(file)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
            return None

    unreadable = []
    with ThreadPoolExecutor() as pool:
        for file, result in zip(files, pool.map(guarded, files), strict=True):
            if result is None:
                unreadable.append(file)
            elif not unreadable:
                yield result
    if unreadable:
        raise UsageError(f"Can't be read as an image: {listed(unreadable, 5)}. Mend or remove it.")
