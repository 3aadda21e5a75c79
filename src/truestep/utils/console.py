"""Text for people: printing, routing the log, and formatting numbers and tables."""

import logging
import math
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import zip_longest
from pathlib import Path
from typing import IO, Any

from truestep.errors import UsageError
from truestep.utils.concealing import hide

log = logging.getLogger("truestep")
MOST_COLUMNS = 7  # of metrics in a table


def _printable(text: str) -> str:
    """Replace secrets, and control codes, which names in users' data must not send a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", hide(text))


def say(text: str, stream: IO[str] | None = None) -> None:
    """Print text safely, whatever the stream's encoding and state."""
    with suppress(OSError):  # a closed pipe or terminal must not cost the run
        _print(text, stream or sys.stdout)


def answer(text: str) -> None:
    """Print a command's result, and raise if that is lost. A reader such as `head` may leave."""
    try:
        _print(text, sys.stdout)
    except OSError as error:
        if not isinstance(error, BrokenPipeError):
            raise UsageError(f"Could not write the result: {error.strerror or error}.") from error


def _print(text: str, stream: IO[str]) -> None:
    encoding = getattr(stream, "encoding", None) or "utf-8"
    print(_printable(text).encode(encoding, "replace").decode(encoding), file=stream, flush=True)


def table_text(header: Sequence[str], rows: Iterable[Sequence[object]], most: int = 1000) -> str:
    from rich.cells import cell_len, set_cell_size  # its Table takes seconds for a thousand rows

    rows = list(rows)
    cells = [[" ".join(str(cell).split()) for cell in row] for row in [header, *rows[:most]]]
    widths = [max(map(cell_len, column)) for column in zip_longest(*cells, fillvalue="")]
    lines = [f"  {'  '.join(map(set_cell_size, row, widths))}".rstrip() for row in cells]
    if len(rows) > most:
        lines.append(f"  and {len(rows) - most:,} more")
    return "\n".join(lines)


class LogHandler(logging.Handler):
    """Prints log lines, and holds them until `also_to` names the log file.

    A start that is refused must leave its folder alone, so the file comes late.
    """

    def __init__(self, to_terminal: bool, to_stderr: bool) -> None:
        super().__init__()
        self.to_terminal, self.to_stderr = to_terminal, to_stderr
        self.warnings: list[str] = []
        self._waiting: list[str] = []
        self._file: Path | None = None

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if record.levelno == logging.WARNING:
            self.warnings.append(text)
            text = f"Warning: {text}"
        if self.to_terminal and record.levelno > logging.DEBUG:
            say(text, sys.stderr if self.to_stderr else None)
        self._waiting.append(text)
        self._flush_to_file()

    def also_to(self, file: Path) -> None:
        if self._file is None:  # later, a folder that is gone has been moved
            with suppress(OSError):
                file.parent.mkdir(parents=True, exist_ok=True)
        self._file = file
        self._flush_to_file()

    def _flush_to_file(self) -> None:
        if self._file is not None:
            with (
                suppress(OSError),
                self._file.open("a", encoding="utf-8", errors="replace") as file,
            ):
                file.writelines(f"{_printable(line)}\n" for line in self._waiting)
            self._waiting.clear()


@contextmanager
def routing_log(to_terminal: bool, to_stderr: bool = False) -> Iterator[LogHandler]:
    """Route truestep's log. Debug lines go to the file only."""
    earlier = log.handlers, log.level, log.propagate
    handler = LogHandler(to_terminal, to_stderr)
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.DEBUG)
    try:
        yield handler
    finally:
        log.handlers, level, log.propagate = earlier
        log.setLevel(level)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def describe_cut(ranks: int, micro_batch_size: int | None) -> str:
    """Say how a batch is divided among ranks and micro-batches."""
    parts = [f"micro-batches of {micro_batch_size}"] if micro_batch_size else []
    return " on ".join([*parts, f"{ranks} ranks"] if ranks > 1 else parts) or "whole batches"


def describe_guarantees(guarantees: Mapping[str, Mapping[str, str]]) -> str:
    """Say in one line how the guarantees stand, with the reason for each that isn't verified."""
    by_outcome: dict[str, list[str]] = {}
    for name, one in guarantees.items():
        status, reason = one["status"], one["reason"].partition(". ")[0].removesuffix(".")
        outcome = status if status == "verified" else f"{status} ({reason})"
        by_outcome.setdefault(outcome, []).append(name.replace("_", " "))
    return "; ".join(f"{', '.join(names)}: {outcome}" for outcome, names in by_outcome.items())


def describe_sizes(sizes: Mapping[str, int | None]) -> str:
    parts = [f"{size:,} {name}" if size else f"a stream for {name}" for name, size in sizes.items()]
    return ", ".join(parts)


def nearby(path: Path) -> Path:
    """Shorten a path that lies under the working directory."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def number(value: Any) -> str:
    """Format a metric to about four digits, or as a dash if it has no finite value."""
    if not isinstance(value, int | float) or not math.isfinite(value):
        return "–"
    if 1e3 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:.4f}" if 0.01 <= abs(value) < 10 else f"{value:.4g}"


def metrics_rows(summary: Mapping[str, Any]) -> list[list[str]]:
    """Tabulate a summary's scores with a row per split, or per metric if there are many."""
    best = summary.get("best") or {}
    further = dict.fromkeys(key.partition("/")[0] for key in best if key.startswith("val_"))
    sets = {
        "training, last": ("train/", summary.get("last") or {}),
        "validation, last": ("val/", summary.get("last") or {}),
        f"validation, best (step {best.get('step') or 0:,})": ("val/", best),
        **{f"{split}, at that step": (f"{split}/", best) for split in further},
        "test, best checkpoint": ("test/", summary.get("test") or {}),
    }
    scores = {
        label: {key.removeprefix(prefix): v for key, v in values.items() if key.startswith(prefix)}
        for label, (prefix, values) in sets.items()
    }
    names = list(dict.fromkeys(name for values in scores.values() for name in values))
    rows = [
        [label, *(number(values[name]) if name in values else "" for name in names)]
        for label, values in scores.items()
        if values
    ]
    table = [["", *names], *rows]
    return table if len(names) <= MOST_COLUMNS else list(map(list, zip(*table, strict=True)))


def as_cell(cell: Any) -> Any:
    """Escape text that a spreadsheet would run as a formula."""
    if not isinstance(cell, str):
        return cell
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    is_number = re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", cell)
    return f"'{cell}" if is_formula and not is_number else cell
