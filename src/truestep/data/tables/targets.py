"""The target columns: which task they mean, and their values as a model learns them."""

import logging
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from truestep.data.spec import DataSpec
from truestep.data.tables.cells import Column, spell_number
from truestep.data.tables.dialect import word_key
from truestep.data.tables.reading import RawTable
from truestep.errors import UsageError, listed

MOST_NUMBERED_CLASSES = 20
SHARE_OF_STRAYS = 0.01
ANSWERS = (("0", "1"), ("no", "yes"), ("false", "true"), ("n", "y"), ("f", "t"), ("-1", "1"))


def describe_targets(
    table: RawTable, names: list[str], asked_task: str, categorical: set[str]
) -> DataSpec:
    columns = [Column(table, name, is_target=True) for name in names]
    if len(names) == 1 and asked_task != "multilabel":
        spec = _describe_one(columns[0], asked_task, categorical=names[0] in categorical)
        spec.encoding["target"] = names[0]
        return spec
    answers = [_answers_in(column) for column in columns]
    spec = DataSpec("table", "multilabel", None, len(names), encoding={"target": names})
    if asked_task == "multilabel" or (asked_task != "regression" and all(answers)):
        for column in (one for one, found in zip(columns, answers, strict=True) if not found):
            raise UsageError(
                f"task=multilabel needs yes and no, true and false, or 1 and 0, "
                f"but {column.where} holds {listed(column.words()[0], 4) or 'nothing'}."
            )
        spec.labels = names
        spec.encoding |= {"numeric_target": False, "answers": answers}
        return spec
    if asked_task != "regression":
        _refuse_strays_among_answers(columns)
    for column in columns:
        if asked_task == "classification" or column.name in categorical or not column.is_numeric():
            raise UsageError(
                f"Several targets must all be numbers, or all be yes or no, but {column.where} "
                "would be classes. Train a model for each."
            )
        _describe_one(column, "regression", categorical=False)  # which refuses a constant one
    spec.task, spec.encoding["numeric_target"] = "regression", True
    return spec


def _answers_in(column: Column) -> list[str] | None:
    """Its own words for no and yes, if it holds nothing else."""
    spellings = {_answer_key(word): word for word in column.words()[0]}
    pairs = (pair for pair in ANSWERS if spellings and spellings.keys() <= set(pair))
    return next(([spellings.get(key, key) for key in pair] for pair in pairs), None)


def _refuse_strays_among_answers(columns: list[Column]) -> None:
    """A 2 or a 9 among ones and zeros would turn all the targets into amounts."""
    if any(column.distinct_count() > MOST_NUMBERED_CLASSES for column in columns):
        return
    strays = []
    for column in columns:
        if not len(rows := _rows_beside_answers(column)):
            continue
        if len(rows) > max(1, SHARE_OF_STRAYS * column.present().sum()):
            return
        strays.append((column, int(rows[0])))
    for column, row in strays:
        words, codes = column.words()
        raise UsageError(
            f"{column.table.place(row, column.name)} holds {words[codes[row]]!r}, though nearly "
            "all targets are yes or no. Fix that row, name the value in data.missing, or set "
            "task=regression if they are amounts."
        )


def _rows_beside_answers(column: Column) -> np.ndarray:
    """Those that hold neither word of the pair that fits the column best."""
    words, codes = column.words()
    keys = np.array([_answer_key(word) for word in words], dtype=str)
    others = (np.flatnonzero(~np.isin(keys, pair)) for pair in ANSWERS)
    return min((np.flatnonzero(np.isin(codes, other)) for other in others), key=len)


def _answer_key(word: str) -> str:
    return word.casefold().removesuffix(".0")


def target_names(spec: DataSpec) -> list[str]:
    target = spec.encoding["target"]
    return target if isinstance(target, list) else [target]


def _describe_one(column: Column, asked_task: str, *, categorical: bool) -> DataSpec:
    """Words mean classification, and so do a few whole numbers that each occur several times."""
    spec = DataSpec("table", "classification", None, 1)
    if asked_task == "regression" and not column.is_numeric():
        raise UsageError(f"task=regression needs numbers, but {column.where} holds text.")
    is_numeric = asked_task == "regression" or (not categorical and column.is_numeric())
    spec.encoding["numeric_target"] = is_numeric
    if is_numeric:
        numbers = column.numbers()
        distinct = np.unique(known := numbers[~np.isnan(numbers)])
        few = len(distinct) <= min(MOST_NUMBERED_CLASSES, len(known) / 2)
        looks_like_classes = few and (distinct == distinct.round()).all()
        if asked_task == "regression" or not (looks_like_classes or asked_task == "classification"):
            spec.task = "regression"
        else:
            spec.labels = [spell_number(number) for number in distinct.tolist()]
        count, rows = len(distinct), len(known)
    else:
        spec.labels, codes = column.words()
        count, rows = len(spec.labels), int((codes >= 0).sum())
    if count < 2:
        state = "constant" if count else "empty"
        raise UsageError(f"{column.where} is {state}, so nothing can be learnt.")
    if spec.labels is not None:
        if count > max(MOST_NUMBERED_CLASSES, rows / 2):
            raise UsageError(
                f"{column.where} has {count:,} different values in {rows:,} rows "
                f"({listed(spec.labels, 3)}), which can't be classes. Is data.target right?"
            )
        _refuse_spellings_of_one_label(column, spec.labels)
        spec.outputs = count
    return spec


