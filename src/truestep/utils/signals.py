"""Stop signals. They only set a flag, on which the loop acts between two updates."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import filterfalse
from multiprocessing import resource_tracker
from types import FrameType

from truestep.errors import Interrupted
from truestep.utils.environment import is_main_rank

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)
IS_MAC = sys.platform == "darwin"  # where spawning is the default
SHOW_CURSOR = b"\x1b[?25h"


def heeded_signals() -> list[signal.Signals]:
    """Return the signals that ask for a stop. Under nohup, a hang-up stays ignored."""
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in STOP_SIGNALS if not (number == signal.SIGHUP and is_under_nohup)]


class StopRequest:
    """A flag that is true once a signal has asked this process to stop."""

    def __init__(self) -> None:
        self.received: list[signal.Signals] = []
        self.agreed = False  # all ranks know of it
        self._terminals = [descriptor for descriptor in (1, 2) if os.isatty(descriptor)]

    def __bool__(self) -> bool:
        return bool(self.received)

    def interruption(self) -> Interrupted:
        """Note that the ranks have agreed to stop, and return the exception for them to raise."""
        self.agreed = True
        return Interrupted(f"received {self.received[0].name}" if self else "a rank got a signal")

    def handle(self, number: int, _frame: FrameType | None = None) -> None:
        """Note a signal. A second Ctrl-C exits at once."""
        if number == signal.SIGINT and signal.SIGINT in self.received:
            if os.isatty(2):
                os.write(2, SHOW_CURSOR)  # which the progress bar hides
            os.write(2, b"\nLeft at once, without saving.\n")
            os._exit(1)
        if number == signal.SIGHUP:  # each write to the terminal would fail, the user's prints too
            for descriptor in filterfalse(os.isatty, self._terminals):
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        is_in_front = multiprocessing.parent_process() is None and is_main_rank()
        if number == signal.SIGINT and is_in_front and os.isatty(2):
            os.write(2, b"\nSaving after this update. Ctrl-C again leaves at once.\n")
        self.received.append(signal.Signals(number))


@contextmanager
def catching_signals(*, exiting: bool = False) -> Iterator[StopRequest]:
    """Turn stop signals into a StopRequest. If `exiting`, ignore those that come later."""
    request = StopRequest()
    # Python allows handlers in the main thread only.
    numbers = heeded_signals() if threading.current_thread() is threading.main_thread() else []
    earlier = {number: signal.signal(number, request.handle) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in earlier.items():  # a late one must not replace the exit status
            signal.signal(number, signal.SIG_IGN if exiting else handler or signal.SIG_DFL)


@contextmanager
def children_shielded() -> Iterator[None]:
    """Block the stop signals, so that processes started inside never receive them."""
    if multiprocessing.get_start_method(allow_none=True) in ("spawn", "forkserver") or IS_MAC:
        resource_tracker.ensure_running()  # starting it would unblock them
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)
