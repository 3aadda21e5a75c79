"""A process that imports SciPy and matplotlib while a sweep trains, and then writes its report.

Those imports would be a seventh of all that a short sweep spends outside training.
"""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path

from truestep.commands.report import report_sweep
from truestep.storage.runs import SweepFolder
from truestep.utils.console import say
from truestep.utils.environment import is_main_rank, usable_cores


@contextmanager
def waiting_report(folder: SweepFolder, *, with_page: bool) -> Iterator[Callable[[], None]]:
    """Gives the function that reports the sweep."""
    report_here = partial(report_sweep, folder, with_page=with_page)
    if not (with_page and is_main_rank()) or usable_cores() == 1 or "matplotlib" in sys.modules:
        yield report_here
        return
    with subprocess.Popen(
        [sys.executable, "-m", __name__, str(folder.path)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        encoding="utf-8",
        env=os.environ | {"PYTHONIOENCODING": "utf-8"},
        start_new_session=True,  # a Ctrl-C is for the trials; it leaves when its input ends
    ) as process:

        def report() -> None:
            text, _ = process.communicate("now")
            if process.returncode:
                report_here()  # which shows what is wrong
            else:
                say(text.removesuffix("\n"))

        try:
            yield report
        finally:
            process.kill()


if __name__ == "__main__":
    for name in ("scipy.stats", "truestep.reports.sweep_page", "matplotlib.backends.backend_agg"):
        import_module(name)
    if sys.stdin.read():
        report_sweep(SweepFolder(Path(sys.argv[1])))
        os._exit(0)  # the sweep is waiting, and all is written
