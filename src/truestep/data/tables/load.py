"""A table as training data, and other tables as that one was encoded."""

import logging
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pyarrow as pa
import torch
from pydantic import Field

from truestep.data.encodings import EncodedFilesConfig, FileEncodings
from truestep.data.examples import ArrayExamples
from truestep.data.paths import digest_file, existing_file, refuse_if_too_large
from truestep.data.source import PATH_KEYS
from truestep.data.spec import Data, DataRequest, DataSpec
from truestep.data.tables import features
from truestep.data.tables.cells import Column
from truestep.data.tables.dates import UnclearDates
from truestep.data.tables.features import Feature
from truestep.data.tables.reading import TOO_LARGE, Conventions, RawTable, read_table
from truestep.data.tables.targets import describe_target, read_targets
from truestep.environment import usable_cores
from truestep.errors import UsageError, listed
from truestep.options import Name, Names

log = logging.getLogger(__name__)

TOTAL = r"(grand )?(totals?|sum|summe|gesamt):?"
MOST_THREADS = 4  # each holds a few copies of a column
DECIMAL_MARKS = {"auto": None, "point": ".", "comma": ","}


class TableConfig(EncodedFilesConfig):
    target: Name | None = None
    drop: Names = []
    keep: Names = []
    categorical: Names = []
    group: Name | None = None
    missing: Names = []
    decimal: Literal["auto", "point", "comma"] = "auto"
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None

    def load(self, request: DataRequest) -> Data:
        files, encodings = self.split_paths(existing_file), FileEncodings(self, request, "table")
        fingerprint = {PATH_KEYS[split]: digest_file(file) for split, file in files.items()}
        table = self._read(files.pop("train"), partial(encodings.choose, "train"))
        roles = ColumnRoles(self, table)

        column = Column(table, roles.target, is_target=True)
        spec = describe_target(column, request.task, categorical=roles.target in roles.categorical)
        targets, has_target = read_targets(column, spec)
        usable = _rows_with_target(table, has_target)
        groups = _groups(Column(table, roles.group))[usable] if roles.group else None
        cut = self.split_plan.cut(len(usable), given=files, targets=targets[usable], groups=groups)
        rows = {split: usable[positions] for split, positions in cut.items()}
        train_targets = targets[rows["train"]]
        if spec.labels is None:
            spec.target_mean = float(train_targets.mean())
            spec.target_std = float(train_targets.std()) or 1.0
        spec.may_ignore_targets = 0 <= request.ignore_index < len(spec.labels or ())

        notes = _notes_by_role(table, roles, spec)
        fitted, inputs = _fit_features(table, roles, rows["train"], notes)
        spec.input_shape = [inputs.shape[1]]
        spec.encoding |= {"target": roles.target, "features": fitted}
        spec.encoding["conventions"] = asdict(table.conventions)

        data = Data({}, spec, fingerprint, rows, train_targets=lambda: train_targets)
        encoded, places = _as_tensor(targets, spec), {}
        for split, positions in rows.items():
            data.splits[split], places[split] = _examples(table, inputs, encoded, positions)
        for split, file in files.items():
            encoding_of = partial(encodings.choose, split)
            data.splits[split], places[split] = encode_table(file, encoding_of, spec, labelled=True)
        data.locate = lambda split, example: places[split](example)
        data.feature_names = [name for feature in fitted for name in features.input_names(feature)]
        data.column_notes = list(notes.items())
        encodings.record(data)
        return data

    def _read(self, file: Path, encoding_of: Callable[[Path], str]) -> RawTable:
        conventions = Conventions(list(self.missing), DECIMAL_MARKS[self.decimal])
        expected = [self.target] if self.target else []
        as_text = [*self.categorical, *filter(None, [self.group])]
        table = read_table(file, encoding_of, conventions, expected, as_text, self.delimiter)
        if not table.size:
            raise UsageError(f"{file} has a header but no rows.")
        return table


class ColumnRoles:
    """The columns that the config names, as the table spells them."""

    def __init__(self, config: TableConfig, table: RawTable) -> None:
        if config.target is None:
            columns = listed(list(table.columns), 20)
            raise UsageError(f"Set data.target to the column to predict: {columns}.")
        self.target = table.require(config.target, "data.target")
        self.group = config.group and table.require(config.group, "data.group")
        self.drop = {table.require(name, "data.drop") for name in config.drop}
        self.keep = {table.require(name, "data.keep") for name in config.keep}
        self.categorical = {table.require(name, "data.categorical") for name in config.categorical}


def _notes_by_role(table: RawTable, roles: ColumnRoles, spec: DataSpec) -> dict[str, str]:
    """How each column is read. Fitting a feature replaces its column's note."""
    notes = dict.fromkeys(table.columns, "left out (data.drop)")
    if roles.group:
        notes[roles.group] = "left out (keeps its rows in one split)"
    return notes | {roles.target: f"target: {_describe_target(spec)}"}


def _describe_target(spec: DataSpec) -> str:
    if spec.labels is None:
        return f"regression, mean {spec.target_mean:.4g}, spread {spec.target_std:.3g}"
    classes = f"{len(spec.labels)} classes: {listed(spec.labels, 6)}"
    if spec.encoding["numeric_target"]:
        return f"{classes} (task=regression reads them as amounts)"
    return classes


