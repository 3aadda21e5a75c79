"""Going back to the start of an update, to try it again or to replay it."""

import math

import torch
from torch import nn

from truestep.contracts import Batch
from truestep.errors import Diverged
from truestep.randomness import CPU


class NotFinite(Diverged):
    """An update's loss or gradient is not finite. The weights are still those before it."""

    def __init__(self, step: int, loss: float, micro_batches: list[Batch]) -> None:
        what = "gradient is not finite" if math.isfinite(loss) else f"loss is not finite ({loss})"
        super().__init__(f"At step {step} the {what}.")
        self.step = step
        self.micro_batches = micro_batches


class Rewind:
    """Keeps what a forward pass changes: torch's generators and, if tries may repeat, buffers."""

    def __init__(self, model: nn.Module, device: torch.device, *, with_buffers: bool) -> None:
        self._device = device
        self._model = model if with_buffers and list(model.buffers()) else None
        self._buffers: dict[str, torch.Tensor] = {}
        self.mark()

    def mark(self) -> None:
        self._cpu_state = torch.default_generator.get_state()
        if self._device != CPU:
            self._device_state = torch.get_device_module(self._device).get_rng_state(self._device)
        if self._model is not None:
            self._buffers = {name: buffer.clone() for name, buffer in self._model.named_buffers()}

    def restore(self) -> None:
        torch.default_generator.set_state(self._cpu_state)
        if self._device != CPU:
            torch.get_device_module(self._device).set_rng_state(self._device_state, self._device)
        if self._model is not None:
            for name, buffer in self._model.named_buffers():
                if name in self._buffers and buffer.shape == self._buffers[name].shape:
                    buffer.copy_(self._buffers[name])
