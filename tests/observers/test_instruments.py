import json

import pytest
import torch
from torch.nn import functional

from support import TINY, assert_same_run, make_npz, own, parts


def test_the_instruments_leave_a_run_bit_identical(train):
    common = (
        *TINY,
        "trainer.max_steps=5",
        "model.dropout=0.2",
        "model.norm=batch",
        "trainer.micro_batch_size=6",
        "precision=fp16",
        "trainer.activation_checkpointing=true",
    )
    plain = train(*common)
    assert_same_run(train(*common, "debug=layers"), plain)
    assert_same_run(train(*common, "debug=profile", "debug.updates=1"), plain)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning:truestep.engine.optimizers")
@pytest.mark.parametrize("instrument", ["layers", "profile"])
def test_the_report_draws_an_instruments_figure(train, instrument):
    data, _ = make_npz("data.npz")
    run = train(*data, "trainer.max_steps=2", f"debug={instrument}", report=True)
    assert (run.path / f"{instrument}.png").exists()


def test_layer_statistics_match_plain_pytorch(train):
    data, arrays = make_npz("data.npz")
    settings = (
        "optimizer=sgd",
        "optimizer.lr=0.5",
        "trainer.clip_norm=0.1",
        "trainer.max_steps=1",
        "trainer.micro_batch_size=20",
    )
    run = train(*data, *own("model", "plain"), *settings, "debug=layers")
    torch.manual_seed(0)
    model = parts.plain(5, 3)
    hidden = model[0](arrays["x_train"])
    hidden.retain_grad()
    functional.cross_entropy(model[1:](hidden), arrays["y_train"]).backward()
    weights, gradients = (
        torch.cat([part(p).flatten() for p in model[0].parameters()])
        for part in (torch.detach, lambda p: p.grad)
    )
    assert json.loads((run.path / "details/layers/1.json").read_text())[
        "0 (Linear)"
    ] == pytest.approx(
        {
            "mean": hidden.mean().item(),
            "spread": hidden.std(correction=0).item(),
            "dead_share": 0,
            "output_gradient_norm": hidden.grad.norm().item(),
            "gradient_norm": gradients.norm().item(),
            "update_ratio": (
                0.5 * 0.1 / run.logged("grad_norm")[0] * gradients.norm() / weights.norm()
            ).item(),
        },
        rel=1e-3,
    )


def test_dead_units_show(train):
    run = train(
        "model._target_=support.patients.model",
        "+model.change=dead",
        "trainer.max_steps=1",
        "debug=layers",
    )
    layers = json.loads((run.path / "details/layers/1.json").read_text())
    assert (
        layers["body.3 (ReLU)"]["dead_share"] == 1 and layers["body.1 (ReLU)"]["dead_share"] < 0.5
    )


def test_the_profile_names_slow_data(train):
    run = train(
        *own("data", "Noisy", pause=0.01),
        "trainer.batch_size=16",
        "trainer.max_steps=6",
        "debug=profile",
        "debug.updates=3",
    )
    assert "The bottleneck is data" in run.output and "Peak memory" in run.output
    profile = json.loads((run.path / "details/profile.json").read_text())
    assert (
        list(profile["shares"]) == ["data", "forward", "backward", "optimizer"]
        and len(profile["operators"]) == 10
    )
    events = json.loads((run.path / "profile/trace.json").read_text())["traceEvents"]
    assert sum(event.get("name") == "truestep: data" for event in events) == 3


def test_overfit_trains_on_one_batch(train):
    run = train("debug=overfit")
    assert "64 train, 64 val" in run.output and run.summary["last"]["val/accuracy"] == 1
