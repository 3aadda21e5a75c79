"""The plan and the checks, which a sweep's trials share where they would find the same."""

from typing import Any

from truestep.adapters.plan import Plan
from truestep.distributed.ranks import Ranks
from truestep.doctor.preflight import Preflight
from truestep.run.components import Objects, check_objects, infer_plan
from truestep.run.job import Job

_found: dict[str, tuple[Plan, Preflight]] = {}  # by the config that was checked


def plan_and_check(
    job: Job, objects: Objects, stored: Plan | None, ranks: Ranks
) -> tuple[Plan, Preflight]:
    """Infer the plan, and check the objects as they follow it. Every rank must call this."""
    config = job.config
    unseen: Any = {"scheduler": True, "trainer": {"clip_norm"}}
    unseen["optimizer"] = {"lr"} if "optimizer" in config.custom_options() else True
    key = repr((config.model_dump(exclude=unseen), stored))
    known = _found if job.sweep else {}
    if key not in known:
        plan = infer_plan(config, objects, ranks, stored)
        resuming = stored is not None
        checked = check_objects(config, objects.following(plan), plan, ranks, resuming=resuming)
        known[key] = plan, checked
    return known[key]


def forget_checks() -> None:
    """Empty the cache: the next sweep may have other code or data under the same names."""
    _found.clear()
