"""A table as training data, and other tables as that one was encoded."""

from collections.abc import Callable, Collection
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
from truestep.data.source import PATH_KEYS, digest_file, existing_file
from truestep.data.spec import Caution, Data, DataRequest, DataSpec
from truestep.data.splits import one_to_stratify_by
from truestep.data.tables import features, splitting
from truestep.data.tables.cells import Column, caution_about, likely_code, likely_code_among
from truestep.data.tables.dates import UnclearDates
from truestep.data.tables.dialect import name_key
from truestep.data.tables.features import (
    MOST_THREADS,
    Feature,
    block_of,
    encode_table,
    examples_of,
    side_by_side,
)
from truestep.data.tables.reading import Conventions, RawTable, read_table
from truestep.data.tables.splitting import caution_about_lone_rows, caution_about_series, groups_in
from truestep.data.tables.targets import (
    as_tensor,
    describe_targets,
    read_targets,
    rows_with_target,
    standardise,
    target_notes,
)
from truestep.errors import UsageError, listed
from truestep.utils.environment import usable_cores
from truestep.utils.options import Name, Names

DECIMAL_MARKS = {"auto": None, "point": ".", "comma": ","}


class TableConfig(EncodedFilesConfig):
    target: Name | Annotated[list[Name], Field(min_length=1)] | None = None
    drop: Names = []
    keep: Names = []
    categorical: Names = []
    group: Name | None = None
    order_by: Name | None = None
    missing: Names = []
    decimal: Literal["auto", "point", "comma"] = "auto"
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    header: bool | None = None
    sheet: Name | None = None

    @property
    def targets(self) -> list[str]:
        return self.target if isinstance(self.target, list) else list(filter(None, [self.target]))

    def check(self, group: str) -> None:
        super().check(group)
        if self.group and self.order_by:
            raise UsageError(
                "data.group keeps rows together that data.order_by would part. Leave one out."
            )

    def load(self, request: DataRequest) -> Data:
        files, encodings = self.split_paths(existing_file), FileEncodings(self, request, "table")
        fingerprint = {PATH_KEYS[split]: digest_file(file) for split, file in files.items()}
        table = self._read(files.pop("train"), partial(encodings.choose, "data.path"), request)
        roles = ColumnRoles(self, table)

        spec = describe_targets(table, roles.targets, request.task, roles.categorical)
        targets, has_target = read_targets(table, roles.targets, spec)
        usable = rows_with_target(table, has_target)
        data = Data({}, spec, fingerprint, notes=list(table.notes))
        cut = self._cut(table, roles, usable, targets[usable], files.keys(), data)
        rows = data.rows = {split: usable[positions] for split, positions in cut.items()}
        train_targets = targets[rows["train"]]
        data.train_targets = lambda: train_targets
        standardise(spec, train_targets)
        spec.may_ignore_targets = 0 <= request.ignore_index < len(spec.labels or ())

        notes, codes = _notes_by_role(table, roles, spec), dict[str, str]()
        if spec.task == "regression":
            by_column = zip(roles.targets, targets.reshape(len(targets), -1).T, strict=True)
            codes = {name: code for name, values in by_column if (code := likely_code(values))}
        elif spec.labels and spec.encoding["numeric_target"]:
            codes = {roles.targets[0]: code} if (code := likely_code_among(spec.labels)) else {}
        if self.header is False:
            table.conventions.numbered, table.conventions.optional = list(notes), roles.targets
        if roles.order_by and files:
            training = Column(table, roles.order_by)
            end = splitting.times_to_split_by(training, rows["train"]).max()
            for split, file in files.items():
                encoding_of = partial(encodings.choose, PATH_KEYS[split])
                data.cautions += _check_order_of(file, encoding_of, training, end)
        fitted, inputs = _fit_features(table, roles, rows["train"], notes, codes)
        data.cautions += caution_about({n: codes[n] for n in notes if n in codes}, self.missing)
        spec.input_shape = [inputs.shape[1]]
        spec.encoding |= {"features": fitted, "conventions": asdict(table.conventions)}

        encoded, places = as_tensor(targets, spec), {}
        for split, positions in rows.items():
            data.splits[split], places[split] = examples_of(table, inputs, encoded, positions)
        for split, file in files.items():
            encoding_of = partial(encodings.choose, PATH_KEYS[split])
            data.splits[split], places[split] = encode_table(file, encoding_of, spec, labelled=True)
        data.locate = lambda split, example: places[split](example)
        data.feature_names = [name for feature in fitted for name in features.input_names(feature)]
        data.column_notes = list(notes.items())
        encodings.record(data)
        return data

    def _read(
        self, file: Path, encoding_of: Callable[[Path], str], request: DataRequest
    ) -> RawTable:
        conventions = Conventions(
            list(self.missing),
            DECIMAL_MARKS[self.decimal],
            self.sheet,
            numbered=[] if self.header is False else None,
            reading_version=request.rules.version,
        )
        table = read_table(
            file,
            encoding_of,
            conventions,
            self.targets,
            [*self.categorical, *filter(None, [self.group, self.order_by])],
            self.delimiter,
            for_training=True,
            doubts_header=self.header is None and request.stored is None,
        )
        if not table.size:
            raise UsageError(f"{file} has a header but no rows.")
        return table

    def _cut(
        self,
        table: RawTable,
        roles: "ColumnRoles",
        usable: np.ndarray,
        targets: np.ndarray,
        given: Collection[str],
        data: Data,
    ) -> dict[str, np.ndarray]:
        """Each split's positions among the `usable` rows. What there is to say goes into `data`."""
        if roles.order_by:
            column = Column(table, roles.order_by)
            times = splitting.times_to_split_by(column, usable)
            cut = self.split_plan.cut_by_time(times, given)
            data.notes.append(splitting.describe_order(column, times, usable, cut))
            data.cautions += splitting.caution_about_midnight(column, times, usable)
            return cut
        groups = None
        if roles.group:
            column = Column(table, roles.group)
            groups = groups_in(column)[usable]
            data.cautions += caution_about_lone_rows(column, groups, usable)
        strata = one_to_stratify_by(targets, data.spec.task)
        cut = self.split_plan.cut(len(usable), given=given, targets=strata, groups=groups)
        if len(cut) > 1 and groups is None:
            data.cautions += caution_about_series(table, targets, usable, roles.targets)
        return cut


