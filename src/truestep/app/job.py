"""One run to do, as plain data that can be sent to another process."""

import os
import shlex
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from truestep.keys import quoted

if TYPE_CHECKING:
    from truestep.app.config.schema import Config

DEVICE_NAME = r"^(auto|cpu|mps|cuda(:\d+)?)$"
EXIT_STATUS = {"finished": 0, "diverged": 3, "interrupted": 75, "failed": 1}


def program() -> str:
    """The words that start training, as this user types them."""
    if wrapper := os.environ.get("TRUESTEP_WRAPPER"):  # scripts/train.sh, which knows the .venv
        return shlex.quote(wrapper)
    script = Path(sys.argv[0])
    return f"python {shlex.quote(sys.argv[0])}" if script.name == "train.py" else "truestep train"


def world_size() -> int:
    """How many ranks a launcher has started."""
    return int(os.environ["WORLD_SIZE"]) if is_launched() else 1


def is_launched() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def quieten_torch(*, profiling: bool = False) -> None:
    """Before torch is imported: DDP and the profiler would warn, from C++, of what is meant."""
    if is_launched() or profiling:
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    if profiling:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")


def is_main_rank() -> bool:
    return not is_launched() or os.environ["RANK"] == "0"


def nearby(path: Path) -> Path:
    """The short form of a path under the working directory."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


@dataclass
class Job:
    config: "Config"
    folder: Path
    overrides: list[str] = field(default_factory=list)
    asked_to_resume: bool = False  # by `resume=`, which allows changes to the config
    directory: Path = field(default_factory=Path.cwd)  # from which the user's code is imported
    sweep: Path | None = None  # a trial is quiet, and records even a failure to start
    label: str = ""  # a trial's swept values
    cores: int | None = None  # its share of the machine, if others run beside it
    from_python: bool = False  # its model and data are objects, which a config can't rebuild
    command: str = field(default_factory=lambda: shlex.join(sys.argv))

    def __post_init__(self) -> None:
        self.shown = nearby(self.folder)  # now, since a resumed run works where it began

    def resume_command(self) -> str:
        if self.from_python:
            return f"call truestep.fit again, with folder={str(self.shown)!r}"
        start = program()
        if world_size() > 1:
            script = (
                "-m truestep train" if start.startswith("truestep") else start.partition(" ")[2]
            )
            start = f"torchrun --standalone --nproc_per_node={world_size()} {script}"
        return f"{start} {shlex.quote(f'resume={quoted(str(self.shown))}')}"
