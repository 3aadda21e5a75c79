import json
import math
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

from support import assert_same_run, largest_difference
from truestep.data.text import Windows
from truestep.models.gpt import GPT, GPTConfig

TEXT = "the <b>quick</b> brown fox jumps over the lazy dög.\n" * 40
SMALL = (
    "data=text",
    "model=gpt",
    "model.depth=1",
    "model.width=32",
    "data.context=16",
    "trainer.batch_size=16",
)


def test_evaluation_scores_every_token_but_the_first_once():
    windows = Windows(np.arange(23), 5)
    batch = windows.fetch(torch.arange(len(windows)), 0)
    counted = batch.targets != -100
    assert batch.targets[counted].tolist() == list(range(1, 23))
    assert torch.equal(batch.inputs[counted] + 1, batch.targets[counted])


def test_training_windows_are_full_and_move():
    windows = Windows(np.arange(23), 5, moving=True)
    batches = [windows.fetch(torch.arange(len(windows)), seed) for seed in range(5)]
    assert all(torch.equal(batch.inputs + 1, batch.targets) for batch in batches)
    assert {int(batch.inputs[0, 0]) for batch in batches} == set(range(5))


def test_a_character_model_learns_reports_and_continues(train, cli, refused):
    Path("text.txt").write_text(
        unicodedata.normalize("NFD", TEXT), encoding="utf-16", newline="\r\n"
    )
    run = train(
        *SMALL, "data.path=text.txt", "optimizer=muon", "trainer.max_steps=150", report=True
    )
    best, characters = run.summary["best"], sorted(set(TEXT))
    model = GPT(GPTConfig(name="gpt", depth=1, width=32), 16, len(characters))
    model.load_state_dict(run.checkpoint("best")["model_state_dict"])
    ids = torch.tensor([characters.index(c) for c in TEXT[int(0.9 * len(TEXT)) :]])
    logits = torch.cat([model(window[None])[0] for window in ids[:-1].split(16)])
    assert best["val/loss"] == pytest.approx(
        functional.cross_entropy(logits, ids[1:]).item(), rel=1e-4
    )
    assert (
        best["val/perplexity"] == pytest.approx(math.exp(best["val/loss"]))
        and best["val/loss"] < 0.3
    )
    assert "&lt;b&gt;quick&lt;/b&gt;" in (run.path / "report.html").read_text()

    cli("predict", run.path, "brown fox ", "--out", "more.txt", "--length", 14, "--temperature", 0)
    assert Path("more.txt").read_text() == "brown fox jumps over the"
    assert "'Z' was not in the text" in cli(
        "predict", run.path, "Zoo", "--out", "more.txt", expect=2
    )
    assert json.loads(cli("evaluate", run.path, "--data", "text.txt", "--json"))["test/loss"] < 0.3
    assert "needs a language model" in refused("data=text", "data.path=text.txt")


def test_token_files(train, refused):
    ids = (np.arange(999) * 7 % 31).astype("u2")
    ids.tofile("ids.bin")
    np.save("ids.npy", ids.astype("i4"))
    common = (*SMALL, "optimizer=sgd", "trainer.max_steps=6")
    run = train(*common, "data.path=ids.bin")
    assert largest_difference(run.weights, train(*common, "data.path=ids.npy").weights) == 0
    assert_same_run(run, train(*common, "data.path=ids.bin", "data.num_workers=1"))
    assert (
        largest_difference(
            run.weights, train(*common, "data.path=ids.bin", "trainer.micro_batch_size=3").weights
        )
        < 1e-5
    )
    assert "is 30, outside 0 to 19" in refused(*SMALL, "data.path=ids.bin", "data.vocab_size=20")
