"""The code of one start of a run: how it differs from the last start's, and keeping a copy."""

import sys
import time
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from truestep.errors import UsageError, listed
from truestep.run.given_objects import modules_behind
from truestep.run.job import Job
from truestep.run.start import Start
from truestep.storage.code.code_copy import (
    MOST_BYTES,
    CodeCopy,
    config_files,
    latest_copy,
    next_copy_in,
    remove_copies,
    warn_of_uncopied,
)
from truestep.storage.code.discovery import (
    changed_in_truestep,
    changed_modules,
    collect,
    dotted_names,
)
from truestep.storage.provenance import own_edits
from truestep.utils.console import log


def code_of(job: Job) -> CodeCopy:
    """Collect a job's code as it is now. The job's directory must be importable."""
    names = dotted_names([job.config.plain(), job.hydra.get("callbacks")])
    imported = ["__main__", *modules_behind(job.objects)] if job.objects else []
    return collect(names, imported).extended(config_files(job.hydra))


def refuse_changed_code(changed: list[str], option: str) -> None:
    """Raise if code has changed since a run's weights were made. `option` has a {} for a choice."""
    if changed:
        raise UsageError(
            f"The code has changed since this run: {listed(changed)}. Add\n"
            f"  {option.format('saved')}    to use the run's copy of your modules, or\n"
            f"  {option.format('current')}  to use today's code with its weights."
        )


def warn_of_own_edits(saved: CodeCopy) -> None:
    if edited := changed_in_truestep(saved):
        log.warning(
            f"truestep's own source has been edited since this run: {listed(edited)}. "
            "It runs as it is now; truestep.diff in the run's code folder has the earlier edits."
        )


@lru_cache(maxsize=1)
def _imported_before(_sweep: Path) -> frozenset[str]:
    """Return the modules loaded before a sweep's first trial, whose imports later ones reuse."""
    return frozenset(sys.modules)


class RunCode:
    """Keeps a run's copy of the code. Make it before the user's modules are imported."""

    def __init__(self, job: Job, copy: CodeCopy, start: Start) -> None:
        self._job, self._copy, self._began = job, copy, time.time()
        self._before = _imported_before(job.sweep) if job.sweep else frozenset(sys.modules)
        self._saved = latest_copy(job.folder) if start.source or start.is_over else None
        self._folder: Path | None = None
        self._has_changed = False
        if earlier := start.parent.code() if start.parent else self._saved:
            if job.code:  # a sweep's copy, which its user chose for the whole sweep
                changed = [n for n in earlier.differing_files(job.code) if n.endswith(".py")]
            else:
                changed = changed_modules(earlier)
            edited = changed_in_truestep(earlier)
            self._has_changed = bool(changed or edited)
            is_chosen = job.code and not (start.parent and changed)  # but no sweep knows a parent's
            if not (is_chosen or job.accepts_edits or job.objects):  # `fit` compares its objects
                refuse_changed_code(changed + edited, "code={}")
            if changed:
                log.info(f"This run goes on with other code: {listed(changed)}.")
        if reference := earlier or job.code:
            warn_of_own_edits(reference)

    def keep(self) -> str:
        """Write the copy, with the modules imported since, and return its folder's name."""
        imported = collect((), sorted(sys.modules.keys() - self._before))
        origins = {file.origin for file in self._copy.files.values()}
        new = {name: file for name, file in imported.files.items() if file.origin not in origins}
        unforeseen = sorted(new.keys() - self._copy.files.keys())
        if unforeseen and self._job.code:
            warn_of_uncopied(unforeseen)
        if edited := [n for n in unforeseen if Path(new[n].origin).stat().st_mtime > self._began]:
            log.warning(
                f"{listed(edited)} was edited during the run. Its copy may not be what ran."
            )
        is_first = self._folder is None
        self._copy = self._copy.extended(replace(imported, files=new))
        self._folder = self._folder or self._choose_folder()
        if is_first or unforeseen:
            self._copy.write(self._folder)
        if is_first and self._copy.left_out:
            log.warning(
                f"The copy of the code is limited to {MOST_BYTES // 2**20} MiB, "
                f"and lacks {listed(self._copy.left_out, 4)}."
            )
        return self._folder.name

    def _choose_folder(self) -> Path:
        if self._saved is None:  # any copy that is there belongs to no checkpoint
            remove_copies(self._job.folder)
        elif self._saved.folder and not self._has_changed:
            self._copy = self._saved.extended(self._copy)
            return self._saved.folder
        self._copy = replace(self._copy, own=own_edits(), folder=None)
        return next_copy_in(self._job.folder)
