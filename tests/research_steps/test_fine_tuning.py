"""Small checkpoints, and the ways in from safetensors and out to Hugging Face's classes."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from support import TINY, assert_same_run, largest_difference, pretrained, steps

SMALL = "checkpoint.trainable_only=true"
FROZEN = ("data.points=120", "trainer.batch_size=16", "trainer.epochs=3")
FROZEN += ("model._target_=support.pretrained.on_a_backbone", "model.freeze=[backbone]")


@pytest.fixture(autouse=True)
def _backbone():
    torch.save(torch.nn.Linear(2, 8).state_dict(), "backbone.pt")


def test_frozen_weights_are_left_out_and_come_back(train, resume, at_step, cli):
    common = (*FROZEN, "trainer.ema_decay=0.5")
    full, small = train(*common), train(*common, SMALL)
    kept = {"head.weight", "head.bias"}
    assert small.weights.keys() == small.checkpoint("best")["ema_state_dict"].keys() == kept
    assert small.lines == full.lines and small.summary["test"] == full.summary["test"]
    assert cli("evaluate", small.path) == cli("evaluate", full.path)
    at_step(8)
    assert_same_run(resume(train(*common, SMALL, expect=75)), small)
    first, second = (train(*FROZEN, f"init_from={run.path}") for run in (small, full))
    assert largest_difference(first.weights, second.weights) == 0


def test_a_constructor_that_has_changed_is_noticed(train, resume, refused, cli):
    run = train(*FROZEN, SMALL)
    torch.save(torch.nn.Linear(2, 8).state_dict(), "backbone.pt")
    for output in (
        resume(run, "trainer.epochs=4", expect=2).output,
        cli("evaluate", run.path, expect=2),
    ):
        assert "no longer gives the same: backbone.weight, backbone.bias" in output
    assert "backbone.weight  missing" in refused(*FROZEN, f"init_from={run.path}")
    assert run.summary["status"] == "finished"


@pytest.mark.slow
def test_frozen_weights_that_the_constructor_does_not_give_stay_in(train):
    unseeded = train(*FROZEN, SMALL, "+model.unseeded_bias=true")
    assert list(unseeded.checkpoint()["left_out"]) == ["backbone.weight"]
    loaded = train(*FROZEN, SMALL, f"init_from={train(*FROZEN[:-1]).path}")
    assert "left_out" not in loaded.checkpoint() and "backbone.weight" in loaded.weights
    moved = steps.fit("teacher", "teacher", {"checkpoint.trainable_only": True})
    steps.assert_parity(moved, "teacher")


@pytest.mark.slow
def test_the_best_checkpoint_is_tested_although_a_frozen_weight_changed_after_it(train):
    common = (*FROZEN, "task._target_=support.pretrained.SpoilsTheBackbone")
    full, small = train(*common), train(*common, SMALL)
    assert "left_out" in small.checkpoint("best") and "backbone.weight" in small.weights
    assert small.summary["test"] == full.summary["test"]


def language_model(kind):
    code = {"data": "tokens", "model": kind}
    targets = [f"{group}._target_=support.pretrained.{name}" for group, name in code.items()]
    return (*targets, "task=model_loss", "trainer.max_steps=3", "optimizer.lr=0.05")


def logits(model):
    return model.eval()(input_ids=torch.arange(6)[None]).logits


def test_from_pretrained_loads_the_export_and_init_from_its_file(train, cli):
    from transformers import AutoModelForCausalLM

    run = train(*language_model("gpt2"), "trainer.ema_decay=0.5")
    for _ in range(2):  # the second replaces the first
        assert "GPT2LMHeadModel.from_pretrained" in cli(
            "export", run.path, "--format=hf", "--out=hf"
        )
    trained = pretrained.gpt2()
    trained.load_state_dict(run.checkpoint("best")["ema_state_dict"])
    assert logits(AutoModelForCausalLM.from_pretrained("hf")).equal(logits(trained))
    # The file has the tied head and embedding once.
    again = train(*language_model("gpt2"), "init_from=hf", "optimizer.lr=0")
    assert largest_difference(again.weights, trained.state_dict()) == 0


@pytest.mark.slow
def test_an_export_that_would_lose_weights_is_refused(train, cli):
    def message(*overrides, out="hf"):
        return cli("export", train(*overrides).path, "--format=hf", f"--out={out}", expect=2)

    assert "has no save_pretrained" in message(*TINY)
    assert "ln_f.weight, so it was not written" in message(*language_model("lora_and_a_norm"))
    assert not list(Path().glob("*hf*"))
    assert "Name a new one" in message(*language_model("gpt2"), out=".")


def test_a_safetensors_file_that_does_not_fit_is_named(refused):
    save_file({"head.bias": torch.zeros(3), "other": torch.zeros(1)}, "weights.safetensors")
    assert "init_partial=true to load the 1 that fit" in refused("init_from=weights.safetensors")
    Path("cut.safetensors").write_bytes(Path("weights.safetensors").read_bytes()[:-3])
    assert "cut.safetensors is damaged" in refused("init_from=cut.safetensors")
