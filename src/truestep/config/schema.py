"""A run's whole config: the keys outside the groups, and the checks that span several groups."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, SerializeAsAny, ValidationError

from truestep.config.mistakes import describe_range, unknown_key, unknown_option
from truestep.config.registry import GROUPS, option_class
from truestep.data.source import DataConfig
from truestep.distributed.ranks import DistributedConfig
from truestep.engine.precision import PrecisionConfig
from truestep.errors import ALLOWABLE, UsageError, did_you_mean, listed, missing_extra
from truestep.models.model_config import ModelConfig
from truestep.observers.debug import DebugConfig
from truestep.observers.loggers import LoggerConfig
from truestep.optim.optimizer_config import OptimizerConfig
from truestep.optim.schedulers import SchedulerConfig
from truestep.tasks.task_config import TaskConfig
from truestep.utils.concealing import conceal, holds_only_a_secret, masked
from truestep.utils.devices import global_switches
from truestep.utils.environment import DEVICE_NAME
from truestep.utils.keys import (
    HIGHER_IS_BETTER,
    LENGTH_KEYS,
    LOWER_IS_BETTER,
    flatten,
    is_validation,
    show,
    usual_mode,
)
from truestep.utils.options import (
    NAME_ARGUMENT,
    Applied,
    AppliedIfSet,
    Auto,
    Count,
    CustomOption,
    Fraction,
    Free,
    LargeCount,
    Location,
    Names,
    OnFork,
    OnResume,
    Option,
    Positive,
    Section,
    Seed,
)

MOST_THREADS = 1024  # OpenMP ends the process if it can't start as many as it is asked for

Device = Annotated[str, Field(pattern=DEVICE_NAME, description="auto, cpu, cuda, cuda:N or mps")]


class TrainerConfig(Section):
    epochs: Applied[Count] = 30
    max_steps: Applied[Count | None] = None
    max_examples: Applied[LargeCount | None] = None
    max_tokens: Applied[LargeCount | None] = None
    max_minutes: Free[Positive | None] = None
    batch_size: OnFork[Count] = 64
    micro_batch_size: Free[Count | Auto | None] = None
    virtual_ranks: Count | None = None
    eval_batch_size: Free[Count | Auto] = "auto"
    clip_norm: Applied[Positive | Auto | None] = 1.0
    skip_spikes: Applied[bool] = False
    log_every: Free[Count] = 10
    eval_every: Applied[Count | None] = None
    sample_every: Free[Count | None] = None
    monitor: str | None = "val/loss"
    monitor_mode: Literal["auto", "min", "max"] = "auto"
    patience: Applied[Count | None] = None
    ema_decay: AppliedIfSet[Fraction | None] = None
    diverge_factor: Applied[Annotated[float, Field(gt=1)] | None] = 10.0
    diverge_patience: Applied[Count] = 20
    checks: Free[bool] = True
    deterministic: Free[bool] = False
    cudnn_benchmark: Free[bool] = True
    compile: Free[bool] = False
    activation_checkpointing: Free[bool] = False
    threads: Free[Annotated[Count, Field(le=MOST_THREADS)] | Auto] = "auto"

    def switches(self, device: torch.device) -> AbstractContextManager[None]:
        return global_switches(device, self.deterministic, self.cudnn_benchmark)

    def lengths(self) -> list[str]:
        """Return, as overrides, the keys that set the run's length in place of `epochs`."""
        given = self.model_dump(include=set(LENGTH_KEYS))
        return [f"trainer.{key}={value}" for key, value in given.items() if value]

    def chosen_monitor_mode(self) -> Literal["min", "max"]:
        if self.monitor is None:
            return "min"
        if not (is_validation(self.monitor) and "/" in self.monitor):
            name = self.monitor.rpartition("/")[2]
            raise UsageError(f"trainer.monitor must be a validation metric, such as val/{name}.")
        if self.monitor_mode != "auto":
            return self.monitor_mode
        if mode := usual_mode(self.monitor):
            return mode
        known = [f"val/{name}" for name in sorted(LOWER_IS_BETTER | HIGHER_IS_BETTER)]
        hint = did_you_mean(self.monitor, known)
        raise UsageError(
            f"trainer.monitor={self.monitor} is no built-in metric.{hint} "
            "If it is your own, set trainer.monitor_mode=min or max."
        )


