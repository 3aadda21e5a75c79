"""One run, from claiming its folder to recording its outcome. Start at `runner.py`."""
