"""debug=profile: torch.profiler over a few updates, and where their time goes."""

import json
import logging
import resource
import sys
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from truestep.contracts import Observer
from truestep.engine.loop import Trainer
from truestep.observers.debug_config import DebugConfig, WriteDetails
from truestep.options import Count

log = logging.getLogger(__name__)

WARM_UP = 3  # updates, in which kernels are chosen and workers start
TOP_OPERATORS = 10
MENDS = {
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
        self._seconds: Counter[str] = Counter()
        self._lines: list[str] = []

    def on_start(self, step: int, total_steps: int) -> None:
        self._first = step + max(0, min(WARM_UP, total_steps - step - self._updates))
        self._last = min(total_steps, self._first + self._updates)
        self.on_update(step)

    def on_update(self, step: int) -> None:
        if step == self._first < self._last:
            self._begin()
        elif step == self._last > self._first:
            self._running.close()
            self._conclude()

    def _begin(self) -> None:
        trainer = self._trainer
        self._time(trainer.loader, "take", "data")
        self._time(trainer.task, "forward", "forward")
        self._time(trainer.task, "loss", "forward")
        self._time(trainer, "backward", "passes")
        for owner, method in (
            (trainer.model, "measure"),
            (trainer.model, "clip"),
            (trainer.optimizer, "step"),
        ):
            self._time(owner, method, "optimizer")
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        self._profile = self._running.enter_context(
            torch.profiler.profile(profile_memory=True, acc_events=True)
        )

    def _time(self, owner: Any, method: str, phase: str) -> None:
        """Wrap a method of one object, so that the loop itself needs no markers."""
        original, was_own = getattr(owner, method), method in vars(owner)

        def timed(*args: Any, **kwargs: Any) -> Any:
            if not self._trainer.model.bare.training:
                return original(*args, **kwargs)
            with torch.profiler.record_function(f"truestep: {phase}"):
                began = self._now()
                result = original(*args, **kwargs)
                self._seconds[phase] += self._now() - began  # type: ignore[assignment]
            return result

        setattr(owner, method, timed)
        self._running.callback(
            lambda: setattr(owner, method, original) if was_own else delattr(owner, method)
        )

    def _now(self) -> float:
        if self._device.type != "cpu":
            torch.get_device_module(self._device).synchronize()
        return time.perf_counter()

    def _conclude(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        trace = self._folder / "trace.json"
        self._profile.export_chrome_trace(str(trace))
        self._seconds["backward"] = self._seconds["passes"] - self._seconds["forward"]
        total, updates = sum(self._seconds[phase] for phase in MENDS), self._last - self._first
        shares = {phase: self._seconds[phase] / total for phase in MENDS}
        slowest = max(shares, key=shares.__getitem__)
        field = "self_device_time_total" if self._device.type == "cuda" else "self_cpu_time_total"
        events = [
            e for e in self._profile.key_averages() if "::" in e.key or e.key.startswith("gloo")
        ]
        events.sort(key=lambda event: -getattr(event, field))
        operators = [
            [e.key, f"{getattr(e, field) / 1e3 / updates:.3f}", f"{e.count / updates:g}"]
            for e in events[:TOP_OPERATORS]
        ]
        self._lines = [
            f"Profile of {updates} updates, {1e3 * total / updates:.2f} ms each under the "
            "profiler: "
            + ", ".join(f"{phase} {share:.0%}" for phase, share in shares.items())
            + ".",
            f"The bottleneck is {slowest}, with {shares[slowest]:.0%} of the time. "
            f"{MENDS[slowest]}",
            f"Top operators: {', '.join(operator[0] for operator in operators[:4])}.",
            self._peak_memory(trace),
        ]
        self._write_details(
            "profile", {"shares": shares, "sentences": self._lines, "operators": operators}
        )
        self._lines = [*self._lines, f"Chrome trace: {trace}"]

    def _peak_memory(self, trace: Path) -> str:
        if self._device.type == "cuda":
            return f"Peak memory on the GPU: {torch.cuda.max_memory_allocated() / 2**20:,.1f} MiB."
        events = json.loads(trace.read_bytes())["traceEvents"]
        peak = max(
            (e["args"]["Total Allocated"] for e in events if e.get("name") == "[memory]"), default=0
        )
        process = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (
            20 if sys.platform == "darwin" else 10
        )
        return (
            f"Peak memory: {peak / 2**20:,.1f} MiB of tensors made in these updates; "
            f"{process:,.0f} MiB for the process."
        )

    def on_end(self, summary: Mapping[str, Any]) -> None:
        for line in self._lines:
            log.info(line)
