"""What a column's cells mean: numbers, dates or words, however they are spelled."""

import re
import shlex
from collections.abc import Collection
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from truestep.data.spec import Caution
from truestep.data.tables.dates import UnclearDates, may_be_dates, parse_dates, parse_times
from truestep.data.tables.dialect import tidy
from truestep.data.tables.reading import PLAIN_NUMBER, RawTable
from truestep.errors import UsageError, listed
from truestep.utils.keys import quoted

MISSING = frozenset(
    {"", "na", "n/a", "n.a.", "nan", "-nan", "null", "none", "nil", "<na>", "nat", "missing", "\\n"}
    | {"?", ".", "-", "--", "–", "—", "#n/a", "#na", "#value!", "#div/0!", "#num!", "#ref!"}
)
# As a target these are more likely a class than a gap.
POSSIBLE_LABELS = frozenset({"none", "nil", "missing", "-"})
NOTHING = frozenset({"none", "nil"})
EARLIER_CODE = re.compile(r"-?\d+(\.\d*)?")  # the numbers in data.missing that saved runs knew
SPACES = " \t\r\n\u00a0\u202f\u2009\u200b\ufeff"
UNIT = r"[$€£¥%]"
GROUPING = r"[ '’\x{a0}\x{202f}\x{2009}]"
OTHER_MARK = {".": ",", ",": "."}
# With this decimal mark, and perhaps the other one between thousands.
SPELLINGS = {
    mark: (
        rf"^[-+]?((\d+|[1-9]\d{{0,2}}(([{other}]|{GROUPING})\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)"
        r"(e[-+]?\d+)?$|^[-+]?inf(inity)?$"
    )
    for mark, other in OTHER_MARK.items()
}


