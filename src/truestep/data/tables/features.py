"""Columns as model inputs. A feature is a dict of plain values, fitted on training rows alone."""

import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from truestep.data.examples import ArrayExamples
from truestep.data.source import refuse_if_too_large
from truestep.data.spec import DataSpec
from truestep.data.tables import targets
from truestep.data.tables.cells import Column, UnclearDates, find_non_time
from truestep.data.tables.dialect import name_key, word_key
from truestep.data.tables.formats import TOO_LARGE
from truestep.data.tables.reading import Conventions, RawTable, read_table
from truestep.errors import UsageError, listed
from truestep.utils.console import log
from truestep.utils.environment import usable_cores

Feature = dict[str, Any]

MOST_THREADS = 4  # each holds a few copies of a column
MOST_CATEGORIES = 100
FEWEST_ROWS_TO_JUDGE = 20
IDENTIFIER_NAME = re.compile(r"(^|_)(id|uuid|index|idx|key)$|^unnamed|^_*index_level|^(row|no|#)$")


class LeftOut(Exception):
    """A column tells the model nothing that it could use; the message says why."""


def fit_feature(
    column: Column, train_rows: np.ndarray, *, categorical: bool = False, keep: bool = False
) -> tuple[Feature, np.ndarray]:
    """Return a column's feature and values. `keep` uses it even if it looks like an identifier."""
    feature: Feature = {"name": column.name}
    rules = column.table.conventions.rules
    if not categorical:
        if column.is_numeric():
            numbers = column.numbers()
            if not keep:
                _reject_row_numbers(column.name, numbers)
            return feature | {"type": "number"} | _statistics(numbers[train_rows]), numbers
        if rules.reads_times_of_day and (shares := column.times()) is not None:
            has_missing = _statistics(shares[train_rows])["has_gaps"]
            return feature | {"type": "time", "has_gaps": has_missing}, shares
        if dates := column.dates():
            days, order = dates
            return feature | {"type": "date", "order": order} | _statistics(days[train_rows]), days
    none_may_be_category = rules.keeps_words_beside_missing and column.is_text
    if none_may_be_category and not column.present()[train_rows].all():
        feature["words"] = column.words_beside_missing(train_rows)
        column = Column(column.table, column.name, words=feature["words"])
    words, codes = column.words()
    if not (keep or categorical):
        _reject_unique_text(words, codes)
    words, codes = _merge_spellings(words, codes)
    counts = np.bincount(codes[train_rows] + 1, minlength=len(words) + 1)
    if np.count_nonzero(counts) < 2:
        raise LeftOut("constant" if words else "empty")
    frequent = sorted(np.argsort(-counts[1:], kind="stable")[:MOST_CATEGORIES])
    categories = [words[index] for index in frequent if counts[index + 1]]
    feature |= {"type": "category", "categories": categories, "has_gaps": bool(counts[0])}
    return feature, _category_numbers(feature, words, codes)


def is_compared(column: Column) -> bool:
    """Tell whether a column says which rows are equal. An identifier doesn't, nor a constant."""
    if not column.is_numeric():
        if column.distinct_count() <= max(FEWEST_ROWS_TO_JUDGE, column.table.size / 2):
            return column.distinct_count() > 1
        with suppress(UnclearDates):
            return column.times() is not None or column.dates() is not None
        return False
    try:
        _reject_row_numbers(column.name, numbers := column.numbers())
    except LeftOut:
        return False
    return bool((numbers != numbers[0]).any() and not np.isnan(numbers).all())


