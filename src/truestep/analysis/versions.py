"""Runs of one config that are no replicates, because the code or the data changed between them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truestep.errors import listed
from truestep.storage.code.code_copy import manifests_in
from truestep.storage.runs import Trial
from truestep.utils.keys import show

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
