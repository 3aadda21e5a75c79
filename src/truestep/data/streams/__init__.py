"""A user's IterableDataset, read so that ranks, workers and resuming change no example."""
