"""New inputs, from files or from memory, through the preprocessing that training stored."""

import tempfile
from collections.abc import Iterable, Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pyarrow import parquet
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from truestep.data import arrays
from truestep.data.array_files import Archive, read_idx, read_idx_pair
from truestep.data.dataset_examples import Collate
from truestep.data.encodings import new_file_encoding
from truestep.data.examples import ArrayExamples, cast_floats
from truestep.data.given_splits import GivenSplits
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
from truestep.data.source import existing_path
from truestep.data.spec import DataRequest, DataSpec
from truestep.data.tables.cells import Column
from truestep.data.tables.features import encode_table
from truestep.data.tables.reading import Conventions, read_table
from truestep.data.tokens import read_like_training
from truestep.data.windows import Windows
from truestep.errors import UsageError
from truestep.inference.trained_model import (
    TrainedModel,
    as_batch,
    outputs_of,
    prediction_columns,
    prompt_tokens,
)
from truestep.task import Batch
from truestep.utils.environment import expanded
from truestep.utils.tensors import tensors_in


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
        pair.x = _like_training_inputs(pair.x, pair.x_name, spec)
    return _array_examples(pair.x, arrays.encode_targets(pair, spec, ignore_index), spec)


def _unlabelled_examples(path: Path, spec: DataSpec) -> tuple[Examples, list[Path]]:
    """Read inputs to predict for. Images come with their files, in the same order."""
    if spec.kind == "table":
        return encode_table(path, partial(new_file_encoding, spec), spec, labelled=False)[0], []
    files = []
    if _holds_images(path, spec):
        if not (files := image_files(path) if path.is_dir() else [path]):
            raise UsageError(f"{path} holds no images.")
        x = read_images(as_names(files), spec.input_shape or [])
    else:
        x = _like_training_inputs(_read_array(path, spec), str(path), spec)
    return _array_examples(x, torch.zeros(len(x)), spec), files


def batches_to_predict(source: str, trained: TrainedModel) -> tuple[Iterable[Batch], list[Path]]:
    """Read a prompt or a path as batches. Images come with their files, in the same order."""
    spec = trained.spec
    if spec.kind == "text":
        window = prompt_tokens(source, spec)[-spec.encoding["context"] :]
        return [as_batch(torch.tensor([window]))], []
    examples, files = _unlabelled_examples(existing_path(str(expanded(source)), "predict"), spec)
    return trained.batches(examples), files


def _holds_images(path: Path, spec: DataSpec) -> bool:
    """Return whether the path is an image or a folder of them. Raise if the model takes none."""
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


def _like_training_inputs(x: np.ndarray, name: str, spec: DataSpec) -> np.ndarray:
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


def _array_examples(x: np.ndarray, targets: torch.Tensor, spec: DataSpec) -> Examples:
    transform = PixelTransform(spec.encoding) if spec.kind == "image" else None
    keyword = spec.inputs[0]["keyword"]
    inputs = arrays.as_stored_inputs(x)
    if spec.kind == "custom" and x.dtype.kind == "f" and isinstance(inputs, torch.Tensor):
        inputs = torch.tensor(x, dtype=getattr(torch, spec.inputs[0]["dtype"]))  # float64 stays so
    return ArrayExamples(inputs, targets, transform=transform, keyword=keyword)


def _is_table(value: Any, spec: DataSpec) -> bool:
    """Return whether this is an Arrow, pandas or polars table, or a dict of columns."""
    has_columns = isinstance(value, pa.Table) or hasattr(value, "__arrow_c_stream__")
    is_frame = has_columns or type(value).__name__ == "DataFrame"
    return is_frame or (isinstance(value, Mapping) and spec.kind == "table")


