import os
import runpy
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

from support import ROOT, pretrained
from support.tables import write_clean

EXAMPLES = ROOT / "examples"


@pytest.fixture
def beside_the_examples(monkeypatch):
    monkeypatch.chdir(EXAMPLES)


def test_own_model(train, tmp_path, beside_the_examples):
    data = ("data=csv", f"data.path={write_clean(tmp_path / 'birds.csv')}", "data.target=species")
    run = train(*data, "model=custom", "model._target_=own_model.ResidualNet", "+model.width=32")
    assert run.summary["best"]["val/accuracy"] > 0.9 and len(run.weights["entry.weight"]) == 32


@pytest.mark.slow
def test_sequences(train, cli, beside_the_examples):
    assert train("experiment=sequences").summary["test"]["test/accuracy"] > 0.98
    assert "Healthy" in cli("doctor", "experiment=sequences")


@pytest.fixture
def fashion(tmp_path):
    """Files like Fashion-MNIST's, with a bright stripe where the class says."""
    for split, size in (("train", 200), ("t10k", 20)):
        labels = np.arange(size, dtype="u1") % 10
        images = np.random.default_rng(0).integers(60, size=(size, 28, 28), dtype="u1")
        images[np.arange(size), 2 * labels + 4] = 255
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (tmp_path / f"{split}-{name}-ubyte").write_bytes(header + array.tobytes())
    return f"data.path={tmp_path}", "data.val_fraction=0.2", "model.width=8"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "falling", "shown"),
    [
        ("vae", "val/reconstruction", "Samples: from the prior"),
        ("diffusion", "val/loss", "Samples: four of each class"),
        ("gan", "train/discriminator", "Samples: four of each class"),
        ("simclr", "train/loss", "neighbour_accuracy"),
    ],
)
def test_on_images(train, fashion, beside_the_examples, name, falling, shown):
    short = ("trainer.max_steps=20", "trainer.eval_every=10", "trainer.batch_size=16")
    run = train(f"experiment={name}", *fashion, *short, "trainer.threads=1", report=True)
    first, last = run.logged(falling)
    assert last < first and not run.summary["warnings"]
    assert shown in (run.path / "report.html").read_text()


@pytest.mark.slow
def test_lora(train, cli, tmp_path, beside_the_examples):
    from peft import PeftModel
    from tokenizers import ByteLevelBPETokenizer
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    base, play = tmp_path / "base", tmp_path / "play.txt"
    play.write_text("\n\n".join(f"{'AB'[i % 2]}:\nNay, {i % 7} times nay." for i in range(60)))
    (trained := ByteLevelBPETokenizer()).train([str(play)], 300, special_tokens=["<end>"])
    PreTrainedTokenizerFast(tokenizer_object=trained, eos_token="<end>").save_pretrained(base)
    pretrained.gpt2(300).save_pretrained(base)
    overrides = (f"data.path={play}", f"model.pretrained={base}", "data.held_out=8")
    overrides += ("trainer.max_steps=10", "trainer.eval_every=5", "optimizer.lr=0.05")
    run = train("experiment=lora", *overrides, report=True)
    assert run.logged("val/loss")[1] < run.logged("val/loss")[0] and not run.summary["warnings"]
    assert "ROMEO" in (run.path / "report.html").read_text()
    assert all("lora_" in key for key in run.weights)

    cli("export", run.path, "--format=hf", f"--out={tmp_path / 'adapter'}")
    loaded = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(base), tmp_path / "adapter"
    )
    ours = runpy.run_path("lora.py")["with_adapter"](base, 8).eval()
    tokens = torch.arange(20)[None]
    before = ours(tokens).logits
    ours.load_state_dict(run.checkpoint("best")["model_state_dict"], strict=False)
    assert loaded(tokens).logits.equal(ours(tokens).logits) and not before.equal(
        ours(tokens).logits
    )
    assert (tmp_path / "adapter/tokenizer.json").exists()


@pytest.mark.slow
def test_notebook():
    cell = runpy.run_path(str(EXAMPLES / "notebook.py"))
    assert (
        cell["result"].test["test/rmse"] < 0.05
        and Path(cell["result"].folder, "report.html").exists()
    )


@pytest.mark.slow
@pytest.mark.skipif(
    not (os.environ.get("TRUESTEP_LONG_TESTS") and find_spec("transformers")),
    reason="downloads DistilBERT: install transformers and set TRUESTEP_LONG_TESTS=1",
)
def test_fine_tune(train, beside_the_examples):
    assert train("experiment=fine_tune").summary["best"]["val/accuracy"] > 0.9
