"""Emptying the cache of plans."""

from truestep.run.components import plan_cache


def forget_checks() -> None:
    plan_cache.clear()
