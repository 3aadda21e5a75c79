import pytest
import torch

from support import TINY, largest_difference
from support.hydra_cache import cached_hydra  # noqa: F401

STILL = (*TINY, "optimizer.lr=0", "seed=5")


@pytest.mark.slow
def test_weights_come_from_a_run_a_checkpoint_or_a_state_dict(train):
    donor = train(*TINY)
    weights = donor.checkpoint("best")["model_state_dict"]
    sources = [donor.path, donor.path / "checkpoints/best.pt"]
    for prefix in ("", "module.", "_orig_mod.", "module._orig_mod."):
        sources.append(f"{prefix}plain.pt")
        torch.save({prefix + key: value for key, value in weights.items()}, sources[-1])
    for source in sources:
        run = train(*STILL, "trainer.epochs=1", f"init_from={source}")
        assert largest_difference(run.weights, weights) == 0 and run.lines[0]["step"] == 6, source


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
