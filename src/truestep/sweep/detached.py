"""hydra.launcher.wait=false: a sweep on SLURM for which no process waits.

Each round of trials is followed by a small job, the coordinator, which runs the sweep's command
again. That replays the rounds so far, and then submits the next one or writes the report.
"""

import os
import shlex
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from truestep.errors import UsageError
from truestep.run.job import Job
from truestep.storage.code.meaning import digest
from truestep.storage.files import read_json, write_json, write_text
from truestep.storage.runs import SweepFolder
from truestep.sweep import slurm
from truestep.sweep.coordinator import Submitted, SweepStopped
from truestep.sweep.trial import Outcomes
from truestep.utils.console import counted, nearby, say
from truestep.utils.signals import StopRequest

MARKER = "TRUESTEP_COORDINATES"  # in a coordinator's environment: the name of its sweep's jobs
INHERITED = ("partition", "account", "qos")  # by the coordinator, from the trials' settings
# Or the trials that a coordinator submits would get its cores and its memory.
FORGET_OWN_JOB = 'for name in "${!SLURM_@}"; do [[ $name = SLURM_CONF ]] || unset "$name"; done'


@dataclass
class Submission:
    """A trial's job in one round."""

    trial: str
    pause_at: float | None
    job_id: str
    output: str
    summary: dict[str, Any] | None = None  # as that round left it; a later one overwrites the file


class Detached:
    """Runs a sweep's rounds by submitting each, or by repeating how an earlier one has ended."""

    def __init__(self, settings: Mapping[str, Any], folder: SweepFolder, argv: list[str]) -> None:
        self._settings, self._folder, self._argv = dict(settings), folder, argv
        self._script = folder.path / ".submitit" / "coordinator.sh"
        self._submissions: list[Submission] = []
        self._name = f"{settings['name']}-{digest(str(folder.path))[:8]}"
        if _is_coordinator(saved := read_json(folder.jobs_file)):
            self._name = saved["name"]
            self._submissions = [Submission(**one) for one in saved["submissions"]]
            self._settle_last_round()
        else:
            self._write_script()

    def _settle_last_round(self) -> None:
        unsettled = [one for one in self._submissions if one.summary is None]
        for array in {slurm.array_of(one.job_id) for one in unsettled}:
            while slurm.queue(array):  # only if a job was requeued as it ended
                time.sleep(slurm.LONGEST_POLL)
        for one in unsettled:
            trial = self._folder.path / one.trial
            one.summary = slurm.outcome(trial, one.pause_at, one.job_id, Path(one.output))
        self._save()

    def run(self, jobs: Sequence[Job], stop: StopRequest) -> Outcomes:
        ended = {(one.trial, one.pause_at): one.summary for one in self._submissions}
        if new := [job for job in jobs if (job.name_in_sweep, job.pause_at) not in ended]:
            self._submit(new, stop)
        for job in jobs:
            yield job, ended[job.name_in_sweep, job.pause_at] or {}

    def _submit(self, jobs: Sequence[Job], stop: StopRequest) -> None:
        handles = slurm.submit(self._settings | {"name": self._name}, jobs)
        array = slurm.array_of(handles[0].job_id)
        self._submissions += [
            Submission(job.name_in_sweep, job.pause_at, handle.job_id, str(handle.paths.stderr))
            for job, handle in zip(jobs, handles, strict=True)
        ]
        self._save()
        answer = slurm.call("sbatch", *self._coordinator_flags(array), str(self._script))
        if answer.returncode or stop:  # a scancel of this process can't have seen the new jobs
            slurm.call("scancel", f"--name={self._name}")
        if answer.returncode:
            raise UsageError(
                "SLURM refused the small job that carries the sweep on, so its trials were "
                "cancelled. Give it settings, such as +hydra.launcher.coordinator.partition=cpu."
                f"\n{answer.stderr.strip()}"
            )
        if stop:
            raise SweepStopped
        folder, log = (shlex.quote(str(nearby(one))) for one in (self._folder.path, self._log))
        say(
            f"Submitted {counted(len(jobs), 'trial')} as SLURM job {array}. "
            f"Job {answer.stdout.partition(';')[0].strip()} follows, and carries the sweep on "
            f"until its report is written. Its output goes to {log}.\n"
            f"To follow the trials:\n  truestep ls {folder}\n"
            f"To cancel all of it:\n  scancel {shlex.quote(f'--name={self._name}')}"
        )
        raise Submitted

    @property
    def _log(self) -> Path:
        return self._folder.path / "slurm.log"

    def _coordinator_flags(self, array: str) -> list[str]:
        options = {key: self._settings[key] for key in INHERITED} | self._settings["coordinator"]
        options |= {"job-name": self._name, "dependency": f"afterany:{array}", "chdir": Path.cwd()}
        # Each coordinator prints the sweep from its beginning.
        options |= {"output": str(self._log).replace("%", "%%"), "open-mode": "truncate"}
        flags = [
            f"--{key.replace('_', '-')}" + ("" if value is True else f"={value}")
            for key, value in options.items()
            if value is not None
        ]
        return ["--parsable", "--requeue", *flags]

    def _write_script(self) -> None:
        lines = ["#!/usr/bin/env bash", *(self._settings["setup"] or ()), FORGET_OWN_JOB]
        lines.append(f"export {MARKER}={shlex.quote(self._name)}")
        # Edits to the checkout must not reach the later rounds.
        lines.append(f"exec {shlex.join([sys.executable, *self._argv, 'code=saved'])}")
        self._script.parent.mkdir(exist_ok=True)
        write_text(self._script, "\n".join(lines) + "\n")

    def _save(self) -> None:
        submissions = list(map(asdict, self._submissions))
        write_json(self._folder.jobs_file, {"name": self._name, "submissions": submissions})


def _is_coordinator(saved: Mapping[str, Any]) -> bool:
    return "name" in saved and os.environ.get(MARKER) == saved["name"]


def refuse_while_queued(folder: SweepFolder) -> None:
    """Raise if an earlier start of this sweep still has jobs, which would race with this one."""
    saved = read_json(folder.jobs_file)
    if "name" not in saved or _is_coordinator(saved) or shutil.which("squeue") is None:
        return
    flag = f"--name={saved['name']}"
    if slurm.call("squeue", "--noheader", flag).stdout.strip():
        raise UsageError(
            f"The sweep in {nearby(folder.path)} is still going on under SLURM. "
            f"Wait for its end, or cancel it first:\n  scancel {shlex.quote(flag)}"
        )
