"""The keys in which runs' configs differ."""

from collections.abc import Sequence
from typing import Any

from truestep.storage.runs import SEED_KEYS, Trial, replicate_keys
from truestep.utils.keys import show, with_exponent_read

# These change speed or logging. The schema says the same, but needs torch; a test compares them.
FREE_KEYS = {"device", "report", "resume", "data.num_workers"} | {
    f"trainer.{name}"
    for name in (
        *("max_minutes", "micro_batch_size", "eval_batch_size", "log_every", "sample_every"),
        *("checks", "deterministic", "compile", "activation_checkpointing", "threads"),
    )
}
FREE_SECTIONS = ("distributed.", "logger.", "checkpoint.", "debug.")


def is_free(key: str) -> bool:
    return key in FREE_KEYS or key.startswith(FREE_SECTIONS)


def shown_key(key: str) -> str:
    """As on the command line, where `optimizer=sgd` sets `optimizer.name`."""
    return key.removesuffix(".name") if key.count(".") == 1 else key


def differing_keys(runs: Sequence[Trial]) -> list[str]:
    """Without those that only one option has, unless they differ among its runs."""
    values: dict[str, set[str]] = {}
    by_option: dict[tuple[str, Any], list[Trial]] = {}
    for run in runs:
        for group in {key.partition(".")[0] for key in run.config}:
            by_option.setdefault((group, run.config.get(f"{group}.name")), []).append(run)
        for key, value in run.config.items():
            values.setdefault(key, set()).add(comparable(value))
    incidental = {key for run in runs for key in run.record.get("incidental", {})}
    differing = []
    for key in (key for key in values if key not in incidental):
        alike = [own for (group, _), own in by_option.items() if group == key.partition(".")[0]]
        # An earlier release's config lacks a later key, which is off by default.
        is_added = any(len({run.config.get(key) is None for run in own}) > 1 for own in alike)
        if len(values[key]) > 1 or is_added:
            differing.append(key)
    return differing


def comparable(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(comparable, value))}]"
    value = with_exponent_read(value)
    return repr(float(value)) if type(value) is int and abs(value) < 2**53 else show(value)


def setting_keys(runs: Sequence[Trial]) -> list[str]:
    """Those that make another experiment, and don't just follow the seed or the split."""
    averaged = replicate_keys(any(run.has_folds for run in runs))
    keys = [key for key in differing_keys(runs) if key not in averaged]
    if any(run.config.get("debug.name") == "overfit" for run in runs):
        return [key for key in keys if key == "debug.name" or _sets_apart(key, runs)]
    return [key for key in keys if _sets_apart(key, runs)]


def _sets_apart(key: str, runs: Sequence[Trial]) -> bool:
    having = [run for run in runs if key in run.config]
    follows = [all(run.config[key] == run.value(one) for run in having) for one in SEED_KEYS]
    is_interpolated = all(
        "${" in run.setting(key) and "seed}" in run.setting(key) for run in having
    )
    is_moved = key.startswith("data.") and key.endswith("path") and _have_the_same_data(having)
    return not (is_free(key) or (any(follows) and "seed" in key) or is_interpolated or is_moved)


def _have_the_same_data(runs: Sequence[Trial]) -> bool:
    return all(run.fingerprint and run.fingerprint == runs[0].fingerprint for run in runs)
