"""Translating what older releases wrote, once, as it is read. No other module asks for versions.

A change that older folders must survive gets a step here, and a fixture under tests/fixtures.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from truestep.errors import UsageError

FORMAT_VERSION = 1


@dataclass(frozen=True)
class ReadingRules:
    """How data becomes batches. A run keeps the rules with which it began; these are today's.

    A fix that reads the same data differently adds a rule, and raises the version.
    """

    version: int = 3  # stored as `reading_version`
    # Tables
    reads_times_of_day: bool = True  # or else they are categories
    keeps_words_beside_missing: bool = True  # "None" is a category if other cells say "NA"
    ignores_rows_without_target: bool = True  # when it decides how to read a column
    normalises_groups: bool = True  # "A" and "a" are one group
    reads_missing_codes_as_numbers: bool = True  # with the file's decimal mark
    # Files
    code_page: str | None = None  # of every file that isn't Unicode; None: it is detected
    # A user's own dataset and loss
    keeps_float64: bool = True
    uses_getitems: bool = True
    finds_named_targets: bool = True  # in a named tuple or an object
    fingerprints_every_split: bool = True
    calls_loss_as_written: bool = True  # or else it is adapted to the data's task, untried


_VERSION_2 = replace(
    ReadingRules(),
    version=2,
    reads_times_of_day=False,
    keeps_words_beside_missing=False,
    ignores_rows_without_target=False,
    normalises_groups=False,
    reads_missing_codes_as_numbers=False,
)
_VERSION_1 = replace(
    _VERSION_2,
    version=1,
    code_page="cp1252",
    keeps_float64=False,
    uses_getitems=False,
    finds_named_targets=False,
    fingerprints_every_split=False,
    calls_loss_as_written=False,
)
_RULES = {rules.version: rules for rules in (_VERSION_1, _VERSION_2, ReadingRules())}


def reading_rules(version: int) -> ReadingRules:
    """Return the rules that a stored `reading_version` stands for."""
    if version not in _RULES:
        raise UsageError("A newer truestep has read this run's data. Upgrade truestep to use it.")
    return _RULES[version]


def refuse_newer_format(content: dict[str, Any], source: Path) -> None:
    version = content.get("format_version", FORMAT_VERSION)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise UsageError(
            f"{source} has format_version {version}, from a newer truestep; "
            f"this one reads up to {FORMAT_VERSION}. Upgrade truestep to open it."
        )


def migrate_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Give a run's checkpoint the keys that today's have."""
    added: dict[str, Any] = {"reading_version": 1, "casts": {}, "loss_usage": {}}
    added |= {"collates_whole": False, "widest_output": 0}
    added |= {"compares_examples": False, "undoes_each_batch": False}
    checkpoint["preprocessing"] = added | checkpoint.get("preprocessing", {})
    if "steps_per_epoch" not in checkpoint:  # so that batch.progress is about 1
        epochs = checkpoint["config"]["trainer"]["epochs"]
        checkpoint["steps_per_epoch"] = max(1, math.ceil(checkpoint["step"] / epochs))
    if "attributes_state_dict" not in checkpoint:
        counters = _optimizer_counters("optimizer", checkpoint.get("optimizer_state_dict", {}))
        attributes = {"values": counters, "constants": {}, "unsaved": [], "is_partial": True}
        checkpoint["attributes_state_dict"] = attributes
    return checkpoint


def _optimizer_counters(path: str, state: Mapping[str, Any]) -> dict[tuple[str, str], Any]:
    """Return the numbers in an optimizer's attributes, which were once saved with its state."""
    counters = {(path, name): value for name, value in state.get("counters", {}).items()}
    for name, inner in state.get("inner", {}).items():
        counters |= _optimizer_counters(f"{path}.{name}", inner)
    return counters


def migrate_record(record: dict[str, Any]) -> dict[str, Any]:
    """Give the content of a run.json the keys that today's have."""
    record.get("data", {}).setdefault("reading_version", 1)
    if record:  # a run that began without a rehearsal has no limits, and resumes under any layout
        record.setdefault("limits", None)
    return record


def trial_identities(values: dict[str, Any], expressions: dict[str, Any]) -> list[dict[str, Any]]:
    """Return what may have been hashed for a trial's name, today's first.

    A key that follows the folder or the clock counts by its expression. It once counted by value.
    """
    return [values | expressions, values]


def fingerprint_scheme(record: Mapping[str, Any], config: Mapping[str, Any]) -> str:
    """Name how a run's data was fingerprinted. For a user's dataset, releases have differed."""
    is_custom = config.get("data.name") == "custom"
    return str(record.get("data", {}).get("reading_version")) if is_custom else ""


def first_loss(summary: Mapping[str, Any], lines: Iterable[Mapping[str, Any]]) -> float | None:
    """Return the first batch's loss, or the first logged one where an older summary lacks it."""
    logged = (line.get("train/loss") for line in lines)
    return summary.get("first_loss") or next(filter(None, logged), None)
