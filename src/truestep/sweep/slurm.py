"""A sweep's trials as a SLURM job array: submitting, waiting, and what each task does."""

import os
import pickle
import re
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from truestep.errors import UsageError
from truestep.run.job import EXIT_STATUS, Job
from truestep.storage.run_folder import RunFolder
from truestep.sweep.trial import Outcomes, has_reached, record_lost, run_trial
from truestep.utils.console import counted, say
from truestep.utils.environment import is_main_rank, quieten_torch, usable_cores
from truestep.utils.signals import StopRequest, catching_signals

# submitit takes these without the prefix that it wants on SLURM's own settings.
GENERAL = {"timeout_min", "cpus_per_task", "gpus_per_node", "tasks_per_node", "mem_gb", "nodes"}
GENERAL |= {"name", "stderr_to_stdout"}
NOT_FOR_SUBMITIT = ("wait", "coordinator")
LONGEST_POLL, LONGEST_OUTAGE, LONGEST_DELAY = 15.0, 600.0, 90.0  # seconds
LEFT_A_RESULT = {("COMPLETED", "0:0"), ("FAILED", f"{EXIT_STATUS['diverged']}:0")}
NEVER_STARTS = ("PartitionTimeLimit", "PartitionNodeLimit", "PartitionConfig", "JobHeld", "held")


def run_array(settings: Mapping[str, Any], jobs: Sequence[Job], stop: StopRequest) -> Outcomes:
    """Submit the jobs, and yield each with its summary as it ends. A signal cancels them."""
    if not jobs:
        return
    submitted = submit(settings, jobs)
    waiting = {handle.job_id: (job, handle) for job, handle in zip(jobs, submitted, strict=True)}
    array = array_of(submitted[0].job_id)
    trials = counted(len(jobs), "trial")
    say(f"Submitted {trials} as SLURM job {array}. Ctrl-C cancels, and they save.")
    started, cancelled = time.monotonic(), False
    told: set[str] = set()
    while waiting:
        if stop and not cancelled:
            cancelled = call("scancel", array).returncode == 0
        reasons = queue(array)
        for reason in {r for r in reasons.values() if any(w in r for w in NEVER_STARTS)} - told:
            told.add(reason)
            say(f"SLURM holds job {array} back, perhaps for good: {reason}.")
        for job_id in sorted(waiting.keys() - reasons.keys()):
            job, handle = waiting.pop(job_id)
            had_not_begun = RunFolder(job.folder).summary().get("status", "stopped") == "stopped"
            if not (cancelled and had_not_begun):
                yield job, outcome(job.folder, job.pause_at, job_id, handle.paths.stderr)
        # Often at first, and then seldom, to spare the controller.
        wake = time.monotonic() + min(LONGEST_POLL, 1 + (time.monotonic() - started) / 50)
        while waiting and time.monotonic() < wake and bool(stop) == cancelled:
            time.sleep(0.1)


def outcome(trial: Path, pause_at: float | None, job_id: str, output: Path) -> dict[str, Any]:
    """Return an ended job's summary, which a network file system may show a minute late."""
    folder = RunFolder(trial)
    if has_reached(summary := folder.summary(), pause_at):
        return summary
    # SLURM forgets a job after some minutes, and by then its files are here.
    about = _fields("job", job_id)
    if (about.get("JobState"), about.get("ExitCode")) not in LEFT_A_RESULT:
        reason = f"SLURM job {job_id} ended without a result. Its output: {output}"
        return record_lost(trial, pause_at, reason)
    deadline = time.monotonic() + LONGEST_DELAY
    while time.monotonic() < deadline:
        list(trial.parent.iterdir())  # which renews the client's cache of names
        if has_reached(summary := folder.summary(), pause_at):  # or else it is stale
            return summary
        time.sleep(0.5)
    reason = f"SLURM job {job_id} has ended well, but its summary.json can't be seen here yet."
    return {"status": "interrupted", "reason": reason, "step": summary.get("step", 0)}


def array_of(job_id: str) -> str:
    return job_id.partition("_")[0]


