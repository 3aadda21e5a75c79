"""Running a sweep's trials side by side on this machine."""

import atexit
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Sequence
from concurrent import futures
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing import resource_tracker
from typing import Any

import torch

from truestep.errors import UsageError
from truestep.run.job import Job
from truestep.storage.code.code_copy import CodeCopy
from truestep.storage.code.importing import importing_from_copy
from truestep.sweep.trial import Outcomes, record_lost, run_trial
from truestep.utils.environment import usable_cores
from truestep.utils.signals import STOP_SIGNALS, StopRequest, children_shielded, heeded_signals

# These two are used only inside a worker's process.
_workers_stop = StopRequest()
_workers_code = ExitStack()


def _start_worker(gpu: str | None, code: CodeCopy | None) -> None:
    atexit.register(_workers_code.close)
    _workers_code.enter_context(importing_from_copy(code))  # once, for all of its trials
    if gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    multiprocessing.set_start_method(None, force=True)  # loader workers start as in a single run
    for number in heeded_signals():
        signal.signal(number, _workers_stop.handle)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    threading.Thread(target=_die_with_parent, daemon=True).start()


def _die_with_parent() -> None:
    """Exit as soon as the sweep dies, so that its next start finds the trials' folders free."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _run_in_worker(job: Job) -> dict[str, Any]:
    return run_trial(job, _workers_stop)


class Worker:
    """A pool of one process, so that a trial that crashes it takes no other trial with it."""

    def __init__(self, gpu: str | None) -> None:
        self._gpu = gpu
        self._pool: futures.ProcessPoolExecutor | None = None

    def submit(self, job: Job) -> futures.Future[dict[str, Any]]:
        resource_tracker.ensure_running()  # starting it would unblock the signals
        if self._pool is None:
            context = multiprocessing.get_context("spawn")  # a forked process can't use CUDA
            arguments = self._gpu, job.code
            self._pool = futures.ProcessPoolExecutor(1, context, _start_worker, arguments)
        with children_shielded():
            return self._pool.submit(_run_in_worker, job)

    def outcome(self, job: Job, future: futures.Future[dict[str, Any]]) -> dict[str, Any]:
        """Return an ended trial's summary. The next gets a new process if this one is of no use."""
        try:
            summary = future.result()
        except BrokenProcessPool:
            self.close()
            reason = "Its process died: killed, out of memory, or crashed."
            return record_lost(job.folder, job.pause_at, reason)
        if summary.get("ruined_device"):
            self.close()
        return summary

    def ask_to_stop(self) -> None:
        for pid in getattr(self._pool, "_processes", None) or ():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown()
            self._pool = None


def _visible_gpus() -> list[str]:
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = torch.cuda.device_count()
    return named.split(",")[:count] if named else [str(index) for index in range(count)]


class WorkerPool:
    """Workers that live as long as the sweep, so that each imports and parses data only once."""

    def __init__(self, count: Any, *, shares_out_gpus: bool = True) -> None:
        if count != "auto" and (type(count) is not int or count < 1):
            raise UsageError(
                f"hydra.launcher.workers={count} must be auto or a whole number above 0."
            )
        self._count, self._shares_out_gpus = count, shares_out_gpus
        self._workers: list[Worker] = []

    def run(self, jobs: Sequence[Job], stop: StopRequest) -> Outcomes:
        """Yield each job with its summary as it ends. After a signal, no more are started."""
        if not jobs:
            return
        if not self._workers:
            uses_gpus = self._shares_out_gpus and any(job.config.device != "cpu" for job in jobs)
            gpus = _visible_gpus() if uses_gpus else []
            count = (len(gpus) or usable_cores()) if self._count == "auto" else self._count
            self._workers = [Worker(gpus[i % len(gpus)] if gpus else None) for i in range(count)]
        waiting, idle = deque(jobs), deque(self._workers[: len(jobs)])
        cores = max(1, usable_cores() // min(len(self._workers), jobs[0].beside))
        running: dict[futures.Future[dict[str, Any]], tuple[Worker, Job]] = {}
        while running or (waiting and not stop):
            while waiting and idle and not stop:
                worker, job = idle.popleft(), waiting.popleft()
                running[worker.submit(replace(job, cores=cores))] = worker, job
            if stop:
                for worker, _ in running.values():
                    worker.ask_to_stop()
            for future in futures.wait(running, 0.1, futures.FIRST_COMPLETED).done:
                worker, job = running.pop(future)
                idle.append(worker)
                yield job, worker.outcome(job, future)

    def close(self) -> None:
        with futures.ThreadPoolExecutor() as threads:  # a process with torch takes a second to end
            list(threads.map(Worker.close, self._workers))
