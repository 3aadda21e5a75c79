"""What this process was started with: its paths, cores, rank and command. Needs no torch."""

import gc
import os
import shlex
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from truestep.errors import UsageError

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds conf/ inside the package; a checkout has it at the top.
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parents[1] / "conf"
LIBRARY_FOLDERS = tuple(sysconfig.get_paths()[name] for name in ("stdlib", "purelib", "platlib"))
DEVICE_NAME = r"^(auto|cpu|mps|cuda(:\d+)?)$"


def usable_cores() -> int:
    """Count the physical cores that this process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with suppress(OSError):
        if Path("/sys/devices/system/cpu/smt/active").read_text().strip() == "1":
            cores = (cores or 2) // 2
    return max(1, cores or 1)


def expanded(path: str | Path) -> Path:
    """Make a typed path absolute, with its ~ expanded."""
    first = str(path).partition("/")[0]
    is_home = first == "~" or (first.startswith("~") and not Path(first).exists())
    if not is_home:
        return Path(path).absolute()
    if first != "~" and not Path(os.path.expanduser(first)).is_dir():  # noqa: PTH111 (which never raises)
        raise UsageError(
            f"{path}: {first} means the home folder of the user {first[1:]!r}, and there is none. "
            "A path in your own home begins with ~/."
        )
    return Path(path).expanduser()


def is_launched() -> bool:
    """Tell whether torchrun or SLURM started this process as one of a group of ranks."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def world_size() -> int:
    return int(os.environ["WORLD_SIZE"]) if is_launched() else 1


def own_rank() -> int:
    return int(os.environ["RANK"]) if is_launched() else 0


def is_main_rank() -> bool:
    return own_rank() == 0


def local_world_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def program() -> str:
    """Return the command that starts training, as this user types it."""
    if wrapper := os.environ.get("TRUESTEP_WRAPPER"):  # scripts/train.sh, which knows the .venv
        return shlex.quote(wrapper)
    script = Path(sys.argv[0])
    return f"python {shlex.quote(sys.argv[0])}" if script.name == "train.py" else "truestep train"


def python_arguments() -> list[str]:
    """Return the arguments with which this Python starts training, wherever PATH leads."""
    return [sys.argv[0]] if Path(sys.argv[0]).name == "train.py" else ["-m", "truestep", "train"]


def quieten_torch(*, profiling: bool = False) -> None:
    """Silence the needless C++ warnings of DDP and the profiler. Call it before importing torch."""
    if is_launched() or profiling:
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    if profiling:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")


@contextmanager
def importing_without_gc(is_first_time: bool) -> Iterator[None]:
    """Keep the garbage collector away from large imports, where it takes a fifth of a start."""
    if not (is_first_time and gc.isenabled()):
        yield
        return
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        gc.enable()
