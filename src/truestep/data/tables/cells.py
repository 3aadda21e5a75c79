"""What a column's cells mean: numbers, dates, times of day or words, however they are spelled."""

import re
import shlex
from collections.abc import Collection, Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from truestep.data.spec import Caution
from truestep.data.tables.dialect import tidy
from truestep.data.tables.reading import PLAIN_NUMBER, RawTable
from truestep.errors import UsageError, listed
from truestep.utils.keys import quoted

MISSING = frozenset(
    {"", "na", "n/a", "n.a.", "nan", "-nan", "null", "none", "nil", "<na>", "nat", "missing", "\\n"}
    | {"?", ".", "-", "--", "–", "—", "#n/a", "#na", "#value!", "#div/0!", "#num!", "#ref!"}
)
# As a target these are more likely a class than a missing value.
POSSIBLE_LABELS = frozenset({"none", "nil", "missing", "-"})
NOTHING = frozenset({"none", "nil"})
SIMPLE_NUMBER = re.compile(r"-?\d+(\.\d*)?")
SPACES = " \t\r\n\u00a0\u202f\u2009\u200b\ufeff"
UNIT = r"[$€£¥%]"
GROUPING = r"[ '’\x{a0}\x{202f}\x{2009}]"
OTHER_MARK = {".": ",", ",": "."}
# With this decimal mark, and perhaps the other one between thousands.
NUMBER_PATTERNS = {
    mark: (
        rf"^[-+]?((\d+|[1-9]\d{{0,2}}(([{other}]|{GROUPING})\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)"
        r"(e[-+]?\d+)?$|^[-+]?inf(inity)?$"
    )
    for mark, other in OTHER_MARK.items()
}
TIME = (
    r"(?:[T ]+(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,]\d+)?)? ?(?P<half>[AP]M)?"
    r" ?(?:Z|UTC|(?P<zone>[-+]\d\d):?(?P<zone_minute>\d\d)?)?)?"
)
DATE = rf"^(?P<a>\d{{1,4}})[-/.](?P<b>\d\d?)[-/.](?P<c>\d{{4}}|\d\d?){TIME}$"
TIME_OF_DAY = r"^(?P<h>\d\d?)(?::|\.)(?P<m>\d\d)(?:[:.](?P<s>\d\d)(?:[.,]\d+)?)? ?(?P<half>[AP]M)?$"
# 13.03.21 is a time of day only beside such as 00.30.00 or 13.45.00.
SHORT_DATE = r"^(0?[1-9]|[12]\d|3[01])\.(0[1-9]|[12]\d|3[01])\.\d\d$"
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
ORDERS = {"year-month-day": "abc", "day-month-year": "cba", "month-day-year": "cab"}
# Numbers that people write for a missing value: -999, 9999, -200, -1
USUAL_CODE = re.compile(r"-?(9{2,}|8{3,})(\.9+)?|-9(\.9+)?|-[1-9]0{2,}|-1")
FEWEST_OTHER_VALUES = 10


class UnclearDates(Exception):
    """A column holds dates that can't be read; the message says why."""


