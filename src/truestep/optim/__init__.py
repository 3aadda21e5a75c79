"""The optimizers and learning-rate schedulers that a config can choose."""
