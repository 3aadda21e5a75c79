"""Dates, as days since 1970, and times of day."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

TIME = (
    r"(?:[T ]+(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,]\d+)?)? ?(?P<half>[AP]M)?"
    r" ?(?:Z|UTC|(?P<zone>[-+]\d\d):?(?P<zone_minute>\d\d)?)?)?"
)
DATE = rf"^(?P<a>\d{{1,4}})[-/.](?P<b>\d\d?)[-/.](?P<c>\d{{4}}|\d\d?){TIME}$"
TIME_OF_DAY = r"^(?P<h>\d\d?)(?::|\.)(?P<m>\d\d)(?:[:.](?P<s>\d\d)(?:[.,]\d+)?)? ?(?P<half>[AP]M)?$"
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
ORDERS = {"year-month-day": "abc", "day-month-year": "cba", "month-day-year": "cab"}


class UnclearDates(Exception):
    """A column holds dates that can't be read; the message says why."""


def parse_dates(values: pa.Array, preferred_order: str | None) -> tuple[np.ndarray, str] | None:
    """Days (NaN for a value that is no date) and the fields' order; None if these aren't dates."""
    if len(values) and _share(values[:200], rf"\b({'|'.join(MONTHS)})") > 0.5:
        values = _with_numbered_months(values)
    if not len(values) or _share(values[:200], DATE) <= 0.5:
        return None
    found = pc.extract_regex(pc.utf8_upper(values), DATE)
    fields = dict(zip([field.name for field in found.type], found.flatten(), strict=True))
    half = fields.pop("half").fill_null("").to_numpy(zero_copy_only=False)
    number = {name: _whole_numbers(text) for name, text in fields.items()}
    hour = number["hour"]
    hour = np.select([half == "AM", half == "PM"], [hour % 12, hour % 12 + 12], hour)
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


def _with_numbered_months(values: pa.Array) -> pa.Array:
    """3 Jan 2024 and January 3rd, 2024 become 2024-1-3."""
    day, year = r"(\d\d?)(?:st|nd|rd|th)?", r"(\d{4}|\d\d)\b"
    for number, name in enumerate(MONTHS, start=1):
        for order in (f"{day}[-. ]+{name}[a-z]*", f"{name}[a-z]*[-. ]+{day}"):
            pattern = f"(?i)^(?:[a-z]+, )?{order}[-., ]+{year}"
            values = pc.replace_substring_regex(values, pattern, rf"\2-{number}-\1")
    return values


def _share(values: pa.Array, pattern: str) -> float:
    return pc.mean(pc.match_substring_regex(values, f"(?i){pattern}")).as_py()


def _whole_numbers(text: pa.Array) -> np.ndarray:
    text = pc.utf8_ltrim(text.fill_null(""), "+")
    return pc.if_else(pc.equal(text, ""), "0", text).cast(pa.int64()).to_numpy()


def _days(year: np.ndarray, month: np.ndarray, day: np.ndarray) -> np.ndarray:
    months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    bounds = (months, months + np.timedelta64(1, "M"))
    first, following = (bound.astype("datetime64[D]").astype(np.int64) for bound in bounds)
    valid = (year >= 1000) & (month >= 1) & (month <= 12) & (day >= 1) & (day <= following - first)
    return np.where(valid, first + day - 1, np.nan)


def parse_times(values: pa.Array) -> np.ndarray | None:
    """Times of day, as shares of a day; None unless all values are such."""
    if not len(values) or _share(values[:200], TIME_OF_DAY) < 1:
        return None
    found = pc.extract_regex(pc.utf8_upper(values), TIME_OF_DAY)
    if found.null_count:
        return None
    hour, minute, second = (_whole_numbers(found.field(name)) for name in ("h", "m", "s"))
    half = found.field("half").to_numpy(zero_copy_only=False)
    if hour.max() > 24 or minute.max() > 59 or second.max() > 60:
        return None
    hour = np.select([half == "AM", half == "PM"], [hour % 12, hour % 12 + 12], hour)
    return (hour + (minute + second / 60) / 60) / 24


def odd_one_among_times(words: list[str]) -> str | None:
    if _share(pa.array(words[:200]), TIME_OF_DAY) < 0.9:
        return None
    return next((word for word in words if parse_times(pa.array([word])) is None), None)


def may_be_dates(values: pa.Array) -> bool:
    """13.03.21 is a time of day only beside such as 00.30.00 or 13.45.00."""
    return _share(values, r"^(0?[1-9]|[12]\d|3[01])\.(0[1-9]|[12]\d|3[01])\.\d\d$") == 1
