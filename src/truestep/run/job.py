"""One run to do, as plain data that can be sent to another process."""

import shlex
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from truestep.storage.migrate import ReadingRules
from truestep.utils.concealing import conceal_command
from truestep.utils.console import nearby
from truestep.utils.environment import program, world_size
from truestep.utils.keys import quoted

if TYPE_CHECKING:
    from truestep.config.schema import Config
    from truestep.storage.code.code_copy import CodeCopy

EXIT_STATUS = {"finished": 0, "stopped": 0, "diverged": 3, "interrupted": 75, "failed": 1}
KEPT_HYDRA_KEYS = ("job", "callbacks", "verbose", "job_logging", "sweep", "overrides", "runtime")


@dataclass
class Job:
    """A run's config and folder, with how it was asked for."""

    config: "Config"
    folder: Path
    overrides: list[str] = field(default_factory=list)
    asked_to_resume: bool = False  # by `resume=`, which allows changes to the config
    directory: Path = field(default_factory=Path.cwd)  # from which the user's code is imported
    sweep: Path | None = None  # a trial is quiet, and records even a failure to start
    label: str = ""  # a trial's swept values
    cores: int | None = None  # its share of the machine, if others run beside it
    command: str = field(default_factory=lambda: conceal_command(shlex.join(sys.argv)))
    secrets: dict[str, str] = field(default_factory=dict, repr=False)  # typed ones, for a worker
    hydra: dict[str, Any] = field(default_factory=dict)  # Hydra's own node, not resolved
    callbacks: Any = None  # Hydra's, where a sweep in this process has made them already
    # Arguments that follow the folder or the clock, each as an interpolation for a resume.
    incidental: dict[str, Any] = field(default_factory=dict)
    code: "CodeCopy | None" = None  # to import the user's modules from, in place of the checkout
    accepts_edits: bool = False  # by code=current: it goes on although the code has changed
    reading_rules: ReadingRules | None = None  # of a run that it repeats, so that splits agree
    git: dict[str, Any] | None = None  # the checkout's state when a sweep copied its code
    pause_at: float | None = None  # the share of its updates after which a trial stops for now
    beside: int = 1  # the most trials that its sweep starts together
    # In a branching sweep, the trials that may share updates, by folder, with the trunk first.
    family: dict[Path, "Config"] = field(default_factory=dict)
    objects: dict[str, Any] = field(default_factory=dict)  # what `fit` was given, by role
    typed_keys: list[str] = field(default_factory=list)  # in `fit`, which has no overrides

    def __post_init__(self) -> None:
        self.shown = nearby(self.folder)  # now, since a resumed run works where it began

    @property
    def chdir(self) -> bool:
        return bool(self.hydra and self.hydra["job"]["chdir"])

    @property
    def name_in_sweep(self) -> str:
        return str(self.folder.relative_to(self.sweep or self.folder.parent))

    def kept_for_resume(self) -> dict[str, Any]:
        """Return the entries of run.json that `resume=` needs beside config.yaml."""
        if not self.hydra:
            return {}
        hydra = {key: self.hydra[key] for key in KEPT_HYDRA_KEYS}
        settings = hydra["job"]  # in which the variables of env_copy may be secrets
        typed = {k: v for k, v in settings["env_set"].items() if k not in settings["env_copy"]}
        hydra["job"] = settings | {"env_set": typed}
        return {"hydra": hydra, "incidental": self.incidental}

    def resume_command(self) -> str:
        """Return what the user must type, or do, to go on with this run."""
        if self.objects:
            return f"call truestep.fit again, with folder={str(self.shown)!r}"
        start = program()
        if world_size() > 1:
            script = start.partition(" ")[2]
            if start.startswith("truestep"):
                script = "-m truestep train"
            start = f"torchrun --standalone --nproc_per_node={world_size()} {script}"
        override = f"resume={quoted(str(self.shown))}"
        return f"{start} {shlex.quote(override)}"
