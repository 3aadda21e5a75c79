"""The target columns: which task they mean, and their values as a model learns them."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from truestep.data.spec import DataSpec
from truestep.data.tables.cells import Column, number_as_text
from truestep.data.tables.dialect import word_key
from truestep.data.tables.reading import RawTable
from truestep.errors import UsageError, listed
from truestep.utils.console import log

TOTAL = r"(grand )?(totals?|sum|summe|gesamt):?"
MOST_NUMBERED_CLASSES = 20
SHARE_OF_STRAYS = 0.01
NO_AND_YES = (("0", "1"), ("no", "yes"), ("false", "true"), ("n", "y"), ("f", "t"), ("-1", "1"))


def infer_target_spec(
    table: RawTable, names: list[str], asked_task: str, categorical: set[str]
) -> DataSpec:
    """Decide the task and the labels from the target columns."""
    columns = [Column(table, name, is_target=True) for name in names]
    if len(names) == 1 and asked_task != "multilabel":
        spec = _infer_single_target(columns[0], asked_task, categorical=names[0] in categorical)
        spec.encoding["target"] = names[0]
        return spec
    answers = [_yes_no_words(column) for column in columns]
    spec = DataSpec("table", "multilabel", None, len(names), encoding={"target": names})
    if asked_task == "multilabel" or (asked_task != "regression" and all(answers)):
        if None in answers:
            column = columns[answers.index(None)]
            raise UsageError(
                f"task=multilabel needs yes and no, true and false, or 1 and 0, "
                f"but {column.where} holds {listed(column.words()[0], 4) or 'nothing'}."
            )
        spec.labels = names
        spec.encoding |= {"numeric_target": False, "answers": answers}
        return spec
    if asked_task != "regression":
        _refuse_strays_among_yes_no(columns)
    for column in columns:
        if asked_task == "classification" or column.name in categorical or not column.is_numeric():
            raise UsageError(
                f"Several targets must all be numbers, or all be yes or no, but {column.where} "
                "would be classes. Train a model for each."
            )
        _infer_single_target(column, "regression", categorical=False)  # to refuse a constant one
    spec.task, spec.encoding["numeric_target"] = "regression", True
    return spec


def _yes_no_words(column: Column) -> list[str] | None:
    """Return a column's own words for no and yes, or None if it holds anything else."""
    spellings = {_yes_no_key(word): word for word in column.words()[0]}
    pairs = [pair for pair in NO_AND_YES if spellings and spellings.keys() <= set(pair)]
    return [spellings.get(key, key) for key in pairs[0]] if pairs else None


def _refuse_strays_among_yes_no(columns: list[Column]) -> None:
    """Raise for a rare 2 or 9 among ones and zeros, which would turn all targets into amounts."""
    if any(column.distinct_count() > MOST_NUMBERED_CLASSES for column in columns):
        return
    strays = []
    for column in columns:
        if not len(rows := _stray_rows(column)):
            continue
        if len(rows) > max(1, SHARE_OF_STRAYS * column.present().sum()):
            return
        strays.append((column, int(rows[0])))
    if strays:
        column, row = strays[0]
        words, codes = column.words()
        raise UsageError(
            f"{column.table.place(row, column.name)} holds {words[codes[row]]!r}, though nearly "
            "all targets are yes or no. Fix that row, name the value in data.missing, or set "
            "task=regression if they are amounts."
        )


def _stray_rows(column: Column) -> np.ndarray:
    """Return the rows that hold neither word of the no/yes pair that fits the column best."""
    words, codes = column.words()
    keys = np.array([_yes_no_key(word) for word in words], dtype=str)
    others = (np.flatnonzero(~np.isin(keys, pair)) for pair in NO_AND_YES)
    return min((np.flatnonzero(np.isin(codes, other)) for other in others), key=len)


def _yes_no_key(word: str) -> str:
    return word.casefold().removesuffix(".0")


def _infer_single_target(column: Column, asked_task: str, *, categorical: bool) -> DataSpec:
    """Decide one column's task. Words, or a few whole numbers that recur, mean classes."""
    if asked_task == "regression" and not column.is_numeric():
        raise UsageError(f"task=regression needs numbers, but {column.where} holds text.")
    is_numeric = asked_task == "regression" or (not categorical and column.is_numeric())
    encoding = {"numeric_target": is_numeric}
    if is_numeric and asked_task != "classification":
        numbers = column.numbers()
        distinct = np.unique(known := numbers[~np.isnan(numbers)])
        are_few = len(distinct) <= min(MOST_NUMBERED_CLASSES, len(known) / 2)
        are_classes = asked_task != "regression" and are_few and not (distinct % 1).any()
        if len(distinct) > 1 and not are_classes:
            return DataSpec("table", "regression", None, 1, encoding=encoding)
    labels, codes = _labels_in(column, is_numeric)
    if len(labels) < 2:
        state = "constant" if labels else "empty"
        raise UsageError(f"{column.where} is {state}, so nothing can be learnt.")
    rows = int((codes >= 0).sum())
    if len(labels) > max(MOST_NUMBERED_CLASSES, rows / 2):
        raise UsageError(
            f"{column.where} has {len(labels):,} different values in {rows:,} rows "
            f"({listed(labels, 3)}), which can't be classes. Is data.target right?"
        )
    _refuse_spellings_of_one_label(column, labels, codes)
    return DataSpec("table", "classification", None, len(labels), labels, encoding=encoding)