class Column:
    """A column of a table. Text is handled as its distinct values, which are usually few."""

    def __init__(
        self, table: RawTable, name: str, *, is_target: bool = False, words: Collection[str] = ()
    ) -> None:
        """The `words` are no gaps here, although they are elsewhere."""
        self.table, self.name = table, name
        self.where = f"{table.path}, column {name!r}"
        self._cells = table.columns[name]
        self._is_target = is_target
        self._words = POSSIBLE_LABELS if is_target else frozenset(words)
        self.is_text = pa.types.is_string(self._cells.type)

    @cached_property
    def _distinct(self) -> tuple[pa.Array, np.ndarray]:
        """The distinct values that aren't missing, and each row's index into them, or -1."""
        cells = self._cells.cast(pa.large_string()) if self.is_text else self._cells
        encoded = cells.combine_chunks().dictionary_encode()
        values = encoded.dictionary
        if self.is_text:
            values = pc.utf8_trim(values, SPACES)
            gaps = MISSING - self._words
            gaps |= {word.lower() for word in self.table.conventions.missing}
            absent = pc.is_in(pc.utf8_lower(values), pa.array(sorted(gaps), pa.large_string()))
        else:
            absent = pc.or_(pc.is_nan(values), pa.array(self._is_stated_gap(values.to_numpy())))
        present = ~absent.to_numpy(zero_copy_only=False)
        renumbered = np.append(np.where(present, np.cumsum(present) - 1, -1), -1)
        return values.filter(present), renumbered[encoded.indices.fill_null(-1).to_numpy()]

    def _is_stated_gap(self, numbers: np.ndarray) -> np.ndarray:
        conventions = self.table.conventions
        words, number = conventions.missing, EARLIER_CODE
        if conventions.is_mended:
            mark = conventions.decimal or self.table.decimal or "."
            words, number = [word.replace(mark, ".") for word in words], PLAIN_NUMBER["."]
        return np.isin(numbers, [float(word) for word in words if number.fullmatch(word)])

    def words(self) -> tuple[list[str], np.ndarray]:
        """The sorted distinct values as text, and each row's index into them, or -1."""
        values, codes = self._distinct
        spelled = [tidy(v) if self.is_text else spell_number(v) for v in values.to_pylist()]
        words = sorted(set(spelled))
        position = {word: index for index, word in enumerate(words)}
        return words, np.array([position[word] for word in spelled] + [-1])[codes]

    def distinct_count(self) -> int:
        return len(self._distinct[0])

    def first_word(self) -> str:
        """For a quick look, since spelling out all of a large column takes seconds."""
        return "".join(map(str, self._distinct[0][:1].to_pylist()))

    def present(self) -> np.ndarray:
        return self._distinct[1] >= 0 if self.is_text else ~np.isnan(self.numbers())

    def is_blank(self) -> np.ndarray:
        cells = self._cells
        blank = pc.equal(pc.utf8_trim(cells, SPACES), "") if self.is_text else cells.is_null()
        return blank.to_numpy()

    @cached_property
    def _bare(self) -> pa.Array:
        """The distinct values without a unit, and with a plain minus sign."""
        text = pc.replace_substring(pc.utf8_lower(self._distinct[0]), "−", "-")
        text = pc.replace_substring_regex(text, r"^\((.*)\)$", r"-\1")  # as accountants write it
        text = pc.replace_substring_regex(text, rf"^([-+]?){UNIT}[\s\x{{a0}}]*", r"\1")
        return pc.replace_substring_regex(text, rf"[\s\x{{a0}}\x{{202f}}]*{UNIT}$", "")

    @cached_property
    def _fits(self) -> dict[str, np.ndarray]:
        """Per decimal mark, which distinct values are numbers when read with it."""
        return {
            mark: pc.match_substring_regex(self._bare, pattern).to_numpy(zero_copy_only=False)
            for mark, pattern in SPELLINGS.items()
        }

    def is_numeric(self) -> bool:
        """Mostly numbers. A few words among them are slips; many make it a column of codes."""
        if not self.is_text:
            return True
        is_number = self._fits["."] | self._fits[","]
        if not is_number.any():
            return False
        if self._is_target:
            is_number = is_number | self._is_among(POSSIBLE_LABELS)
        share = is_number[self._distinct[1][self.present()]].mean()
        distinct_words = np.count_nonzero(~is_number)
        return bool(share >= 0.9 or (share > 0.5 and distinct_words <= 5))

    def _is_among(self, words: Collection[str]) -> np.ndarray:
        choices = pa.array(sorted(words), pa.large_string())
        return pc.is_in(self._bare, choices).to_numpy(zero_copy_only=False)

    def shown_decimal(self) -> str | None:
        """The decimal mark, if some value can be read with only one of the two."""
        codes = self._distinct[1][self.present()]
        only = {
            mark: int((self._fits[mark] & ~self._fits[other])[codes].sum())
            for mark, other in OTHER_MARK.items()
        }
        return max(only, key=only.__getitem__) if any(only.values()) else None

    def numbers(self) -> np.ndarray:
        """float64, with NaN where a cell is missing. Anything else that isn't finite is refused."""
        if self.is_text:
            numbers = self._parsed()
        else:
            numbers = self._cells.cast(pa.float64(), safe=False).to_numpy()
        if self.table.conventions.missing:
            numbers = np.where(self._is_stated_gap(numbers), np.nan, numbers)
        if (infinite := np.isinf(numbers)).any():
            place = self.table.place(int(infinite.argmax()), self.name)
            raise UsageError(f"{place} is infinite. Fix that cell, or empty it to have it filled.")
        return numbers

    def _parsed(self) -> np.ndarray:
        mark = self._decimal()
        gaps = self._is_among(POSSIBLE_LABELS)
        if (wrong := ~self._fits[mark] & ~gaps).any():
            row, value = self._first_of(wrong)
            numbers = "numbers with a decimal comma" if mark == "," else "numbers"
            raise UsageError(
                f"{self.table.place(row, self.name)} holds {value!r}, but the column holds "
                f"{numbers}. Fix that cell, or say what it is: "
                f"\"data.missing=['{value}']\" for a gap, "
                f"\"data.categorical=['{self.name}']\" if the column holds categories."
            )
        plain = pc.replace_substring_regex(self._bare, rf"^\+|[{OTHER_MARK[mark]}]|{GROUPING}", "")
        plain = pc.if_else(pa.array(gaps), "nan", pc.replace_substring(plain, ",", "."))
        return np.append(plain.cast(pa.float64()).to_numpy(), np.nan)[self._distinct[1]]

    def _decimal(self) -> str:
        """What the user said, else what this column shows, else what the other columns show."""
        known = "." if self.name in self.table.with_points else None
        if mark := self.table.conventions.decimal or known or self.shown_decimal():
            return mark
        has = {
            mark: pc.match_substring(self._bare, mark).to_numpy(zero_copy_only=False) & fits
            for mark, fits in self._fits.items()
        }
        doubtful = has[","] | has["."] if self.table.delimiter == ";" else has[","]
        if not (has["."] | has[","]).any():
            return "."
        if (mark := self._file_decimal()) or not doubtful.any():
            return mark or "."
        row, value = self._first_of(doubtful)
        raise UsageError(
            f"{self.table.place(row, self.name)}: in {value!r} the mark may be a decimal one "
            "or part thousands, and nothing in the file tells. "
            "Set data.decimal=comma or data.decimal=point."
        )

    def _file_decimal(self) -> str | None:
        others = (Column(self.table, name) for name in self.table.columns)
        shown = {c.shown_decimal() for c in others if c.is_text and c.is_numeric()}
        marks = (shown | {self.table.decimal}) - {None}
        return marks.pop() if len(marks) == 1 else None

    def _first_of(self, distinct_values: np.ndarray) -> tuple[int, str]:
        values, codes = self._distinct
        row = int(np.append(distinct_values, False)[codes].argmax())
        return row, values[int(codes[row])].as_py()

    def times(self, *, are_expected: bool = False) -> np.ndarray | None:
        """Times of day, as shares of a day; None if it holds something else."""
        values, codes = self._distinct
        if not self.is_text or (shares := parse_times(values)) is None:
            return None
        return (
            np.append(shares, np.nan)[codes] if are_expected or not may_be_dates(values) else None
        )

    def words_beside_gaps(self, rows: np.ndarray) -> list[str]:
        """`None` is a category where gaps are spelled otherwise."""
        present = Column(self.table, self.name, words=NOTHING).present()[rows]
        has_both = (present != self.present()[rows]).any() and not present.all()
        return sorted(NOTHING) if has_both else []

    def dates(self, preferred_order: str | None = None) -> tuple[np.ndarray, str] | None:
        """Days since 1970 and the order of day, month and year; None if it holds no dates."""
        if not self.is_text:
            return None
        values, codes = self._distinct
        if (parsed := parse_dates(values, preferred_order)) is None:
            return None
        days, order = parsed
        if np.isnan(days).any():
            row, value = self._first_of(np.isnan(days))
            line = self.table.line_of(row)
            raise UnclearDates(f"{value!r} in row {line} is not a date like the others")
        return np.append(days, np.nan)[codes], order


