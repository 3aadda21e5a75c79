"""Optimizers with a closure, with modes, or around another; own schedules; no monitor."""

from pathlib import Path

import numpy as np
import pytest
import schedulefree
import torch
from torch.nn import functional

from support import TINY, assert_same_run, largest_difference, optimizers, steps, tiered
from truestep import UsageError

OPTIMIZERS = {
    "LBFGS": (torch.optim.LBFGS, {"max_iter": 3}),
    "LBFGS with a line search": (
        torch.optim.LBFGS,
        {"max_iter": 2, "line_search_fn": "strong_wolfe"},
    ),
    "SAM": (optimizers.SAM, {"momentum": 0.9}),
    "Lookahead": (optimizers.Lookahead, {}),
    "Polyak": (optimizers.Polyak, {}),
    "AdamWScheduleFree": (schedulefree.AdamWScheduleFree, {"warmup_steps": 2}),
    "SGDScheduleFreeClosure": (schedulefree.SGDScheduleFreeClosure, {}),
}


def study(dtype=torch.float64):  # LBFGS magnifies rounding
    torch.manual_seed(0)
    return steps.Study(steps.mlp(3, 1).to(dtype), steps.rows(3).to(dtype), steps.rows(1).to(dtype))


def settings_for(name):
    kind, arguments = OPTIMIZERS[name]
    target = {"optimizer": "custom", "optimizer._target_": f"{kind.__module__}.{kind.__name__}"}
    named = {f"optimizer.{key}": value for key, value in arguments.items()}
    return target | named | {"trainer.clip_norm": None, "trainer.monitor": None}


def reference_loop(name):
    kind, arguments = OPTIMIZERS[name]
    own, losses = study(), []
    optimizer = kind(own.model.parameters(), lr=steps.LR, **arguments)
    batches = [data[: steps.TRAIN].split(steps.BATCH) for data in (own.inputs, own.targets)]
    getattr(optimizer, "train", lambda: None)()
    for x, y in steps.EPOCHS * list(zip(*batches, strict=True)):
        losses.append([])

        def closure(x=x, y=y):
            optimizer.zero_grad()
            (loss := functional.mse_loss(own.model(x), y)).backward()
            losses[-1].append(loss.item())
            return loss

        if name in ("SAM", "Lookahead"):  # these expect a gradient
            closure()
        optimizer.step(closure)
    getattr(optimizer, "eval", lambda: None)()
    held_out = own.inputs[steps.TRAIN :], own.targets[steps.TRAIN :]
    return (
        own.model,
        [first for first, *_ in losses],
        functional.mse_loss(own.model(held_out[0]), held_out[1]).item(),
    )


@pytest.mark.parametrize("name", tiered(OPTIMIZERS, quick=["LBFGS", "SAM", "AdamWScheduleFree"]))
def test_it_ends_as_in_a_reference_loop_also_after_a_stop(name):
    settings = settings_for(name) | {"trainer.micro_batch_size": 5}
    model, losses, val_loss = reference_loop(name)
    run = steps.fit(trained := study(), "run", settings)
    assert largest_difference(run.weights, model.state_dict()) < 1e-5
    assert largest_difference(trained.model.state_dict(), run.weights) == 0
    assert run.logged("train/loss") == pytest.approx(losses, abs=1e-5)
    assert run.summary["best"]["val/loss"] == pytest.approx(val_loss, abs=1e-5)
    assert steps.fit(study(), "stopped", settings, stop_at=4).summary["status"] == "interrupted"
    assert_same_run(steps.fit(study(), "stopped", settings), run)


def test_evaluating_and_saving_change_no_bit_of_a_schedule_free_run():
    settings = settings_for("AdamWScheduleFree")
    often = {"trainer.eval_every": 1, "checkpoint.every_steps": 1}
    first, second = steps.fit(study(), "a", settings), steps.fit(study(), "b", settings | often)
    assert largest_difference(first.weights, second.weights) == 0


@pytest.mark.slow
def test_a_closure_works_in_fp16_and_on_the_built_in_cnn(train):
    half = steps.fit(study(torch.float32), "half", settings_for("SAM") | {"precision": "fp16"})
    assert largest_difference(half.weights, reference_loop("SAM")[0].state_dict()) < 1e-2
    images = torch.randn(20, 2, 8, 8).numpy()
    np.savez("images.npz", x=images, y=(images.mean((1, 2, 3)) > 0).astype("i8"))
    data = ("data=npz", "data.path=images.npz", "model=cnn", "model.width=4", "trainer.epochs=3")
    run = train(*data, "optimizer._target_=torch.optim.LBFGS", "+optimizer.max_iter=2")
    assert "with a closure" in run.output and not any(run.logged("clipped"))


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("AdamWScheduleFree", {"trainer.ema_decay": 0.9}, "Leave one out"),
        ("AdamWScheduleFree", {}, "phases would mix up"),
        ("LBFGS", {}, "phases would mix up"),
        ("LBFGS", {"optimizer.weight_decay": 0.1}, "has no weight decay"),
        ("SAM", {"trainer.patience": 2}, "trainer.monitor is null"),
    ],
)
def test_what_does_not_combine_is_refused(name, settings, words):
    with pytest.raises(UsageError, match=words):
        steps.fit("gan", "run", settings_for(name) | settings)


def test_an_own_schedule_gives_each_rate_and_follows_a_longer_run(train, resume):
    Path("shapes.py").write_text(
        "def falling(step, total_steps, power=1):\n    return (total_steps - step) ** -power\n"
    )
    common = (*TINY, "scheduler=custom", "scheduler._target_=shapes.falling", "optimizer.lr=0.01")
    run = train(*common, "+scheduler.power=2", "trainer.max_steps=4", "trainer.log_every=1")
    rates = [0.01 / left**2 for left in (4, 3, 2, 1)]
    assert run.logged("lr") == pytest.approx(rates)
    assert resume(run, "trainer.max_steps=6").logged("lr") == pytest.approx(rates + rates[2:])


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["scheduler._target_=torch.optim.lr_scheduler.StepLR"], "scheduler.interval must say"),
        (["scheduler._target_=math.cos"], "must be a function shape("),
        (["scheduler._target_=operator.sub"], "operator.sub(17, 18) gave -1"),
        (["scheduler._target_=operator.add", "+scheduler.c=1"], "takes no such argument"),
        (["scheduler=custom"], "needs scheduler._target_"),
    ],
)
def test_a_schedule_that_is_none_is_refused(refused, overrides, words):
    assert words in refused(*TINY, *overrides)


def test_without_a_monitor_the_last_weights_are_the_best(train, resume):
    run = train(*TINY, "trainer.monitor=null", "optimizer.lr=0.5", "scheduler=constant")
    assert min(run.logged("val/loss")) < run.logged("val/loss")[-1]
    for epochs in (3, 6):
        run = resume(run, f"trainer.epochs={epochs}")
        assert run.summary["best"]["step"] == run.checkpoint("best")["step"] == 6 * epochs
        assert run.summary["best"]["val/loss"] == run.logged("val/loss")[-1]
        assert run.summary["test"]


@pytest.mark.slow
def test_a_sweep_without_a_monitor_names_no_best(cli):
    swept = ("trainer.monitor=null", "optimizer.lr=1e-3,1e-2", "hydra.sweep.dir=study")
    output = cli("train", "-m", *TINY, *swept)
    for text in (output, Path("study/report.html").read_text()):
        assert "no score decides" in text and "best setting" not in text
