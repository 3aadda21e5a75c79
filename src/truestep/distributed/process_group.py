"""Joining the other ranks for one job, and leaving without any rank getting stuck.

Leaving is delicate: a gloo thread frees a collective's tensors some time after it has returned, and
needs the GIL for that, while the group's destructor waits for that thread.
"""

import atexit
import gc
import importlib
import json
import os
import secrets
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import cache
from itertools import count
from typing import Any

import torch
import torch.distributed as dist

from truestep.distributed.ranks import DistributedConfig, Ranks
from truestep.errors import UsageError, add_note, listed
from truestep.utils.console import say
from truestep.utils.devices import choose_device
from truestep.utils.environment import is_launched, local_world_size, own_rank, world_size
from truestep.utils.stalls import whereabouts

RENDEZVOUS_TIMEOUT = timedelta(minutes=10)
POLL_SECONDS, ROLL_CALL_SECONDS = 0.02, 3.0
UNREACHABLE = (
    "The nodes can't reach each other. If a node's name resolves to a loopback address, "
    "name the network's interface in GLOO_SOCKET_IFNAME, such as eth0."
)
# gloo raises plain RuntimeErrors. The second comes when another collective has just timed out.
LOST_CONTACT = ("gloo/transport", "Application timeout caused pair closure")
_job_numbers, _value_numbers = count(), count()
SECONDS_AT_EXIT = 0.1
_last_group: dist.ProcessGroup | None = None


@cache
def _launchers_store() -> dist.Store:
    """Connect to the launcher's key-value store, which outlives restarts by torchrun."""
    store, _rank, _world_size = next(dist.rendezvous("env://", timeout=RENDEZVOUS_TIMEOUT))
    return dist.PrefixStore("truestep", store)


def agree_on(name: str, proposal: str) -> str:
    """Return the first proposal that any rank has made, in this attempt or an earlier one."""
    key = f"{os.environ.get('TORCHELASTIC_RUN_ID')}/{name}"
    return _launchers_store().compare_set(key, "", proposal).decode()


@cache
def _attempts_store() -> dist.Store:
    """Return a part of the store that no earlier attempt has used.

    Nodes count their restarts differently, so rank 0 answers each rank's random greeting with a new
    prefix.
    """
    store, rank, token = _launchers_store(), own_rank(), secrets.token_hex(8)
    if rank:
        store.set(f"greeting/{rank}", token)
        token = store.get(f"answer/{token}").decode()
    store.add(f"{token}/met", 1)
    deadline = time.monotonic() + RENDEZVOUS_TIMEOUT.total_seconds()
    while not rank and store.add(f"{token}/met", 0) < world_size():
        if time.monotonic() > deadline:
            raise UsageError(f"Not all {world_size()} ranks arrived within {RENDEZVOUS_TIMEOUT}.")
        for other in range(1, world_size()):
            store.set(f"answer/{store.get(f'greeting/{other}').decode()}", token)
        time.sleep(POLL_SECONDS)
    return dist.PrefixStore(token, store)


def as_on_main_rank(value: Any) -> Any:
    """Return rank 0's JSON value, between jobs. Other nodes may see a shared folder late."""
    if world_size() == 1:
        return value
    store, key = _attempts_store(), f"value/{next(_value_numbers)}"
    if own_rank() == 0:
        store.set(key, json.dumps(value))
    return json.loads(store.get(key))


class SingleProcess:
    """Stands in for a process group where there is one process."""

    rank = 0

    def join(self, device_name: str, settings: DistributedConfig) -> Ranks:
        return Ranks(choose_device(device_name))

    def first_failure(self, reason: str) -> tuple[int, str]:
        """Report a failure. Return the rank that failed first, and its reason."""
        return self.rank, reason

    def naming_absent_ranks(self) -> AbstractContextManager[None]:
        """Turn the failure of a collective into an error that names the missing ranks."""
        return nullcontext()


