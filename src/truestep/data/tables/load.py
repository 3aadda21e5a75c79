"""`data=csv`: reading the training table, splitting it and fitting its features."""

from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pyarrow as pa
import torch
from pydantic import Field

from truestep.data import copies
from truestep.data.encodings import EncodedFilesConfig, FileEncodings
from truestep.data.source import PATH_KEYS, digest_file, require_file
from truestep.data.spec import Caution, Data, DataRequest, DataSpec
from truestep.data.splits import stratification_target
from truestep.data.tables import cells, features, series, splitting, targets
from truestep.data.tables.cells import Column
from truestep.data.tables.dialect import name_key
from truestep.data.tables.formats import refuse_unreadable
from truestep.data.tables.reading import Conventions, RawTable, read_table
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
        files, fingerprint = self.split_paths(), {}
        for split, file in files.items():
            require_file(file, PATH_KEYS[split])
            refuse_unreadable(file)
            fingerprint[PATH_KEYS[split]] = digest_file(file)
        encodings = FileEncodings(self, request, "table")
        table = self._read(files.pop("train"), encodings, request)
        columns = _Columns(self, table)

        spec = targets.infer_target_spec(table, columns.targets, request.task, columns.categorical)
        data = Data({}, spec, fingerprint, notes=list(table.notes))
        y, has_target = targets.read_targets(table, columns.targets, spec)
        usable = targets.rows_with_target(table, has_target)
        columns.compare_rows()
        cut = columns.cut(usable, y[usable], files, data)
        data.rows = {split: usable[positions] for split, positions in cut.items()}
        data.row_keys = {split: columns.keys[rows] for split, rows in data.rows.items()}
        train_targets = y[data.rows["train"]]
        data.train_targets = lambda: train_targets
        targets.store_mean_and_std(spec, train_targets)
        spec.may_ignore_targets = 0 <= request.ignore_index < len(spec.labels or ())

        if self.header is False:
            table.conventions.numbered = list(table.columns)
            table.conventions.optional = columns.targets
        for file in files.values():
            data.cautions += columns.caution_about_order_of(file, encodings, data.rows["train"])
        columns.note_targets(y, spec)
        x = columns.fit_features(data)
        table.conventions.store_in(spec)

        encoded, places = targets.as_tensor(y, spec), {}
        for split, rows in data.rows.items():
            data.splits[split], places[split] = features.examples_of(table, x, encoded, rows)
        for split, file in files.items():
            keep = partial(columns.keep_row_keys, data, split)
            examples = features.encode_table(
                file, encodings.choose, spec, labelled=True, on_table=keep
            )
            data.splits[split], places[split] = examples
        data.locate = lambda split, example: places[split](example)
        encodings.record(data)
        return data

    def _read(self, file: Path, encodings: FileEncodings, request: DataRequest) -> RawTable:
        missing, decimal = list(self.missing), DECIMAL_MARKS[self.decimal]
        numbered: list[str] | None = [] if self.header is False else None
        table = read_table(
            file,
            encodings.choose,
            Conventions(missing, decimal, self.sheet, numbered, rules=request.rules),
            self.targets,
            [*self.categorical, *filter(None, [self.group, self.order_by])],
            self.delimiter,
            for_training=True,
            doubts_header=self.header is None and request.stored is None,
        )
        if not table.size:
            raise UsageError(f"{file} has a header but no rows.")
        return table


