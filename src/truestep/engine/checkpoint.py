"""What a checkpoint holds, and when one is saved."""

import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from truestep.data.loader import Loader
from truestep.distributed.ranks import Ranks, broadcast_outline, broadcast_tensors
from truestep.distributed.replica import Replica
from truestep.engine.attributes import SavedAttributes
from truestep.engine.history import History
from truestep.errors import Diverged, Interrupted, Paused, UsageError, listed
from truestep.storage.checkpoint_files import CheckpointFiles
from truestep.storage.state_dicts import (
    hand_back_free_heap,
    refuse_unloadable,
    tensors_with_digests,
    versions_in,
    with_versions,
)
from truestep.task import Stateful, WatchedProgress
from truestep.utils import randomness
from truestep.utils.console import log
from truestep.utils.modules import explaining_misfit_weights
from truestep.utils.signals import StopRequest
from truestep.utils.tensors import tensors_in

# These say where a run is. Any other part may be missing from an older checkpoint.
ESSENTIAL_PARTS = ("model", "optimizer", "scheduler", "loader", "history", "best")
# These are as large as the model, and take their tensors from a checkpoint one at a time.
LARGE_PARTS = ("model", "optimizer", "ema", "iterate")
MODEL_STATES = ("model_state_dict", "ema_state_dict")


