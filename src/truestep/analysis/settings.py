"""Grouping runs into settings, and finding what sets them apart: config keys, code and data.

A sweep's ranking, `compare` and halving each give `group_into_settings` the values that count.
"""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from truestep.errors import listed
from truestep.storage.code.code_copy import manifests_in
from truestep.storage.migrate import fingerprint_scheme
from truestep.storage.runs import SEED_KEYS, Trial, replicate_keys
from truestep.utils.console import describe_cut
from truestep.utils.keys import show, with_exponent_read

CODE, DATA = "code", "data version"  # the keys that `mark_versions` adds to configs
CUT = "cut"  # and the one that `mark_cuts` adds
# These change only speed or logging. The schema marks them, but it needs torch, so they are
# repeated here. A test keeps the two equal.
FREE_KEYS = {"device", "report", "resume", "allow", "data.num_workers"} | {
    f"trainer.{name}"
    for name in (
        *("max_minutes", "micro_batch_size", "eval_batch_size", "log_every", "sample_every"),
        *("checks", "deterministic", "compile", "activation_checkpointing", "threads"),
    )
}
FREE_SECTIONS = ("distributed.", "logger.", "checkpoint.", "debug.")

Folds = dict[Any, set[Any]]  # the folds that a score must cover, by the value of `data.folds`


class Setting:
    """Runs that differ only in seed, split or fold, and their scores by the metric `monitor`."""

    def __init__(
        self, values: dict[str, Any], trials: list[Trial], monitor: str, folds: Folds
    ) -> None:
        self.name = as_overrides(values) or "this setting"
        self.values = values  # of the keys that tell it from the other settings
        self.trials, self.monitor, self.folds = trials, monitor, folds
        self.wanted: frozenset[tuple[Any, ...]] = frozenset()  # the replicates that a rank requires
        self.diverged = sum(trial.status == "diverged" for trial in trials)
        self.stopped = [trial for trial in trials if trial.status == "stopped"]
        self.finished = [trial for trial in trials if trial.status == "finished"]
        self.scored = [trial for trial in self.finished if trial.score(monitor) is not None]
        self.fold_count = len({trial.fold for trial in self.finished if trial.has_folds})
        self.progress = max(trial.progress for trial in trials)
        by_trial = [trial.best[monitor] for trial in self.scored]
        self.results = list(self.scores(monitor).values()) if folds else by_trial
        # While no seed has all folds, the mean is that of the folds so far.
        self.mean = statistics.fmean(self.results or by_trial or [math.nan])
        self.spread = statistics.stdev(self.results) if len(self.results) > 1 else math.nan

    def scores(self, metric: str) -> dict[tuple[Any, ...], float]:
        """Return each seed and split's mean over the folds, leaving out those that lack a fold."""
        by_seed: dict[tuple[Any, ...], dict[Any, float]] = defaultdict(dict)
        wanted: set[Any] = set()
        for trial in self.finished:
            if (score := trial.score(metric)) is not None:
                by_seed[trial.replicate[: len(SEED_KEYS)]][trial.fold] = score
                wanted = self.folds.get(trial.value("data.folds"), set())
        complete = {seed: own for seed, own in by_seed.items() if own.keys() >= wanted}
        return {seed: statistics.fmean(own.values()) for seed, own in complete.items()}

    @property
    def lacks_seeds(self) -> bool:
        return not self.wanted <= {trial.replicate for trial in self.scored}

    @property
    def is_ranked(self) -> bool:
        return bool(self.results) and not (self.diverged or self.lacks_seeds)

    @cached_property
    def stalled(self) -> bool:
        """Whether a finished trial's training loss ended about where it began, or above."""
        curves = [list(trial.logged("train/loss").values()) for trial in self.scored]
        return any(len(c) > 2 and min(c[-3:]) > c[0] - 0.1 * abs(c[0]) for c in curves)

    @cached_property
    def clipped_share(self) -> float:
        """The share of the finished trials' updates that were clipped."""
        clipped = total = 0.0
        for trial in self.scored:
            before = 0
            for step, share in trial.logged("clip_fraction").items():
                clipped += share * (step - before)  # a line has the mean since the line before
                before = step
            total += before
        return clipped / total if total else math.nan


def group_into_settings(
    runs: Sequence[Trial], values_of: Callable[[Trial], dict[str, Any]], monitor: str
) -> list[Setting]:
    """Group the runs whose values are equal, in the order in which they come."""
    folds = folds_in(runs)
    groups: dict[str, tuple[dict[str, Any], list[Trial]]] = {}
    spellings: dict[tuple[str, str], Any] = {}  # 1 and 1.0 get the same one
    for run in runs:
        values = {
            k: spellings.setdefault((k, _comparable(v)), v) for k, v in values_of(run).items()
        }
        groups.setdefault(as_overrides(values), (values, []))[1].append(run)
    return [Setting(values, trials, monitor, folds) for values, trials in groups.values()]


def folds_in(runs: Sequence[Trial]) -> Folds:
    """Return the folds that any of the runs has."""
    folds: Folds = {}
    for run in runs:
        if run.has_folds:
            folds.setdefault(run.value("data.folds"), set()).add(run.fold)
    return folds


def explain_folds(folds: Folds) -> str:
    counts = [
        str(total) if len(own) == total else f"{len(own)} of the {total}"
        for total, own in folds.items()
    ]
    return (
        f"A score is the mean over {' or '.join(counts)} folds. They share training rows, "
        "so they count as one run, and a seed that lacks a fold is left out."
    )


def as_overrides(values: Mapping[str, Any], separator: str = " ") -> str:
    return separator.join(f"{key}={show(value)}" for key, value in values.items())


def _comparable(value: Any) -> str:
    """Return a text that is the same for equal values, such as 1, 1.0 and 1e0."""
    if isinstance(value, list):
        return f"[{','.join(map(_comparable, value))}]"
    value = with_exponent_read(value)
    return repr(float(value)) if type(value) is int and abs(value) < 2**53 else show(value)


def is_free(key: str) -> bool:
    return key in FREE_KEYS or key.startswith(FREE_SECTIONS)


def shown_key(key: str) -> str:
    """Return a key as on the command line, where `optimizer=sgd` sets `optimizer.name`."""
    return key.removesuffix(".name") if key.count(".") == 1 else key


def differing_keys(runs: Sequence[Trial]) -> list[str]:
    """Return the keys whose values differ, but not those that only another option has."""
    incidental = {key for run in runs for key in run.record.get("incidental", {})}
    groups = [{key.partition(".")[0] for key in run.config} for run in runs]
    differing = []
    for key in dict.fromkeys(key for run in runs for key in run.config if key not in incidental):
        values = {_comparable(run.config[key]) for run in runs if key in run.config}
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
