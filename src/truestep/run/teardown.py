"""Ending PyTorch's process group, without leaving a rank stuck.

A gloo thread frees an exchange's tensors some time after the exchange has returned, and needs the
GIL for that. The group's destructor waits for that thread.
"""

import atexit
import gc
import importlib
import time
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

SECONDS_AT_EXIT = 0.1
_last_group: dist.ProcessGroup | None = None


def prepare_group(mode: str) -> None:
    """Functions in these modules take the group at import as their default argument, and would keep
    it forever. So they are imported while there is none."""
    importlib.import_module("torch.distributed.nn")
    if mode == "zero":  # half a second, which other modes needn't spend
        importlib.import_module("torch.distributed.optim")


def hang_up() -> None:
    """Release the ranks that wait for this one. Destroying the group doesn't, while anything
    still refers to it, but gloo closes all its connections when a receive times out."""
    for other in set(range(dist.get_world_size())) - {dist.get_rank()}:
        with suppress(RuntimeError):
            receiving = dist.irecv(torch.zeros(1), src=other, tag=1)
            assert receiving is not None
            receiving.wait(timedelta(milliseconds=1))


def destroy_group() -> None:
    """Keeps a reference for `free_last_group`. Otherwise the last one would be DDP's, which runs
    the destructor with the GIL held: a deadlock. Python's own reference releases the GIL."""
    global _last_group
    _last_group = dist.group.WORLD
    dist.destroy_process_group()


def free_last_group() -> None:
    """Waits for its threads. Done before the next job, so that no forked worker inherits it."""
    global _last_group
    if _last_group is not None:
        gc.collect()  # ZeRO's optimizer refers to it from a cycle
        _last_group = None


@atexit.register
def _let_threads_end() -> None:
    """A gloo thread that asks for the GIL while Python shuts down aborts the process."""
    if _last_group is not None:
        free_last_group()
        time.sleep(SECONDS_AT_EXIT)  # a model that FSDP has sharded may still refer to the group
