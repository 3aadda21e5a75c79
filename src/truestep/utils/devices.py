"""Choosing the device and the threads, which no timing decides, and asking what a device can do."""

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch

from truestep.errors import UsageError
from truestep.utils.console import log
from truestep.utils.environment import local_world_size, usable_cores

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
NVIDIA_DEVICE = Path("/dev/nvidia0")
DEVICE_ERRORS = (
    r"deterministic implementation|Deterministic behavior|(CUDA|HIP|cuDNN|NCCL) error"
    r"|CU[A-Z]+_STATUS|device-side assert|implemented for the MPS device"
)
# Below this many multiply-adds per micro-batch, waking another thread costs more than it saves.
WORK_PER_THREAD = 4_000_000
THREADS_BESIDE_A_GPU = 4  # they only prepare batches


def ask(device: torch.device, name: str) -> Any:
    """Call a function of the device's module, such as `torch.cuda`. Return None if it lacks it."""
    function = getattr(torch.get_device_module(device), name, None)
    return function(device) if function else None


@cache
def has_streams(device: torch.device) -> bool:
    """Return whether a copy to the device, from pinned memory, can overlap with its work."""
    return device.type != "cpu" and hasattr(getattr(torch, device.type, None), "current_stream")


@cache
def widest_float(device: torch.device) -> torch.dtype:
    """Return float64, or float32 on a device that lacks it."""
    try:
        return torch.zeros(1, dtype=torch.float64, device=device).dtype
    except (TypeError, RuntimeError):  # as on MPS
        return torch.float32


def autocasting(device: torch.device, precision: str | None) -> AbstractContextManager[Any]:
    """Return the autocast that a model needs for any forward pass, if it needs one."""
    if precision is None:
        return nullcontext()
    return torch.autocast(device.type, DTYPES[precision], cache_enabled=False)  # weights may change


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    # The CPU and MPS allocators raise a plain RuntimeError, which only its text tells apart.
    message = str(error).strip() if isinstance(error, RuntimeError) else ""
    if message.endswith("could not create a primitive"):  # oneDNN's is longer for a missing kernel
        return True
    return any(word in message for word in ("out of memory", "can't allocate memory", "bad_alloc"))


def is_about_the_machine(error: BaseException) -> bool:
    """Return whether an error is one of the device, its memory or its deterministic mode."""
    if is_out_of_memory(error) or isinstance(error, torch.AcceleratorError):
        return True
    # PyTorch tells the others apart only by their text.
    return isinstance(error, RuntimeError) and bool(re.search(DEVICE_ERRORS, str(error)))


def has_ruined_the_device(error: BaseException | None) -> bool:
    """Return whether an error, or its cause, is one after which this process's GPU is of no use."""
    while error is not None:
        is_cudas = isinstance(error, torch.AcceleratorError) or "CUDA error" in str(error)
        if is_cudas and not is_out_of_memory(error):
            return True
        error = error.__cause__ or error.__context__
    return False


def choose_device(name: str, local_rank: int = 0, local_ranks: int = 1) -> torch.device:
    """Return the device that `device=` names. On CUDA, each rank of a machine takes its own GPU."""
    device = torch.device(_best_device_type(local_ranks) if name == "auto" else name)
    if device.type == "cpu":
        if name == "auto" and NVIDIA_DEVICE.exists() and "CUDA_VISIBLE_DEVICES" not in os.environ:
            log.warning(f"This machine has an NVIDIA GPU, but the CPU is used. {_other_build()}")
        return torch.device("cpu")
    count = torch.get_device_module(device).device_count()
    if device.index is not None and local_ranks > 1:
        raise UsageError(f"device={name} would put all ranks on one GPU. Use device=auto.")
    index = local_rank if device.index is None else device.index
    if device.index is None and count == 1 and "SLURM_GPUS_PER_TASK" in os.environ:
        index = 0  # SLURM has bound one GPU to each task, which sees only its own
    if index < count:
        if device.type == "cuda":
            _refuse_without_kernels(index)
        return torch.device(device.type, index)
    found = f"PyTorch {torch.__version__} sees {count} {device.type} devices here"
    if local_ranks > 1:
        raise UsageError(
            f"{local_ranks} ranks need a GPU each, but {found}. Use device=cpu or fewer ranks."
        )
    raise UsageError(f"device={name}, but {found}. Use device=cpu or device=auto.")


def _other_build() -> str:
    """Say which build of PyTorch this is, and where to get another."""
    build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "has no CUDA"
    return (
        f"PyTorch {torch.__version__} {build}. https://pytorch.org/get-started has builds for "
        "other drivers and GPUs; or choose device=cpu."
    )


def _refuse_without_kernels(index: int) -> None:
    """Raise for a GPU that is too old for this build. It would count as available, then fail."""
    built_for = list(map(int, re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))))
    if not built_for:
        return
    major, minor = torch.cuda.get_device_capability(index)
    if 10 * major + minor < min(built_for):
        name = torch.cuda.get_device_name(index)
        raise UsageError(
            f"There are no kernels for the {name} (sm_{major}{minor}). {_other_build()}"
        )


def _best_device_type(local_ranks: int) -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() and local_ranks == 1 else "cpu"


def choose_threads(work: int | None, cores: int | None = None, earlier: int | None = None) -> int:
    """Return OMP_NUM_THREADS, else the run's `earlier` threads, else as many as suit the work.

    `work` is the multiply-adds of one micro-batch, or None if they are not done on the CPU.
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
def global_switches(
    device: torch.device, deterministic: bool, cudnn_benchmark: bool = True
) -> Iterator[None]:
    """Set torch's process-wide switches for one run, and put them back for the next."""
    with ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        if deterministic and not torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(True)
            undo.callback(torch.use_deterministic_algorithms, False)
        switches: list[tuple[object, str, bool]] = [
            (torch.backends.cudnn, "deterministic", deterministic),
            (torch.backends.cudnn, "benchmark", cudnn_benchmark and not deterministic),
        ]
        if device.type == "cuda":
            if deterministic:  # older builds of PyTorch refuse without it, and it slows them down
                os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            undo.enter_context(torch.cuda.device(device))
            allow_tf32(not deterministic, undo)
        for owner, name, value in switches:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def allow_tf32(allowed: bool, undo: ExitStack) -> None:
    """Set TF32 through the set of switches that is in use. PyTorch raises if its two are mixed."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    users: list[tuple[Any, list[Any]]] = [(matmul, [matmul]), (cudnn, [cudnn.conv, cudnn.rnn])]  # type: ignore[attr-defined]
    for older, newer in users:
        try:
            undo.callback(setattr, older, "allow_tf32", older.allow_tf32)
            older.allow_tf32 = allowed
        except RuntimeError:
            for owner in newer:
                undo.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
                owner.fp32_precision = "tf32" if allowed else "ieee"
