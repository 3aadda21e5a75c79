"""The copy of the user's code that a run or a sweep keeps. Nothing here imports torch."""
