"""Going back to the start of an update, to try it again or to replay it."""

import math

import torch

from truestep.engine.history import Outcome
from truestep.engine.phases import Phase
from truestep.engine.running_state import RunningState
from truestep.errors import Diverged, listed
from truestep.randomness import CPU


class NotFinite(Diverged):
    """A loss or gradient is not finite. The weights are still those that gave it."""

    def __init__(self, step: int, phase: Phase, outcome: Outcome) -> None:
        when = f"At step {step}, in the phase {phase.name}," if phase.name else f"At step {step}"
        what = "gradient is not finite"
        if not math.isfinite(outcome.loss):
            what = f"loss is not finite ({outcome.loss})"
        if terms := [name for name, value in outcome.terms.items() if not math.isfinite(value)]:
            what += f", through its term {listed(terms)}"
        super().__init__(f"{when} the {what}.")
        self.phase = phase


class Rewind:
    """Keeps what a forward pass changes: torch's generators and, if it is given, running state."""

    def __init__(self, device: torch.device, running: RunningState | None) -> None:
        self._device, self._running = device, running
        self.mark()

    def mark(self) -> None:
        self._cpu_state = torch.default_generator.get_state()
        if self._device != CPU:
            self._device_state = torch.get_device_module(self._device).get_rng_state(self._device)
        if self._running:
            self._captured = self._running.capture()

    def restore(self) -> None:
        torch.default_generator.set_state(self._cpu_state)
        if self._device != CPU:
            torch.get_device_module(self._device).set_rng_state(self._device_state, self._device)
        if self._running:
            self._running.restore(self._captured)
