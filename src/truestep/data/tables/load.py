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
from truestep.data.spec import Data, DataRequest, DataSpec
from truestep.data.tables import features
from truestep.data.tables.cells import Column, Conventions
from truestep.data.tables.features import Feature
from truestep.data.tables.reading import TOO_LARGE, RawTable, read_table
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
        return _load_table(self, request)


def _load_table(config: TableConfig, request: DataRequest) -> Data:
    file, target, group = existing_file(str(config.path)), config.target, config.group
    conventions = Conventions(list(config.missing), DECIMAL_MARKS[config.decimal])
    as_text = [*config.categorical, *filter(None, [group])]
    expected = [target] if target else []
    encodings = FileEncodings(config, request, "table")
    encoding_of = partial(encodings.choose, "data.path")
    table = read_table(file, encoding_of, expected, as_text, config.delimiter, conventions.decimal)
    if not table.size:
        raise UsageError(f"{file} has a header but no rows.")
    if target is None:
        columns = listed(list(table.columns), 20)
        raise UsageError(f"Set data.target to the column to predict: {columns}.")
    target = table.require(target, "data.target")
    group = group and table.require(group, "data.group")
    named = {"drop": config.drop, "keep": config.keep, "categorical": config.categorical}
    chosen = {k: {table.require(name, f"data.{k}") for name in names} for k, names in named.items()}

    column = Column(table, target, conventions, is_target=True)
    spec = describe_target(column, request.task, categorical=target in chosen["categorical"])
    targets, has_target = read_targets(column, spec)
    usable = _rows_with_target(table, has_target)
    others = config.held_out_paths()
    groups = _groups(Column(table, group, conventions))[usable] if group else None
    cut = config.split_plan.cut(len(usable), given=others, targets=targets[usable], groups=groups)
    rows = {split: usable[positions] for split, positions in cut.items()}
    if spec.labels is None:
        spec.target_mean = float(targets[rows["train"]].mean())
        spec.target_std = float(targets[rows["train"]].std()) or 1.0

    notes = dict.fromkeys(table.columns, "left out (data.drop)")
    notes[target] = f"target: {_describe_target(spec)}"
    if group and group != target:
        notes[group] = "left out (keeps its rows in one split)"
    candidates = [n for n in table.columns if n not in {target, group, *chosen["drop"]}]
    fitted, inputs = _fit_features(table, candidates, rows["train"], conventions, chosen, notes)
    spec.input_shape = [inputs.shape[1]]
    spec.may_ignore_targets = 0 <= request.ignore_index < len(spec.labels or ())
    spec.encoding |= {"target": target, "features": fitted, "conventions": asdict(conventions)}

    encoded = _as_tensor(targets, spec)
    data = Data({}, spec, {"data.path": digest_file(file)}, rows)
    for split, positions in rows.items():
        data.splits[split] = ArrayExamples(inputs, encoded, torch.from_numpy(positions))
    places: dict[str, Callable[[int], str]] = {}
    for split, name in others.items():
        key = f"data.{split}_path"
        other, encoding_of = existing_file(name, key), partial(encodings.choose, key)
        data.splits[split], places[split] = encode_table(other, encoding_of, spec, labelled=True)
        data.fingerprint[key] = digest_file(other)
    encodings.record(data)

    def locate(split: str, example: int) -> str:
        return table.place(rows[split][example]) if split in rows else places[split](example)

    data.locate = locate
    data.train_targets = lambda: targets[rows["train"]]
    data.feature_names = [name for feature in fitted for name in features.input_names(feature)]
    data.column_notes = list(notes.items())
    return data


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
        blank &= Column(table, name, Conventions()).is_blank()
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
    table: RawTable,
    names: list[str],
    train_rows: np.ndarray,
    conventions: Conventions,
    chosen: dict[str, set[str]],
    notes: dict[str, str],
) -> tuple[list[Feature], torch.Tensor]:
    widths: list[int] = []

    def fit(name: str) -> tuple[Feature, np.ndarray] | None:
        column = Column(table, name, conventions)
        keep = name in chosen["keep"] or (len(names) == 1 and column.is_numeric())
        try:
            feature, values = features.fit_feature(
                column, train_rows, categorical=name in chosen["categorical"], keep=keep
            )
        except features.LeftOut as reason:
            notes[name] = f"left out ({reason})"
            return None
        notes[name] = features.describe(feature)
        block = _block(feature, values, table, sum(widths))
        widths.append(len(block))
        if not column.is_text:
            del table.columns[name]
        return feature, block

    # Text first and in turn, since it may look at the other columns for the decimal mark.
    results = {name: fit(name) for name in names if Column(table, name, conventions).is_text}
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
    table = read_table(path, encoding_of, expected, as_text, decimal=conventions.decimal)
    names = [table.require(name, "the model was trained on it") for name in expected]
    if labelled:
        column = Column(table, table.require(target, "the target"), conventions, is_target=True)
        values, has_target = read_targets(column, spec)
        targets, rows = _as_tensor(values, spec), _rows_with_target(table, has_target)
    else:
        targets, rows = torch.zeros(table.size), np.flatnonzero(~_blank_rows(table))
    if not len(rows):
        lacking = "rows with a target" if labelled else "rows"
        raise UsageError(f"{path} has no {lacking}.")
    blocks = [
        _block(feature, features.read_values(feature, Column(table, name, conventions)), table)
        for feature, name in zip(fitted, names, strict=True)
    ]
    table.columns.clear()
    examples = ArrayExamples(_side_by_side(blocks), targets, torch.from_numpy(rows))
    return examples, lambda example: table.place(rows[example])
