"""Saying what is wrong with a config, in the user's terms.

Key names come from the YAML files, so that a mistyped one is answered without importing torch.
"""

import difflib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from truestep.config.registry import GROUPS
from truestep.errors import UsageError, did_you_mean, listed
from truestep.keys import flatten

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds conf/ inside the package; a checkout has it at the top.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"

# Other trainers' names for the same things.
ALIASES = {
    "learning_rate": "optimizer.lr",
    "max_epochs": "trainer.epochs",
    "gradient_clip_val": "trainer.clip_norm",
    "max_grad_norm": "trainer.clip_norm",
    "accumulate_grad_batches": "trainer.micro_batch_size",
    "ckpt_path": "resume",
}
NOUNS = {
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
    "string": "text",
    "null": "null",
}
LIMITS = {
    "minimum": "at least",
    "exclusiveMinimum": "above",
    "maximum": "at most",
    "exclusiveMaximum": "below",
    "maxLength": "of length",
}


@cache
def _written(file: str) -> dict[str, Any]:
    return yaml.safe_load((CONF / f"{file}.yaml").read_bytes())


def _option_keys(group: str, name: str) -> list[str]:
    written = _written(f"{group}/{name}")
    keys = list(written.get(group, written))  # a file for the whole config nests them
    return [*keys, *_written("data_keys")] if group == "data" else keys


def _run_keys() -> list[str]:
    """The keys outside the groups."""
    return [key for key in flatten(_written("config")) if not key.startswith(("hydra", "defaults"))]


def refuse_unknown_keys(config: Mapping[str, Any]) -> None:
    """Hydra lets any key through that has a + or stands in a user's file."""
    unknown = []
    for key in flatten(config):
        section, _, inner_key = key.partition(".")
        if section not in GROUPS:
            known = [name for name in _run_keys() if name.partition(".")[0] == section]
            if not known or (inner_key and key not in known):
                unknown.append(key)
        elif inner_key and "_target_" not in config[section]:
            name = str(config[section].get("name"))
            if name in GROUPS[section] and inner_key not in _option_keys(section, name):
                unknown.append(key)
    if unknown:
        raise UsageError("\n".join(unknown_key(key, config) for key in unknown))


def unknown_option(group: str, name: str, options: list[str]) -> UsageError:
    return UsageError(
        f"{group} has no option {name!r}.{did_you_mean(name, options)} "
        f"It has {listed(options, 20)}."
    )


def unknown_key(key: str, config: Mapping[str, Any]) -> str:
    """What to say of a key that the chosen options don't have."""
    group, _, inner_key = key.partition(".")
    section = config.get(group)
    if group in GROUPS and isinstance(section, Mapping):
        chosen = section.get("name", "custom")
        if chosen == "custom":
            return f"{key} is not one of truestep's keys. To pass it to your code, write +{key}=…"
        if owners := [name for name in GROUPS[group] if inner_key in _option_keys(group, name)]:
            options = " or ".join(owners)
            return f"{group}={chosen} has no key {inner_key}. {key} belongs to {group}={options}."
    nearest = ALIASES.get(key.rpartition(".")[2]) or _nearest_key(key, config)
    hint = f"Did you mean {nearest}?" if nearest else "--help lists the keys."
    return f"Unknown key {key}. {hint}"


def _nearest_key(key: str, config: Mapping[str, Any]) -> str | None:
    known = [*flatten(config), *_run_keys(), *GROUPS, "experiment"]
    for group, (default, *_) in GROUPS.items():
        known += [f"{group}.{name}" for name in _option_keys(group, default)]

    def likeness(name: str) -> float:
        whole = difflib.SequenceMatcher(None, key, name).ratio()
        last = difflib.SequenceMatcher(None, key.split(".")[-1], name.split(".")[-1]).ratio()
        return max(whole, last) + whole / 10

    others = [name for name in known if name != key and not name.endswith((".name", ".defaults"))]
    nearest = max(others, key=likeness)
    return nearest if likeness(nearest) > 0.6 else None


def describe_range(rule: dict[str, Any], schema: dict[str, Any]) -> str:
    """A rule of a JSON schema, in words."""
    if "description" in rule:
        return rule["description"]
    if "$ref" in rule:
        fields = schema["$defs"][rule["$ref"].split("/")[-1]]["properties"]
        parts = [f"{name}: {describe_range(inner, schema)}" for name, inner in fields.items()]
        return "{" + "; ".join(parts) + "}"
    if "anyOf" in rule:
        return ", or ".join(describe_range(choice, schema) for choice in rule["anyOf"])
    if "enum" in rule or "const" in rule:
        return " or ".join(rule.get("enum") or [rule["const"]])
    if rule["type"] == "array":
        size = f" of {rule['maxItems']}" if "maxItems" in rule else ""
        return f"a list{size} in brackets, each item {describe_range(rule['items'], schema)}"
    limits = " and ".join(f"{word} {rule[key]}" for key, word in LIMITS.items() if key in rule)
    return f"{NOUNS[rule['type']]} {limits}".strip().replace("number at ", "number of at ")
