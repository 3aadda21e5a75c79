"""Values that follow a run's folder or the clock, such as ${hydra:runtime.output_dir}/figures.

They differ when the same run is started again or moved, and don't make it another experiment.
"""

import copy
import secrets
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write

from truestep.utils.concealing import conceal, conceal_variable, look_up
from truestep.utils.keys import map_leaves


@dataclass(frozen=True)
class Clock:
    """The values of ${now:} and ${unique:}, which stay fixed for a whole command."""

    moment: datetime = field(default_factory=datetime.now)
    suffix: str = field(default_factory=lambda: secrets.token_hex(2))

    def install(self) -> None:
        OmegaConf.register_new_resolver("now", self.moment.strftime, replace=True)
        OmegaConf.register_new_resolver("unique", lambda: self.suffix, replace=True)

    def later(self) -> "Clock":
        """Return a clock that differs from this one in every field."""
        step = timedelta(days=400, hours=1, minutes=1, seconds=1, microseconds=1)
        return Clock(self.moment + step, f"{self.suffix}0")


def install_secrets() -> None:
    """Let Hydra resolve a typed secret where it calls the user's code itself, as in callbacks."""
    OmegaConf.register_new_resolver("secret", lambda name: look_up("secret", name), replace=True)


def conceal_in(composed: DictConfig) -> DictConfig:
    """Conceal the secrets of YAML files and of hydra.job.env_copy, which Hydra would write out."""
    job = composed.hydra.job
    with read_write(composed), read_write(composed.hydra):
        for name in job.env_copy:
            job.env_set[name] = conceal_variable(name, job.env_set[name])
        nodes = {str(key): one for key, one in composed.items_ex(resolve=False) if key != "hydra"}
        nodes |= {"hydra.callbacks": composed.hydra.callbacks, "hydra.job.env_set": job.env_set}
        for key, node in nodes.items():
            written: Any = OmegaConf.to_container(node) if OmegaConf.is_dict(node) else {}
            for name, value in conceal(written, key).items():
                if value != written[name]:
                    node[name] = value
    return composed


def place(composed: DictConfig, folder: Path) -> None:
    """Tell Hydra's node where the job runs, as Hydra does when it starts one."""
    with read_write(composed.hydra):
        composed.hydra.runtime.output_dir = escaped(str(folder))
        composed.hydra.mode = composed.hydra.mode or RunMode.RUN


def moved_elsewhere(composed: DictConfig) -> DictConfig:
    """Return a copy of a config in which Hydra's output folders are different."""
    other = copy.deepcopy(composed)
    with read_write(other.hydra):
        for key in ("runtime.output_dir", "run.dir", "sweep.dir"):
            OmegaConf.update(other.hydra, key, "/elsewhere/moved")
    return other


def relative_to(folder: Path, value: Any) -> Any:
    """Return an interpolation that gives this value, and follows the folder if it moves."""
    return _replaced(escaped(value), escaped(str(folder)), "${hydra:runtime.output_dir}")


def escaped(value: Any) -> Any:
    """Escape a resolved value, so that OmegaConf doesn't resolve it again."""
    return _replaced(value, "${", "\\${")


def _replaced(value: Any, old: str, new: str) -> Any:
    return map_leaves(lambda leaf: leaf.replace(old, new) if isinstance(leaf, str) else leaf, value)
