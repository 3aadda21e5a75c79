"""Saying what is wrong with a config, in the user's terms.

Key names come from the YAML files, so that a mistyped one is answered without importing torch.
"""

import difflib
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import yaml

from truestep.config.registry import GROUPS
from truestep.errors import UsageError, did_you_mean, listed
from truestep.utils.environment import CONF
from truestep.utils.keys import flatten, show

# Other trainers' names for the same things.
ALIASES = {
    "learning_rate": "optimizer.lr",
    "max_epochs": "trainer.epochs",
    "gradient_clip_val": "trainer.clip_norm",
    "max_grad_norm": "trainer.clip_norm",
    "accumulate_grad_batches": "trainer.micro_batch_size",
    "ckpt_path": "resume",
}
TYPE_WORDS = {
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
    "string": "text",
    "null": "null",
}
LIMIT_WORDS = {
    "minimum": "at least",
    "exclusiveMinimum": "above",
    "maximum": "at most",
    "exclusiveMaximum": "below",
    "maxLength": "of length",
}


@cache
def _read_conf(file: str) -> dict[str, Any]:
    return yaml.safe_load((CONF / f"{file}.yaml").read_bytes())


def _option_keys(group: str, name: str) -> list[str]:
    written = _read_conf(f"{group}/{name}")
    keys = list(written.get(group, written))  # a file for the whole config nests them
    if group == "data":
        keys += _read_conf("data_keys")
    if group == "data" and name != "custom":
        keys += _read_conf("sampling_keys")
    return keys


def _ungrouped_keys() -> list[str]:
    keys = flatten(_read_conf("config"))
    return [key for key in keys if not key.startswith(("hydra", "defaults"))]


def refuse_unknown_keys(config: Mapping[str, Any]) -> None:
    """Raise for unknown keys, which Hydra lets through with a + or from a user's file."""
    if "experiment" in config:
        raise UsageError(
            "The experiment's keys have landed under `experiment`. "
            "Make this the first line of its file:\n  # @package _global_"
        )
    unknown = []
    for key in flatten(config):
        section, _, inner_key = key.partition(".")
        if section not in GROUPS:
            known = [name for name in _ungrouped_keys() if name.partition(".")[0] == section]
            if not known or (inner_key and key not in known):
                unknown.append(key)
        elif inner_key and "_target_" not in config[section]:
            name = str(config[section].get("name"))
            if name in GROUPS[section] and inner_key not in _option_keys(section, name):
                unknown.append(key)
    if unknown:
        raise UsageError("\n".join(unknown_key(key, config) for key in unknown))


def refuse_removed_keys(
    removed: Iterable[str], written: Mapping[str, Any], config: Mapping[str, Any]
) -> None:
    """Raise if a key removed with ~ would come back with a default that isn't off."""
    present, values = flatten(written), flatten(config)
    for key in removed:
        if key in ("debug", "logger") or written.get(key) or present.get(key) is not None:
            continue
        if key in GROUPS:
            raise UsageError(f"A run can't do without {key}. Choose {listed(list(GROUPS[key]))}.")
        for name, value in values.items():
            is_off = value is None or value is False or value in ([], "custom")
            if f"{name}.".startswith(f"{key}.") and not is_off:
                raise UsageError(
                    f"~{key} would bring back the default, {name}={show(value)}. "
                    "Give it a value; null turns off what can be turned off."
                )


def without_missing(node: Any, key: str = "") -> Any:
    """Drop the `???` arguments that a partial call leaves open, and raise for any other."""
    if isinstance(node, list):
        return [without_missing(item, key) for item in node]
    if not isinstance(node, dict):
        if node == "???":
            raise UsageError(f"{key} is ???, so it needs a value: {key}=…")
        return node
    if node.get("_partial_") is True:
        declared = _option_keys(key, "custom") if "custom" in GROUPS.get(key, ()) else []
        node = {name: item for name, item in node.items() if item != "???" or name in declared}
    return {n: without_missing(item, f"{key}.{n}".lstrip(".")) for n, item in node.items()}


def other_launcher(name: str) -> UsageError:
    """Return the error for a launcher that isn't truestep's."""
    return UsageError(
        f"truestep can't stop, save and resume trials under the launcher {name}. Its own are "
        "hydra/launcher=parallel, for this machine, and hydra/launcher=slurm, which takes "
        "submitit_slurm's settings."
    )


def unknown_flag(arguments: list[str]) -> UsageError:
    """Return the error for a setting that was typed as a flag, such as `--lr 0.1`."""
    flag, _, value = arguments[0].partition("=")
    value = value or next((word for word in arguments[1:2] if not word.startswith("--")), "…")
    name = flag.lstrip("-").replace("-", "_")
    key = ALIASES.get(name) or _nearest_key(name, {}) or "KEY"
    if name in (*GROUPS, *_ungrouped_keys(), "experiment"):
        key = name
    return UsageError(f"There is no flag {flag}. Settings have no dashes: write {key}={value}.")


def unknown_option(group: str, name: str, options: list[str]) -> UsageError:
    return UsageError(
        f"{group} has no option {name!r}.{did_you_mean(name, options)} "
        f"It has {listed(options, 20)}."
    )


def unknown_key(key: str, config: Mapping[str, Any]) -> str:
    """Return the message for a key that the chosen options don't have."""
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
    known = [*flatten(config), *_ungrouped_keys(), *GROUPS, "experiment"]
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
    """Put the values that a rule of a JSON schema allows into words."""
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
    stated = {word: rule[key] for key, word in LIMIT_WORDS.items() if key in rule}
    limits = " and ".join(f"{word} {limit:.10g}" for word, limit in stated.items())
    return f"{TYPE_WORDS[rule['type']]} {limits}".strip().replace("number at ", "number of at ")
