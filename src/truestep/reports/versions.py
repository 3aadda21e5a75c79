"""Runs of one config that are no replicates, because the code or the data changed between them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from truestep.errors import listed
from truestep.snapshot.code_copy import meanings_in
from truestep.storage.runs import Trial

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
    meanings = [meanings_in(run.folder.path) for run in runs]
    return _versions([{name: one[name] for name in filter(is_code, one)} for one in meanings])


def data_versions(runs: Sequence[Trial]) -> Versions:
    """Of runs that ask for the same data."""
    parts = []
    for run in runs:
        asked = [(k, v) for k, v in run.config.items() if k.startswith("data.") and v is not None]
        free = ["data.num_workers"]
        if "data.path" in (run.fingerprint or {}):  # files are the same for any split
            free.append("data.split_seed")
        asked = [pair for pair in asked if pair[0] not in free]
        reading = run.record.get("data", {}).get("reading_version", 1)
        source = repr([sorted(asked), reading if run.config.get("data.name") == "custom" else None])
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
    for run in (run for run in runs if run.fingerprint):
        by_split.setdefault(run.value("data.split_seed"), set()).add(_held_out(run))
    return any(len(sources) > 1 for sources in by_split.values())


def _held_out(run: Trial) -> str:
    fingerprint = run.fingerprint or {}
    digests = fingerprint.get("the dataset", "").rpartition("] ")[2].split()  # one for each split
    source = digests[1:] or fingerprint.get("data.val_path") or fingerprint
    return repr([source, run.config.get("data.target")])