def compared_cells(table: RawTable, names: Mapping[str, str]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield columns as numbers that are equal where their cells are, also in another file.

    `names` has each column's name in this table, by its name in the training table.
    """
    for name, own_name in names.items():
        if (column := Column(table, own_name)).is_numeric():
            with suppress(UsageError):  # among categories, a word is no mistake
                yield name, np.nan_to_num(column.numbers(), nan=np.inf)
        else:
            words, codes = column.words()
            yield name, np.array([*(zlib.crc32(word.encode()) for word in words), -1])[codes]


def _merge_spellings(words: list[str], codes: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Merge the spellings of one word into one category, named by the most frequent."""
    keys, key_of_word = np.unique([word_key(word) for word in words], return_inverse=True)
    rarest_first = np.argsort(np.bincount(codes + 1, minlength=len(words) + 1)[1:], kind="stable")
    names = {key_of_word[index]: words[index] for index in rarest_first}
    return [names[index] for index in range(len(keys))], np.append(key_of_word, -1)[codes]


def _statistics(numbers: np.ndarray) -> Feature:
    missing = np.isnan(numbers)
    has_missing = bool(missing.any())
    known = numbers[~missing] if has_missing else numbers
    if not len(known):
        raise LeftOut("empty")
    varies = known.min() < known.max()
    if not (varies or has_missing):
        raise LeftOut("constant")
    spread = float(known.std()) if varies else 1.0
    return {"mean": float(known.mean()), "std": spread, "has_gaps": has_missing}


def _reject_row_numbers(name: str, numbers: np.ndarray) -> None:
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
        if odd := find_non_time(words):
            raise LeftOut(f"{odd!r} is not a time of day like the others")
        spaces = np.mean([word.count(" ") for word in words[:1000]])
        kind = "free text" if spaces >= 3 else "identifier"
        raise LeftOut(f"{kind}: {len(words):,} different values")


def _category_numbers(feature: Feature, words: list[str], codes: np.ndarray) -> np.ndarray:
    """Return each row's category. Missing values follow the last, and unknown words get -1."""
    known = feature["categories"]
    number_of = {word_key(word): number for number, word in enumerate(known)}
    numbers = [number_of.get(word_key(word), -1) for word in words]
    return np.array([*numbers, len(known) if feature["has_gaps"] else -1], dtype=np.int32)[codes]


def _read_values(feature: Feature, column: Column) -> np.ndarray:
    """Return the values of a fitted feature's column in another file."""
    if feature["type"] == "number":
        return column.numbers()
    if feature["type"] != "category":
        return _read_dates_or_times(feature, column)
    words, codes = Column(column.table, column.name, words=feature.get("words", ())).words()
    numbers = _category_numbers(feature, words, codes)
    if unknown := [words[code] for code in np.unique(codes[(numbers < 0) & (codes >= 0)])]:
        log.warning(
            f"{column.where}: training didn't know {listed(unknown)}, "
            "which counts as none of its categories."
        )
    return numbers


def _read_dates_or_times(feature: Feature, column: Column) -> np.ndarray:
    if not column.present().any():
        return column.numbers()
    if feature["type"] == "time" and (shares := column.times(are_expected=True)) is not None:
        return shares
    try:
        if feature["type"] == "date" and (dates := column.dates(feature["order"])):
            return dates[0]
    except UnclearDates as reason:
        raise UsageError(f"{column.where}: {reason}.") from None
    kind = "dates" if feature["type"] == "date" else "times of day"
    raise UsageError(f"{column.where}: it held {kind} in training, but not here.")


def input_names(feature: Feature) -> list[str]:
    """Return the name of each model input that the feature fills."""
    name = feature["name"]
    own = [f"{name}={c}" for c in feature["categories"]] if "categories" in feature else [name]
    if feature["type"] == "time":
        own = [f"{name} (sine)", f"{name} (cosine)"]
    return [*own, f"{name} is missing"] if feature["has_gaps"] else own


def describe(feature: Feature) -> str:
    if feature["type"] == "category":
        count = len(feature["categories"])
        text = f"{count} categories: {listed(feature['categories'], 4)}"
        text = f"the most frequent {text}" if count == MOST_CATEGORIES else text
        return f"{text}; missing values are another" if feature["has_gaps"] else text
    if feature["type"] == "date":
        text = f"date ({feature['order']}), as days"
    elif feature["type"] == "time":
        text = "time of day, as a sine and a cosine"
    else:
        text = f"number, mean {feature['mean']:.4g}, std {feature['std']:.3g}"
    return f"{text}; missing values filled and marked" if feature["has_gaps"] else text


def encode(feature: Feature, values: np.ndarray, table: RawTable, earlier: int = 0) -> np.ndarray:
    """Return a feature's inputs x rows, if they fit in memory beside `earlier` other inputs."""
    width = len(input_names(feature))
    refuse_if_too_large(8 * (earlier + width) * table.size, f"Encoding {table.path}", TOO_LARGE)
    block = np.empty((width, table.size), dtype=np.float32)
    if feature["type"] == "category":
        return np.equal(values, np.arange(width, dtype=values.dtype)[:, None], out=block)
    if feature["type"] == "time":  # on a circle, since 23:59 is near 00:00
        block[:2] = np.sin(2 * np.pi * values), np.cos(2 * np.pi * values)
    else:
        block[0] = (values - feature["mean"]) / feature["std"]
    missing = np.isnan(block[0])
    block[:, missing] = 0.0  # the training mean, or the circle's centre
    if feature["has_gaps"]:
        block[-1] = missing
    return block


def join_blocks(blocks: list[np.ndarray]) -> torch.Tensor:
    """Join blocks into rows x inputs. Transposing a slab at a time stays within the CPU's cache."""
    size, slab = blocks[0].shape[1], 2048
    matrix = np.empty((size, sum(map(len, blocks))), dtype=np.float32)

    def copy(start: int) -> None:
        rows = slice(start, start + slab)
        matrix[rows] = np.concatenate([block[:, rows] for block in blocks]).T

    with ThreadPoolExecutor(min(MOST_THREADS, usable_cores())) as threads:
        list(threads.map(copy, range(0, size, slab)))
    return torch.from_numpy(matrix)


def encode_table(
    path: Path,
    encoding_of: Callable[[Path], str],
    spec: DataSpec,
    *,
    labelled: bool,
    on_table: Callable[[RawTable, np.ndarray], None] = lambda table, rows: None,
) -> tuple[ArrayExamples, Callable[[int], str]]:
    """Encode a table as the training table was. Also return each example's place in the file."""
    fitted = {feature["name"]: feature for feature in spec.encoding["features"]}
    target = spec.encoding["target"]
    target_names = target if isinstance(target, list) else [target]
    as_text = [name for name in fitted if fitted[name]["type"] != "number"]
    if not spec.encoding["numeric_target"]:
        as_text += target_names
    table = read_table(path, encoding_of, Conventions.of(spec), fitted, as_text)
    for note in table.notes:
        log.info(note)
    names = {name: table.require(name, "the model was trained on it") for name in fitted}
    if labelled:
        found = [table.require(name, "the target") for name in target_names]
        values, has_target = targets.read_targets(table, found, spec)
        y, rows = targets.as_tensor(values, spec), targets.rows_with_target(table, has_target)
    else:
        y, rows = torch.zeros(table.size), np.flatnonzero(~targets.blank_rows(table))
    if not len(rows):
        raise UsageError(f"{path} has no {'rows with a target' if labelled else 'rows'}.")
    blocks = [
        encode(feature, _read_values(feature, Column(table, names[name])), table)
        for name, feature in fitted.items()
    ]
    on_table(table, rows)
    table.columns.clear()
    return examples_of(table, join_blocks(blocks), y, rows)


def examples_of(
    table: RawTable, x: torch.Tensor, y: torch.Tensor, rows: np.ndarray
) -> tuple[ArrayExamples, Callable[[int], str]]:
    return ArrayExamples(x, y, torch.from_numpy(rows)), lambda example: table.place(rows[example])
