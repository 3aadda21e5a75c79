import pytest
import torch

from support import TINY, largest_difference

STILL = (*TINY, "optimizer.lr=0", "seed=5")


@pytest.mark.parametrize(
    "source", ["run", "checkpoint", "", "module.", "_orig_mod.", "module._orig_mod."]
)
def test_weights_come_from_a_run_a_checkpoint_or_a_state_dict(train, source):
    donor = train(*TINY)
    weights = donor.checkpoint("best")["model_state_dict"]
    torch.save({source + key: value for key, value in weights.items()}, "plain.pt")
    path = {"run": donor.path, "checkpoint": donor.path / "checkpoints/best.pt"}.get(
        source, "plain.pt"
    )
    run = train(*STILL, f"init_from={path}")
    assert largest_difference(run.weights, weights) == 0 and run.lines[0]["step"] == 6


def test_keys_that_do_not_fit_are_listed_and_need_consent(train, refused):
    donor = train(*TINY, "model.depth=3", "data.arms=4")
    other = (*STILL, "model.norm=layer", f"init_from={donor.path}")
    rows = [line.split() for line in refused(*other).splitlines()]
    assert ["head.bias", "mis-shaped", "[3]", "[4]"] in rows
    assert ["hidden.0.1.weight", "missing", "[8]"] in rows
    assert ["hidden.2.0.bias", "unexpected", "[8]"] in rows
    run = train(*other, "init_partial=true")
    assert torch.equal(
        run.weights["hidden.1.0.weight"],
        donor.checkpoint("best")["model_state_dict"]["hidden.1.0.weight"],
    )


def test_freezing(train, refused):
    donor = train(*TINY, "model.norm=batch")
    before = donor.checkpoint("best")["model_state_dict"]
    run = train(
        *TINY, "model.norm=batch", f"init_from={donor.path}", "model.freeze=[hidden.0,'h*d.bias']"
    )
    unchanged = {key for key in before if torch.equal(before[key], run.weights[key])}
    assert unchanged == {key for key in before if key.startswith("hidden.0.")} | {"head.bias"}
    assert "matches no parameter" in refused("model.freeze=backbone")
    assert "no parameter to train" in refused("model.freeze=*")