def _labels_in(column: Column, is_numeric: bool) -> tuple[list[str], np.ndarray]:
    """Return a column's sorted distinct labels, and each row's index into them, or -1."""
    if not is_numeric:
        return column.words()
    numbers = column.numbers()
    distinct = np.unique(numbers[~np.isnan(numbers)])
    codes = np.where(np.isnan(numbers), -1, np.searchsorted(distinct, numbers))
    return [number_as_text(number) for number in distinct.tolist()], codes


def _refuse_spellings_of_one_label(column: Column, labels: list[str], codes: np.ndarray) -> None:
    first_spelling: dict[str, str] = {}
    for label in labels:
        if (other := first_spelling.setdefault(word_key(label), label)) != label:
            rarer = min(label, other, key=lambda word: (codes == labels.index(word)).sum())
            row = int((codes == labels.index(rarer)).argmax())
            raise UsageError(
                f"{column.table.place(row, column.name)}: the labels {other!r} and {label!r} "
                "differ only in spelling. Spell them alike, or give them names that differ."
            )


def read_targets(
    table: RawTable, names: Sequence[str], spec: DataSpec
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's class number or values, and whether the row has all its targets."""
    columns = [Column(table, name, is_target=True) for name in names]
    if not isinstance(spec.encoding["target"], list):
        return _read_single_target(columns[0], spec)
    if spec.task == "multilabel":
        values = np.stack(list(map(_read_yes_no, columns, spec.encoding["answers"])), 1)
    else:
        values = np.stack([column.numbers() for column in columns], 1)
    return values, ~np.isnan(values).any(1)


def _read_single_target(column: Column, spec: DataSpec) -> tuple[np.ndarray, np.ndarray]:
    if spec.labels is None:
        numbers = column.numbers()
        return numbers, ~np.isnan(numbers)
    words, codes = _labels_in(column, spec.encoding["numeric_target"])
    number_of = {word_key(label): number for number, label in enumerate(spec.labels)}
    classes = np.array([number_of.get(word_key(w), -1) for w in words] + [0])[codes]
    if (classes < 0).any():
        row = int(classes.argmin())
        raise UsageError(
            f"{column.table.place(row, column.name)} has the label {words[codes[row]]!r}, which "
            f"is out of range: training has {listed(spec.labels)}. Fix or remove that row."
        )
    return classes.astype(np.int64), codes >= 0


def _read_yes_no(column: Column, trained_on: list[str]) -> np.ndarray:
    words, codes = column.words()
    known = {word: float(number) for pair in NO_AND_YES for number, word in enumerate(pair)}
    # Of 0 and -1, the one that wasn't training's word for no may mean "unknown".
    del known["0" if _yes_no_key(trained_on[0]) == "-1" else "-1"]
    for code, word in enumerate(words):
        if _yes_no_key(word) not in known:
            place = column.table.place(int((codes == code).argmax()), column.name)
            raise UsageError(f"{place} holds {word!r}, which is neither yes nor no.")
    return np.array([*(known[_yes_no_key(word)] for word in words), np.nan])[codes]


def store_mean_and_std(spec: DataSpec, train_targets: np.ndarray) -> None:
    if spec.task == "regression":
        spreads = train_targets.std(0)
        spec.target_mean = train_targets.mean(0).tolist()
        spec.target_std = np.where(spreads > 0, spreads, 1.0).tolist()


def as_tensor(targets: np.ndarray, spec: DataSpec) -> torch.Tensor:
    if spec.task == "classification":
        return torch.from_numpy(targets)
    standard = (targets - np.asarray(spec.target_mean)) / np.asarray(spec.target_std)
    return torch.from_numpy(standard).float().view(len(targets), -1)


def describe(spec: DataSpec) -> list[str]:
    """Describe how each target column is read."""
    if spec.task == "multilabel":
        return [f"{yes} or {no}" for no, yes in spec.encoding["answers"]]
    if spec.labels is None:
        pairs = zip(np.atleast_1d(spec.target_mean), np.atleast_1d(spec.target_std), strict=True)
        return [f"regression, mean {mean:.4g}, std {std:.3g}" for mean, std in pairs]
    classes = f"{len(spec.labels)} classes: {listed(spec.labels, 6)}"
    if spec.encoding["numeric_target"]:
        return [f"{classes} (task=regression reads them as amounts)"]
    return [classes]


def blank_rows(table: RawTable) -> np.ndarray:
    """Return which rows hold nothing but delimiters, as spreadsheets write an empty row."""
    blank = np.full(table.size, table.delimiter is not None)
    for name in table.columns:
        if blank.any():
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


def rows_with_target(table: RawTable, has_target: np.ndarray) -> np.ndarray:
    """Return the rows that have a target. Warn of the others, and clear their cells."""
    if has_target.any():
        _refuse_a_row_of_totals(table, int(np.flatnonzero(has_target)[-1]))
    if not has_target.all() and (lacking := ~has_target & ~blank_rows(table)).any():
        log.warning(
            f"{table.path}: rows without a target are dropped: {lacking.sum():,} "
            f"(the first is row {table.line_of(int(lacking.argmax()))})."
        )
    # The words of a footer, such as Total, should have no say in what a column holds.
    if table.conventions.rules.ignores_rows_without_target and not has_target.all():
        for name, cells in table.columns.items():
            missing = pa.scalar("" if pa.types.is_string(cells.type) else None, cells.type)
            table.columns[name] = pc.if_else(pa.array(has_target), cells, missing)
    return np.flatnonzero(has_target)
