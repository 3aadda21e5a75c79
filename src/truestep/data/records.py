"""Files of records: JSON Lines, and the texts in one field of those or of Parquet."""

import json
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from truestep.data import encodings
from truestep.errors import UsageError, did_you_mean, listed

SUFFIXES = {".jsonl", ".ndjson", ".json"}
USUAL_FIELD = "text"
ROWS_AT_ONCE = 64  # of Parquet; each may be a whole book
Record = tuple[int, dict[str, Any]]  # after its line or row, counted from 1


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def is_named_json(path: Path) -> bool:
    return Path(path.name.lower().removesuffix(".gz")).suffix in SUFFIXES


def json_lines(path: Path, encoding: str) -> Iterator[Record]:
    """Yield the object on each line that isn't blank."""
    with encodings.open_text(path, encoding) as file:
        for number, line in enumerate(file, start=1):
            if line := line.lstrip("\ufeff").strip():  # files that were joined have further marks
                yield number, _parse(line, f"{path}, line {number}")


def _parse(line: str, place: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
        problem = None if isinstance(record, dict) else f"it is a {type(record).__name__}"
    except (ValueError, RecursionError) as error:
        problem = f"{getattr(error, 'msg', 'it is too large')}"
    if problem:
        raise UsageError(
            f"{place} is no JSON object ({problem}). It starts {line[:40]!r}. JSON Lines has one "
            'whole object on each line, as from pandas\' to_json(orient="records", lines=True).'
        )
    return record


def texts_in(path: Path, field: str | None, encoding_of: Callable[[Path], str]) -> Iterator[str]:
    """Yield the text in a field of each record. Empty and null ones are left out."""
    is_table = is_parquet(path)
    records = _parquet_rows(path, field) if is_table else json_lines(path, encoding_of(path))
    with closing(records):  # type: ignore[type-var]
        for number, record in records:
            place = f"{path}, {'row' if is_table else 'line'} {number}"
            field = field or _usual_field(
                [k for k, v in record.items() if isinstance(v, str)], [*record], place
            )
            text = record[_known(field, list(record), place)]
            if not isinstance(text, str | None):
                raise UsageError(f"{place}: {field} holds a {type(text).__name__}, not text.")
            if text:
                yield without_surrogates(text)


def without_surrogates(text: str) -> str:
    """Replace half of a surrogate pair, which JSON can spell and which is no character."""
    return (
        text
        if text.isascii()
        else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    )


def _parquet_rows(path: Path, field: str | None) -> Iterator[Record]:
    with (
        reading_parquet(path),
        parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file,
    ):
        names, place = file.schema_arrow.names, str(path)
        texts = [one.name for one in file.schema_arrow if _holds_text(one.type)]
        field = _known(field or _usual_field(texts, names, place), names, place)
        batches = file.iter_batches(ROWS_AT_ONCE, columns=[field], use_threads=False)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), start=1)


def _holds_text(kind: pa.DataType) -> bool:
    return str(kind.value_type if pa.types.is_dictionary(kind) else kind).endswith("string")


@contextmanager
def reading_parquet(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise UsageError(f"{path} is a damaged Parquet file ({error}).") from error


def _usual_field(texts: list[str], names: list[str], place: str) -> str:
    if USUAL_FIELD in names:
        return USUAL_FIELD
    if len(texts) == 1:
        return texts[0]
    raise UsageError(
        f"Set data.field to the field that holds the text. {place} has {listed(names)}."
    )


def _known(field: str, names: list[str], place: str) -> str:
    if field not in names:
        raise UsageError(
            f"{place} has no field {field!r} (data.field).{did_you_mean(field, names)} "
            f"It has {listed(names) or 'none'}."
        )
    return field
