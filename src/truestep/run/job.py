"""One run to do, as plain data that can be sent to another process."""

import shlex
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from truestep.environment import program, world_size
from truestep.formatting import nearby
from truestep.keys import quoted

if TYPE_CHECKING:
    from truestep.config.schema import Config

EXIT_STATUS = {"finished": 0, "diverged": 3, "interrupted": 75, "failed": 1}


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
            script = start.partition(" ")[2]
            if start.startswith("truestep"):
                script = "-m truestep train"
            start = f"torchrun --standalone --nproc_per_node={world_size()} {script}"
        override = f"resume={quoted(str(self.shown))}"
        return f"{start} {shlex.quote(override)}"
