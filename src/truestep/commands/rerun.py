"""The `rerun` command: repeat a run from its saved config and code, and compare the results."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from truestep.commands.train import agreed_folder, job_from_saved_run
from truestep.config.compose import composing
from truestep.config.saved import SavedConfig
from truestep.errors import UsageError, listed
from truestep.run.hydra_job import run_hydra_job
from truestep.run.job import EXIT_STATUS, Job
from truestep.storage.code.code_copy import CodeCopy, copies_in, read_copy
from truestep.storage.migrate import rules_for_a_rerun
from truestep.storage.run_folder import RunFolder, first_start
from truestep.storage.runs import read_trial
from truestep.utils.concealing import conceal_override
from truestep.utils.console import answer, log, nearby
from truestep.utils.environment import is_main_rank
from truestep.utils.keys import key_of
from truestep.utils.signals import catching_signals


def rerun(run: Path, overrides: list[str], code: str, exiting: bool) -> int:
    original = RunFolder.open(run)
    command = f"truestep rerun {shlex.join([str(run), *map(conceal_override, overrides)])}"
    with catching_signals(exiting=exiting) as stop, composing() as composer:
        typed = composer.tidy(overrides)
        if "resume" in map(key_of, typed):
            raise UsageError("rerun starts from the beginning. To go on, use train resume=RUN.")
        code = "current" if "code=current" in typed else code
        for_hydra = [override for override in typed if key_of(override).startswith("hydra")]
        folder = agreed_folder(composer, composer.compose(for_hydra), "run", typed)
        if RunFolder(folder).config_file.exists():
            raise UsageError(f"{folder} holds a run. Choose another hydra.run.dir.")
        implied = ["trainer.max_minutes=null"]
        # The threads decide on rounding, and a trial of a sweep may have had fewer.
        if threads := (first_start(original.record()).get("machine") or {}).get("threads"):
            implied.append(f"trainer.threads={threads}")
        copy = _first_copy(original) if code == "saved" else None
        job = job_from_saved_run(
            composer,
            SavedConfig.of_run(original),
            folder,
            implied + typed,
            code=copy,
            command=command,
        )
        job.config.resume, job.reading_rules = None, rules_for_a_rerun(original.record())
        job.accepts_edits = True  # a fork's code may differ from its parent's
        job.overrides = [*original.record().get("overrides", []), *typed]
        status = run_hydra_job(job, stop)["status"]
    if is_main_rank() and status != "interrupted":
        answer(_verdict(original, job))
    return EXIT_STATUS[status]


def _first_copy(run: RunFolder) -> CodeCopy | None:
    if copies := copies_in(run.path):
        return read_copy(copies[0])
    log.warning(f"{nearby(run.path)} has no copy of its code, so the current code is used.")
    return None


def _verdict(original: RunFolder, job: Job) -> str:
    """Say whether the new run is bit-identical to the original, and if not, why."""
    from truestep.storage.checkpoint_files import CheckpointFiles, read_run_checkpoint
    from truestep.utils.tensors import are_equal, tensors_in

    new, name = RunFolder(job.folder), nearby(original.path)
    if (status := original.current_summary()["status"]) not in ("finished", "diverged"):
        return f"{name} is {status}, so it has no end to compare with."
    lines = [_untimed_metrics(run) for run in (original, new)]
    files = [CheckpointFiles(run).last for run in (original, new)]
    if all(file.exists() for file in files):
        weights = [list(tensors_in(read_run_checkpoint(f)["model_state_dict"])) for f in files]
        is_same = len(weights[0]) == len(weights[1]) and all(map(are_equal, *weights))
    else:
        is_same = status == "diverged" and lines[0] == lines[1]
    if is_same:
        return f"Its result is bit-identical to {name}."
    steps = [ours["step"] for ours, theirs in zip(*lines, strict=False) if ours != theirs]
    since = f" Their metrics differ from step {steps[0]:,} on." if steps else ""
    causes = list(_likely_causes(original, new, job))
    why = listed(causes) if causes else "unknown; `truestep doctor` looks for unseeded randomness"
    return f"Its result differs from {name}.{since} What differs: {why}."


def _untimed_metrics(run: RunFolder) -> list[dict[str, Any]]:
    return [{k: v for k, v in line.items() if not k.startswith("time/")} for line in run.metrics()]


def _likely_causes(original: RunFolder, new: RunFolder, job: Job) -> Iterator[str]:
    """Yield what differs between two runs: config, resumes, data, code and machine."""
    from truestep.analysis.differences import mark_code
    from truestep.config.schema import changes_between

    changes = changes_between(original.config(), job.config, job.incidental)
    yield from (str(change) for change in changes if change.alters_experiment)
    then, now = original.record(), new.record()
    first, last = first_start(then), now["starts"][-1]
    if job.config.fork and first.get("step") != last["step"]:
        yield f"its parent has moved on from step {first.get('step')} to {last['step']}"
    for start in then.get("starts", [])[1:]:
        keys = [change["key"] for change in start["changes"]]
        if keys or start.get("machine") != (first.get("machine") or {}):
            change = listed(keys) or "another layout"
            yield f"it was resumed at step {start['step']:,} with {change}"
    if then.get("data", {}).get("fingerprint") != now["data"]["fingerprint"]:
        yield "the data"
    yield from mark_code([read_trial("", run) for run in (original, new)])
    pairs = [(first.get(part) or {}, last[part]) for part in ("machine", "versions", "packages")]
    differing = [key for old, ours in pairs for key in old if ours.get(key, old[key]) != old[key]]
    yield from dict.fromkeys(differing)
