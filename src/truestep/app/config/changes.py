"""What may change when a run resumes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from truestep.app.config.checking import parse_config
from truestep.app.config.schema import GROUPS, Config
from truestep.keys import flatten, show

# Speed, logging and where the files lie. (The files' content is compared separately.)
FREE = (
    *("device", "report", "logger.*", "distributed.*", "checkpoint.*", "debug.*"),
    *("data.num_workers", "trainer.log_every", "trainer.max_minutes", "trainer.threads"),
    *("trainer.micro_batch_size", "trainer.eval_batch_size", "trainer.checks", "trainer.compile"),
    *("trainer.deterministic", "trainer.activation_checkpointing"),
)
MOVED = ("data.path", "data.val_path", "data.test_path")
# These make it another experiment from here on, which the run records.
APPLIED = (
    *("optimizer.lr", "optimizer.weight_decay", "optimizer.momentum", "optimizer.betas"),
    *("optimizer.eps", "scheduler.*", "precision.name", "trainer.epochs", "trainer.max_steps"),
    *("trainer.clip_norm", "trainer.eval_every", "trainer.patience", "trainer.ema_decay"),
    "trainer.diverge_*",
)


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.key.removesuffix('.name')}: {show(self.old)} → {show(self.new)}"

    @property
    def is_free(self) -> bool:
        return is_free(self.key, self.old) and is_free(self.key, self.new)

    @property
    def is_move(self) -> bool:
        return self.key in MOVED and None not in (self.old, self.new)

    @property
    def can_be_applied(self) -> bool:
        adds_or_drops_state = self.key == "trainer.ema_decay" and None in (self.old, self.new)
        refused = adds_or_drops_state or self.key == "scheduler.name"
        return self.is_free or self.is_move or (_matches(self.key, APPLIED) and not refused)


def _matches(key: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def is_free(key: str, value: Any) -> bool:
    return _matches(key, FREE) and (key, value) != ("debug.name", "overfit")


def changes_between(saved: Mapping[str, Any], config: Config) -> list[Change]:
    old, new = flatten(parse_config(saved).plain()), flatten(config.plain())
    swapped = {group for group in GROUPS if old[f"{group}.name"] != new[f"{group}.name"]}
    return [
        Change(key, old.get(key), new.get(key))
        for key in old | new
        if old.get(key) != new.get(key)
        and (key.endswith(".name") or key.partition(".")[0] not in swapped)
    ]
