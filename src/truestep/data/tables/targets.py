"""The target column: which task it means, and its values as a model learns them."""

import numpy as np

from truestep.data.spec import DataSpec
from truestep.data.tables.cells import Column, spell_number
from truestep.data.tables.spelling import word_key
from truestep.errors import UsageError, listed

MOST_NUMBERED_CLASSES = 20


def describe_target(column: Column, asked_task: str, *, categorical: bool) -> DataSpec:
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


def read_targets(column: Column, spec: DataSpec) -> tuple[np.ndarray, np.ndarray]:
    """Per row, its class number or its value, and whether it has one."""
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
            f"is out of range: training has {listed(spec.labels)}. Mend or remove that row."
        )
    return classes.astype(np.int64), codes >= 0
