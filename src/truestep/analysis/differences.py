"""What sets runs apart: config keys, code, data, the cut of their batches, and their history."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from truestep.errors import listed
from truestep.storage.code.code_copy import manifests_in
from truestep.storage.lineage import Changes, changes_in
from truestep.storage.migrate import fingerprint_scheme
from truestep.storage.runs import SEED_KEYS, Trial, replicate_keys
from truestep.utils.console import describe_cut, nearby
from truestep.utils.keys import is_validation, show, with_exponent_read

CODE, DATA = "code", "data version"  # the keys that `mark_versions` adds to configs
CUT, HISTORY = "cut", "history"  # and those that `mark_cuts` and `mark_histories` add
# These change only speed or logging. The schema marks them, but it needs torch, so they are
# repeated here. A test keeps the two equal.
FREE_KEYS = {"device", "report", "resume", "allow", "data.num_workers"} | {
    f"trainer.{name}"
    for name in (
        *("max_minutes", "micro_batch_size", "eval_batch_size", "log_every", "sample_every"),
        *("checks", "deterministic", "compile", "activation_checkpointing", "threads"),
        "cudnn_benchmark",
    )
}
FREE_SECTIONS = ("distributed.", "logger.", "checkpoint.", "debug.", "sweep.")


def comparable(value: Any) -> str:
    """Return a text that is the same for equal values, such as 1, 1.0 and 1e0."""
    if isinstance(value, list):
        return f"[{','.join(map(comparable, value))}]"
    value = with_exponent_read(value)
    return repr(float(value)) if type(value) is int and abs(value) < 2**53 else show(value)


def is_free(key: str) -> bool:
    return key in FREE_KEYS or key.startswith(FREE_SECTIONS)


def shown_key(key: str) -> str:
    """Return a key as on the command line, where `optimizer=sgd` sets `optimizer.name`."""
    return key.removesuffix(".name") if key.count(".") == 1 else key


def differing_keys(runs: Sequence[Trial]) -> list[str]:
    """Return the keys whose values differ, but not those that only another option has."""
    # Of a fork, not the parent's place counts, but what was changed when: see `mark_histories`.
    incidental = {"fork", *(key for run in runs for key in run.record.get("incidental", {}))}
    groups = [{key.partition(".")[0] for key in run.config} for run in runs]
    differing = []
    for key in dict.fromkeys(key for run in runs for key in run.config if key not in incidental):
        values = {comparable(run.config[key]) for run in runs if key in run.config}
        # A key that only some of an option's runs have counts as null in the others.
        group = key.partition(".")[0]
        configs = [run.config for run, own in zip(runs, groups, strict=True) if group in own]
        having = {config.get(f"{group}.name") for config in configs if config.get(key) is not None}
        lacking = {config.get(f"{group}.name") for config in configs if config.get(key) is None}
        if len(values) > 1 or having & lacking:
            differing.append(key)
    return differing


def setting_keys(runs: Sequence[Trial]) -> list[str]:
    """Return the differing keys that make another experiment."""
    averaged = replicate_keys(any(run.has_folds for run in runs))
    overfits = any(run.config.get("debug.name") == "overfit" for run in runs)
    keys = [key for key in differing_keys(runs) if key not in averaged]
    return [key for key in keys if _sets_apart(key, runs) or (overfits and key == "debug.name")]


def _sets_apart(key: str, runs: Sequence[Trial]) -> bool:
    """Return False for a free key, one that follows the seed, and a path to the same data."""
    having = [run for run in runs if key in run.config]
    follows = [all(run.config[key] == run.value(one) for run in having) for one in SEED_KEYS]
    is_interpolated = all(re.search(r"\$\{.*seed\}", run.as_typed(key)) for run in having)
    first = having[0].fingerprint
    is_same_data = first and all(run.fingerprint == first for run in having)
    is_moved = key.startswith("data.") and key.endswith("path") and is_same_data
    return not (is_free(key) or (any(follows) and "seed" in key) or is_interpolated or is_moved)


def _mark(runs: Sequence[Trial], key: str, parts: Sequence[Mapping[str, str]]) -> list[str]:
    """Return the names of the parts that differ. If any do, give each config a letter at `key`.

    Two runs get the same letter if they agree in all the parts that both have.
    """
    known: list[dict[str, str]] = []
    letters, differing = [], set()
    for own in parts:
        clashes = [{n for n in own if other.get(n, own[n]) != own[n]} for other in known]
        differing |= set().union(*clashes)
        number = next((i for i, clash in enumerate(clashes) if not clash), len(known))
        if number == len(known):
            known.append({})
        known[number] |= own
        letters.append(chr(ord("A") + number % 26) + str(number // 26 or ""))
    if differing:
        for run, letter in zip(runs, letters, strict=True):
            run.config[key] = letter
    return sorted(differing)


def mark_code(runs: Sequence[Trial], is_code: Callable[[str], bool] = bool) -> list[str]:
    """Mark the runs' versions of the code, and return the user's or truestep's differing files."""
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
    return _mark(runs, CODE, parts)