def _refuse_spellings_of_one_label(column: Column, labels: list[str]) -> None:
    first_spelling: dict[str, str] = {}
    for label in labels:
        if (other := first_spelling.setdefault(word_key(label), label)) != label:
            codes = column.words()[1]
            rarer = min(label, other, key=lambda word: (codes == labels.index(word)).sum())
            row = int((codes == labels.index(rarer)).argmax())
            raise UsageError(
                f"{column.table.place(row, column.name)}: the labels {other!r} and {label!r} "
                "differ only in spelling. Spell them alike, or give them names that differ."
            )


def read_targets(
    table: RawTable, names: Sequence[str], spec: DataSpec
) -> tuple[np.ndarray, np.ndarray]:
    """Per row, its class number, its value or a row of values, and whether it has them all."""
    columns = [Column(table, name, is_target=True) for name in names]
    if not isinstance(spec.encoding["target"], list):
        return _read_one(columns[0], spec)
    if spec.task == "multilabel":
        values = np.stack(list(map(_read_answers, columns, spec.encoding["answers"])), 1)
    else:
        values = np.stack([column.numbers() for column in columns], 1)
    return values, ~np.isnan(values).any(1)


def _read_answers(column: Column, trained_on: list[str]) -> np.ndarray:
    words, codes = column.words()
    known = {word: float(number) for pair in ANSWERS for number, word in enumerate(pair)}
    del known["0" if _answer_key(trained_on[0]) == "-1" else "-1"]  # it may mean "unknown"
    for code, word in enumerate(words):
        if _answer_key(word) not in known:
            place = column.table.place(int((codes == code).argmax()), column.name)
            raise UsageError(f"{place} holds {word!r}, which is neither yes nor no.")
    return np.array([*(known[_answer_key(word)] for word in words), np.nan])[codes]


def standardise(spec: DataSpec, train_targets: np.ndarray) -> None:
    if spec.task == "regression":
        spreads = train_targets.std(0)
        spec.target_mean = train_targets.mean(0).tolist()
        spec.target_std = np.where(spreads > 0, spreads, 1.0).tolist()


def as_tensor(targets: np.ndarray, spec: DataSpec) -> torch.Tensor:
    if spec.task == "classification":
        return torch.from_numpy(targets)
    standard = (targets - np.asarray(spec.target_mean)) / np.asarray(spec.target_std)
    return torch.from_numpy(standard).float().view(len(targets), -1)


def target_notes(spec: DataSpec) -> list[str]:
    """How each target column is read."""
    if spec.task == "multilabel":
        return [f"{yes} or {no}" for no, yes in spec.encoding["answers"]]
    if spec.labels is None:
        pairs = zip(np.atleast_1d(spec.target_mean), np.atleast_1d(spec.target_std), strict=True)
        return [f"regression, mean {mean:.4g}, spread {spread:.3g}" for mean, spread in pairs]
    classes = f"{len(spec.labels)} classes: {listed(spec.labels, 6)}"
    if spec.encoding["numeric_target"]:
        return [f"{classes} (task=regression reads them as amounts)"]
    return [classes]


def _read_one(column: Column, spec: DataSpec) -> tuple[np.ndarray, np.ndarray]:
    if spec.labels is None:
        numbers = column.numbers()
        return numbers, ~np.isnan(numbers)
    if spec.encoding["numeric_target"]:
        numbers = column.numbers()
        distinct = np.unique(numbers[~np.isnan(numbers)])
        words = [spell_number(number) for number in distinct.tolist()]
        codes = np.where(np.isnan(numbers), -1, np.searchsorted(distinct, numbers))
    else:
        words, codes = column.words()
    number_of = {word_key(label): number for number, label in enumerate(spec.labels)}
    classes = np.array([number_of.get(word_key(w), -1) for w in words] + [0])[codes]
    if (classes < 0).any():
        row = int(classes.argmin())
        raise UsageError(
            f"{column.table.place(row, column.name)} has the label {words[codes[row]]!r}, which "
            f"is out of range: training has {listed(spec.labels)}. Fix or remove that row."
        )
    return classes.astype(np.int64), codes >= 0


log = logging.getLogger(__name__)

TOTAL = r"(grand )?(totals?|sum|summe|gesamt):?"


def blank_rows(table: RawTable) -> np.ndarray:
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


def rows_with_target(table: RawTable, has_target: np.ndarray) -> np.ndarray:
    if has_target.any():
        _refuse_a_row_of_totals(table, int(np.flatnonzero(has_target)[-1]))
    if not has_target.all() and (lacking := ~has_target & ~blank_rows(table)).any():
        log.warning(
            f"{table.path}: rows without a target are dropped: {lacking.sum():,} "
            f"(the first is row {table.line_of(int(lacking.argmax()))})."
        )
    if table.conventions.is_mended and not has_target.all():
        _empty(table, ~has_target)
    return np.flatnonzero(has_target)


def _empty(table: RawTable, rows: np.ndarray) -> None:
    """So that a footer's words, such as Total, have no say in what a column holds."""
    for name, cells in table.columns.items():
        gap = pa.scalar("" if pa.types.is_string(cells.type) else None, cells.type)
        table.columns[name] = pc.if_else(pa.array(rows), gap, cells)