class Column:
    """A column of a table. Text is handled as its distinct values, which are usually few.

    Each row has an index into those, or -1 if it is missing. So `np.append(results, np.nan)[codes]`
    spreads a result for each value over the rows, and gives the missing ones NaN.
    """

    def __init__(
        self, table: RawTable, name: str, *, is_target: bool = False, words: Collection[str] = ()
    ) -> None:
        """`words` count as values here, although they usually mean a missing value."""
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
            missing = MISSING - self._words
            missing |= {word.lower() for word in self.table.conventions.missing}
            absent = pc.is_in(pc.utf8_lower(values), pa.array(sorted(missing), pa.large_string()))
        else:
            absent = pc.or_(pc.is_nan(values), pa.array(self._is_stated_missing(values.to_numpy())))
        present = ~absent.to_numpy(zero_copy_only=False)
        renumbered = np.append(np.where(present, np.cumsum(present) - 1, -1), -1)
        return values.filter(present), renumbered[encoded.indices.fill_null(-1).to_numpy()]

    def _is_stated_missing(self, numbers: np.ndarray) -> np.ndarray:
        """Return which of the numbers data.missing names."""
        conventions = self.table.conventions
        words, number = conventions.missing, SIMPLE_NUMBER
        if conventions.rules.reads_missing_codes_as_numbers:
            mark = conventions.decimal or self.table.decimal or "."
            words, number = [word.replace(mark, ".") for word in words], PLAIN_NUMBER["."]
        return np.isin(numbers, [float(word) for word in words if number.fullmatch(word)])

    def words(self) -> tuple[list[str], np.ndarray]:
        """Return the sorted distinct values as text, and each row's index into them, or -1."""
        values, codes = self._distinct
        texts = [tidy(v) if self.is_text else number_as_text(v) for v in values.to_pylist()]
        words = sorted(set(texts))
        position = {word: index for index, word in enumerate(words)}
        return words, np.array([position[word] for word in texts] + [-1])[codes]

    def distinct_count(self) -> int:
        return len(self._distinct[0])

    def first_word(self) -> str:
        """Return the first value as text. `words` takes seconds for a large column."""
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
        if self.table.conventions.rules.reads_trailing_minus:  # as SAP and mainframes write it
            text = pc.replace_substring_regex(text, r"^([^-+]*\d[^-+]*?) ?-$", r"-\1")
        text = pc.replace_substring_regex(text, rf"^([-+]?){UNIT}[\s\x{{a0}}]*", r"\1")
        return pc.replace_substring_regex(text, rf"[\s\x{{a0}}\x{{202f}}]*{UNIT}$", "")

    @cached_property
    def _fits(self) -> dict[str, np.ndarray]:
        """Per decimal mark, which distinct values are numbers when read with it."""
        matches = partial(pc.match_substring_regex, self._bare)
        return {mark: np.asarray(matches(pattern)) for mark, pattern in NUMBER_PATTERNS.items()}

    def is_numeric(self) -> bool:
        """Return whether most cells are numbers. A few words are typos, and many mean codes."""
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
        return np.asarray(pc.is_in(self._bare, pa.array(sorted(words), pa.large_string())))

    def _shown_decimal(self) -> str | None:
        """Return the decimal mark, if some value can be read with only one of the two."""
        codes = self._distinct[1][self.present()]
        only = {
            mark: int((self._fits[mark] & ~self._fits[other])[codes].sum())
            for mark, other in OTHER_MARK.items()
        }
        return max(only, key=only.__getitem__) if any(only.values()) else None

    def numbers(self) -> np.ndarray:
        """Return float64 values, with NaN for missing ones. Raise for text or an infinity."""
        if self.is_text:
            numbers = self._parse_numbers()
        else:
            numbers = self._cells.cast(pa.float64(), safe=False).to_numpy()
        if self.table.conventions.missing:
            numbers = np.where(self._is_stated_missing(numbers), np.nan, numbers)
        if (infinite := np.isinf(numbers)).any():
            place = self.table.place(int(infinite.argmax()), self.name)
            raise UsageError(f"{place} is infinite. Fix that cell, or empty it to have it filled.")
        return numbers

    def _parse_numbers(self) -> np.ndarray:
        mark = self._decimal_mark()
        missing = self._is_among(POSSIBLE_LABELS)
        if (wrong := ~self._fits[mark] & ~missing).any():
            row, value = self._first_row_of(wrong)
            numbers = "numbers with a decimal comma" if mark == "," else "numbers"
            raise UsageError(
                f"{self.table.place(row, self.name)} holds {value!r}, but the column holds "
                f"{numbers}. Fix that cell, or say what it is: "
                f"\"data.missing=['{value}']\" for a missing value, "
                f"\"data.categorical=['{self.name}']\" if the column holds categories."
            )
        plain = pc.replace_substring_regex(self._bare, rf"^\+|[{OTHER_MARK[mark]}]|{GROUPING}", "")
        plain = pc.if_else(pa.array(missing), "nan", pc.replace_substring(plain, ",", "."))
        return np.append(plain.cast(pa.float64()).to_numpy(), np.nan)[self._distinct[1]]

    def _decimal_mark(self) -> str:
        """Return the user's decimal mark, else this column's, else the other columns'."""
        known = "." if self.name in self.table.with_decimal_point else None
        if mark := self.table.conventions.decimal or known or self._shown_decimal():
            return mark
        has_point = self._fits["."] & np.asarray(pc.match_substring(self._bare, "."))
        has_comma = self._fits[","] & np.asarray(pc.match_substring(self._bare, ","))
        if not (has_point | has_comma).any():
            return "."
        doubtful = has_comma | has_point if self.table.delimiter == ";" else has_comma
        if (mark := self._decimal_of_file()) or not doubtful.any():
            return mark or "."
        row, value = self._first_row_of(doubtful)
        raise UsageError(
            f"{self.table.place(row, self.name)}: in {value!r} the mark may be a decimal one "
            "or part thousands, and nothing in the file tells. "
            "Set data.decimal=comma or data.decimal=point."
        )

    def _decimal_of_file(self) -> str | None:
        others = (Column(self.table, name) for name in self.table.columns)
        shown = {c._shown_decimal() for c in others if c.is_text and c.is_numeric()}
        marks = (shown | {self.table.decimal}) - {None}
        return marks.pop() if len(marks) == 1 else None

    def _first_row_of(self, distinct_values: np.ndarray) -> tuple[int, str]:
        """Return the first row, and its value, that holds one of the marked distinct values."""
        values, codes = self._distinct
        row = int(np.append(distinct_values, False)[codes].argmax())
        return row, values[int(codes[row])].as_py()

    def times(self, *, are_expected: bool = False) -> np.ndarray | None:
        """Return times of day as shares of a day, or None if the column holds something else."""
        values, codes = self._distinct
        if not self.is_text or (shares := _parse_times(values)) is None:
            return None
        if not are_expected and _share_matching(values, SHORT_DATE) == 1:
            return None
        return np.append(shares, np.nan)[codes]

    def words_beside_missing(self, rows: np.ndarray) -> list[str]:
        """Return `none` and `nil` if they are categories, as where other cells say NA."""
        present = Column(self.table, self.name, words=NOTHING).present()[rows]
        has_both = (present != self.present()[rows]).any() and not present.all()
        return sorted(NOTHING) if has_both else []

    def dates(self, preferred_order: str | None = None) -> tuple[np.ndarray, str] | None:
        """Return days since 1970 and the order of their fields, or None if it holds no dates."""
        values, codes = self._distinct
        if not self.is_text or (parsed := _parse_dates(values, preferred_order)) is None:
            return None
        days, order = parsed
        if np.isnan(days).any():
            row, value = self._first_row_of(np.isnan(days))
            line = self.table.line_of(row)
            raise UnclearDates(f"{value!r} in row {line} is not a date like the others")
        return np.append(days, np.nan)[codes], order


