"""The global generators of Python, NumPy, torch and the device, handled as one."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")


def derive_seed(*parts: int | str) -> int:
    """Return a seed that depends only on `parts`, and is unrelated to that of other parts."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest(), "little")


def new_generator(*parts: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*parts))


def seed_all(seed: int, device: torch.device = CPU) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def capture(device: torch.device = CPU) -> dict[str, Any]:
    """Return all generator states, in types that `torch.load(weights_only=True)` accepts."""
    numpy_state: Any = np.random.get_state()
    state = {
        "python": random.getstate(),
        "numpy": (numpy_state[0], torch.from_numpy(numpy_state[1].astype("i8")), *numpy_state[2:]),
        "torch": torch.get_rng_state(),
    }
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def restore(state: dict[str, Any], device: torch.device = CPU) -> None:
    random.setstate(state["python"])
    kind, keys, *rest = state["numpy"]
    np.random.set_state((kind, keys.numpy().astype("u4"), *rest))
    torch.set_rng_state(state["torch"])
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


@contextmanager
def forked(device: torch.device = CPU, seed: int = 0) -> Iterator[None]:
    """Draw random numbers from `seed` inside, and put the generators back afterwards."""
    state = capture(device)
    seed_all(seed, device)
    try:
        yield
    finally:
        restore(state, device)