class ProcessGroup(SingleProcess):
    """One job's process group, with a watchdog that ends this rank if another has failed."""

    def __init__(self, grace_seconds: float, before_exit: Callable[[str], object]) -> None:
        self._before_exit = before_exit
        self.rank = own_rank()
        # A store of its own for each job, or a sweep's trials would pair up their collectives.
        self._store = dist.PrefixStore(f"job{next(_job_numbers)}", _attempts_store())
        self._grace_seconds = grace_seconds
        self._noticed = threading.Event()
        self._has_failed = False
        own_connection = self._store.clone()  # type: ignore[attr-defined]
        self._watchdog = threading.Thread(target=self._watch, args=[own_connection], daemon=True)
        self._watchdog.start()

    def join(self, device_name: str, settings: DistributedConfig) -> Ranks:
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        device = choose_device(device_name, local_rank, local_world_size())
        if device.type not in ("cpu", "cuda"):
            raise UsageError(f"Ranks can't share device={device.type}. Use device=cpu or cuda.")
        try:
            self._init_group(device, settings)
        except RuntimeError as error:
            if world_size() > local_world_size() and "gloo" in str(error).lower():
                add_note(error, UNREACHABLE)
            raise
        return Ranks(device, self.rank, world_size())

    def _init_group(self, device: torch.device, settings: DistributedConfig) -> None:
        # Imported later, these modules would keep the group forever, as a default argument.
        importlib.import_module("torch.distributed.nn")
        if settings.mode(world_size()) == "zero":  # half a second, which other modes needn't spend
            importlib.import_module("torch.distributed.optim")
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
            store=dist.PrefixStore("group", self._store),
            rank=self.rank,
            world_size=world_size(),
            timeout=timedelta(minutes=settings.timeout_minutes),
        )

    def first_failure(self, reason: str) -> tuple[int, str]:
        self._noticed.set()
        self._has_failed = True
        with suppress(dist.DistError):  # the store may have died with its host
            return _parse_failure(self._store.compare_set("failure", "", f"{self.rank} {reason}"))
        return self.rank, reason

    @contextmanager
    def naming_absent_ranks(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            is_lost = dist.is_initialized() and any(sign in str(error) for sign in LOST_CONTACT)
            with suppress(dist.DistError):
                if is_lost and (absent := self._describe_absent_ranks()):
                    raise TimeoutError(absent) from None
            raise

    def _describe_absent_ranks(self) -> str | None:
        """Describe the ranks that never reached the collective. This releases waiting ranks."""
        self._store.set(f"waits/{self.rank}", "")
        self._store.set("roll call", "")
        _close_connections()
        deadline = time.monotonic() + ROLL_CALL_SECONDS
        while time.monotonic() < deadline:
            if self._store.check(["failure"]):  # a rank has failed, and that is the reason
                return None
            time.sleep(POLL_SECONDS)
        absent = [rank for rank in range(world_size()) if not self._store.check([f"waits/{rank}"])]
        if silent := [rank for rank in absent if not self._store.check([f"at/{rank}"])]:
            return f"Rank {listed(silent)} doesn't answer: it was killed, frozen or cut off."
        places = [f"Rank {r} is stuck in {self._store.get(f'at/{r}').decode()}." for r in absent]
        waited = "The others waited for distributed.timeout_minutes."
        return " ".join([*places[:4], waited]) if places else None

    def _watch(self, store: dist.Store) -> None:
        """Answer roll calls, and exit if a peer has failed: NCCL would wait for it for long."""
        with suppress(dist.DistError):
            while not self._noticed.wait(0.5):
                if store.check(["roll call"]):
                    store.set(f"at/{self.rank}", whereabouts())
                if store.check(["failure"]) and not self._noticed.wait(self._grace_seconds):
                    rank, reason = _parse_failure(store.get("failure"))
                    say(f"Rank {self.rank} leaves, since rank {rank} failed: {reason}", sys.stderr)
                    self._before_exit(f"Rank {rank}: {reason}")
                    os._exit(1)

    def leave(self) -> None:
        """Destroy the group, and wait a little for the other ranks to leave too."""
        global _last_group
        self._noticed.set()
        self._watchdog.join()
        if dist.is_initialized():
            if self._has_failed:
                _close_connections()
            # If DDP held the last reference, it would run the destructor with the GIL: a deadlock.
            _last_group = dist.group.WORLD
            dist.destroy_process_group()
        # A launcher kills the others when one exits, and rank 0 may still be writing the reason.
        deadline = time.monotonic() + 2 * self._grace_seconds
        with suppress(dist.DistError):
            self._store.add("left", 1)
            while self._store.add("left", 0) < world_size() and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)


def _parse_failure(failure: bytes) -> tuple[int, str]:
    """Split a stored failure into its rank and its reason."""
    rank, _, reason = failure.decode().partition(" ")
    return int(rank), reason


@contextmanager
def process_group(
    grace_seconds: float, before_exit: Callable[[str], object]
) -> Iterator[SingleProcess]:
    """Join a job's group. A rank that is still busy `grace_seconds` after a failure exits."""
    if not is_launched():
        yield SingleProcess()
        return
    _free_last_group()
    group = ProcessGroup(grace_seconds, before_exit)
    try:
        yield group
    finally:
        group.leave()


def _close_connections() -> None:
    """Release the ranks that wait for this one.

    Destroying the group doesn't do that while anything refers to it, but gloo closes all its
    connections when a receive times out.
    """
    for other in set(range(dist.get_world_size())) - {dist.get_rank()}:
        with suppress(RuntimeError):
            receiving = dist.irecv(torch.zeros(1), src=other, tag=1)
            assert receiving is not None
            receiving.wait(timedelta(milliseconds=1))


def _free_last_group() -> None:
    """Free the previous job's group and wait for its threads, so that no worker inherits them."""
    global _last_group
    if _last_group is not None:
        gc.collect()  # ZeRO's optimizer refers to it from a cycle
        _last_group = None


@atexit.register
def _let_threads_end() -> None:
    """Wait for gloo's threads. One that asks for the GIL during shutdown aborts the process."""
    if _last_group is not None:
        _free_last_group()
        time.sleep(SECONDS_AT_EXIT)  # a model that FSDP has sharded may still refer to the group
