"""Predicting for what a Python program holds: tensors, arrays and tables."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pyarrow import parquet
from torch import Tensor

from truestep.data.examples import cast_floats
from truestep.data.pixels import PixelTransform
from truestep.data.samplers import Examples
from truestep.data.spec import DataSpec
from truestep.errors import UsageError
from truestep.inference.inputs import labelled_examples, unlabelled_examples
from truestep.inference.trained_model import TrainedModel, outputs_of, prediction_columns
from truestep.task import Batch
from truestep.utils.tensors import tensors_in


def is_table(value: Any, spec: DataSpec) -> bool:
    """Return whether this is an Arrow, pandas or polars table, or a dict of columns."""
    has_columns = isinstance(value, pa.Table) or hasattr(value, "__arrow_c_stream__")
    is_frame = has_columns or type(value).__name__ == "DataFrame"
    return is_frame or (isinstance(value, Mapping) and spec.kind == "table")


def table_examples(table: Any, spec: DataSpec, ignore_index: int | None = None) -> Examples:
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
            examples, _ = unlabelled_examples(path, spec)
        except (pa.ArrowException, TypeError) as error:
            raise UsageError(f"The table's columns can't be read: {error}") from error
        except UsageError as mistake:
            raise UsageError(str(mistake).replace(str(path), "The table")) from None
    if len(examples) < len(arrow):
        raise UsageError("The table has rows of only empty cells, which are no input. Drop them.")
    return examples


def predict_table(trained: TrainedModel, examples: Examples, like: Any) -> Any:
    """Return predictions as a table of the same kind as `like`. For a file, that is Arrow's."""
    columns = prediction_columns(trained, outputs_of(trained, trained.batches(examples), None))
    if isinstance(like, Mapping):
        return columns
    if type(like).__name__ != "DataFrame":
        return pa.table(columns)
    return type(like)(columns, index=like.index) if hasattr(like, "index") else type(like)(columns)


def predict_tensors(trained: TrainedModel, inputs: Any) -> Tensor:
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
    return outputs_of(trained, (whole.rows(part).clone() for part in rows), None)
