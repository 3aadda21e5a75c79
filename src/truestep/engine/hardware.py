"""The device, the threads and torch's global switches. No choice here depends on a timing."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from truestep.environment import local_world_size, usable_cores
from truestep.errors import UsageError

# Below this many multiply-adds per pass, waking another thread costs more than it saves.
WORK_PER_THREAD = 4_000_000
THREADS_BESIDE_A_GPU = 4  # they only prepare batches


def choose_device(name: str, local_rank: int = 0, local_ranks: int = 1) -> torch.device:
    """On CUDA each rank of a machine takes its own GPU."""
    device = torch.device(_best_device_type(local_ranks) if name == "auto" else name)
    if device.type == "cpu":
        return torch.device("cpu")
    count = torch.get_device_module(device).device_count()
    if device.index is not None and local_ranks > 1:
        raise UsageError(f"device={name} would put all ranks on one GPU. Use device=auto.")
    index = local_rank if device.index is None else device.index
    if device.index is None and count == 1 and "SLURM_GPUS_PER_TASK" in os.environ:
        index = 0  # SLURM has bound one GPU to each task, which sees only its own
    if index < count:
        return torch.device(device.type, index)
    found = f"PyTorch {torch.__version__} sees {count} {device.type} devices here"
    if local_ranks > 1:
        raise UsageError(
            f"{local_ranks} ranks need a GPU each, but {found}. Use device=cpu or fewer ranks."
        )
    raise UsageError(f"device={name}, but {found}. Use device=cpu or device=auto.")


def _best_device_type(local_ranks: int) -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() and local_ranks == 1 else "cpu"


def choose_threads(work: int | None, cores: int | None = None, earlier: int | None = None) -> int:
    """OMP_NUM_THREADS, else the number that the run has had, else one that suits the work.

    `work` is the multiply-adds of one pass, or None if they are not done on the CPU.
    """
    stated = os.environ.get("OMP_NUM_THREADS", "")
    # torchrun sets it to 1 by itself, which would leave most cores idle.
    is_torchruns = stated == "1" and local_world_size() > 1 and "TORCHELASTIC_RUN_ID" in os.environ
    if stated.isdigit() and int(stated) and not is_torchruns:
        return int(stated)
    cores = cores or max(1, usable_cores() // local_world_size())
    if earlier and earlier <= cores:
        return earlier
    wanted = THREADS_BESIDE_A_GPU if work is None else work // WORK_PER_THREAD
    return max(1, min(cores, wanted))


@contextmanager
def global_switches(device: torch.device, deterministic: bool) -> Iterator[None]:
    """Set torch's process-wide switches for one run, and put them back for the next."""
    with ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        if deterministic and not torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(True)
            undo.callback(torch.use_deterministic_algorithms, False)
        switches: list[tuple[object, str, bool]] = [
            (torch.backends.cudnn, "deterministic", deterministic),
            (torch.backends.cudnn, "benchmark", not deterministic),
        ]
        if device.type == "cuda":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS repeats with it
            undo.enter_context(torch.cuda.device(device))
            allow_tf32(not deterministic, undo)
        for owner, name, value in switches:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def allow_tf32(allowed: bool, undo: ExitStack) -> None:
    owners: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn]
    for owner in owners:
        undo.callback(setattr, owner, "allow_tf32", owner.allow_tf32)
        owner.allow_tf32 = allowed