class Generators:
    """The random generators of every rank."""

    def __init__(self, ranks: Ranks, seed: int, history: History) -> None:
        self._ranks, self._seed, self._history = ranks, seed, history
        if not ranks.is_main:
            self._reseed()

    def _reseed(self) -> None:
        """Give each rank numbers of its own, so that dropout masks differ between ranks."""
        seed = randomness.derive_seed("rank", self._seed, self._ranks.rank, self._history.step)
        randomness.seed_all(seed, self._ranks.device)

    def state_dict(self) -> dict[str, Any]:
        return {"ranks": self._ranks.gather(randomness.capture(self._ranks.device))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._reseed()  # for a rank, or a device, that the saved run didn't have
        if len(state["ranks"]) == self._ranks.world_size:
            randomness.restore(state["ranks"][self._ranks.rank], self._ranks.device)


class ProgressUse:
    """Knows whether the user's code has read `batch.progress`, which tells the run's length."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._was_read = ranks, False
        self._reads_before = math.inf

    def watch(self) -> None:
        self._reads_before = WatchedProgress.reads

    def state_dict(self) -> dict[str, Any]:
        (was_read,) = self._ranks.any(self._was_read or WatchedProgress.reads > self._reads_before)
        return {"was_read": was_read}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._was_read = state["was_read"]


class TrainingState:
    """The registry of all parts that have state, each under its name."""

    def __init__(self, replica: Replica, **parts: Any) -> None:
        self._parts: dict[str, Any] = {n: p for n, p in parts.items() if isinstance(p, Stateful)}
        self._history: History = parts["history"]
        self._replica, self._ranks = replica, replica.ranks

    def state_dict(self) -> dict[str, Any]:
        """Return the checkpoint's state. Every rank must call this, and rank 0 gets the values."""
        self._replica.refuse_drift()
        states = {f"{name}_state_dict": part.state_dict() for name, part in self._parts.items()}
        if bad := self._ranks.from_main(self._ranks.is_main and self._first_not_finite(states)):
            raise Diverged(
                f"At step {self._history.step} {bad} is not finite. "
                "The likely cause is too high a learning rate."
            )
        for name in ("model", "optimizer", "task"):
            refuse_unloadable(states.get(f"{name}_state_dict", {}), name)
        return {
            "step": self._history.step,
            "epoch": self._parts["loader"].sampler.epoch,
            "train_seconds": self._history.seconds,
            **states,
        }

    def _first_not_finite(self, states: dict[str, Any]) -> str | None:
        """Name the first weight or optimizer state that is not finite."""
        # Buffers may hold infinities, as attention masks do.
        buffers = dict(self._replica.module.named_buffers(remove_duplicate=False))
        for name in ("model", "ema", "optimizer"):
            for key, value in states.get(f"{name}_state_dict", {}).items():
                if any(_has_bad_values(tensor, key in buffers) for tensor in tensors_in(value)):
                    return f"the {name}'s {key}"
        return None

    def load_state_dict(self, checkpoint: dict[str, Any]) -> None:
        """Restore all parts. Every rank must call this, with what `broadcast_outline` gave it."""
        restore_frozen_weights(checkpoint, self._ranks, self._parts["model"].state_dict)
        load_attributes(checkpoint, self._parts.get("attributes"), self._ranks)
        for name, part in self._parts.items():
            if f"{name}_state_dict" in checkpoint:
                state = checkpoint[f"{name}_state_dict"]
                state = state if name in LARGE_PARTS else broadcast_tensors(state, self._ranks)
                with explaining_misfit_weights() if name == "task" else nullcontext():
                    part.load_state_dict(state)
            elif name in ESSENTIAL_PARTS:
                raise UsageError(
                    f"The checkpoint has no {name}_state_dict, so the run can't resume from it. "
                    "init_from starts a new run from its weights."
                )
            else:  # the part is newer than the checkpoint
                log.warning(f"The checkpoint has no {name}_state_dict, so that starts fresh.")
        self._history.earlier_seconds = checkpoint["train_seconds"]
        hand_back_free_heap()


def load_attributes(checkpoint: dict[str, Any], part: SavedAttributes | None, ranks: Ranks) -> None:
    """Set the attributes to the checkpoint's. This precedes the weights, for a buffer that grew."""
    if part:
        state = broadcast_tensors(checkpoint["attributes_state_dict"], ranks)
        part.load_state_dict(state, rewinds=True)


def _has_bad_values(tensor: Tensor, may_be_infinite: bool) -> bool:
    """Return whether the tensor holds a NaN, or an infinity that it may not hold."""
    if tensor.layout != torch.strided or not tensor.is_floating_point() or tensor.sum().isfinite():
        return False
    return bool(tensor.isnan().any() if may_be_infinite else ~tensor.isfinite().all())


@dataclass
class Checkpointer:
    """Decides when a run saves or stops. Every rank calls it, and the one with `files` writes."""

    files: CheckpointFiles | None = None
    metadata: dict[str, Any] = field(default_factory=dict)  # config, preprocessing, ...
    every_steps: int | None = None
    every_minutes: float | None = None
    keep_every: int | None = None
    max_minutes: float | None = None
    ranks: Ranks = field(default_factory=Ranks)
    stop: StopRequest = field(default_factory=StopRequest)
    rebuildable: dict[str, str] = field(default_factory=dict)  # frozen weights to omit, by digest
    after_save: Callable[[], None] = lambda: None
    pause_step: float = math.inf
    branch_points: Collection[int] = ()  # steps that are kept for other trials to go on from

    def __post_init__(self) -> None:
        self._deadline = _deadline_in(self.max_minutes)
        self._next_save = _deadline_in(self.every_minutes)

    def pause_if_due(self, step: int) -> None:
        if step >= self.pause_step:
            raise Paused

    def save_if_due(self, state: TrainingState, step: int, total_steps: int) -> None:
        """Save, unless the run ends anyway. Raise Interrupted on all ranks if any wants to stop."""
        if step == total_steps:
            return
        now = time.monotonic()
        signalled, out_of_time, time_to_save = self.ranks.any(
            bool(self.stop), now >= self._deadline, now >= self._next_save
        )
        if signalled:
            raise self.stop.interruption()
        if out_of_time:
            raise Interrupted(f"reached trainer.max_minutes={self.max_minutes:g}")
        if time_to_save:
            self._next_save = _deadline_in(self.every_minutes)
        if time_to_save or _is_multiple(step, self.every_steps) or self._keeps(step):
            self.save_last(state)

    def _keeps(self, step: int) -> bool:
        return _is_multiple(step, self.keep_every) or step in self.branch_points

    def read_or_save(self, loader: Loader, state: TrainingState) -> None:
        """Read the next batch. If that fails on any rank, save first: no update has begun yet."""
        failure = None
        try:
            loader.take()
        except Interrupted:
            raise
        except Exception as error:
            failure = None if loader.shrink_after(error) else error
        if self.ranks.any(failure is not None)[0] and loader.sampler.position:
            self.save_last(state)
        if failure:
            raise failure

    @contextmanager
    def saving_on_failure(self, state: TrainingState) -> Iterator[None]:
        """Save if an evaluation fails, which leaves no trace. Ranks can't agree on that midway."""
        try:
            yield
        except (Diverged, Interrupted):
            raise
        except Exception:
            if self.ranks.world_size == 1:
                with suppress(Exception):  # the first exception is the one to show
                    self.save_last(state)
            raise

    def save_last(self, state: TrainingState) -> None:
        checkpoint = self.metadata | state.state_dict()
        if self.files:
            omit_frozen_weights(checkpoint, self.rebuildable)
            is_whole_step = not checkpoint["history_state_dict"]["step_is_open"]
            keep = is_whole_step and self._keeps(checkpoint["step"])
            self.files.save_last(checkpoint, checkpoint["best_state_dict"]["step"], keep=keep)
            self.after_save()

    def save_best(self, state: TrainingState) -> None:
        checkpoint = self.metadata | state.state_dict()
        if self.files:
            omit_frozen_weights(checkpoint, self.rebuildable)
            self.files.save_best(checkpoint)


def _is_multiple(step: int, every: int | None) -> bool:
    return every is not None and step > 0 and step % every == 0


def _deadline_in(minutes: float | None) -> float:
    """Return what `time.monotonic` will read after so many minutes, or infinity for None."""
    return math.inf if minutes is None else time.monotonic() + 60 * minutes


def omit_frozen_weights(checkpoint: dict[str, Any], rebuildable: Mapping[str, str]) -> None:
    """Make a checkpoint trainable-only: replace frozen weights by their digests.

    A frozen weight stays in if it has changed, as a teacher's does, or came from init_from.
    """
    if unchanged := tensors_with_digests(checkpoint["model_state_dict"], rebuildable):
        checkpoint["left_out"] = {key: rebuildable[key] for key in unchanged}
        for name in checkpoint.keys() & MODEL_STATES:
            kept = {k: v for k, v in checkpoint[name].items() if k not in unchanged}
            checkpoint[name] = with_versions(kept, versions_in(checkpoint[name]))


def restore_frozen_weights(
    checkpoint: dict[str, Any], ranks: Ranks, *sources: Callable[[], Mapping[str, Any]]
) -> None:
    """Complete a trainable-only checkpoint, from the first of these state dicts with each weight.

    Every rank must call this.
    """
    missing = checkpoint.pop("left_out", {})
    for source in sources:
        if not missing:
            return
        state = source()
        found = broadcast_outline(
            tensors_with_digests(state, missing) if ranks.is_main else {}, ranks
        )
        missing = {key: digest for key, digest in missing.items() if key not in found}
        for name in checkpoint.keys() & MODEL_STATES:
            checkpoint[name].update(found)
    if missing:
        raise UsageError(
            "The checkpoint leaves out frozen weights (checkpoint.trainable_only), and the "
            f"model's constructor no longer gives the same: {listed(list(missing), 4)}. "
            "Put back the code and the pretrained files with which the run began."
        )
