"""The global generators of Python, NumPy, torch and the device, handled as one."""

import hashlib
import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from truestep.utils.global_generators import GLOBAL_GENERATORS

CPU = torch.device("cpu")


def derive_seed(*parts: int | str) -> int:
    """Return a seed that depends only on `parts`, and is unrelated to that of other parts."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest(), "little")


def derive_seeds(name: str, seed: int, numbers: Iterable[int]) -> list[int]:
    """Return `derive_seed(name, seed, number)` for each number, in a third of the time."""
    text, blake2b = f"({name!r}, {seed}, %d)".encode(), hashlib.blake2b
    return [int.from_bytes(blake2b(text % n, digest_size=4).digest(), "little") for n in numbers]


def new_generator(*parts: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*parts))


def seed_all(seed: int, device: torch.device = CPU) -> None:
    for generator in GLOBAL_GENERATORS.values():
        generator.seed(seed)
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
    np.random.set_state((kind, keys.tolist(), *rest))
    torch.set_rng_state(state["torch"])
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


class Fork:
    """Puts the generators back as they were on entering. See `forked`."""

    def __init__(self, device: torch.device = CPU, seed: int | None = None) -> None:
        self._device, self._seed = device, seed
        self._module = None if device.type == "cpu" else torch.get_device_module(device)

    def __enter__(self) -> "Fork":
        self._saved = {name: one.marker_and_state() for name, one in GLOBAL_GENERATORS.items()}
        self._of_device = self._module and self._module.get_rng_state(self._device)
        if self._seed is not None:
            seed_all(self._seed, self._device)
        return self

    def has_used(self, name: str) -> bool:
        """Return whether this global generator was seeded or drawn from since entering."""
        return GLOBAL_GENERATORS[name].marker() != self._saved[name][0]

    def __exit__(self, *_error: object) -> None:
        for name, (_, state) in self._saved.items():
            if name == "torch" or self.has_used(name):  # which is quicker to set than to compare
                GLOBAL_GENERATORS[name].set_state(state)
        if self._module:
            self._module.set_rng_state(self._of_device, self._device)


def forked(device: torch.device = CPU, seed: int = 0) -> Fork:
    """Draw random numbers from `seed` inside, and put the generators back afterwards."""
    return Fork(device, seed)
