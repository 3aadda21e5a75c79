"""Choosing parameters by name."""

from collections.abc import Collection
from fnmatch import fnmatchcase

from truestep.errors import UsageError, did_you_mean, listed


def select(pattern: str, names: Collection[str], key: str) -> list[str]:
    """The names that match a shell-style pattern, or lie in a module that does. Never none."""
    found = [n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")]
    if not found:
        raise UsageError(
            f"{key}: the pattern {pattern!r} matches no parameter.{did_you_mean(pattern, names)} "
            f"There are {listed(list(names), 12)}."
        )
    return found