def _as_tensor(targets: np.ndarray, spec: DataSpec) -> torch.Tensor:
    if spec.labels is not None:
        return torch.from_numpy(targets)
    return torch.from_numpy((targets - spec.target_mean) / spec.target_std).float().unsqueeze(1)


def _groups(column: Column) -> np.ndarray:
    codes = column.words()[1]
    return np.where(codes >= 0, codes, -1 - np.arange(len(codes)))  # a row without one is alone


def _blank_rows(table: RawTable) -> np.ndarray:
    """Rows of nothing but delimiters, as spreadsheets write an empty row."""
    blank = np.ones(table.size, dtype=bool)
    for name in table.columns:
        if table.delimiter is None or not blank.any():
            return np.zeros(table.size, dtype=bool)
        blank &= Column(table, name).is_blank()
    return blank


def _refuse_a_row_of_totals(table: RawTable, last: int) -> None:
    for name, cells in table.columns.items():
        cell = cells[last].as_py()
        is_total = isinstance(cell, str) and re.fullmatch(TOTAL, cell.strip(), re.IGNORECASE)
        if is_total and cells.index(cell).as_py() == last:
            raise UsageError(
                f"{table.place(last, name)} says {cell!r}, so it is no example. Remove that row."
            )


def _rows_with_target(table: RawTable, has_target: np.ndarray) -> np.ndarray:
    if has_target.any():
        _refuse_a_row_of_totals(table, int(np.flatnonzero(has_target)[-1]))
    if not has_target.all() and (lacking := ~has_target & ~_blank_rows(table)).any():
        log.warning(
            f"{table.path}: rows without a target are dropped: {lacking.sum():,} "
            f"(the first is row {table.line_of(int(lacking.argmax()))})."
        )
    return np.flatnonzero(has_target)


def _fit_features(
    table: RawTable, roles: ColumnRoles, train_rows: np.ndarray, notes: dict[str, str]
) -> tuple[list[Feature], torch.Tensor]:
    names = [name for name in table.columns if name not in {roles.target, roles.group, *roles.drop}]
    widths: list[int] = []

    def fit(name: str) -> tuple[Feature, np.ndarray] | None:
        column = Column(table, name)
        keep = name in roles.keep or (len(names) == 1 and column.is_numeric())
        try:
            feature, values = features.fit_feature(
                column, train_rows, categorical=name in roles.categorical, keep=keep
            )
        except (features.LeftOut, UnclearDates) as reason:
            notes[name] = f"left out ({reason})"
            return None
        notes[name] = features.describe(feature)
        block = _block(feature, values, table, sum(widths))
        widths.append(len(block))
        if not column.is_text:
            del table.columns[name]
        return feature, block

    # Text first and in turn, since it may look at the other columns for the decimal mark.
    results = {name: fit(name) for name in names if Column(table, name).is_text}
    numeric = [name for name in names if name not in results]
    with ThreadPoolExecutor(min(MOST_THREADS, usable_cores())) as threads:
        results |= zip(numeric, threads.map(fit, numeric), strict=True)
    fitted = [result for name in names if (result := results[name])]
    if not fitted:
        reasons = listed([f"{name}: {note}" for name, note in notes.items()], 10)
        raise UsageError(f"{table.path} has no column to learn from. {reasons}.")
    table.columns.clear()
    pa.default_memory_pool().release_unused()
    return [feature for feature, _ in fitted], _side_by_side([block for _, block in fitted])


def _block(feature: Feature, values: np.ndarray, table: RawTable, earlier: int = 0) -> np.ndarray:
    width = len(features.input_names(feature))
    refuse_if_too_large(8 * (earlier + width) * table.size, f"Encoding {table.path}", TOO_LARGE)
    block = np.empty((width, table.size), dtype=np.float32)
    features.fill(feature, values, block)
    return block


def _side_by_side(blocks: list[np.ndarray]) -> torch.Tensor:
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
    fitted, target = spec.encoding["features"], spec.encoding["target"]
    conventions = Conventions(**spec.encoding["conventions"])
    as_text = [feature["name"] for feature in fitted if feature["type"] != "number"]
    if not spec.encoding["numeric_target"]:
        as_text.append(target)
    expected = [feature["name"] for feature in fitted]
    table = read_table(path, encoding_of, conventions, expected, as_text)
    names = [table.require(name, "the model was trained on it") for name in expected]
    if labelled:
        column = Column(table, table.require(target, "the target"), is_target=True)
        values, has_target = read_targets(column, spec)
        targets, rows = _as_tensor(values, spec), _rows_with_target(table, has_target)
    else:
        targets, rows = torch.zeros(table.size), np.flatnonzero(~_blank_rows(table))
    if not len(rows):
        lacking = "rows with a target" if labelled else "rows"
        raise UsageError(f"{path} has no {lacking}.")
    blocks = [
        _block(feature, features.read_values(feature, Column(table, name)), table)
        for feature, name in zip(fitted, names, strict=True)
    ]
    table.columns.clear()
    return _examples(table, _side_by_side(blocks), targets, rows)


def _examples(
    table: RawTable, inputs: torch.Tensor, targets: torch.Tensor, rows: np.ndarray
) -> tuple[ArrayExamples, Callable[[int], str]]:
    examples = ArrayExamples(inputs, targets, torch.from_numpy(rows))
    return examples, lambda example: table.place(rows[example])
