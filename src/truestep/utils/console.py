"""What a run says: to the terminal from the main rank, and to a log file from each."""

import logging
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import zip_longest
from pathlib import Path
from typing import IO

LOGGER = logging.getLogger("truestep")


def printable(text: str) -> str:
    """Names from users' data must not reach a terminal as control codes."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text)


def say(text: str, stream: IO[str] | None = None) -> None:
    stream = stream or sys.stdout
    encoding = getattr(stream, "encoding", None) or "utf-8"
    with suppress(OSError):  # a closed pipe or terminal must not cost the run
        print(printable(text).encode(encoding, "replace").decode(encoding), file=stream, flush=True)


def table_text(header: Sequence[str], rows: Iterable[Sequence[object]], most: int = 1000) -> str:
    from rich.cells import cell_len  # its Table takes seconds for a thousand rows

    rows = list(rows)
    cells = [[" ".join(str(cell).split()) for cell in row] for row in [header, *rows[:most]]]
    widths = [max(map(cell_len, column)) for column in zip_longest(*cells, fillvalue="")]
    lines = []
    for row in cells:
        padded = (
            cell + " " * (wide - cell_len(cell)) for cell, wide in zip(row, widths, strict=False)
        )
        lines.append(f"  {'  '.join(padded)}".rstrip())
    if len(rows) > most:
        lines.append(f"  and {len(rows) - most:,} more")
    return "\n".join(lines)


class LogHandler(logging.Handler):
    """Lines wait for the log file, since a start that is refused must leave its folder alone."""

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
        self._write()

    def also_to(self, file: Path) -> None:
        self._file = file
        self._write()

    def _write(self) -> None:
        if self._file is not None:
            with suppress(OSError):
                self._file.parent.mkdir(parents=True, exist_ok=True)
                with self._file.open("a", encoding="utf-8", errors="replace") as file:
                    file.writelines(f"{printable(line)}\n" for line in self._waiting)
            self._waiting.clear()


@contextmanager
def routing_log(to_terminal: bool, to_stderr: bool = False) -> Iterator[LogHandler]:
    """Route truestep's log. Debug lines go to the file only."""
    earlier = LOGGER.handlers, LOGGER.level, LOGGER.propagate
    handler = LogHandler(to_terminal, to_stderr)
    LOGGER.handlers, LOGGER.propagate = [handler], False
    LOGGER.setLevel(logging.DEBUG)
    try:
        yield handler
    finally:
        LOGGER.handlers, level, LOGGER.propagate = earlier
        LOGGER.setLevel(level)
