"""Checking a plain config against the schema, and saying what is wrong in the user's terms."""

import difflib
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from truestep.app.config.schema import GROUPS, NAME_ARGUMENT, SECTIONS, Config, Custom, FileData
from truestep.errors import UsageError, did_you_mean, listed, missing_extra
from truestep.keys import flatten, show

LOWER_IS_BETTER = {"loss", "rmse", "mae", "mse", "error", "perplexity"}
EXTRAS = {"tensorboard": ("logger", "tensorboard"), "adamw8bit": ("optimizer", "bitsandbytes")}
HIGHER_IS_BETTER = {"accuracy", "acc", "f1", "auroc", "r2", "precision", "recall", "iou"}


def parse_config(plain: Mapping[str, Any]) -> Config:
    """The typed config. Missing keys take their defaults; all mistakes are reported together."""
    values, problems = dict(plain), []
    for key in (*SECTIONS, *GROUPS):
        try:
            section = _with_name(key, values.get(key))
            kind = SECTIONS.get(key) or GROUPS[key][section["name"]]
            values[key] = _validated(kind, section, f"{key}.", plain)
        except UsageError as problem:
            problems.append(str(problem))
    if problems:
        raise UsageError("\n".join(problems))
    config = _validated(Config, values, "", plain)
    _check_combinations(config)
    return config


def _with_name(key: str, section: Any) -> dict[str, Any]:
    """A section as a dict; that of a group with the name of its option."""
    if key in GROUPS and isinstance(section, str):
        section = {"name": section}
    if not isinstance(section, Mapping | None):
        raise UsageError(f"{key} is a group of keys, not a value. Set one of them: {key}.KEY=…")
    if key in SECTIONS:
        return dict(section or {})
    options = list(GROUPS[key])
    section = {"name": "custom" if "_target_" in (section or {}) else options[0], **(section or {})}
    if "_target_" in section and section["name"] not in options:  # the constructor's own `name`
        section |= {NAME_ARGUMENT: section["name"], "name": "custom"}
    if section["name"] not in options:
        raise unknown_option(key, str(section["name"]), options)
    return section


def unknown_option(group: str, name: str, options: list[str]) -> UsageError:
    return UsageError(
        f"{group} has no option {name!r}.{did_you_mean(name, options)} "
        f"It has {listed(options, 20)}."
    )


def _validated(kind: type[BaseModel], values: dict[str, Any], prefix: str, whole: Any) -> Any:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problems = {}
        schema = kind.model_json_schema()
        for detail in error.errors():
            name = str(detail["loc"][0])
            if name in schema["properties"]:
                wanted = _describe(schema["properties"][name], schema)
                problems[name] = (
                    f"{prefix}{name}={show(values[name])} is not valid: it must be {wanted}."
                )
            else:
                leaf = next(iter(flatten({name: values[name]})))
                problems[name] = unknown_key(prefix + leaf, whole)
        raise UsageError("\n".join(problems.values())) from None


def _describe(rule: dict[str, Any], schema: dict[str, Any]) -> str:
    """A JSON schema's rule, in words."""
    if "$ref" in rule:
        fields = schema["$defs"][rule["$ref"].split("/")[-1]]["properties"]
        return "{" + "; ".join(f"{k}: {_describe(v, schema)}" for k, v in fields.items()) + "}"
    if "anyOf" in rule:
        return ", or ".join(_describe(choice, schema) for choice in rule["anyOf"])
    if "enum" in rule or "const" in rule:
        return " or ".join(rule.get("enum") or [rule["const"]])
    if "pattern" in rule:
        return "auto, cpu, cuda, cuda:N or mps"
    if rule["type"] == "array":
        size = f" of {rule['maxItems']}" if "maxItems" in rule else ""
        return f"a list{size} in brackets, each item {_describe(rule['items'], schema)}"
    words = {"minimum": "at least", "exclusiveMinimum": "above"}
    words |= {"maximum": "at most", "exclusiveMaximum": "below", "maxLength": "of length"}
    limits = " and ".join(f"{word} {rule[key]}" for key, word in words.items() if key in rule)
    nouns = {"integer": "a whole number", "number": "a number", "boolean": "true or false"}
    noun = (nouns | {"string": "text", "null": "null"})[rule["type"]]
    return f"{noun} {limits}".strip().replace("number at ", "number of at ")


def _keys_of(kind: type[BaseModel]) -> list[str]:
    return [field.alias or name for name, field in kind.model_fields.items() if name != "name"]


def unknown_key(key: str, config: Mapping[str, Any]) -> str:
    """What to say of a key that the chosen options don't have."""
    group, _, rest = key.partition(".")
    section = config.get(group)
    if group in GROUPS and isinstance(section, Mapping):
        chosen = section.get("name", "custom")
        if chosen == "custom":
            return (
                f"{key} is not one of truestep's keys. To pass it to your own code, write +{key}=…"
            )
        if owners := [name for name, kind in GROUPS[group].items() if rest in _keys_of(kind)]:
            return (
                f"{group}={chosen} has no key {rest}. {key} belongs to "
                f"{group}={' or '.join(owners)}."
            )
    known = [*flatten(config), *flatten(parse_config({}).plain()), *GROUPS, "experiment"]
    known = [name for name in known if name != key and not name.endswith(".name")]
    leaf = key.rpartition(".")[2]

    def likeness(name: str) -> float:
        pairs = ((key, name), (leaf, name.rpartition(".")[2]))
        whole, last = (difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)
        return max(whole, last) + whole / 10

    nearest = ALIASES.get(leaf) or max(known, key=likeness)
    hint = f"Did you mean {nearest}?" if leaf in ALIASES or likeness(nearest) > 0.6 else ""
    return f"Unknown key {key}. {hint or '--help lists the keys.'}"


