"""The former name of support.parity, for the tests that still import it."""

from support.parity import CASES, StopAt, fit, overrides_for  # noqa: F401
