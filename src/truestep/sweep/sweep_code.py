"""The one copy of the code that a sweep's trials run, and what happens if the checkout differs."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from truestep.errors import UsageError, listed
from truestep.run.job import Job
from truestep.storage.code.code_copy import (
    CodeCopy,
    config_files,
    latest_copy,
    manifests_in,
    next_copy_in,
)
from truestep.storage.code.discovery import (
    changed_configs,
    changed_in_truestep,
    changed_modules,
    collect,
    dotted_names,
    refuse_changed_paths,
)
from truestep.storage.run_folder import RunFolder
from truestep.storage.runs import SweepFolder
from truestep.utils.console import nearby
from truestep.utils.user_code import importable_from

log = logging.getLogger(__name__)


def has_results(folder: SweepFolder) -> bool:
    return any(RunFolder(folder.path / name).has_trained() for name in folder.plan()["trials"])


def choose_code(
    folder: SweepFolder,
    asked: str | None,
    names: Iterable[str],
    hydras: Sequence[Mapping[str, Any]],
) -> CodeCopy:
    """`names` and Hydra's nodes lead to the code of the trials that are about to run."""
    with importable_from(Path.cwd()):
        current = collect(names)
        for hydra in hydras:
            current = current.extended(config_files(hydra))
        saved = latest_copy(folder.path)
        for name in folder.plan()["trials"] if saved else ():
            saved = saved and with_unforeseen(saved, folder.path / name)
        changed = changed_modules(saved) + changed_configs(saved, current) if saved else []
    if saved is None:
        if asked == "saved" and has_results(folder):
            raise UsageError(f"code=saved, but {nearby(folder.path)} has no copy of its code.")
        return replace(current, folder=next_copy_in(folder.path))
    edited = changed_in_truestep(saved)
    if asked == "saved" and edited:
        raise UsageError(
            f"code=saved can't undo the edits to truestep's own source ({listed(edited)}). "
            f"Put back what {saved.folder} records, or accept them with code=current."
        )
    if asked == "saved" or not (changed or edited):
        refuse_changed_paths(saved)
        return saved.extended(current)
    if asked is None and has_results(folder):
        raise UsageError(
            f"The code has changed since this sweep began: {listed(changed + edited)}. Add\n"
            "  code=saved    to run the new trials with the sweep's copy, or\n"
            "  code=current  to run them with today's code, as settings of their own."
        )
    return replace(current, folder=next_copy_in(folder.path))


def with_unforeseen(code: CodeCopy, trial: Path) -> CodeCopy:
    """With the modules that only running this trial revealed, if it ran this code."""
    names = {name for manifest in manifests_in(trial)[-1:] for name in manifest.get("files", {})}
    own = latest_copy(trial) if names - code.files.keys() else None
    return code.extended(own) if own and not code.differing_files(own) else code


def mark_unused_files(jobs: Sequence[Job]) -> None:
    """An edit to a file that only other trials need doesn't make a trial's code another."""
    needs: dict[str, set[str]] = {}
    kinds = []
    with importable_from(Path.cwd()):
        for job in jobs:
            names = list(dotted_names(job.config.plain()))
            kinds.append(kind := repr([names, job.hydra["runtime"]["choices"]]))
            if kind not in needs:
                needs[kind] = {*collect(names).files, *config_files(job.hydra).files}
    for job, kind in zip(jobs, kinds, strict=True):
        unused = frozenset().union(*needs.values()) - needs[kind]
        job.code = job.code and replace(job.code, unused=unused)