# Other trainers' names for the same things.
ALIASES = {
    "learning_rate": "optimizer.lr",
    "max_epochs": "trainer.epochs",
    "gradient_clip_val": "trainer.clip_norm",
    "max_grad_norm": "trainer.clip_norm",
    "accumulate_grad_batches": "trainer.micro_batch_size",
    "ckpt_path": "resume",
}


def _check_combinations(config: Config) -> None:
    trainer, scheduler = config.trainer, config.scheduler.model_dump()
    for group in GROUPS:
        option = getattr(config, group)
        if isinstance(option, Custom) and not option.code:
            raise UsageError(f"{group}=custom needs {group}._target_=module.Name, your own code.")
    if isinstance(config.data, FileData) and config.data.path is None:
        raise UsageError(f"data={config.data.name} needs data.path=…, where the data is.")
    warmup = scheduler.get("warmup_steps")
    if isinstance(warmup, int) and trainer.max_steps and warmup > trainer.max_steps:
        raise UsageError(
            f"scheduler.warmup_steps={warmup} is longer than the run. "
            f"Choose 0 to {trainer.max_steps} (trainer.max_steps), or auto."
        )
    if scheduler.get("min_lr", 0) > config.optimizer.lr:
        raise UsageError(
            f"scheduler.min_lr={scheduler['min_lr']:g} is above the peak rate. "
            f"Choose 0 to {config.optimizer.lr:g} (optimizer.lr)."
        )
    if getattr(config.optimizer, "nesterov", False) and not getattr(
        config.optimizer, "momentum", 1
    ):
        raise UsageError("optimizer.nesterov=true needs an optimizer.momentum above 0.")
    has_tokens = config.data.name == "text" or config.task.name == "language_model"
    if config.model.name == "gpt" and not has_tokens:
        raise UsageError("model=gpt needs data=text, or data=custom with task=language_model.")
    if config.data.name == "text" and config.model.name not in ("gpt", "custom"):
        raise UsageError("data=text needs a language model: add model=gpt, or model=custom.")
    if config.distributed.name == "fsdp" and config.optimizer.name in ("muon", "adamw8bit"):
        raise UsageError(
            f"optimizer={config.optimizer.name} needs whole matrices, which distributed=fsdp "
            "splits. "
            "Use distributed=zero or ddp."
        )
    if config.debug.name == "layers" and trainer.compile:
        raise UsageError(
            "debug=layers hooks into modules that trainer.compile=true fuses. Leave one out."
        )
    if not trainer.monitor.startswith("val/"):
        name = trainer.monitor.rpartition("/")[2]
        raise UsageError(f"trainer.monitor must be a validation metric, such as val/{name}.")
    monitor_mode(config)


def check_launch(config: Config, ranks: int, *, launched: bool = False) -> None:
    """What can be refused, for a run on this many ranks, before torch or any data is loaded."""
    mode = config.distributed.name
    if mode not in ("auto", "single") and ranks == 1 and not launched:
        raise UsageError(
            f"distributed={mode} needs a launcher to start the ranks:\n"
            f"  torchrun --standalone --nproc_per_node=2 train.py distributed={mode}\n"
            "or --multirun hydra/launcher=slurm hydra.launcher.tasks_per_node=2."
        )
    if mode == "single" and ranks > 1:
        raise UsageError(f"distributed=single, but there are {ranks} ranks. Leave it out.")
    if config.trainer.micro_batch_size == "auto" and ranks > 1:
        raise UsageError(
            "trainer.micro_batch_size=auto works on one rank only: a rank that runs out of memory "
            "can't call the others back from their exchange. Find the size on one rank and type it."
        )
    for option, (key, module) in EXTRAS.items():
        if getattr(config, key).name == option and find_spec(module) is None:
            raise missing_extra(f"{key}={option}", module)


def check_paths(config: Config) -> None:
    for key, value in flatten(config.plain()).items():
        is_ours = key in ("init_from", "data.path", "data.val_path", "data.test_path")
        is_argument = key.startswith("data.") and isinstance(config.data, Custom)
        if is_ours and not is_argument and value and not Path(value).exists():
            raise UsageError(f"{key}: {value} does not exist.")


def monitor_mode(config: Config) -> Literal["min", "max"]:
    if config.trainer.monitor_mode != "auto":
        return config.trainer.monitor_mode
    metric = config.trainer.monitor.removeprefix("val/")
    words = set(metric.lower().split("_"))
    if words & (LOWER_IS_BETTER | HIGHER_IS_BETTER):
        return "min" if words & LOWER_IS_BETTER else "max"
    known = [f"val/{name}" for name in sorted(LOWER_IS_BETTER | HIGHER_IS_BETTER)]
    raise UsageError(
        f"trainer.monitor=val/{metric} is no built-in "
        f"metric.{did_you_mean(f'val/{metric}', known)} "
        "If it is your own, set trainer.monitor_mode=min or max."
    )
