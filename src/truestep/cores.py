"""How much of the machine there is to share out. Needs no torch."""

import os
from contextlib import suppress
from pathlib import Path


def usable_cores() -> int:
    """The physical cores that this process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with suppress(OSError):
        if Path("/sys/devices/system/cpu/smt/active").read_text().strip() == "1":
            cores = (cores or 2) // 2
    return max(1, cores or 1)