def number_as_text(number: float) -> str:
    return str(int(number)) if float(number).is_integer() else repr(number)


class Code(NamedTuple):
    """A number that seems to stand for a missing value."""

    word: str
    is_clear: bool  # or else it may be a cap, or a value with a meaning, such as -1 for never


def likely_code(numbers: np.ndarray, *, is_target: bool = False) -> Code | None:
    """Return a likely code for missing values: a round extreme that recurs far from the rest."""
    for code in (np.fmin.reduce(numbers), np.fmax.reduce(numbers)):
        if not USUAL_CODE.fullmatch(word := number_as_text(float(code))):
            continue
        others = np.unique(numbers[(numbers != code) & ~np.isnan(numbers)])
        if len(others) < FEWEST_OTHER_VALUES or np.count_nonzero(numbers == code) < 2:
            continue
        distance = np.abs(others - code).min()
        has_the_only_minus = code < 0 <= others[0] and distance > 10 * np.median(np.diff(others))
        if distance > np.ptp(others) or has_the_only_minus:
            return Code(word, is_target or code < -1 or distance > 3 * np.ptp(others))
    return None


def likely_code_among(labels: list[str]) -> Code | None:
    """Return a likely code for missing values among numbered classes, as in 0, 1 and -999."""
    *others, last = sorted(labels, key=lambda label: abs(float(label)))
    is_apart = abs(float(last)) > 10 * max(1.0, *(abs(float(label)) for label in others))
    return Code(last, True) if is_apart and len(others) > 1 and USUAL_CODE.fullmatch(last) else None


def caution_about_codes(codes: dict[str, Code], stated: list[str]) -> Iterator[Caution]:
    """Name each column's likely code for a missing value. `stated` is data.missing."""
    if distinct := list(dict.fromkeys(code.word for code in codes.values())):
        override = f"data.missing=[{','.join(map(quoted, [*stated, *distinct]))}]"
        yield Caution(
            f"column {listed(list(codes), 4)}",
            f"{listed(distinct)} recurs far from all other values, and counts as a value.",
            f"If it stands for a missing value, set {shlex.quote(override)}.",
            "missing_code" if any(code.is_clear for code in codes.values()) else None,
        )


