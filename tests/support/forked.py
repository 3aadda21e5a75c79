"""Real processes that start at once, because a server that has imported torch forks them.

A new interpreter spends four CPU seconds on imports, and so does every rank. A forked process is
as separate, takes signals and has an exit status. But it skips the interpreter's start and end, and
multiprocessing counts it as a child, so tests of those use `support.start`.
"""

import atexit
import faulthandler
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import uuid
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import torch

from support import as_on_nccl
from truestep.commands.cli import main
from truestep.utils.environment import quieten_torch


class Forked:
    """Calls a function in a process group of its own, with the part of Popen that tests use.

    The function must be importable. What it returns is the exit status.
    """

    def __init__(self, function, *arguments, env):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["support.preload"])
        with mock.patch.dict(os.environ, PYTHONPATH=env["PYTHONPATH"]):
            quieten_torch()  # as a command does before it imports torch
            forkserver.ensure_running()
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self._process = context.Process(
            target=_child, args=(function, arguments, env, self._log.name), daemon=True
        )
        self._process.start()
        self.pid = self._process.pid
        atexit.register(self.kill)  # or pytest would wait for what a failed test has left

    @property
    def output(self):
        return Path(self._log.name).read_text()

    @property
    def returncode(self):
        return self._process.exitcode

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()

    def communicate(self, timeout):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(str(self.pid), timeout)
        return self.output, None


def _child(function, arguments, env, log):
    os.setsid()
    multiprocessing.current_process().daemon = False  # a daemon may not start workers
    multiprocessing.set_start_method(None, force=True)  # workers start as in a new interpreter
    os.environ.clear()
    os.environ.update(env)
    file = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(file, stream.fileno())
        stream.reconfigure(line_buffering=True)
    sys.exit(function(*arguments))


def torchrun(ranks, function, *arguments):
    """Call a function on each rank of `torchrun --standalone`, through torchrun's Python API."""
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher import LaunchConfig, elastic_launch

    if ranks > 1:  # as the command does
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=ranks,
        run_id=str(uuid.uuid4()),
        rdzv_backend="c10d",
        rdzv_endpoint="localhost:0",
        local_addr="127.0.0.1",
        max_restarts=0,
        start_method="fork",
    )
    try:
        elastic_launch(config, _rank)(function, arguments)
    except ChildFailedError:
        return 1
    return 0


def _rank(function, arguments):
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):  # torchrun's are inherited
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    as_on_nccl.install()
    faulthandler.dump_traceback_later(180)  # a test's timeout then shows where a rank hangs
    if status := function(*arguments):
        sys.exit(status)


def train(arguments):
    """Do what train.py does."""
    sys.argv = ["train.py", *arguments]
    return main(["train", *arguments])


def train_and_go_on(*arguments):
    return main(["train", "report=false", *arguments], exiting=False)


def call_each(function, calls, folder):
    """Call a function with each tuple of arguments, and save this rank's results."""
    results = [function(*arguments) for arguments in calls]
    torch.save(results, Path(folder, f"rank{os.environ['RANK']}.pt"))