def _is_used(own_file: str, run: Trial) -> bool:
    """Return whether a run uses a file of truestep's: all but the options that it didn't choose."""
    choices = run.record.get("hydra", {}).get("runtime", {}).get("choices", {})
    chosen = tuple(f"/{group}/{option}.yaml" for group, option in choices.items())
    return own_file.endswith((".py", "conf/config.yaml", "_keys.yaml", *chosen))


def asked_data(config: Mapping[str, Any], directory: str | Path) -> str:
    """Describe the data that a flat config asks for, with its paths as typed in `directory`."""
    free = {"data.num_workers"}
    if config.get("data.name") not in ("spiral", "custom"):  # files are the same for any split
        free |= {"data.split_seed", "data.folds", "data.fold", "data.sampler", "data.order_by"}
    asked = {
        key: show(value).removeprefix(f"{directory}/")
        for key, value in config.items()
        if key.startswith("data.") and value is not None and key not in free
    }
    return repr(sorted(asked.items()))


def _fingerprint_by_source(run: Trial) -> dict[str, str]:
    source = asked_data(run.config, run.first_start.get("directory", ""))
    source += fingerprint_scheme(run.record, run.config)
    return {source: repr(run.fingerprint)} if run.fingerprint else {}


def mark_versions(runs: Sequence[Trial], is_code: Callable[[str], bool] = bool) -> dict[str, str]:
    """Add keys for code and data that differ to the configs, and return a sentence for each."""
    sentences = {}
    if files := mark_code(runs, is_code):
        sentences[CODE] = f"The runs' code differs, in {listed(files, 4)}."
    if _mark(runs, DATA, [_fingerprint_by_source(run) for run in runs]):
        sentences[DATA] = "The runs' data differ: a source changed between them."
    return sentences


def mark_cuts(runs: Sequence[Trial], setting_of: Callable[[Trial], str]) -> dict[str, str]:
    """Add a key for the cut if it tells runs of one setting apart, and return a sentence for it.

    The cut is how ranks and micro-batches divide a batch. A run records it if it matters there.
    """
    cuts: dict[str, set[str]] = {setting_of(run): set() for run in runs if run.summary.get("cut")}
    for run in runs:
        if run.summary.get("world_size"):
            cuts.get(setting_of(run), set()).add(_cut_of(run))
    if all(len(own) < 2 for own in cuts.values()):
        return {}
    for run in runs:
        run.config[CUT] = _cut_of(run) if setting_of(run) in cuts else None
    return {CUT: "The runs cut their batches differently, and their results depend on that."}


def _cut_of(run: Trial) -> str:
    """Return the recorded cut, or the layout of a run that wasn't found to depend on one."""
    ranks = 1 if run.config.get("trainer.virtual_ranks") else run.summary.get("world_size", 1)
    limit = run.config.get("trainer.micro_batch_size")
    divides = isinstance(limit, int) and limit * ranks < run.config["trainer.batch_size"]
    return run.summary.get("cut") or describe_cut(ranks, limit if divides else None)


