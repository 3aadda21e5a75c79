"""A checkpoint is the registry of a run's stateful parts, each under its name."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from truestep import randomness
from truestep.contracts import Stateful
from truestep.engine.history import Best, History
from truestep.engine.ranks import Ranks
from truestep.errors import Diverged
from truestep.runs.checkpoints import CheckpointFiles
from truestep.tensors import tensors_in


class Generators:
    """The random generators of every rank."""

    def __init__(self, ranks: Ranks, seed: int, history: History) -> None:
        self._ranks, self._seed, self._history = ranks, seed, history

    def reseed(self) -> None:
        """Give each rank numbers of its own, so that dropout masks differ between ranks."""
        seed = randomness.derive_seed("rank", self._seed, self._ranks.rank, self._history.step)
        randomness.seed_all(seed, self._ranks.device)

    def state_dict(self) -> dict[str, Any]:
        return {"ranks": self._ranks.gather(randomness.capture(self._ranks.device))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reseed()  # for a rank, or a device, that the saved run didn't have
        if len(state["ranks"]) == self._ranks.world_size:
            randomness.restore(state["ranks"][self._ranks.rank], self._ranks.device)


@dataclass
class Checkpoints:
    """Saving is collective: every rank calls it, and the one with `files` writes."""

    registry: dict[str, Stateful]
    describe: Callable[[], dict[str, Any]]  # all that isn't state: config, preprocessing, ...
    history: History
    best: Best
    files: CheckpointFiles | None
    buffer_names: Collection[str] = ()  # these may hold infinities, as attention masks do
    after_save: Callable[[], None] = lambda: None

    def save_last(self) -> None:
        state = self._collect()
        if self.files:
            self.files.save_last(state, self.best.step)
            self.after_save()

    def save_best(self) -> None:
        state = self._collect()
        if self.files:
            self.files.save_best(state)

    def _collect(self) -> dict[str, Any]:
        parts = {f"{name}_state_dict": part.state_dict() for name, part in self.registry.items()}
        for name in ("model", "ema", "optimizer"):
            for key, value in parts.get(f"{name}_state_dict", {}).items():
                if any(self._is_broken(key, tensor) for tensor in tensors_in(value)):
                    raise Diverged(
                        f"At step {self.history.step} the {name}'s {key} is not finite. "
                        "The likely cause is too high a learning rate."
                    )
        return {"step": self.history.step, **self.describe(), **parts}

    def _is_broken(self, key: str, tensor: Tensor) -> bool:
        if not tensor.is_floating_point() or tensor.sum().isfinite():  # the quick, common case
            return False
        return bool(tensor.isnan().any() if key in self.buffer_names else ~tensor.isfinite().all())

    def restore(self, checkpoint: dict[str, Any]) -> None:
        for name, part in self.registry.items():
            part.load_state_dict(checkpoint[f"{name}_state_dict"])
