"""The base class of all that watches a run."""

from collections.abc import Mapping
from typing import Any


class Observer:
    """Watches a run on rank 0. It must not change weights or draw random numbers.

    Example:
        class PrintLines(truestep.Observer):
            def on_record(self, record):
                print(record)
    """

    def on_start(self, step: int, total_steps: int) -> None:
        """Training begins, or resumes, with `step` updates done."""

    def on_update(self, step: int) -> None:
        """An update is done. The model still holds its gradients."""

    def on_record(self, record: Mapping[str, Any]) -> None:
        """A line of metrics.jsonl is complete."""

    def on_end(self, summary: Mapping[str, Any]) -> None:
        """The run has ended, in whatever way. `summary` is what summary.json holds."""