def mark_histories(
    runs: Sequence[Trial], changes_of: Callable[[Mapping[str, Any]], Changes] = changes_in
) -> dict[str, str]:
    """Add a key for what was changed on the way if runs differ in it, and return a sentence."""
    histories = [_history_of(run, changes_of(run.record)) for run in runs]
    if len({history for run, history in zip(runs, histories, strict=True) if run.config}) < 2:
        return {}
    for run, history in zip(runs, histories, strict=True):
        run.config[HISTORY] = history
    when = "at a fork or on resume" if any(run.fork for run in runs) else "on resume"
    return {HISTORY: f"Some runs had keys changed {when}. The history has their earlier values."}


def _history_of(run: Trial, changes: Changes) -> str:
    """Describe the values that a run trained with before those of its config."""
    now, phrases = dict(run.config), []
    for change in reversed(changes):
        key, old, step = change["key"], change["old"], change["step"]
        is_moved = key.endswith("path") or key == "init_from"
        is_harmless = is_free(key) or is_moved or key in run.record.get("incidental", {})
        # A start that was killed before it saved has recorded the same change as the next.
        if step and not is_harmless and comparable(old) != comparable(now.get(key)):
            phrases.append(f"{shown_key(key)} {show(old)} until step {step}")
            now[key] = old
    return ", ".join(reversed(phrases)) or "unchanged"


def parents_of(runs: Sequence[Trial]) -> dict[Trial, str]:
    """Name the parent of each fork or branch: as one of these runs, or else by its path."""
    names = {run.record["id"]: run.name for run in runs if "id" in run.record}
    return {
        run: names.get(run.fork.parent_id) or str(nearby(Path(run.fork.parent)))
        for run in runs
        if run.fork
    }


def disagreement(first: Trial, second: Trial) -> str | None:
    """Say where two runs of one setting and seed part, and what differs. None if they don't."""
    steps = []
    for key in first.curves.keys() & second.curves.keys():
        is_comparable = is_validation(key) or first.steps_of(key) == second.steps_of(key)
        ours, theirs = first.logged(key), second.logged(key)
        shared = ours.keys() & theirs.keys() if is_comparable else ()
        steps += [step for step in shared if ours[step] != theirs[step]]
    if not steps and first.status == second.status:
        return None
    one, other = _circumstances(first), _circumstances(second)
    differing = [
        f"{key} ({show(one.get(key))} and {show(other.get(key))})"
        for key in one | other
        if one.get(key) != other.get(key)
    ]
    step = min(steps, default=min(first.summary["step"], second.summary["step"]))
    what = f"They differ in {listed(differing, 6)}."
    return (
        f"{first.name} and {second.name} have one setting and seed, but part by step {step:,}. "
        f"{what if differing else 'Nothing that they record differs.'}"
    )


def _circumstances(run: Trial) -> dict[str, Any]:
    """Return all that may change a run's rounding."""
    start = run.first_start
    found = {key: run.config[key] for key in run.config if key in FREE_KEYS - {"resume", "report"}}
    return found | start.get("machine", {}) | start.get("versions", {})


def mark_objects(runs: Sequence[Trial]) -> list[str]:
    """Add keys for the objects of `fit` that differ to the configs, and return them."""
    keys = []
    for role in ("model", "task", "optimizer", "scheduler", "loader"):
        described = [(run.record.get("objects") or [{}])[0].get(role) for run in runs]
        parts = [{one["name"]: one["structure"]} if one else {} for one in described]
        if _mark(runs, f"{role} variant", parts):
            keys.append(f"{role} variant")
    return keys


def held_out_data_differ(runs: Sequence[Trial]) -> bool:
    """Return whether runs of one split were validated on different data."""
    by_split: dict[object, set[str]] = {}
    for run in runs:
        if run.fingerprint or run.value("data") == "spiral":
            by_split.setdefault(run.value("data.split_seed"), set()).add(_held_out_source(run))
    return any(len(sources) > 1 for sources in by_split.values())


def _held_out_source(run: Trial) -> str:
    if run.value("data") == "spiral":  # more points are more of the same
        return repr([run.config.get(f"data.{key}") for key in ("arms", "turns", "noise")])
    fingerprint = run.fingerprint or {}
    digests = fingerprint.get("the dataset", "").rpartition("] ")[2].split()  # one for each split
    source = digests[1:] or fingerprint.get("data.val_path") or fingerprint
    return repr([source, *(run.config.get(f"data.{key}") for key in ("target", "order_by"))])
