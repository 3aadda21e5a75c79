"""Columns as model inputs. A feature is a dict of plain values, fitted on training rows alone."""

import logging
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from truestep.data.examples import ArrayExamples
from truestep.data.source import refuse_if_too_large
from truestep.data.spec import DataSpec
from truestep.data.tables.cells import Column
from truestep.data.tables.dates import UnclearDates, odd_one_among_times
from truestep.data.tables.dialect import name_key, word_key
from truestep.data.tables.reading import TOO_LARGE, Conventions, RawTable, read_table
from truestep.data.tables.targets import (
    as_tensor,
    blank_rows,
    read_targets,
    rows_with_target,
    target_names,
)
from truestep.errors import UsageError, listed
from truestep.utils.environment import usable_cores

log = logging.getLogger(__name__)

Feature = dict[str, Any]

MOST_CATEGORIES = 100
FEWEST_ROWS_TO_JUDGE = 20
IDENTIFIER_NAME = re.compile(r"(^|_)(id|uuid|index|idx|key)$|^unnamed|^_*index_level|^(row|no|#)$")


class LeftOut(Exception):
    """A column tells the model nothing that it could use; the message says why."""


def fit_feature(
    column: Column, train_rows: np.ndarray, *, categorical: bool = False, keep: bool = False
) -> tuple[Feature, np.ndarray]:
    """The column's feature, and its values for `fill`. `keep` overrules the identifier guess."""
    feature: Feature = {"name": column.name}
    is_mended = column.table.conventions.is_mended
    if not categorical:
        if column.is_numeric():
            numbers = column.numbers()
            if not keep:
                _reject_numbered_rows(column.name, numbers)
            return feature | {"type": "number"} | _scale(numbers[train_rows]), numbers
        if is_mended and (shares := column.times()) is not None:
            return feature | {
                "type": "time",
                "has_gaps": _scale(shares[train_rows])["has_gaps"],
            }, shares
        if dates := column.dates():
            days, order = dates
            return feature | {"type": "date", "order": order} | _scale(days[train_rows]), days
    if is_mended and column.is_text and not column.present()[train_rows].all():
        feature["words"] = column.words_beside_gaps(train_rows)
        column = Column(column.table, column.name, words=feature["words"])
    words, codes = column.words()
    if not (keep or categorical):
        _reject_unique_text(words, codes)
    words, codes = _one_spelling_each(words, codes)
    counts = np.bincount(codes[train_rows] + 1, minlength=len(words) + 1)
    if np.count_nonzero(counts) < 2:
        raise LeftOut("constant" if words else "empty")
    frequent = sorted(np.argsort(-counts[1:], kind="stable")[:MOST_CATEGORIES])
    categories = [words[index] for index in frequent if counts[index + 1]]
    feature |= {"type": "category", "categories": categories, "has_gaps": bool(counts[0])}
    return feature, _category_numbers(feature, words, codes)


