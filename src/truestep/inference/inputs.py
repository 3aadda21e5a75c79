"""New files as examples, through the preprocessing that training stored."""

from functools import partial
from pathlib import Path

import numpy as np
import torch

from truestep.data import arrays
from truestep.data.array_files import Archive, read_idx, read_idx_pair
from truestep.data.encodings import new_file_encoding
from truestep.data.examples import ArrayExamples
from truestep.data.image_folders import (
    EXTENSIONS,
    as_names,
    files_by_class,
    image_files,
    read_classes,
    read_images,
)
from truestep.data.pixels import PixelTransform
from truestep.data.samplers import Examples
from truestep.data.spec import DataSpec
from truestep.data.tables.cells import Column
from truestep.data.tables.features import encode_table
from truestep.data.tables.reading import Conventions, read_table
from truestep.data.tokens import Windows, read_like_training
from truestep.errors import UsageError


def labelled_examples(path: Path, spec: DataSpec, ignore_index: int) -> Examples:
    """Read a file or folder with its targets, for scoring."""
    if spec.kind == "table":
        return encode_table(path, partial(new_file_encoding, spec), spec, labelled=True)[0]
    if spec.kind == "text":
        tokens = read_like_training(path, spec)
        if len(tokens) < 2:
            raise UsageError(f"{path} has {len(tokens)} tokens, too few to score.")
        return Windows(tokens, spec.encoding["context"], ignore_index)
    if _holds_images(path, spec):
        by_class = files_by_class(path)
        pair = read_classes(by_class, spec.labels or [], spec.input_shape or [])
    else:
        pair = read_idx_pair(path) if "idx" in path.name.lower() else Archive(path).pair("test")
        arrays.check_pair(pair, pair.x.shape[1:])
        pair.x = _as_trained(pair.x, pair.x_name, spec)
    return _examples(pair.x, arrays.encode_targets(pair, spec, ignore_index), spec)


def unlabelled_examples(path: Path, spec: DataSpec) -> tuple[Examples, list[Path]]:
    """Read inputs to predict for. Images come with their files, in the same order."""
    if spec.kind == "table":
        return encode_table(path, partial(new_file_encoding, spec), spec, labelled=False)[0], []
    files = []
    if _holds_images(path, spec):
        if not (files := image_files(path) if path.is_dir() else [path]):
            raise UsageError(f"{path} holds no images.")
        x = read_images(as_names(files), spec.input_shape or [])
    else:
        x = _as_trained(_read_array(path, spec), str(path), spec)
    return _examples(x, torch.zeros(len(x)), spec), files


def _holds_images(path: Path, spec: DataSpec) -> bool:
    is_image_folder = path.is_dir() and not any(path.glob("*.npy"))
    if not (is_image_folder or path.suffix.lower() in EXTENSIONS):
        return False
    if spec.kind != "image":
        raise UsageError(f"This model was not trained on images: {path} must be an .npy or .npz.")
    return True


def _read_array(path: Path, spec: DataSpec) -> np.ndarray:
    if path.suffix.lower() in (".csv", ".tsv"):
        table = read_table(path, partial(new_file_encoding, spec), Conventions())
        if all(name.lstrip("+-")[:1].isdigit() for name in table.columns):
            raise UsageError(f"{path} needs a header row, or its first example would be lost.")
        return np.stack([Column(table, name).numbers() for name in table.columns], 1)
    if "idx" in path.name.lower() and path.suffix not in (".npy", ".npz"):
        return read_idx(path)
    archive = Archive(path)
    if len(archive.names) == 1:
        return archive[next(iter(archive.names))]
    return archive["x_test" if "x_test" in archive.names and "x" not in archive.names else "x"]


def _as_trained(x: np.ndarray, name: str, spec: DataSpec) -> np.ndarray:
    """Check an array's shape, and give it the type that the training inputs had."""
    if len(spec.inputs) != 1:
        problem = "This model takes several inputs, which one file can't hold."
        raise UsageError(f"{problem} Export it instead.")
    shape = tuple(spec.encoding.get("shape") or spec.inputs[0]["shape"])
    x = x[None] if x.shape == shape else x
    if spec.kind == "image":
        dtype, wanted = "uint8", "pixels from 0 to 255"
        also_fits = list(x.shape[1:]) == spec.input_shape  # with its channels first
    else:
        dtype, wanted = spec.inputs[0]["dtype"], "whole numbers"
        takes_tokens = spec.kind == "custom" and "int" in dtype
        also_fits = takes_tokens and x.ndim == len(shape) + 1  # at any length
    arrays.check_inputs(x, name, x.shape[1:] if also_fits else shape)
    takes_floats = np.dtype(dtype).kind == "f"
    if x.dtype == dtype or (takes_floats and x.dtype.kind == "f"):
        return x
    if not takes_floats and not np.array_equal(x.astype(dtype), x):
        raise UsageError(f"{name} must hold {wanted}, as the training data did.")
    return x.astype(dtype)


def _examples(x: np.ndarray, targets: torch.Tensor, spec: DataSpec) -> Examples:
    transform = PixelTransform(spec.encoding) if spec.kind == "image" else None
    keyword = spec.inputs[0]["keyword"]
    inputs = arrays.held(x)
    if spec.kind == "custom" and x.dtype.kind == "f" and isinstance(inputs, torch.Tensor):
        inputs = torch.tensor(x, dtype=getattr(torch, spec.inputs[0]["dtype"]))  # float64 stays so
    return ArrayExamples(inputs, targets, transform=transform, keyword=keyword)