def spell_number(number: float) -> str:
    return str(int(number)) if float(number).is_integer() else repr(number)


USUAL = re.compile(r"-?(9{2,}|8{3,})(\.9+)?|-9(\.9+)?|-[1-9]0{2,}|-1")
FEWEST_OTHER_VALUES = 10


def likely_code(numbers: np.ndarray) -> str | None:
    """A round extreme that recurs, and lies apart from all else."""
    for code in (np.fmin.reduce(numbers), np.fmax.reduce(numbers)):
        if not USUAL.fullmatch(word := spell_number(float(code))):
            continue
        others = np.unique(numbers[(numbers != code) & ~np.isnan(numbers)])
        if len(others) < FEWEST_OTHER_VALUES or np.count_nonzero(numbers == code) < 2:
            continue
        gap = np.abs(others - code).min()
        has_the_only_minus = code < 0 <= others[0] and gap > 10 * np.median(np.diff(others))
        if gap > np.ptp(others) or has_the_only_minus:
            return word
    return None


def likely_code_among(labels: list[str]) -> str | None:
    """Of classes that are numbered, such as 0, 1 and -999."""
    *others, last = sorted(labels, key=lambda label: abs(float(label)))
    is_apart = abs(float(last)) > 10 * max(1.0, *(abs(float(label)) for label in others))
    return last if is_apart and len(others) > 1 and USUAL.fullmatch(last) else None


def caution_about(codes: dict[str, str], stated: list[str]) -> list[Caution]:
    """`codes` has each column's; `stated` is data.missing."""
    if not codes:
        return []
    distinct = list(dict.fromkeys(codes.values()))
    override = f"data.missing=[{','.join(map(quoted, [*stated, *distinct]))}]"
    return [
        Caution(
            f"column {listed(list(codes), 4)}",
            f"{listed(distinct)} recurs far from all other values, and is trained on as a value.",
            f"If it stands for a gap, set {shlex.quote(override)}.",
        )
    ]
