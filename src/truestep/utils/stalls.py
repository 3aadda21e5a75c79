"""A watchdog thread that notices when data doesn't come, says where it is stuck, and raises."""

import math
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from truestep.errors import Interrupted
from truestep.utils.console import log, say
from truestep.utils.environment import LIBRARY_FOLDERS
from truestep.utils.signals import StopRequest

POLL, WARN_AFTER, GRACE = 0.25, 60.0, 5.0  # seconds
WAKE_UP = signal.SIGVTALRM  # which nothing else is likely to use


@dataclass
class _Wait:
    describe: Callable[[], str]  # once that says something else, a new wait has begun
    since: float
    allowance: float  # seconds beyond the limit
    what: str | None = None
    has_warned: bool = False
    error: Exception | None = None
    failed_at: float = math.inf


class _WakeUp(BaseException):
    """Breaks a wait. It is no Exception, which a dataset that retries would swallow."""


_current: _Wait | None = None
_limit = math.inf


@contextmanager
def waiting_for(what: str | Callable[[], str], *, allowance: float = 0.0) -> Iterator[None]:
    """Mark code that may hang, and that the watchdog may interrupt at any point."""
    global _current
    describe = what if callable(what) else what.__str__
    outer, wait = _current, _Wait(describe, time.monotonic(), allowance)
    try:
        _current = wait
        yield
    except _WakeUp as wake_up:
        raise (wait.error or wake_up).with_traceback(wake_up.__traceback__) from None
    finally:
        _current = outer
    if wait.error:  # the wake-up was swallowed, so what came instead can't be trusted
        raise wait.error


def whereabouts() -> str:
    """Describe what the main thread waits for, and its innermost line outside the libraries."""
    frames = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    own = [one for one in frames if not one.filename.startswith((*LIBRARY_FOLDERS, "<", __file__))]
    frame = (own or frames)[-1]
    place = f"{Path(frame.filename).name}, line {frame.lineno}, in {frame.name}"
    return f"{wait.describe()} ({place})" if (wait := _current) else place


@contextmanager
def watch_for_stalls(
    limit: float, stop: StopRequest | None, before_exit: Callable[[str], object]
) -> Iterator[None]:
    """Run the watchdog, which ends a wait after `limit` seconds, or soon after a `stop`."""
    global _limit
    if threading.current_thread() is not threading.main_thread():  # only that one gets signals
        yield
        return
    _limit, ended = limit, threading.Event()
    earlier = signal.signal(WAKE_UP, _wake_up)
    thread = threading.Thread(target=_watch_waits, args=(ended, stop, before_exit), daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        signal.signal(WAKE_UP, earlier or signal.SIG_DFL)
        _limit = math.inf


def watch_for_workers() -> Callable[[int], None]:
    """Return a `worker_init_fn` that starts the watchdog in a DataLoader's worker."""
    return partial(_watch_worker, _limit, os.getpid())


def _watch_worker(limit: float, parent: int, _number: int) -> None:
    global _limit, _current
    _limit, _current = limit, None
    signal.signal(WAKE_UP, _wake_up)
    arguments = (threading.Event(), None, lambda reason: None)
    threading.Thread(target=_watch_waits, args=arguments, daemon=True).start()
    threading.Thread(target=_exit_with_parent, args=[parent], daemon=True).start()


def _exit_with_parent(parent: int) -> None:
    """Exit once the parent has died. PyTorch's workers look only between two batches."""
    with suppress(ProcessLookupError):
        first = os.getppid()  # which is not the parent under a fork server
        while os.getppid() == first:
            os.kill(parent, 0)
            time.sleep(4 * POLL)
    os._exit(1)


def _wake_up(*_: object) -> None:
    if _current and _current.error:
        raise _WakeUp


def _watch_waits(
    ended: threading.Event, stop: StopRequest | None, before_exit: Callable[[str], object]
) -> None:
    while not ended.wait(POLL):
        if (wait := _current) is None:
            continue
        if wait.error is None:
            _check_wait(wait, stop)
        elif time.monotonic() > wait.failed_at + GRACE:  # in code that Python can't interrupt
            say(f"{wait.error}. It can't be interrupted, so this process ends.", sys.stderr)
            before_exit(str(wait.error))
            os._exit(1)


def _check_wait(wait: _Wait, stop: StopRequest | None) -> None:
    if (what := wait.describe()) != wait.what:
        wait.what, wait.since, wait.has_warned = what, time.monotonic(), False
    seconds = time.monotonic() - wait.since
    if stop and seconds > GRACE:
        wait.error = Interrupted(f"{stop.interruption()} while stuck in {whereabouts()}")
    elif seconds > _limit + wait.allowance:
        wait.error = TimeoutError(
            f"Stuck in {whereabouts()} for {seconds:.0f} s, beyond distributed.timeout_minutes"
        )
    elif seconds > WARN_AFTER + wait.allowance and not wait.has_warned:
        wait.has_warned = True
        log.warning(f"Stuck in {whereabouts()} for {seconds:.0f} s so far.")
    if wait.error:
        wait.failed_at = time.monotonic()
        signal.pthread_kill(threading.main_thread().ident or 0, WAKE_UP)
