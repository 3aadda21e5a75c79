"""When a run logs, evaluates, saves and stops."""

import math
import time
from dataclasses import dataclass, field

from truestep.engine.ranks import Ranks
from truestep.errors import Interrupted
from truestep.signals import StopRequest


@dataclass
class Pace:
    total_steps: int
    log_every: int
    eval_every: int
    save_every_steps: int | None = None
    save_every_minutes: float | None = None
    max_minutes: float | None = None
    ranks: Ranks = field(default_factory=Ranks)
    stop: StopRequest = field(default_factory=StopRequest)

    def __post_init__(self) -> None:
        self._deadline = _after(self.max_minutes)
        self._next_save = _after(self.save_every_minutes)

    def logs_at(self, step: int) -> bool:
        return step % self.log_every == 0 or step == self.total_steps

    def evaluates_at(self, step: int) -> bool:
        return step % self.eval_every == 0 or step == self.total_steps

    def agree_on_save_or_stop(self, step: int) -> bool:
        """Whether a save is due. Raises Interrupted, on all ranks at once, if one wants to stop."""
        if step == self.total_steps:
            return False
        now = time.monotonic()
        signalled, late, save = self.ranks.any(
            bool(self.stop), now >= self._deadline, now >= self._next_save
        )
        if signalled:
            raise self.stop.interruption()
        if late:
            raise Interrupted(f"reached trainer.max_minutes={self.max_minutes:g}")
        if save:
            self._next_save = _after(self.save_every_minutes)
        return save or (self.save_every_steps is not None and step % self.save_every_steps == 0)


def _after(minutes: float | None) -> float:
    return math.inf if minutes is None else time.monotonic() + 60 * minutes
