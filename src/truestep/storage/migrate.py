"""Translating what older releases wrote, once, as it is read. No other module asks for versions.

A change that older folders must survive gets a step here, and a fixture under tests/fixtures.
"""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from truestep.errors import UsageError
from truestep.utils.concealing import conceal, conceal_command, conceal_override, reveal

FORMAT_VERSION = 1
_DERIVED_KEYS = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "lr_scale")
_EARLIER_DEFAULTS = {"lr": 1e-3, "weight_decay": 0.0}  # of optimizer=custom; they are null now


@dataclass(frozen=True)
class ReadingRules:
    """How data becomes batches. A run keeps the rules with which it began; these are today's.

    A fix that reads the same data differently adds a rule, and raises the version.
    """

    version: int = 4  # stored as `reading_version`
    keeps_copies_together: bool = True  # in one split
    # Tables
    reads_times_of_day: bool = True  # or else they are categories
    keeps_words_beside_missing: bool = True  # "None" is a category if other cells say "NA"
    ignores_rows_without_target: bool = True  # when it decides how to read a column
    normalises_groups: bool = True  # "A" and "a" are one group
    reads_missing_codes_as_numbers: bool = True  # with the file's decimal mark
    reads_trailing_minus: bool = True  # as in 12.50-
    skips_comment_lines: bool = True  # above the header
    # Files
    code_page: str | None = None  # of every file that isn't Unicode; None: it is detected
    reads_json_lines: bool = True  # or else, under data=text, such a file is plain text
    # A user's own dataset and loss
    keeps_float64: bool = True
    uses_getitems: bool = True
    calls_set_epoch: bool = True  # of a map-style dataset
    finds_named_targets: bool = True  # in a named tuple or an object
    fingerprints_every_split: bool = True
    fingerprints_memory: bool = True  # all that a dataset holds there, beside a few examples
    calls_loss_as_written: bool = True  # or else it is adapted to the data's task, untried


