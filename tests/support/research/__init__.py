"""Ordinary research code, each piece with the loss that its user would write by hand."""

from support.research import fields, habits, libraries, losses, models  # noqa: F401