class _Columns:
    """The training table's columns in the roles that the config gives them."""

    def __init__(self, config: TableConfig, table: RawTable) -> None:
        self.config, self.table = config, table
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
        self.notes = dict.fromkeys(table.columns, "left out (data.drop)")  # until one is used
        self.codes: dict[str, cells.Code | None] = dict.fromkeys(
            table.columns
        )  # for missing values

    def compare_rows(self) -> None:
        """Hash each row's inputs, without the identifiers in which even copies differ."""
        table, others = self.table, {*self.targets, self.group, *self.drop}

        def is_compared(name: str) -> bool:
            return name in self.categorical or features.is_compared(Column(table, name))

        self.compared = {n: n for n in table.columns if n not in others and is_compared(n)}
        keys = copies.row_keys(partial(features.compared_cells, table, self.compared))
        self.keys = keys if self.compared else np.arange(table.size, dtype=np.uint64)

    def keep_row_keys(self, data: Data, split: str, other: RawTable, rows: np.ndarray) -> None:
        """Hash the rows of a validation or test file alike, if it has the same columns."""
        own = {name_key(name): name for name in other.columns}
        if self.compared and all(name_key(name) in own for name in self.compared):
            names = {name: own[name_key(name)] for name in self.compared}
            data.row_keys[split] = copies.row_keys(partial(features.compared_cells, other, names))[
                rows
            ]

    def cut(
        self, rows: np.ndarray, y: np.ndarray, given: Collection[str], data: Data
    ) -> dict[str, np.ndarray]:
        """Return each split's positions among `rows`, and add notes and cautions to `data`."""
        if self.order_by:
            column = Column(self.table, self.order_by)
            times = splitting.times_to_split_by(column, rows)
            cut = self.config.split_plan.cut_by_time(times, given)
            data.notes.append(splitting.describe_order(column, times, rows, cut))
            data.cautions += splitting.caution_about_midnight(column, times, rows)
            return cut
        groups = None
        if self.group:
            column = Column(self.table, self.group)
            groups = splitting.groups_in(column)[rows]
            data.cautions += splitting.caution_about_lone_rows(column, rows[groups < 0], len(rows))
            self.notes[self.group] = "left out (keeps its rows in one split)"
        plan = self.config.split_plan
        if groups is None and (plan.folds or plan.fractions(given)):
            data.cautions += series.caution_about_series(self.table, y, rows, self.targets)
            groups = self._groups_of_copies(rows, y, data)
        strata = stratification_target(y, data.spec.task)
        return plan.cut(len(rows), given=given, targets=strata, groups=groups)

    def _groups_of_copies(self, rows: np.ndarray, y: np.ndarray, data: Data) -> np.ndarray | None:
        def cells() -> Iterator[tuple[str, np.ndarray]]:
            columns = features.compared_cells(self.table, self.compared)
            return ((name, values[rows]) for name, values in columns)

        if not self.table.conventions.rules.keeps_copies_together:
            return None
        if (groups := copies.groups_of_copies(cells, y, self.keys[rows])) is not None:
            data.note_copies(groups)
        return groups

    def caution_about_order_of(
        self, file: Path, encodings: FileEncodings, train_rows: np.ndarray
    ) -> Iterator[Caution]:
        """Warn if, by data.order_by, a validation or test file doesn't come after training."""
        if not (name := self.order_by):
            return
        other = read_table(file, encodings.choose, self.table.conventions, [name], as_text=[name])
        if name_key(name) in map(name_key, other.columns):
            column = Column(other, other.require(name, "data.order_by"))
            end = splitting.times_to_split_by(Column(self.table, name), train_rows).max()
            yield from splitting.caution_about_overlap(column, end)

    def note_targets(self, y: np.ndarray, spec: DataSpec) -> None:
        by_column = y.reshape(len(y), -1).T
        for name, note, values in zip(self.targets, targets.describe(spec), by_column, strict=True):
            self.notes[name] = f"target: {note}"
            if spec.task == "regression":
                self.codes[name] = cells.likely_code(values, is_target=True)
            elif spec.labels and spec.encoding["numeric_target"]:
                self.codes[name] = cells.likely_code_among(spec.labels)

    def fit_features(self, data: Data) -> torch.Tensor:
        """Fit a feature to each input column, record them in `data`, and return the inputs."""
        table, others = self.table, {*self.targets, self.group, *self.drop}
        names = [name for name in table.columns if name not in others]
        fitted: dict[str, features.Feature] = {}
        blocks: dict[str, np.ndarray] = {}

        def fit(name: str) -> None:
            column = Column(table, name)
            keep = name in self.keep or (len(names) == 1 and column.is_numeric())
            try:
                feature, values = features.fit_feature(
                    column, data.rows["train"], categorical=name in self.categorical, keep=keep
                )
            except (features.LeftOut, cells.UnclearDates) as reason:
                self.notes[name] = f"left out ({reason})"
                return
            fitted[name], self.notes[name] = feature, features.describe(feature)
            if feature["type"] == "number":
                self.codes[name] = cells.likely_code(values)
            earlier = sum(map(len, list(blocks.values())))
            blocks[name] = features.encode(feature, values, table, earlier)
            if not column.is_text:
                del table.columns[name]

        # Text first and in turn, since it may look at the other columns for the decimal mark.
        is_text = {name: Column(table, name).is_text for name in names}
        for name in filter(is_text.get, names):
            fit(name)
        with ThreadPoolExecutor(min(features.MOST_THREADS, usable_cores())) as threads:
            list(threads.map(fit, [name for name in names if not is_text[name]]))
        if not (used := [name for name in names if name in fitted]):
            reasons = listed([f"{name}: {note}" for name, note in self.notes.items()], 10)
            raise UsageError(f"{table.path} has no column to learn from. {reasons}.")
        table.columns.clear()
        pa.default_memory_pool().release_unused()
        data.spec.encoding["features"] = [fitted[name] for name in used]
        data.feature_names = [own for name in used for own in features.input_names(fitted[name])]
        data.spec.input_shape = [len(data.feature_names)]
        data.column_notes = list(self.notes.items())
        codes = {name: code for name, code in self.codes.items() if code}
        data.cautions += cells.caution_about_codes(codes, self.config.missing)
        return features.join_blocks([blocks[name] for name in used])