_VERSION_3 = replace(
    ReadingRules(),
    version=3,
    keeps_copies_together=False,
    reads_trailing_minus=False,
    skips_comment_lines=False,
    reads_json_lines=False,
    calls_set_epoch=False,
    fingerprints_memory=False,
)
_VERSION_2 = replace(
    _VERSION_3,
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
_RULES = {rules.version: rules for rules in (_VERSION_1, _VERSION_2, _VERSION_3, ReadingRules())}


def reading_rules(version: int) -> ReadingRules:
    """Return the rules that a stored `reading_version` stands for."""
    if version not in _RULES:
        raise UsageError("A newer truestep has read this run's data. Upgrade truestep to use it.")
    return _RULES[version]


def rules_for_a_rerun(record: Mapping[str, Any]) -> ReadingRules:
    """Return the rules that give a run's splits again. Version 3 cuts as all before it do."""
    version = record.get("data", {}).get("reading_version", ReadingRules().version)
    return reading_rules(max(3, version))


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
    added |= {"pads_text": True, "clips_searches": True, "needed_autocast": None}
    checkpoint["preprocessing"] = added | checkpoint.get("preprocessing", {})
    if "steps_per_epoch" not in checkpoint:  # so that batch.progress is about 1
        epochs = checkpoint["config"]["trainer"]["epochs"]
        checkpoint["steps_per_epoch"] = max(1, math.ceil(checkpoint["step"] / epochs))
    if "total_steps" not in checkpoint:
        length = checkpoint["config"]["trainer"]
        by_epochs = length["epochs"] * (checkpoint["steps_per_epoch"] or 0)
        checkpoint["total_steps"] = length["max_steps"] or round(by_epochs)
    if "param_groups" in (optimizer := checkpoint.get("optimizer_state_dict", {})):
        _add_built_groups(optimizer, {*_DERIVED_KEYS, *checkpoint["config"]["optimizer"]})
    if history := checkpoint.get("history_state_dict"):
        history.setdefault(
            "epoch", max(0, checkpoint["step"] - 1) // (checkpoint["steps_per_epoch"] or 2**62)
        )
    checkpoint.setdefault("spikes_state_dict", {"steps": [], "levels": {}})
    checkpoint.setdefault("progress_use_state_dict", {"was_read": True})  # for all that is known
    if "attributes_state_dict" not in checkpoint:
        counters = _optimizer_counters("optimizer", checkpoint.get("optimizer_state_dict", {}))
        attributes = {"values": counters, "constants": {}, "unsaved": [], "is_partial": True}
        checkpoint["attributes_state_dict"] = attributes
    return checkpoint


def _add_built_groups(state: dict[str, Any], configured: set[str]) -> None:
    """Mark the settings that always came from the config. Any value that it gives now counts."""
    groups = state["param_groups"]
    state.setdefault("built_groups", [dict.fromkeys(configured & one.keys(), "") for one in groups])
    for inner in state.get("inner", {}).values():
        _add_built_groups(inner, configured)


def _optimizer_counters(path: str, state: Mapping[str, Any]) -> dict[tuple[str, str], Any]:
    """Return the numbers in an optimizer's attributes, which were once saved with its state."""
    counters = {(path, name): value for name, value in state.get("counters", {}).items()}
    for name, inner in state.get("inner", {}).items():
        counters |= _optimizer_counters(f"{path}.{name}", inner)
    return counters


def with_added_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Give a flat config the keys that came after its release. One that it lacks counts as null."""
    added = {"trainer.skip_spikes": False, "trainer.cudnn_benchmark": True}
    return config and config | {key: old for key, old in added.items() if key not in config}


def migrate_record(record: dict[str, Any]) -> dict[str, Any]:
    """Give the content of a run.json the keys that today's have."""
    record.get("data", {}).setdefault("reading_version", 1)
    if record:  # a run that began without a rehearsal has no limits, and resumes under any layout
        record.setdefault("limits", None)
    if record and record["limits"] is None:  # and it holds its secrets as they were given
        _conceal_in_record(record)
    return record


def _conceal_in_record(record: dict[str, Any]) -> None:
    typed = record.get("hydra", {}).get("overrides", {})
    for overrides in (record.get("overrides", []), *typed.values()):
        overrides[:] = map(conceal_override, overrides)
    for key in record.get("hydra", {}).keys() & {"job", "callbacks"}:
        record["hydra"][key] = conceal(record["hydra"][key], f"hydra.{key}")
    for start in record.get("starts", []):
        start["command"] = conceal_command(start.get("command", ""))
        for change in start.get("changes", []):
            change.update({side: conceal(change[side], change["key"]) for side in ("old", "new")})


def earlier_defaults(record: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, float]:
    """Return the keys of `optimizer` that a run's command may have left to an earlier default."""
    saved = config.get("optimizer") or {}
    if record.get("limits") is not None or saved.get("name") != "custom":
        return {}
    return {key: value for key, value in _EARLIER_DEFAULTS.items() if saved.get(key) == value}


def overrides_for_a_further_trial(
    optimizer: Mapping[str, Any], trials: Iterable[tuple[Mapping[str, Any], Mapping[str, Any]]]
) -> list[str]:
    """Give a trial's optimizer the defaults that it had in the sweep's earlier trials.

    Each of the `trials` is a record and a config.
    """
    older = [config for record, config in trials if record and record.get("limits") is None]
    targets = {(config.get("optimizer") or {}).get("_target_") for config in older} - {None}
    if optimizer.get("_target_") not in targets:
        return []
    left_open = [key for key in _EARLIER_DEFAULTS if optimizer.get(key) is None]
    return [f"optimizer.{key}={_EARLIER_DEFAULTS[key]}" for key in left_open]


def trial_identities(
    values: dict[str, Any], expressions: dict[str, Any], records: Iterable[Mapping[str, Any]]
) -> list[dict[str, Any]]:
    """Return what an earlier release may have hashed for a trial's name.

    A key that follows the folder or the clock counts by its expression. It once counted by value,
    and so did a secret. Keys at their defaults don't count. `records` are the sweep's runs'.
    """
    with suppress(UsageError):
        values = reveal(values)
    is_older = any(record and record.get("limits") is None for record in records)
    if is_older and "optimizer._target_" in values:
        defaults = {f"optimizer.{key}": value for key, value in _EARLIER_DEFAULTS.items()}
        values = {
            key: value for key, value in values.items() if (key, value) not in defaults.items()
        }
    return [values | expressions, values]


def fingerprint_scheme(record: Mapping[str, Any], config: Mapping[str, Any]) -> str:
    """Name how a run's data was fingerprinted. For a user's dataset, releases have differed."""
    is_custom = config.get("data.name") == "custom"
    return str(record.get("data", {}).get("reading_version")) if is_custom else ""


def first_loss(summary: Mapping[str, Any], lines: Iterable[Mapping[str, Any]]) -> float | None:
    """Return the first batch's loss, or the first logged one where an older summary lacks it."""
    logged = (line.get("train/loss") for line in lines)
    return summary.get("first_loss") or next(filter(None, logged), None)


def data_seen(
    summary: Mapping[str, Any], record: Mapping[str, Any], config: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the examples and tokens that a run saw. An older summary has only its updates."""
    data = record.get("data", {})
    batch, size = data.get("batch_size") or config.get("trainer.batch_size"), data.get("sizes", {})
    examples, step = summary.get("examples"), summary.get("step", 0)
    if examples is None and isinstance(batch, int):
        examples = step * batch
        if size.get("train") and not config.get("data.drop_last"):
            examples -= step // math.ceil(size["train"] / batch) * (-size["train"] % batch)
    context = config.get("data.context") if config.get("data.name") != "custom" else None
    tokens = summary.get("tokens", examples * context if examples and context else None)
    return {"examples": examples, "tokens": tokens}


def racing_rule(plan: Mapping[str, Any], asked: str) -> str:
    """Return the score by which a sweep stops trials: the one that has decided so far.

    Earlier releases went by a trial's luckiest evaluation, even if it was ruined afterwards.
    """
    earlier = plan.get("early_stopping") or {}
    return earlier.get("score", "luckiest") if earlier else asked