def submit(settings: Mapping[str, Any], jobs: Sequence[Job]) -> list[submitit.Job[Any]]:
    settings = {key: value for key, value in settings.items() if key not in NOT_FOR_SUBMITIT}
    most_requeues = settings.pop("max_num_timeout")
    executor = submitit.AutoExecutor(settings.pop("submitit_folder"), cluster="slurm")
    # The warning must leave a short job some time to train.
    settings["signal_delay_s"] = min(settings["signal_delay_s"], settings["timeout_min"] * 30)
    # A rank that dies before the ranks have met would leave the others waiting.
    settings["srun_args"] = ["--kill-on-bad-exit=1"]
    if settings["cpus_per_task"]:  # from SLURM 22.05 to 23.11, srun doesn't inherit it
        settings["srun_args"].append(f"--cpus-per-task={settings['cpus_per_task']}")
    settings["additional_parameters"] = {"requeue": True} | settings["additional_parameters"]
    for key, value in settings.items():
        if value is not None:
            executor.update_parameters(**{key if key in GENERAL else f"slurm_{key}": value})
    # Unpacking a job imports torch, which must wait until its task has set up signals and ranks.
    packed = [pickle.dumps(job) for job in jobs]
    try:
        return executor.map_array(run_task, packed, [most_requeues] * len(jobs))
    except (FailedJobError, FailedSubmissionError) as error:
        raise UsageError(
            f"SLURM refused the job; check hydra.launcher's settings.\n{error}"
        ) from None


def call(*command: str) -> subprocess.CompletedProcess[str]:
    # In a session of its own, or a Ctrl-C at the terminal would end it too.
    return subprocess.run(command, capture_output=True, text=True, start_new_session=True)


def queue(array: str) -> dict[str, str]:
    """Return the array's jobs that haven't ended, with SLURM's reasons. It needs no accounting."""
    deadline = time.monotonic() + LONGEST_OUTAGE
    while True:
        answer = call("squeue", "--noheader", "--array", "--format=%i %r", f"--jobs={array}")
        if answer.returncode == 0 or "Invalid job id" in answer.stderr:
            return dict(line.partition(" ")[::2] for line in answer.stdout.splitlines())
        if time.monotonic() > deadline:
            raise UsageError(
                f"squeue keeps failing ({answer.stderr.strip()}). "
                f"Job {array} may still be running: "
                "`truestep report` on the sweep's folder shows how far it is."
            )
        time.sleep(5)


def run_task(packed_job: bytes, most_requeues: int) -> NoReturn:
    """Run one rank of one trial, and exit with the run's status.

    If it returned, SLURM would show COMPLETED, and submitit's result would outlive a requeue.
    """
    # submitit's own handler would requeue without saving.
    with catching_signals(exiting=True) as stop:
        _export_ranks()
        quieten_torch()
        job = pickle.loads(packed_job)
        cores = min(usable_cores(), int(os.environ.get("SLURM_CPUS_PER_TASK", 1)))
        summary = run_trial(replace(job, cores=cores), stop)
        status = summary["status"]
        say(f"{job.folder}: {status}. {summary.get('reason') or ''}", sys.stderr)
        if not is_main_rank():  # any other status would have srun kill rank 0 before it requeues
            sys.exit(1 if status == "failed" else 0)
        if status == "interrupted" and _should_requeue(stop, most_requeues):
            answer = call("scontrol", "requeue", submitit.JobEnvironment().job_id)
            say(answer.stderr or "Requeued.", sys.stderr)
        sys.exit(EXIT_STATUS[status])


def _export_ranks() -> None:
    """Set the variables that torchrun would. CUDA_VISIBLE_DEVICES stays as SLURM made it."""
    task = submitit.JobEnvironment()
    if task.num_tasks == 1:
        return
    first_node = task.hostnames[0]  # a node's name needn't resolve; SLURM knows its address
    address = _fields("node", first_node).get("NodeAddr", first_node)
    attempt = 7 * int(os.environ["SLURM_JOB_ID"]) + int(os.environ.get("SLURM_RESTART_COUNT", 0))
    os.environ.update(
        MASTER_ADDR=address,
        MASTER_PORT=str(20_000 + attempt % 12_000),  # below the ports that Linux hands out
        RANK=str(task.global_rank),
        WORLD_SIZE=str(task.num_tasks),
        LOCAL_RANK=str(task.local_rank),
        LOCAL_WORLD_SIZE=str(task.num_tasks // task.num_nodes),
    )


def _fields(kind: str, name: str) -> dict[str, str]:
    """Return what scontrol knows of a job or a node."""
    records = call("scontrol", "--oneliner", "show", kind, name).stdout
    return dict(re.findall(r"(\w+)=(\S*)", records.partition("\n")[0]))


def _should_requeue(stop: StopRequest, most_requeues: int) -> bool:
    """Ask SLURM why the job is ending: scancel, preemption and the time limit all send TERM."""
    job = _fields("job", submitit.JobEnvironment().job_id)
    is_running = job.get("JobState") == "RUNNING"
    if is_running and job.get("PreemptTime", "None") != "None":
        return True
    was_warned = is_running and signal.SIGUSR2 in stop.received
    out_of_time = was_warned or job.get("Reason") == "TimeLimit"
    return out_of_time and int(os.environ.get("SLURM_RESTART_COUNT", 0)) < most_requeues