class ColumnRoles:
    """The columns that the config names, as the table spells them."""

    def __init__(self, config: TableConfig, table: RawTable) -> None:
        if not config.targets:
            columns = listed(list(table.columns), 20)
            raise UsageError(f"Set data.target to the column to predict: {columns}.")
        self.targets = [table.require(name, "data.target") for name in config.targets]
        if len(set(self.targets)) < len(self.targets):
            raise UsageError(f"data.target names a column twice: {listed(self.targets)}.")
        self.group = config.group and table.require(config.group, "data.group")
        self.order_by = config.order_by and table.require(config.order_by, "data.order_by")
        self.drop = {table.require(name, "data.drop") for name in config.drop}
        self.keep = {table.require(name, "data.keep") for name in config.keep}
        self.categorical = {table.require(name, "data.categorical") for name in config.categorical}


def _notes_by_role(table: RawTable, roles: ColumnRoles, spec: DataSpec) -> dict[str, str]:
    """How each column is read. Fitting a feature replaces its column's note."""
    notes = dict.fromkeys(table.columns, "left out (data.drop)")
    if roles.group:
        notes[roles.group] = "left out (keeps its rows in one split)"
    about_targets = zip(roles.targets, target_notes(spec), strict=True)
    return notes | {name: f"target: {note}" for name, note in about_targets}


def _check_order_of(
    file: Path, encoding_of: Callable[[Path], str], training: Column, end_of_training: float
) -> list[Caution]:
    names = [training.name]
    table = read_table(file, encoding_of, training.table.conventions, names, as_text=names)
    if name_key(training.name) not in map(name_key, table.columns):
        return []
    column = Column(table, table.require(training.name, "data.order_by"))
    return splitting.caution_about_overlap(column, end_of_training)


def _fit_features(
    table: RawTable,
    roles: ColumnRoles,
    train_rows: np.ndarray,
    notes: dict[str, str],
    codes: dict[str, str],
) -> tuple[list[Feature], torch.Tensor]:
    """It notes how each column was read, and what may be its code for a gap."""
    others = {*roles.targets, roles.group, *roles.drop}
    names = [name for name in table.columns if name not in others]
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
        if feature["type"] == "number" and (code := likely_code(values)):
            codes[name] = code
        block = block_of(feature, values, table, sum(widths))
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
    return [feature for feature, _ in fitted], side_by_side([block for _, block in fitted])
