"""A table's rows as a matrix of model inputs, by features that are already fitted."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from truestep.data.examples import ArrayExamples
from truestep.data.source import refuse_if_too_large
from truestep.data.spec import DataSpec
from truestep.data.tables import features
from truestep.data.tables.cells import Column
from truestep.data.tables.features import Feature
from truestep.data.tables.reading import TOO_LARGE, Conventions, RawTable, read_table
from truestep.data.tables.rows import blank_rows, rows_with_target
from truestep.data.tables.targets import (
    as_tensor,
    read_targets,
    target_names,
)
from truestep.errors import UsageError
from truestep.utils.environment import usable_cores

log = logging.getLogger(__name__)

MOST_THREADS = 4  # each holds a few copies of a column


def block_of(feature: Feature, values: np.ndarray, table: RawTable, earlier: int = 0) -> np.ndarray:
    width = len(features.input_names(feature))
    refuse_if_too_large(8 * (earlier + width) * table.size, f"Encoding {table.path}", TOO_LARGE)
    block = np.empty((width, table.size), dtype=np.float32)
    features.fill(feature, values, block)
    return block


def side_by_side(blocks: list[np.ndarray]) -> torch.Tensor:
    """Rows x inputs. Transposing a slab at a time stays within the processor's cache."""
    size, slab = blocks[0].shape[1], 2048
    matrix = np.empty((size, sum(map(len, blocks))), dtype=np.float32)

    def copy(start: int) -> None:
        rows = slice(start, start + slab)
        matrix[rows] = np.concatenate([block[:, rows] for block in blocks]).T

    with ThreadPoolExecutor(min(MOST_THREADS, usable_cores())) as threads:
        list(threads.map(copy, range(0, size, slab)))
    return torch.from_numpy(matrix)


def encode_table(
    path: Path, encoding_of: Callable[[Path], str], spec: DataSpec, *, labelled: bool
) -> tuple[ArrayExamples, Callable[[int], str]]:
    """A table's rows as training encoded its own, and each example's place in the file."""
    fitted, wanted = spec.encoding["features"], target_names(spec)
    conventions = Conventions(**spec.encoding["conventions"])
    as_text = [feature["name"] for feature in fitted if feature["type"] != "number"]
    if not spec.encoding["numeric_target"]:
        as_text += wanted
    expected = [feature["name"] for feature in fitted]
    table = read_table(path, encoding_of, conventions, expected, as_text)
    for note in table.notes:
        log.info(note)
    names = [table.require(name, "the model was trained on it") for name in expected]
    if labelled:
        found = [table.require(name, "the target") for name in wanted]
        values, has_target = read_targets(table, found, spec)
        targets, rows = as_tensor(values, spec), rows_with_target(table, has_target)
    else:
        targets, rows = torch.zeros(table.size), np.flatnonzero(~blank_rows(table))
    if not len(rows):
        lacking = "rows with a target" if labelled else "rows"
        raise UsageError(f"{path} has no {lacking}.")
    blocks = [
        block_of(feature, features.read_values(feature, Column(table, name)), table)
        for feature, name in zip(fitted, names, strict=True)
    ]
    table.columns.clear()
    return examples_of(table, side_by_side(blocks), targets, rows)


def examples_of(
    table: RawTable, inputs: torch.Tensor, targets: torch.Tensor, rows: np.ndarray
) -> tuple[ArrayExamples, Callable[[int], str]]:
    examples = ArrayExamples(inputs, targets, torch.from_numpy(rows))
    return examples, lambda example: table.place(rows[example])
