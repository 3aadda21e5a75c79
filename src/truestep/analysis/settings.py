"""The keys in which runs' configs differ."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truestep.errors import listed
from truestep.storage.code.code_copy import manifests_in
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


CODE, DATA = "code", "data version"


@dataclass
class Versions:
    """Each run's letter, and the parts in which they differ."""

    letters: list[str]
    differing: list[str]


def _versions(parts: Sequence[Mapping[str, str]]) -> Versions:
    """Two runs are of one version if they agree in all the parts that both have."""
    known: list[dict[str, str]] = []
    numbers, differing = [], set()
    for own in parts:
        clashes = [{key for key in own if other.get(key, own[key]) != own[key]} for other in known]
        differing |= set().union(*clashes)
        numbers.append(next((i for i, clash in enumerate(clashes) if not clash), len(known)))
        if numbers[-1] == len(known):
            known.append({})
        known[numbers[-1]] |= own
    return Versions([_letter(number) for number in numbers], sorted(differing))


def _letter(number: int) -> str:
    return chr(ord("A") + number % 26) + str(number // 26 or "")


def code_versions(runs: Sequence[Trial], is_code: Callable[[str], bool] = bool) -> Versions:
    copies = [manifests_in(run.folder.path) for run in runs]
    own = [manifest.get("truestep", {}) for manifests in copies for manifest in manifests]
    # An edit to truestep is the same one after it was committed.
    edits: dict[Any, dict[str, str]] = {}
    for about in own:
        modules = {name: m for name, m in about.get("edited", {}).items() if name.endswith(".py")}
        edits.setdefault(about.get("digest"), {}).update(modules)
    edited = {name for about in own for name in about.get("edited", {})}
    parts = []
    for run, manifests in zip(runs, copies, strict=True):
        # With `fit`, the script is where the seed is chosen.
        kind = "without_seeds" if "objects" in run.record else "meaning"
        found: dict[str, dict[str, None]] = {}
        for manifest in manifests:
            about, files = manifest.get("truestep", {}), manifest.get("files", {})
            ours = edits[about.get("digest")] | about.get("edited", {})
            meanings = {name: ours.get(name, "") for name in edited if _is_used(name, run)}
            meanings |= {
                name: file.get(kind, "") for name, file in files.items() if file.get("used", True)
            }
            for name in filter(is_code, meanings):
                found.setdefault(name, {})[meanings[name]] = None
        parts.append({name: " ".join(meanings) for name, meanings in found.items()})
    return _versions(parts)


def _is_used(own_file: str, run: Trial) -> bool:
    """Of truestep's own files, a run uses all but the options that it doesn't choose."""
    choices = run.record.get("hydra", {}).get("runtime", {}).get("choices", {})
    chosen = tuple(f"/{group}/{option}.yaml" for group, option in choices.items())
    return own_file.endswith((".py", "conf/config.yaml", "_keys.yaml", *chosen))


def asked_data(config: Mapping[str, Any], directory: str | Path) -> str:
    """The data that a flat config asks for, with its paths as they were typed in `directory`."""
    free = {"data.num_workers"}
    if config.get("data.name") not in ("spiral", "custom"):  # files are the same for any split
        free |= {"data.split_seed", "data.folds", "data.fold", "data.sampler", "data.order_by"}
    asked = {
        key: show(value).removeprefix(f"{directory}/")
        for key, value in config.items()
        if key.startswith("data.") and value is not None and key not in free
    }
    return repr(sorted(asked.items()))


def data_versions(runs: Sequence[Trial]) -> Versions:
    """Of runs that ask for the same data."""
    parts = []
    for run in runs:
        source = asked_data(run.config, run.first_start.get("directory", ""))
        if run.config.get("data.name") == "custom":  # its fingerprint follows the reading
            source += str(run.record.get("data", {}).get("reading_version"))
        parts.append({source: repr(run.fingerprint)} if run.fingerprint else {})
    return _versions(parts)


def mark_versions(runs: Sequence[Trial], is_code: Callable[[str], bool] = bool) -> dict[str, str]:
    """Where they differ, add the version to each run's config. Returns a sentence for each key."""
    code, data = code_versions(runs, is_code), data_versions(runs)
    sentences = {}
    if code.differing:
        sentences[CODE] = f"The runs' code differs, in {listed(code.differing, 4)}."
    if data.differing:
        sentences[DATA] = "The runs' data differ: a source changed between them."
    for key, versions in ((CODE, code), (DATA, data)):
        for run, letter in zip(runs, versions.letters if key in sentences else (), strict=False):
            run.config[key] = letter
    return sentences


def mark_objects(runs: Sequence[Trial]) -> list[str]:
    """No config tells the models and tasks of `fit` apart. Returns the keys that now do."""
    keys = []
    for role in ("model", "task"):
        described = [(run.record.get("objects") or [{}])[0].get(role) for run in runs]
        versions = _versions([{one["name"]: one["structure"]} if one else {} for one in described])
        if versions.differing:
            keys.append(f"{role} variant")
            for run, letter in zip(runs, versions.letters, strict=True):
                run.config[keys[-1]] = letter
    return keys


def held_out_data_differ(runs: Sequence[Trial]) -> bool:
    """Then their validation scores are of different things."""
    by_split: dict[object, set[str]] = {}
    for run in (run for run in runs if run.fingerprint or run.value("data") == "spiral"):
        by_split.setdefault(run.value("data.split_seed"), set()).add(_held_out(run))
    return any(len(sources) > 1 for sources in by_split.values())


def _held_out(run: Trial) -> str:
    if run.value("data") == "spiral":  # more points are more of the same
        return repr([run.config.get(f"data.{key}") for key in ("arms", "turns", "noise")])
    fingerprint = run.fingerprint or {}
    digests = fingerprint.get("the dataset", "").rpartition("] ")[2].split()  # one for each split
    source = digests[1:] or fingerprint.get("data.val_path") or fingerprint
    return repr([source, *(run.config.get(f"data.{key}") for key in ("target", "order_by"))])
