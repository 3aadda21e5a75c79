"""The checks before training, which a sweep's trials share where they would find the same."""

from typing import Any

from truestep.adapters.model_usage import PassSize, measure_pass
from truestep.adapters.probe import Probe
from truestep.distributed.ranks import Ranks
from truestep.doctor.preflight import preflight
from truestep.run.job import Job

_found: dict[str, tuple[list[str], PassSize]] = {}  # by the config that was checked


def examined(job: Job, probe: Probe, ranks: Ranks) -> tuple[list[str], PassSize]:
    """Collective: the warnings, and the size of a pass. Neither depends on the optimizer."""
    unseen: Any = {"optimizer": True, "scheduler": True, "trainer": {"clip_norm"}}
    key = repr(job.config.model_dump(exclude=unseen))
    known = _found if job.sweep else {}
    if key not in known:
        # The whole model's gradient is more than a rank of a sharded run should ever hold.
        takes_part = ranks.is_main or job.config.distributed.name != "fsdp"
        known[key] = ranks.from_main(_examine(job, probe) if takes_part else ([], PassSize()))
    return known[key]


def _examine(job: Job, probe: Probe) -> tuple[list[str], PassSize]:
    settings = job.config.trainer
    warnings = preflight(probe, settings.monitor, settings.checks)
    is_needed = "auto" in (settings.threads, settings.eval_batch_size)
    return warnings, measure_pass(probe) if is_needed else PassSize()


def forget_checks() -> None:
    """The next sweep in this process may have other code or data under the same names."""
    _found.clear()