def _one_spelling_each(words: list[str], codes: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Spellings of one word become one category, named by the most frequent."""
    keys, key_of_word = np.unique([word_key(word) for word in words], return_inverse=True)
    rarest_first = np.argsort(np.bincount(codes + 1, minlength=len(words) + 1)[1:], kind="stable")
    names = {key_of_word[index]: words[index] for index in rarest_first}
    return [names[index] for index in range(len(keys))], np.append(key_of_word, -1)[codes]


def _scale(numbers: np.ndarray) -> Feature:
    gaps = np.isnan(numbers)
    has_gaps = bool(gaps.any())
    known = numbers[~gaps] if has_gaps else numbers
    if not len(known):
        raise LeftOut("empty")
    varies = known.min() < known.max()
    if not (varies or has_gaps):
        raise LeftOut("constant")
    spread = float(known.std()) if varies else 1.0
    return {"mean": float(known.mean()), "std": spread, "has_gaps": has_gaps}


def _reject_numbered_rows(name: str, numbers: np.ndarray) -> None:
    start = numbers[:1000][~np.isnan(numbers[:1000])]
    if (start != start.round()).any() or len(np.unique(start)) < max(3, len(start)):
        return
    distinct = np.unique(known := numbers[~np.isnan(numbers)])
    counts_rows = len(known) >= FEWEST_ROWS_TO_JUDGE and np.ptp(distinct) == len(known) - 1
    is_named_so = IDENTIFIER_NAME.search(name_key(re.sub(r"(?<=[a-z])(?=I[Dd]$)", "_", name)))
    if len(distinct) == len(known) and (counts_rows or is_named_so):
        raise LeftOut("identifier: another whole number in every row")


def _reject_unique_text(words: list[str], codes: np.ndarray) -> None:
    rows = int((codes >= 0).sum())
    if rows >= FEWEST_ROWS_TO_JUDGE and len(words) > rows / 2:
        if odd := odd_one_among_times(words):
            raise LeftOut(f"{odd!r} is not a time of day like the others")
        spaces = np.mean([word.count(" ") for word in words[:1000]])
        kind = "free text" if spaces >= 3 else "identifier"
        raise LeftOut(f"{kind}: {len(words):,} different values")


def _category_numbers(feature: Feature, words: list[str], codes: np.ndarray) -> np.ndarray:
    """Per row: its category's number, the one after the last for a gap, or -1 if it is unknown."""
    known = feature["categories"]
    number_of = {word_key(word): number for number, word in enumerate(known)}
    numbers = [number_of.get(word_key(word), -1) for word in words]
    return np.array([*numbers, len(known) if feature["has_gaps"] else -1], dtype=np.int32)[codes]


def read_values(feature: Feature, column: Column) -> np.ndarray:
    """Another file's values of a fitted feature."""
    if feature["type"] == "number":
        return column.numbers()
    if feature["type"] == "date":
        return _read_dates(feature, column)
    if feature["type"] == "time":
        return _read_times(column)
    words, codes = Column(column.table, column.name, words=feature.get("words", ())).words()
    numbers = _category_numbers(feature, words, codes)
    if unknown := [words[code] for code in np.unique(codes[(numbers < 0) & (codes >= 0)])]:
        log.warning(
            f"{column.where}: training didn't know {listed(unknown)}, "
            "which counts as none of its categories."
        )
    return numbers


def _read_dates(feature: Feature, column: Column) -> np.ndarray:
    if not column.present().any():
        return column.numbers()
    try:
        dates = column.dates(feature["order"])
    except UnclearDates as reason:
        raise UsageError(f"{column.where}: {reason}.") from None
    if dates is None:
        raise UsageError(f"{column.where}: it held dates in training, but not here.")
    return dates[0]


def _read_times(column: Column) -> np.ndarray:
    if not column.present().any():
        return column.numbers()
    if (shares := column.times(are_expected=True)) is None:
        raise UsageError(f"{column.where}: it held times of day in training, but not here.")
    return shares


def input_names(feature: Feature) -> list[str]:
    """The name of each model input that the feature fills."""
    name = feature["name"]
    own = [f"{name}={c}" for c in feature["categories"]] if "categories" in feature else [name]
    if feature["type"] == "time":
        own = [f"{name} (sine)", f"{name} (cosine)"]
    return [*own, f"{name} is missing"] if feature["has_gaps"] else own


def fill(feature: Feature, values: np.ndarray, target: np.ndarray) -> None:
    """Write the feature's inputs into `target`, which has a row for each of them."""
    if feature["type"] == "category":
        for number, row in enumerate(target):
            row[:] = values == number
        return
    if feature["type"] == "time":  # on a circle, since 23:59 is near 00:00
        target[:2] = np.sin(2 * np.pi * values), np.cos(2 * np.pi * values)
    else:
        target[0] = (values - feature["mean"]) / feature["std"]
    gaps = np.isnan(target[0])
    target[:, gaps] = 0.0  # the training mean, or the circle's centre
    if feature["has_gaps"]:
        target[-1] = gaps


def describe(feature: Feature) -> str:
    if feature["type"] == "category":
        count = len(feature["categories"])
        text = f"{count} categories: {listed(feature['categories'], 4)}"
        text = f"the most frequent {text}" if count == MOST_CATEGORIES else text
        return f"{text}; gaps are one more" if feature["has_gaps"] else text
    if feature["type"] == "date":
        text = f"date ({feature['order']}), as days"
    elif feature["type"] == "time":
        text = "time of day, as a sine and a cosine"
    else:
        text = f"number, mean {feature['mean']:.4g}, spread {feature['std']:.3g}"
    return f"{text}; gaps filled and marked" if feature["has_gaps"] else text


MOST_THREADS = 4  # each holds a few copies of a column


def block_of(feature: Feature, values: np.ndarray, table: RawTable, earlier: int = 0) -> np.ndarray:
    width = len(input_names(feature))
    refuse_if_too_large(8 * (earlier + width) * table.size, f"Encoding {table.path}", TOO_LARGE)
    block = np.empty((width, table.size), dtype=np.float32)
    fill(feature, values, block)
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
        block_of(feature, read_values(feature, Column(table, name)), table)
        for feature, name in zip(fitted, names, strict=True)
    ]
    table.columns.clear()
    return examples_of(table, side_by_side(blocks), targets, rows)


def examples_of(
    table: RawTable, inputs: torch.Tensor, targets: torch.Tensor, rows: np.ndarray
) -> tuple[ArrayExamples, Callable[[int], str]]:
    examples = ArrayExamples(inputs, targets, torch.from_numpy(rows))
    return examples, lambda example: table.place(rows[example])