def _table_examples(table: Any, spec: DataSpec, ignore_index: int | None = None) -> Examples:
    """Encode a table through a file, so that its cells are read as those of training were.

    With `ignore_index`, the examples have their targets.
    """
    if spec.kind != "table":
        raise UsageError("This model was not trained on a table. Give it a tensor.")
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "table.parquet")
        try:
            if isinstance(table, Mapping):  # in which NaN is a missing value among texts too
                table = {name: pa.array(cells, from_pandas=True) for name, cells in table.items()}
            parquet.write_table(arrow := pa.table(table), path)
            if ignore_index is not None:
                return labelled_examples(path, spec, ignore_index)
            examples, _ = _unlabelled_examples(path, spec)
        except (pa.ArrowException, TypeError) as error:
            raise UsageError(f"The table's columns can't be read: {error}") from error
        except UsageError as mistake:
            raise UsageError(str(mistake).replace(str(path), "The table")) from None
    if len(examples) < len(arrow):
        raise UsageError("The table has rows of only empty cells, which are no input. Drop them.")
    return examples


def examples_to_score(
    dataset: Any, spec: DataSpec, ignore_index: int, collate: Collate | None
) -> Examples:
    """Turn a Dataset, a table or the path of a labelled file into examples with targets."""
    if isinstance(dataset, str | PathLike):
        return labelled_examples(existing_path(str(dataset), "dataset"), spec, ignore_index)
    if spec.kind == "table" and _is_table(dataset, spec):
        return _table_examples(dataset, spec, ignore_index)
    is_indexable = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    has_items = is_indexable and not isinstance(dataset, Tensor | Mapping) and len(dataset)
    if not (has_items or isinstance(dataset, IterableDataset | DataLoader)):
        raise UsageError(
            f"evaluate got a {type(dataset).__name__}. It takes a map-style Dataset with examples "
            "in it, an IterableDataset, a DataLoader, a table, or the path of a labelled file."
        )
    collate = None if isinstance(dataset, DataLoader) else collate
    request, target_key = DataRequest(first_rules=spec.rules), spec.encoding.get("target_key")
    return GivenSplits({"test": dataset}, request, collate, target_key=target_key).examples("test")


def predict_for(trained: TrainedModel, inputs: Any) -> Any:
    """Return raw outputs, or for a table predictions in its own kind. A file's kind is Arrow."""
    spec = trained.spec
    if isinstance(inputs, str | PathLike):
        examples, _ = _unlabelled_examples(existing_path(str(inputs), "inputs"), spec)
    elif _is_table(inputs, spec):
        examples = _table_examples(inputs, spec)
    else:
        return _predict_tensors(trained, inputs)
    outputs = outputs_of(trained, trained.batches(examples))
    if spec.kind != "table":
        return outputs
    columns = prediction_columns(trained, outputs)
    if isinstance(inputs, Mapping):
        return columns
    if (kind := type(inputs)).__name__ != "DataFrame":
        return pa.table(columns)
    return kind(columns, index=inputs.index) if hasattr(inputs, "index") else kind(columns)


def _predict_tensors(trained: TrainedModel, inputs: Any) -> Tensor:
    """Return the outputs for inputs as the model takes them. Bytes are standardised as pixels."""
    spec = trained.spec
    if isinstance(inputs, np.ndarray):
        inputs = cast_floats(torch.tensor(inputs), getattr(torch, spec.inputs[0]["dtype"]))
    sizes = {tensor.shape[:1] for tensor in tensors_in(inputs)}
    if len(sizes) != 1 or not (size := sizes.pop()) or not size[0]:
        raise UsageError(
            f"predict got a {type(inputs).__name__}. It takes a tensor with a row for each "
            "example, a tuple or dict of such, a table, or the path of a file."
        )
    ids = torch.arange(size[0])
    if isinstance(inputs, Tensor):
        if spec.kind == "image" and inputs.dtype == torch.uint8:
            inputs = PixelTransform(spec.encoding)(inputs, ids, 0)
        if len(spec.inputs) == 1 and inputs.ndim == len(shape := spec.inputs[0]["shape"]):
            raise UsageError(f"An example has the shape {shape}. Add a dimension for the batch.")
        if len(spec.inputs) == 1 and spec.inputs[0]["keyword"]:
            inputs = {spec.inputs[0]["keyword"]: inputs}
    whole = trained.plan.adapt_batch(Batch(inputs, None, ids))
    starts = range(0, len(ids), trained.batch_size)
    rows = [slice(start, start + trained.batch_size) for start in starts]
    return outputs_of(trained, (whole.rows(part).clone() for part in rows))
