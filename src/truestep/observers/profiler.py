"""debug=profile: torch.profiler over a few updates, and where their time goes."""

import json
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from functools import wraps
from pathlib import Path
from typing import Any

import torch

from truestep.engine.history import peak_bytes
from truestep.engine.loop import Trainer
from truestep.observer import Observer
from truestep.observers.debug import DebugConfig, WriteDetails
from truestep.utils.console import log
from truestep.utils.devices import ask
from truestep.utils.modules import replace_method
from truestep.utils.options import Count
from truestep.utils.randomness import CPU

WARM_UP = 3  # updates, in which kernels are chosen and workers start
TOP_OPERATORS = 10
ADVICE = {
    "data": "Raise data.num_workers, or do less in the dataset's __getitem__.",
    "forward": "Try precision=amp or trainer.compile=true.",
    "backward": "Try precision=amp or trainer.compile=true.",
    "optimizer": "A larger trainer.batch_size spreads that cost over more examples.",
}


class ProfileConfig(DebugConfig):
    updates: Count = 10

    def build(
        self, trainer: Trainer, folder: Path, write_details: WriteDetails, cleanup: ExitStack
    ) -> list[Observer]:
        if not trainer.model.ranks.is_main:
            return []
        return [Profiler(trainer, self.updates, folder / "profile", write_details, cleanup)]


class Profiler(Observer):
    """Profiles some updates after a warm-up, and logs the result when the run ends."""

    def __init__(
        self,
        trainer: Trainer,
        updates: int,
        folder: Path,
        write_details: WriteDetails,
        cleanup: ExitStack,
    ) -> None:
        self._trainer, self._updates, self._folder = trainer, updates, folder
        self._write_details = write_details
        self._device = trainer.model.ranks.device
        self._running = cleanup.enter_context(ExitStack())
        self._seconds: dict[str, float] = defaultdict(float)
        self._lines: list[str] = []

    def on_start(self, step: int, total_steps: int) -> None:
        self._first = step + max(0, min(WARM_UP, total_steps - step - self._updates))
        self._last = min(total_steps, self._first + self._updates)
        self.on_update(step)

    def on_update(self, step: int) -> None:
        if step == self._first < self._last:
            self._start_profiling()
        elif step == self._last > self._first:
            self._running.close()
            self._write_results()

    def _start_profiling(self) -> None:
        trainer = self._trainer
        self._time(trainer.loader, "read_next", "data")
        self._time(trainer.task, "forward", "forward")
        self._time(trainer.task, "loss", "forward")
        self._time(trainer, "optimize", "backward")  # less the other phases, which run inside it
        self._time(trainer.model, "measure", "optimizer")
        self._time(trainer.model, "clip", "optimizer")
        self._time(trainer.optimizer, "step", "optimizer")
        ask(self._device, "reset_peak_memory_stats")
        self._profile = torch.profiler.profile(profile_memory=True, acc_events=True)
        self._running.enter_context(self._profile)

    def _time(self, owner: Any, method: str, phase: str) -> None:
        """Count a method's time for a phase, by wrapping it, so that the loop needs no markers."""
        original = getattr(owner, method)

        @wraps(original)  # a scheduler warns if its mark on optimizer.step is gone
        def timed(*args: Any, **kwargs: Any) -> Any:
            if not self._trainer.model.module.training:
                return original(*args, **kwargs)
            with torch.profiler.record_function(f"truestep: {phase}"):
                began, counted_before = self._now(), sum(self._seconds.values())
                try:
                    return original(*args, **kwargs)
                finally:
                    in_inner_phases = sum(self._seconds.values()) - counted_before
                    self._seconds[phase] += self._now() - began - in_inner_phases

        replace_method(owner, method, timed, self._running)

    def _now(self) -> float:
        """Read the clock, once the device has caught up."""
        if self._device.type != "cpu":
            torch.get_device_module(self._device).synchronize()
        return time.perf_counter()

    def _write_results(self) -> None:
        """Write the trace, and sum up where the time went."""
        self._folder.mkdir(parents=True, exist_ok=True)
        trace = self._folder / "trace.json"
        self._profile.export_chrome_trace(str(trace))
        total, updates = sum(self._seconds[phase] for phase in ADVICE), self._last - self._first
        shares = {phase: self._seconds[phase] / total for phase in ADVICE}
        slowest = max(shares, key=shares.__getitem__)
        operators = self._top_operators(updates)
        each = f"{1e3 * total / updates:.2f} ms each under the profiler"
        phases = ", ".join(f"{phase} {share:.0%}" for phase, share in shares.items())
        sentences = [
            f"Profile of {updates} updates, {each}: {phases}.",
            f"The bottleneck is {slowest}, with {shares[slowest]:.0%} of the time. "
            f"{ADVICE[slowest]}",
            f"Top operators: {', '.join(operator[0] for operator in operators[:4])}.",
            self._peak_memory(trace),
        ]
        details = {"shares": shares, "sentences": sentences, "operators": operators}
        self._write_details("profile", details)
        self._lines = [*sentences, f"Chrome trace: {trace}"]

    def _top_operators(self, updates: int) -> list[list[str]]:
        """Return the costliest operators' names, with their milliseconds and calls per update."""
        averages = self._profile.key_averages()
        events = [event for event in averages if "::" in event.key or event.key.startswith("gloo")]
        has_device_times = any(event.self_device_time_total for event in events)
        field = "self_device_time_total" if has_device_times else "self_cpu_time_total"
        events.sort(key=lambda event: -getattr(event, field))
        return [
            [e.key, f"{getattr(e, field) / 1e3 / updates:.3f}", f"{e.count / updates:g}"]
            for e in events[:TOP_OPERATORS]
        ]

    def _peak_memory(self, trace: Path) -> str:
        if on_device := ask(self._device, "max_memory_allocated"):
            return f"Peak memory on the GPU: {on_device / 2**20:,.1f} MiB."
        events = json.loads(trace.read_bytes())["traceEvents"]
        allocated = [e["args"]["Total Allocated"] for e in events if e.get("name") == "[memory]"]
        peak = max(allocated, default=0)
        return (
            f"Peak memory: {peak / 2**20:,.1f} MiB of tensors made in these updates; "
            f"{peak_bytes(CPU) / 2**20:,.0f} MiB for the process."
        )

    def on_end(self, summary: Mapping[str, Any]) -> None:
        for line in self._lines:
            log.info(line)
