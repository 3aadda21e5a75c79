"""The checks before training, which a sweep's trials share where they would find the same."""

from typing import Any

from truestep.diagnose.preflight import preflight
from truestep.diagnose.probe import Probe
from truestep.run.job import Job

_found: dict[str, tuple[list[str], int | None]] = {}  # by the config that was checked


def examined(job: Job, probe: Probe) -> tuple[list[str], int | None]:
    """The checks' warnings, and the work of a pass. Neither depends on the optimizer."""
    config = job.config
    unseen: Any = {"optimizer": True, "scheduler": True, "trainer": {"clip_norm"}}
    key = repr(config.model_dump(exclude=unseen))
    known = _found if job.sweep else {}
    if key not in known:
        warnings = preflight(probe, config.trainer.monitor, config.trainer.checks)
        known[key] = warnings, probe.work() if config.trainer.threads == "auto" else None
    return known[key]


def forget_checks() -> None:
    """The next sweep in this process may have other code or data under the same names."""
    _found.clear()
