"""Ordinary research code, each piece with the loss as its user would write it in a plain loop."""

from support.research import fields, habits, libraries, losses, models  # noqa: F401
