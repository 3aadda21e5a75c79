"""The private random generators of Python, NumPy and torch, handled alike."""

import random
from typing import Any

import numpy as np
import torch

Generator = random.Random | np.random.RandomState | np.random.Generator | torch.Generator
TWISTER_WORDS, WORD = 624, 2**32 - 1
LARGEST_TYPED_SEED = 2**64  # NumPy takes 128 bits from the system where it is given no seed


def is_generator(value: object) -> bool:
    """Return whether it is a generator with a state. The system's own randomness has none."""
    return isinstance(value, Generator) and not isinstance(value, random.SystemRandom)


def state_of(generator: Generator) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def hold(generator: Generator, seed: int, quantile: float) -> None:
    """Make a Mersenne Twister repeat one quantile for its next 624 words, and seed any other.

    Then it goes on as usual, so that a loop that waits for another number still ends.
    """
    words = [_untempered(int(quantile * 2**32))] * TWISTER_WORDS
    if isinstance(generator, random.Random):
        generator.setstate((3, (*words, 0), None))
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        seed_anew(generator, seed)
    elif state_of(generator)["bit_generator"] == "MT19937":
        generator.set_state(("MT19937", np.array(words, np.uint32), 0, 0, 0.0))


def seed_anew(generator: Any, seed: int) -> None:
    """Seed a `numpy.random.Generator`, which has no method for that."""
    set_state(generator, type(generator.bit_generator)(seed).state)


def _untempered(output: int) -> int:
    """Return the word of a Mersenne Twister's state that gives this output."""
    word = output
    for shift, mask in ((-18, WORD), (15, 0xEFC60000), (7, 0x9D2C5680), (-11, WORD)):
        tempered = word
        for _ in range(32 // abs(shift)):
            word = tempered ^ ((word << shift if shift > 0 else word >> -shift) & mask)
    return word


def is_unseeded(generator: Generator) -> bool:
    """Return whether it is known to have had no seed. Only `default_rng()` shows that."""
    bits = getattr(generator, "bit_generator", None)
    entropy = getattr(getattr(bits, "seed_seq", None), "entropy", None)
    return isinstance(entropy, int) and entropy >= LARGEST_TYPED_SEED
