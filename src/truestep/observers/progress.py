"""Showing how far a run is: a bar on a terminal, plain lines elsewhere."""

import logging
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any

from truestep.observer import Observer
from truestep.utils.console import log

LINES_PER_RUN = 10
LONGEST_SILENCE = 60.0  # seconds
REDRAW_EVERY = 0.1  # seconds


def progress_display(monitor: str | None, on_terminal: bool) -> Observer:
    return _ProgressBar(monitor) if on_terminal and sys.stdout.isatty() else _ProgressLines(monitor)


class _ProgressLines(Observer):
    level = logging.INFO

    def __init__(self, monitor: str | None) -> None:
        self._monitor = monitor or "val/loss"
        self._latest: dict[str, Any] = {}

    def on_start(self, step: int, total_steps: int) -> None:
        self._first_step, self._total = step, total_steps
        self._started = self._last_line = time.monotonic()
        self._tenths = step * LINES_PER_RUN // total_steps

    def on_record(self, record: Mapping[str, Any]) -> None:
        self._latest.update(record)
        step, now = record["step"], time.monotonic()
        tenths = step * LINES_PER_RUN // self._total
        if tenths > self._tenths or now - self._last_line > LONGEST_SILENCE:
            self._tenths, self._last_line = tenths, now
            log.log(self.level, f"step {self._status_line(step)}")

    def _status_line(self, step: int) -> str:
        done, seconds = step - self._first_step, time.monotonic() - self._started
        parts = [f"{step:>{len(str(self._total))}}/{self._total}"]
        shown = {"loss": "train/loss", self._monitor: self._monitor, "lr": "lr"}
        for name, key in shown.items():
            if key in self._latest:
                parts.append(f"{name} {self._latest[key]:#.3g}")
        if done > 0 and seconds > 0:
            left = timedelta(seconds=round((self._total - step) * seconds / done))
            decimals = 0 if done > 10 * seconds else 2
            parts += [f"{done / seconds:,.{decimals}f} it/s", f"{left} left"]
        return "  ".join(parts)


class _ProgressBar(_ProgressLines):
    level = logging.DEBUG  # the lines still go to the log file

    def on_start(self, step: int, total_steps: int) -> None:
        from rich.progress import BarColumn, Progress, TextColumn
        from rich.table import Column

        super().on_start(step, total_steps)
        self._bar = Progress(
            BarColumn(bar_width=None, table_column=Column(ratio=1)),
            TextColumn("{task.description}", markup=False),
            auto_refresh=False,  # no thread beside the loop
            expand=True,
        )
        self._task = self._bar.add_task("", total=total_steps, completed=step)
        self._drawn = 0.0
        self._bar.start()

    def on_update(self, step: int) -> None:
        if (now := time.monotonic()) - self._drawn > REDRAW_EVERY:
            self._drawn = now
            self._draw(step)

    def _draw(self, step: int) -> None:
        with suppress(OSError):  # the terminal may close before its hang-up arrives
            status = self._status_line(step)
            self._bar.update(self._task, completed=step, description=status, refresh=True)

    def on_end(self, summary: Mapping[str, Any]) -> None:
        if hasattr(self, "_bar"):
            self._draw(summary["step"])
            with suppress(OSError):
                self._bar.stop()