class CheckpointConfig(Section):
    every_steps: Free[Count | None] = None
    every_minutes: Free[Positive | None] = 5.0
    keep_every: Free[Count | None] = None
    trainable_only: Free[bool] = False


class SweepConfig(Section):
    by: Free[Names] = []
    zip: Free[Names] = []
    score: Free[Literal["auto", "best", "last"]] = "auto"


class Config(Section):
    seed: Seed = 0
    device: Free[Device] = "auto"
    resume: Location | None = None
    fork: Location | None = None
    code: Free[Literal["saved", "current"] | None] = None
    init_from: Location | None = None
    init_partial: bool = False
    report: Free[bool] = True
    allow: Free[Names] = []
    trainer: TrainerConfig
    checkpoint: CheckpointConfig
    sweep: SweepConfig
    data: SerializeAsAny[DataConfig]
    model: SerializeAsAny[ModelConfig]
    task: SerializeAsAny[TaskConfig]
    optimizer: SerializeAsAny[OptimizerConfig]
    scheduler: SerializeAsAny[SchedulerConfig]
    precision: PrecisionConfig
    distributed: DistributedConfig
    logger: SerializeAsAny[LoggerConfig]
    debug: SerializeAsAny[DebugConfig]

    def plain(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True)

    def with_batch_size(self, size: int | None) -> "Config":
        """Return the config with the batch size of a user's DataLoader, if there is one."""
        if size is None:
            return self
        return self.model_copy(
            update={"trainer": self.trainer.model_copy(update={"batch_size": size})}
        )

    def options(self) -> dict[str, Option]:
        return {group: getattr(self, group) for group in GROUPS}

    def custom_options(self) -> dict[str, CustomOption]:
        options = self.options().items()
        return {group: option for group, option in options if isinstance(option, CustomOption)}

    def check(self) -> None:
        """Raise if keys that are each in range make no sense together."""
        for group, option in self.options().items():
            option.check(group)
        for name in (name for name in self.allow if name not in ALLOWABLE):
            hint = did_you_mean(name, ALLOWABLE)
            raise UsageError(
                f"allow: no finding is named {name}.{hint} There are {listed(ALLOWABLE, 50)}."
            )
        self.trainer.chosen_monitor_mode()
        if len(lengths := self.trainer.lengths()) > 1:
            raise UsageError(f"{' and '.join(lengths)} each set the length. Set one to null.")
        needs_score = self.trainer.patience or self.scheduler.name == "plateau"
        if needs_score and self.trainer.monitor is None:
            raise UsageError(
                "Early stopping and scheduler=plateau go by a score, but trainer.monitor is null."
            )
        self.scheduler.check_fits(self.optimizer.lr, self.trainer.max_steps)
        self.model.check_fits(self.data, self.task.name)
        if self.model.mup_base:
            self.model.base_config()
        if self.distributed.name == "fsdp" and self.optimizer.needs_whole_matrices:
            raise UsageError(
                f"optimizer={self.optimizer.name} needs whole matrices, "
                "which distributed=fsdp splits. Use distributed=zero or ddp."
            )
        if self.debug.name == "layers" and self.trainer.compile:
            raise UsageError(
                "debug=layers hooks into modules that trainer.compile=true fuses. Leave one out."
            )

    def check_launch(self, ranks: int) -> None:
        """Raise if the config can't run on this many ranks, or needs a missing package."""
        self.distributed.check_launch(ranks)
        parts = self.trainer.virtual_ranks
        if parts and parts % ranks:
            raise UsageError(
                f"trainer.virtual_ranks={parts} can't be shared equally among {ranks} ranks. "
                f"Start a number of ranks that divides {parts}."
            )
        if self.data.num_workers > MOST_THREADS:
            raise UsageError(f"data.num_workers must be at most {MOST_THREADS}: each is a process.")
        if self.trainer.micro_batch_size == "auto" and ranks > 1:
            raise UsageError(
                "trainer.micro_batch_size=auto works on one rank only: a rank that runs out of "
                "memory can't call the others back from their collective. "
                "Find the size on one rank and type it."
            )
        for group, option in self.options().items():
            if option.needs_extra and find_spec(option.needs_extra) is None:
                raise missing_extra(f"{group}={option.name}", option.needs_extra)

    def check_paths(self) -> None:
        if self.init_from and not Path(self.init_from).exists():
            raise UsageError(f"init_from: {self.init_from} does not exist.")
        self.data.check_paths()


