"""All that is inferred about a user's objects. Start at `plan.py`."""
