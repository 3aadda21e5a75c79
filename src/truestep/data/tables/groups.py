"""The column whose values data.group keeps in one split each."""

import numpy as np

from truestep.data.spec import Caution
from truestep.data.tables.cells import Column
from truestep.data.tables.spelling import word_key


def groups_in(column: Column) -> np.ndarray:
    """A number for each row. A row without a group is alone, under a negative one."""
    words, codes = column.words()
    if column.table.conventions.is_mended:
        first: dict[str, int] = {}
        alike = [first.setdefault(word_key(word), code) for code, word in enumerate(words)]
        codes = np.array([*alike, -1])[codes]
    return np.where(codes >= 0, codes, -1 - np.arange(len(codes)))


def caution_about_lone_rows(column: Column, groups: np.ndarray, rows: np.ndarray) -> list[Caution]:
    if not len(lone := rows[groups < 0]):
        return []
    return [
        Caution(
            column.table.place(int(lone[0]), column.name),
            f"Rows without a group: {len(lone):,}. Each may land in any split.",
            "If they belong to one, write it in each row. Merged cells fill only their first.",
        )
    ]
