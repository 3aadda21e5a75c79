"""Values that follow a run's folder or the clock, such as ${hydra:runtime.output_dir}/pictures.

They differ when the same run is started again or moved, and don't make it another experiment.
"""

import copy
import secrets
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write

from truestep.utils.keys import flatten

if TYPE_CHECKING:
    from truestep.config.schema import Config

OUTPUT_DIR = "${hydra:runtime.output_dir}"


@dataclass(frozen=True)
class Clock:
    """What ${now:} and ${unique:} give. One for a whole command, which composes a config often."""

    moment: datetime = field(default_factory=datetime.now)
    suffix: str = field(default_factory=lambda: secrets.token_hex(2))

    def install(self) -> None:
        OmegaConf.register_new_resolver("now", self.moment.strftime, replace=True)
        OmegaConf.register_new_resolver("unique", lambda: self.suffix, replace=True)

    def later(self) -> "Clock":
        """One that differs in every field."""
        step = timedelta(days=400, hours=1, minutes=1, seconds=1, microseconds=1)
        return Clock(self.moment + step, f"{self.suffix}0")


def place(composed: DictConfig, folder: Path) -> None:
    """Tell Hydra's node where the job runs, as Hydra does when it starts one."""
    with read_write(composed.hydra):
        composed.hydra.runtime.output_dir = escaped(str(folder))
        composed.hydra.mode = composed.hydra.mode or RunMode.RUN


def moved(composed: DictConfig) -> DictConfig:
    """A copy, in which all folders are elsewhere."""
    other = copy.deepcopy(composed)
    with read_write(other.hydra):
        for key in ("runtime.output_dir", "run.dir", "sweep.dir"):
            OmegaConf.update(other.hydra, key, "/elsewhere/moved")
    return other


def differing_arguments(config: "Config", other: "Config") -> list[str]:
    """The keys of own options' arguments that differ. A number always counts as a setting."""
    added = {group: option.model_extra for group, option in config.custom_options().items()}
    others = flatten(other.plain())
    return [
        key
        for key, value in flatten(added).items()
        if isinstance(value, str | list) and value != others.get(key)
    ]


def relative_to(folder: Path, value: Any) -> Any:
    """An interpolation that gives this value, and follows the folder if that is moved."""
    return _replaced(escaped(value), escaped(str(folder)), OUTPUT_DIR)


def escaped(value: Any) -> Any:
    """A resolved value, so written that OmegaConf doesn't resolve it again."""
    return _replaced(value, "${", "\\${")


def _replaced(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {key: _replaced(item, old, new) for key, item in value.items()}
    if isinstance(value, list):
        return [_replaced(item, old, new) for item in value]
    return value.replace(old, new) if isinstance(value, str) else value