SECTIONS: dict[str, type[Section]] = {
    "trainer": TrainerConfig,
    "checkpoint": CheckpointConfig,
    "sweep": SweepConfig,
}


def parse_config(plain: Mapping[str, Any]) -> Config:
    """Return the typed config, with defaults and without secrets. Report all mistakes."""
    plain = conceal(dict(plain))
    values, problems = dict(plain), []
    for key in (*SECTIONS, *GROUPS):
        try:
            values[key] = _parse_section(key, plain)
        except UsageError as problem:
            problems.append(str(problem))
    if problems:
        raise UsageError("\n".join(problems))
    config = validated(Config, values, "", plain)
    config.check()
    return config


def _parse_section(key: str, plain: Mapping[str, Any]) -> Section:
    section = plain.get(key)
    if key in GROUPS and isinstance(section, str):
        section = {"name": section}
    if not isinstance(section, Mapping | None):
        raise UsageError(f"{key} is a group of keys, not a value. Set one of them: {key}.KEY=…")
    values = dict(section or {})
    if key in SECTIONS:
        return validated(SECTIONS[key], values, f"{key}.", plain)
    options = list(GROUPS[key])
    name = values.setdefault("name", "custom" if "_target_" in values else options[0])
    if "_target_" in values and name not in options:  # the constructor's own `name`
        values |= {NAME_ARGUMENT: name, "name": "custom"}
    if values["name"] not in options:
        raise unknown_option(key, str(name), options)
    return validated(option_class(key, values["name"]), values, f"{key}.", plain)


def validated(kind: type[Section], values: dict[str, Any], prefix: str, plain: Any) -> Any:
    """Build a section from its values, or raise with the valid range of each wrong key."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        schema, problems = kind.model_json_schema(), []
        for name in dict.fromkeys(str(detail["loc"][0]) for detail in error.errors()):
            if name in schema["properties"]:
                wanted = describe_range(schema["properties"][name], schema)
                given = f"{prefix}{name}={show(values[name])}"
                problems.append(f"{given} is not valid: it must be {wanted}.")
            else:
                first_key = next(iter(flatten({name: values[name]})))
                problems.append(unknown_key(prefix + first_key, plain))
        raise UsageError("\n".join(problems)) from None


@dataclass(frozen=True)
class Change:
    """A key that differs from a saved run's, with the rule for it on resume."""

    key: str
    old: Any
    new: Any
    rule: OnResume = OnResume.FREE

    def __str__(self) -> str:
        return f"{self.key.removesuffix('.name')}: {show(self.old)} → {show(self.new)}"

    def plain(self) -> dict[str, Any]:
        return {"key": self.key, "old": self.old, "new": self.new}

    @property
    def alters_experiment(self) -> bool:
        return self.rule not in (OnResume.FREE, OnResume.MOVED)


def changes_between(
    saved: Mapping[str, Any], config: Config, incidental: Collection[str] = ()
) -> list[Change]:
    """List how a config differs from a saved one. The `incidental` keys may differ freely."""
    earlier = parse_config(saved)
    old, new = flatten(earlier.plain()), flatten(config.plain())
    swapped = {group for group in GROUPS if old[f"{group}.name"] != new[f"{group}.name"]}
    changes = []
    for key in old | new:
        follows_from_swap = key.partition(".")[0] in swapped and not key.endswith(".name")
        pair = old.get(key), new.get(key)
        is_secret = all(holds_only_a_secret(key, value) for value in pair)
        if masked(pair[0]) == masked(pair[1]) or is_secret or follows_from_swap:
            continue
        rule = max(earlier.on_resume(key), config.on_resume(key))
        must_stay_set = rule in (OnResume.MOVED, OnResume.APPLIED_IF_SET)
        if must_stay_set and None in pair:
            rule = OnResume.REFUSED
        if key in incidental and key in old:
            rule = OnResume.FREE
        changes.append(Change(key, *pair, rule))
    return changes