def _parse_dates(values: pa.Array, preferred_order: str | None) -> tuple[np.ndarray, str] | None:
    """Return days (NaN for what is no date) and the fields' order, or None if most aren't dates."""
    if len(values) and _share_matching(values[:200], rf"\b({'|'.join(MONTHS)})") > 0.5:
        values = _number_months(values)
    if not len(values) or _share_matching(values[:200], DATE) <= 0.5:
        return None
    found = pc.extract_regex(pc.utf8_upper(values), DATE)
    fields = dict(zip([field.name for field in found.type], found.flatten(), strict=True))
    half = fields.pop("half")
    number = {name: _whole_numbers(text) for name, text in fields.items()}
    hour = _hour_of_day(number["hour"], half)
    minute = number["minute"] - np.copysign(number["zone_minute"], number["zone"])
    time_of_day = (hour - number["zone"] + (minute + number["second"] / 60) / 60) / 24

    readings = {order: _days(*(number[f] for f in places)) for order, places in ORDERS.items()}
    failures = {order: int(np.isnan(days).sum()) for order, days in readings.items()}
    if min(failures.values()) == len(values):
        raise UnclearDates("dates without a four-digit year; write them as 2024-12-31")
    possible = [order for order in ORDERS if failures[order] == min(failures.values())]
    if preferred_order in possible:
        possible = [str(preferred_order)]
    if not np.array_equal(readings[possible[0]], readings[possible[-1]], equal_nan=True):
        raise UnclearDates(f"in dates like {values[0].as_py()}, day and month can't be told apart")
    return readings[possible[0]] + time_of_day, possible[0]


def _number_months(values: pa.Array) -> pa.Array:
    """Rewrite dates such as 3 Jan 2024 and January 3rd, 2024 as 2024-1-3."""
    day, year = r"(\d\d?)(?:st|nd|rd|th)?", r"(\d{4}|\d\d)\b"
    for number, name in enumerate(MONTHS, start=1):
        for order in (f"{day}[-. ]+{name}[a-z]*", f"{name}[a-z]*[-. ]+{day}"):
            pattern = f"(?i)^(?:[a-z]+, )?{order}[-., ]+{year}"
            values = pc.replace_substring_regex(values, pattern, rf"\2-{number}-\1")
    return values


def _share_matching(values: pa.Array, pattern: str) -> float:
    return pc.mean(pc.match_substring_regex(values, f"(?i){pattern}")).as_py()


def _whole_numbers(text: pa.Array) -> np.ndarray:
    text = pc.utf8_ltrim(text.fill_null(""), "+")
    return pc.if_else(pc.equal(text, ""), "0", text).cast(pa.int64()).to_numpy()


def _days(year: np.ndarray, month: np.ndarray, day: np.ndarray) -> np.ndarray:
    """Return days since 1970, with NaN for a date that doesn't exist."""
    months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    bounds = (months, months + np.timedelta64(1, "M"))
    first, following = (bound.astype("datetime64[D]").astype(np.int64) for bound in bounds)
    valid = (year >= 1000) & (month >= 1) & (month <= 12) & (day >= 1) & (day <= following - first)
    return np.where(valid, first + day - 1, np.nan)


def _parse_times(values: pa.Array) -> np.ndarray | None:
    """Return times of day as shares of a day, or None unless all values are times."""
    if not len(values) or _share_matching(values[:200], TIME_OF_DAY) < 1:
        return None
    found = pc.extract_regex(pc.utf8_upper(values), TIME_OF_DAY)
    if found.null_count:
        return None
    hour, minute, second = (_whole_numbers(found.field(name)) for name in ("h", "m", "s"))
    if hour.max() > 24 or minute.max() > 59 or second.max() > 60:
        return None
    return (_hour_of_day(hour, found.field("half")) + (minute + second / 60) / 60) / 24


def _hour_of_day(hour: np.ndarray, am_or_pm: pa.Array) -> np.ndarray:
    half = np.asarray(am_or_pm.fill_null(""))
    return np.select([half == "AM", half == "PM"], [hour % 12, hour % 12 + 12], hour)


def find_non_time(words: list[str]) -> str | None:
    """Return the first word that is no time of day, if nearly all others are."""
    if _share_matching(pa.array(words[:200]), TIME_OF_DAY) < 0.9:
        return None
    return next((word for word in words if _parse_times(pa.array([word])) is None), None)
