"""What may change when a run resumes, and applying overrides to its saved config."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from omegaconf import OmegaConf

from truestep.app.config.checking import parse_config, unknown_key
from truestep.app.config.composing import Composer
from truestep.app.config.schema import GROUPS, Config
from truestep.errors import UsageError
from truestep.keys import flatten, key_of, show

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


def resumed_config(
    composer: Composer,
    saved: dict[str, Any],
    first_overrides: Sequence[str],
    overrides: Sequence[str],
) -> Config:
    """Overrides apply to the saved config: the defaults may be another optimizer's, or newer."""
    plain = parse_config(saved).plain()
    parsed = composer.parse([o for o in overrides if not key_of(o).startswith(("hydra", "resume"))])
    for override in sorted(parsed, key=lambda o: o.key_or_group not in GROUPS):
        key, line = override.key_or_group, str(override.input_line)
        if override.is_sweep_override() or override.is_delete():
            raise UsageError(f"{line}: a resumed run takes one value for each key.")
        if key == "experiment":
            if line not in first_overrides:
                raise UsageError(
                    f"{line} can't be applied to a run that has begun. Override single keys, or "
                    "start a new run from these weights with init_from."
                )
        elif key in GROUPS:
            chosen = composer.plain(composer.compose([line]))[key]
            if line not in first_overrides or chosen.get("name") != plain[key]["name"]:
                same_option = chosen.get("name") == override.value() == plain[key]["name"]
                plain[key] = plain[key] if same_option else chosen
        elif key in flatten(plain) or override.is_add() or override.is_force_add():
            node = OmegaConf.create(plain)
            OmegaConf.update(node, key, override.value(), merge=False)
            plain = composer.plain(node)
        else:
            raise UsageError(unknown_key(key, plain))
    config = parse_config(plain)
    if config.trainer.max_steps and config.trainer.epochs != saved["trainer"]["epochs"]:
        raise UsageError(
            f"trainer.epochs would have no effect: trainer.max_steps={config.trainer.max_steps} "
            "sets this run's length. Change that, or set it to null."
        )
    return config
