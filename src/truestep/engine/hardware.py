"""The device, the threads and torch's global switches. No choice here depends on a timing."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from truestep.errors import UsageError

# Below this many multiply-adds per pass, waking another thread costs more than it saves.
WORK_PER_THREAD = 4_000_000


def choose_device(name: str, local_rank: int = 0, local_ranks: int = 1) -> torch.device:
    """`auto` is CUDA, then MPS, then CPU. On CUDA each rank of a machine takes its own GPU."""
    if name == "auto":
        has_mps = torch.backends.mps.is_available() and local_ranks == 1
        name = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    device = torch.device(name)
    if device.type == "cpu":
        return torch.device("cpu")
    count = torch.get_device_module(device).device_count()
    if device.index is not None and local_ranks > 1:
        raise UsageError(f"device={name} would put all ranks on one GPU. Use device=auto.")
    # SLURM can bind one GPU to each task, and then every task sees only its own.
    bound = count == 1 and "SLURM_GPUS_PER_TASK" in os.environ
    index = device.index if device.index is not None else 0 if bound else local_rank
    if index >= count:
        need = f"{local_ranks} ranks need a GPU each" if local_ranks > 1 else f"device={name}"
        raise UsageError(
            f"{need}, but PyTorch {torch.__version__} sees {count} {device.type} devices here. "
            "Use device=cpu" + (" or fewer ranks." if local_ranks > 1 else " or device=auto.")
        )
    return torch.device(device.type, index)


def threads_for(work: int, cores: int) -> int:
    return max(1, min(cores, work // WORK_PER_THREAD))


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
            switches += [
                (torch.backends.cuda.matmul, "allow_tf32", not deterministic),
                (torch.backends.cudnn, "allow_tf32", not deterministic),
            ]
        for owner, name, value in switches:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
