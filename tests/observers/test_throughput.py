import json
from pathlib import Path

import pytest

from support import own


def timed_lines(run):
    lines = map(json.loads, (run.path / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if "train/loss" in line]


def test_the_speeds_add_up_to_the_examples_and_the_pauses(train):
    data = (*own("data", "Noisy", size=50, pause=0.005), "data.val_fraction=0")
    (line,) = timed_lines(train(*data, "trainer.batch_size=16", "trainer.epochs=2"))
    assert round(line["time/examples_per_second"] * line["time/seconds"], -1) == 100
    assert 0.45 <= line["time/data_wait_share"] * line["time/seconds"] <= line["time/seconds"]
    assert 100 < line["time/peak_memory_mib"] < 100_000


def test_text_is_counted_in_tokens_too(train):
    Path("text.txt").write_text("to be or not to be " * 30)
    small = ("model=gpt", "model.depth=1", "model.width=8", "data.context=8", "trainer.max_steps=2")
    (line,) = timed_lines(train("data=text", "data.path=text.txt", *small))
    expected = 8 * line["time/examples_per_second"]
    assert line["time/tokens_per_second"] == pytest.approx(expected, rel=1e-3)
