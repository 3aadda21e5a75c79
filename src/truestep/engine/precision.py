"""Autocast and, for fp16, the gradient scaler."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from truestep.errors import UsageError
from truestep.utils.console import log
from truestep.utils.devices import DTYPES
from truestep.utils.options import Applied, Option
from truestep.utils.randomness import CPU

# Gradients that overflow even when scaled down a thousandfold are not fp16's fault.
LOWEST_SCALE = 2.0**-10


class PrecisionConfig(Option):
    name: Applied[str]

    def may_overflow(self, device: torch.device) -> bool:
        return self.format_on(device) == "fp16"

    def format_on(self, device: torch.device) -> str:
        return fastest_format(device) if self.name == "amp" else self.name

    def build(self, device: torch.device) -> "Precision":
        supports_bf16 = getattr(torch.get_device_module(device), "is_bf16_supported", lambda: True)
        if self.name == "bf16" and not supports_bf16():
            raise UsageError("This GPU can't compute in bf16. Use precision=fp16 or precision=amp.")
        if self.name == "amp" and fastest_format(device) == "fp32":
            log.info(
                f"precision=amp is fp32 here: no 16-bit format is faster on this {device.type}."
            )
        return Precision(self.format_on(device), device)


def fastest_format(device: torch.device) -> str:
    """Return the fastest float format that the device computes natively."""
    if has_bf16(device):
        return "bf16"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0):
        return "fp16"
    return "fp32"


def has_bf16(device: torch.device) -> bool:
    """Return whether the device has bf16 in hardware. Emulated, it is much slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and _cpu_has_bf16()


def _cpu_has_bf16() -> bool:
    # Private, since torch 2.9 has no public way to ask.
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


class Precision:
    """The float format of training. With fp16, it also scales the loss."""

    def __init__(
        self, name: str = "fp32", device: torch.device = CPU, initial_scale: float = 2.0**16
    ) -> None:
        self.name = name
        self.may_overflow = name == "fp16"
        self._device_type = device.type
        self._scaler = torch.GradScaler(device.type, initial_scale) if self.may_overflow else None

    def autocast(self) -> AbstractContextManager[Any]:
        if self.name == "fp32":
            return nullcontext()
        return torch.autocast(self._device_type, DTYPES[self.name])

    def scale(self, loss: Tensor) -> Tensor:
        return self._scaler.scale(loss) if self._scaler else loss

    def unscale(self, optimizer: torch.optim.Optimizer) -> None:
        if self._scaler:
            self._scaler.unscale_(optimizer)

    def lower_scale(self) -> bool:
        """Lower the scale after an overflow. Return False if it can't go any lower."""
        if not self._scaler or (scale := self._scaler.get_scale()) <= LOWEST_SCALE:
            return False
        self._scaler.update()
        # The overflow may be in the norm or on another rank, where this scaler doesn't see it.
        lowered = {"scale": scale * self._scaler.get_backoff_factor(), "_growth_tracker": 0}
        self._scaler.load_state_dict(self._scaler.state_dict() | lowered)
        return True

    def accept_scale(self) -> None:
        """Tell the scaler that this update was finite, so that it may grow the scale."""
        if self._scaler:
            self._scaler.update()

    def go_back_to(self, state: dict[str, Any]) -> None:
        """Forget an update, whether or not it got as far as `accept_scale`."""
        if self._scaler:
            self._scaler.update(float(state["scale"]))
            self._scaler.load_state_dict(state)

    def state_dict(self) -> dict[str, Any]:
        return self._scaler.state_dict() if self._scaler else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._scaler and state:
            self._scaler.load_state_dict(state)
