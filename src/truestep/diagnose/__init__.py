"""Checks before training, the doctor, and explanations after a failure."""
