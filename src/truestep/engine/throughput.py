"""How fast a run goes, and what it holds. No decision and no checkpoint depends on this."""

import resource
import sys
import time

import torch

from truestep.capabilities import ask
from truestep.engine.loader import Loader


class Throughput:
    def __init__(
        self, loader: Loader, device: torch.device, tokens_per_example: int | None
    ) -> None:
        self._loader, self._device, self._tokens_per_example = loader, device, tokens_per_example
        self.restart()

    def restart(self) -> None:
        self._since = time.perf_counter(), self._loader.examples_done, self._loader.seconds_waited

    def take(self) -> dict[str, float]:
        """The figures since the last time."""
        began, examples, waited = self._since
        self.restart()
        seconds = max(self._since[0] - began, 1e-9)
        rate = (self._loader.examples_done - examples) / seconds
        figures = {
            "time/examples_per_second": rate,
            "time/data_wait_share": (self._loader.seconds_waited - waited) / seconds,
            "time/peak_memory_mib": peak_bytes(self._device) / 2**20,
        }
        if self._tokens_per_example:
            figures["time/tokens_per_second"] = rate * self._tokens_per_example
        return {key: float(f"{value:.5g}") for key, value in figures.items()}


def peak_bytes(device: torch.device) -> int:
    """Of the device's own memory where it keeps count, and else of this process."""
    if count := ask(device, "max_memory_allocated"):
        return count
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
