import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from support import TINY, assert_same_run, largest_difference, make_npz, own, parts
from support.engine import flat, trainer_for
from truestep.errors import Diverged


@pytest.mark.parametrize("name", ["sgd", "adamw", "adam"])
@pytest.mark.parametrize("clip", [None, 0.3])
def test_fifty_updates_match_a_textbook_loop(train, name, clip):
    data, arrays = make_npz("data.npz")
    lr = 0.05 if name == "sgd" else 1e-3
    run = train(
        *data,
        *own("model", "plain"),
        *(f"optimizer={name}", f"optimizer.lr={lr}", "optimizer.weight_decay=0.1"),
        *("scheduler=constant", "data.shuffle=false", "seed=3", "trainer.log_every=1"),
        *("trainer.max_steps=50", "trainer.batch_size=16", f"trainer.clip_norm={clip or 'null'}"),
    )

    torch.manual_seed(3)
    model = parts.plain(5, 3)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    kind = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW, "adam": torch.optim.Adam}[name]
    optimizer = kind(groups, lr=lr, **({"momentum": 0.9} if name == "sgd" else {}))
    # 50 examples, so each epoch ends with a batch of two, which is divided by its own count.
    batches = list(zip(arrays["x_train"].split(16), arrays["y_train"].split(16), strict=True))
    losses, norms = [], []
    for x, y in (batches * 13)[:50]:
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(x), y)
        loss.backward()
        norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), clip or float("inf"))))
        optimizer.step()
        losses.append(loss.item())

    assert largest_difference(run.weights, model.state_dict()) < 1e-6
    assert run.logged("train/loss") == pytest.approx(losses, abs=1e-5)
    assert run.logged("grad_norm") == pytest.approx(norms, abs=1e-5)
    assert run.logged("clip_fraction") == [float(bool(clip) and norm > clip) for norm in norms]


@pytest.mark.parametrize("weights", ["null", "balanced", "[1,5,0.2]"])
def test_micro_batches_change_nothing(train, weights):
    data, _ = make_npz("data.npz", train=150)
    common = (*data, "optimizer=sgd", "trainer.epochs=4", f"task.class_weights={weights}")
    common += ("task.label_smoothing=0.1", "model.width=16")
    whole, *split = (train(*common, f"trainer.micro_batch_size={n}") for n in ("null", 16, 7))
    for run in split:
        assert largest_difference(run.weights, whole.weights) < 1e-5
        assert run.logged("val/loss") == pytest.approx(whole.logged("val/loss"), abs=1e-5)


def test_the_known_gradient_norm():
    torch.manual_seed(42)
    model = nn.Sequential(nn.Linear(10, 20), nn.ReLU(), nn.Linear(20, 1))
    x, y = torch.randn(32, 10), torch.randn(32, 1) * 50
    before = flat(model.parameters())
    trainer = trainer_for(model, (x, y), {"trainer.clip_norm": 1.0})
    trainer.update()
    assert trainer.history.norm_sum == pytest.approx(38.7677, abs=1e-4)
    assert (flat(model.parameters()) - before).norm() == pytest.approx(1.0, abs=1e-5)


@pytest.mark.parametrize("task", [None, parts.PerToken()], ids=["built-in", "own"])
def test_micro_batches_of_10_and_100_tokens_give_the_gradient_over_110(task):
    torch.manual_seed(0)
    model, items = parts.Tagger(), [torch.randint(1, 7, (n + 1,)) for n in (10, 100)]
    reference = copy.deepcopy(model)
    summed = [
        functional.cross_entropy(reference(t[None, :-1])["logits"][0], t[1:], reduction="sum")
        for t in items
    ]
    (sum(summed) / 110).backward()

    settings = {"trainer.micro_batch_size": 1, "trainer.clip_norm": None}
    trainer_for(model, items, settings, task=task, collate=parts.pad).update()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-6, rtol=1e-5)


def test_a_batch_of_only_ignored_labels_moves_nothing():
    model, labels = nn.Linear(2, 2), torch.tensor([-100, -100, 0, 1])
    before = flat(model.parameters())
    trainer_for(model, (torch.randn(4, 2), labels), {"trainer.batch_size": 2}).update()
    assert torch.equal(flat(model.parameters()), before)


def line_with_gradient(norm):
    """A model and data whose first gradient has this norm."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    return model, (torch.ones(4, 1), torch.full((4, 1), -norm / 2))


def test_fp16_unscales_before_clipping():
    model, data = line_with_gradient(5)
    trainer = trainer_for(model, data, {"precision": "fp16", "trainer.clip_norm": 1.0})
    trainer.update()
    assert trainer.history.norm_sum == pytest.approx(5.0, rel=1e-3)
    assert model.weight.item() == pytest.approx(-1.0, rel=1e-3)


def test_an_fp16_overflow_is_no_step():
    torch.manual_seed(0)
    model = parts.plain(3, 1, dropout=0.5, batch_norm=True)
    data = torch.randn(16, 3), 100 * torch.randn(16, 1)
    seen = []
    model[3].register_forward_hook(lambda _m, _i, output: seen.append(output.detach().clone()))
    settings = {"precision": "fp16", "scheduler": "cosine", "trainer.ema_decay": 0.5}
    trainer = trainer_for(model, data, settings | {"trainer.batch_size": 8})
    seen.clear()
    trainer.update()

    halvings = len(seen) - 1
    assert halvings > 1
    assert trainer.precision.state_dict()["scale"] == 2.0 ** (16 - halvings)
    assert all(torch.equal(seen[0], again) for again in seen), "the same batch and dropout mask"
    assert trainer.history.step == trainer.schedule.steps == 1
    assert trainer.loader.sampler.position == model[1].num_batches_tracked == 1
    assert largest_difference(trainer.ema.state_dict(), model.state_dict()) == 0


def test_fp16_gives_up_at_the_lowest_scale():
    model, data = line_with_gradient(1e12)
    with pytest.raises(Diverged, match="step 1 the gradient is not finite"):
        trainer_for(model, data, {"precision": "fp16"}).update()
    assert model.weight.item() == 0


def test_an_update_waits_for_the_device_once(monkeypatch):
    data = torch.randn(64, 3), torch.randint(0, 2, (64,))
    settings = {"trainer.micro_batch_size": 7, "trainer.clip_norm": 1e-3, "trainer.ema_decay": 0.9}
    trainer = trainer_for(
        parts.plain(3, 2), data, settings | {"task.class_weights": "balanced", "optimizer": "adamw"}
    )
    trainer.update()
    waits = []
    for name in ("item", "tolist", "__bool__", "__float__", "__int__", "numpy", "cpu"):
        original = getattr(torch.Tensor, name)
        monkeypatch.setattr(
            torch.Tensor, name, lambda t, n=name, f=original: waits.append(n) or f(t)
        )
    trainer.update()
    assert waits == ["tolist"]


def test_hooks_that_change_gradients_keep_working():
    model, data = line_with_gradient(5)
    model.weight.register_hook(lambda gradient: gradient.clamp(-0.25, 0.25))
    trainer_for(model, data, {"trainer.clip_norm": None}).update()
    assert model.weight.item() == -0.25


def test_the_ema_matches_pytorchs():
    model, data = (
        parts.plain(3, 2, batch_norm=True),
        (torch.randn(32, 3), torch.randint(0, 2, (32,))),
    )
    average = torch.optim.swa_utils.get_ema_multi_avg_fn(0.8)
    reference = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=average)
    trainer = trainer_for(model, data, {"trainer.ema_decay": 0.8, "trainer.batch_size": 8})
    for _ in range(9):
        trainer.update()
        reference.update_parameters(model)
    assert largest_difference(trainer.ema.state_dict(), reference.module.state_dict()) < 1e-6


def test_a_seed_repeats_and_another_differs(train):
    first, again, other = (train(*TINY, "model.dropout=0.2", f"seed={seed}") for seed in (0, 0, 1))
    assert_same_run(first, again)
    assert largest_difference(first.weights, other.weights) > 0.01
    assert (first.path / "split.npz").read_bytes() == (other.path / "split.npz").read_bytes()


@pytest.mark.slow
def test_watching_leaves_a_run_bit_identical(train):
    common = (*TINY[:1], *TINY[2:], *own("model", "Shaky", dropout=0.3))
    quiet = train(*common, "trainer.checks=false", "trainer.eval_every=1000")
    watched = train(*common, "trainer.eval_every=1", report=True)
    assert largest_difference(quiet.weights, watched.weights) == 0


def test_batch_norm_survives_a_last_batch_of_one(train):
    data, _ = make_npz("data.npz", train=17)
    run = train(*data, "model.norm=batch", "trainer.batch_size=16", "trainer.epochs=2")
    assert run.summary["step"] == 4


@pytest.mark.parametrize(
    ("event", "step", "words"),
    [("poison", 39, "step 40 the loss is not finite"), ("explode", 59, "exploded")],
)
def test_a_broken_run_stops_early_and_keeps_a_healthy_checkpoint(train, event, step, words):
    model = own("model", "Eventful", event=event, at=40)
    run = train(*model, "checkpoint.every_steps=30", expect=3, report=True)
    assert (run.summary["status"], run.summary["step"]) == ("diverged", step)
    assert words in run.summary["reason"] and words in run.output
    assert words in (run.path / "report.html").read_text()
    assert run.checkpoint()["step"] == 30 and run.lines[-1]["step"] == step
    for name in ("last", "best"):
        assert flat(run.checkpoint(name)["model_state_dict"].values()).isfinite().all()


def test_a_spike_is_not_divergence(train):
    run = train(
        *own("model", "Eventful", event="spike", at=20),
        "trainer.max_steps=60",
        "trainer.log_every=1",
    )
    assert max(run.logged("train/loss")) > 100 and run.summary["status"] == "finished"


def test_an_easy_first_example_is_not_divergence(train):
    y = np.float32([0] + [300] * 39)
    np.savez("data.npz", x_train=y[:, None] / 300, y_train=y, x_val=y[:, None] / 300, y_val=y)
    run = train(
        "data=npz",
        "data.path=data.npz",
        "trainer.batch_size=1",
        "data.shuffle=false",
        "trainer.epochs=1",
    )
    assert min(run.logged("train/loss")) > 1000 and run.summary["status"] == "finished"


def test_weights_that_overflow_in_the_last_update_are_never_saved(train):
    settings = (
        "optimizer=sgd",
        "optimizer.lr=3e38",
        "trainer.clip_norm=null",
        "optimizer.weight_decay=100",
    )
    run = train(*TINY, *settings, "trainer.max_steps=1", "data.val_fraction=0", expect=3)
    assert "not finite" in run.summary["reason"] and not list(run.path.rglob("*.pt"))


def test_a_run_that_learns_nothing_says_so(train):
    run = train("optimizer.lr=10", "trainer.max_steps=300", "trainer.diverge_factor=null")
    assert "loss did not fall" in run.output and "loss did not fall" in run.summary["warnings"][0]


def test_early_stopping(train):
    run = train(*TINY, "optimizer.lr=0", "trainer.patience=2", "trainer.eval_every=3")
    assert (run.summary["step"], run.summary["best"]["step"]) == (9, 3)
    assert "Stopped early" in run.summary["reason"] and "train/loss" in run.lines[-1]


def test_logged_values_are_means_since_the_last_line(train):
    each, grouped = (
        train(*TINY, "trainer.clip_norm=0.4", f"trainer.log_every={n}") for n in (1, 5)
    )
    assert [line["step"] for line in grouped.lines if "lr" in line] == [5, 10, 15, 18]
    assert [line["epoch"] for line in each.lines] == [step // 6 for step in range(1, 19)]
    for key in ("train/loss", "grad_norm", "clip_fraction"):
        means = [part.mean().item() for part in torch.tensor(each.logged(key)).split(5)]
        assert grouped.logged(key) == pytest.approx(means)


def test_a_resume_explains_weights_that_do_not_fit(train, resume, at_step):
    at_step(4)
    run = train(*TINY, expect=75)
    last = run.path / "checkpoints/last.pt"
    checkpoint = torch.load(last)
    checkpoint["model_state_dict"]["hidden.0.0.weight"] = torch.zeros(2, 9)
    last.unlink()
    torch.save(checkpoint, last)
    output = resume(run, expect=2).output
    assert "weights don't fit; code=saved" in output and "hidden.0.0.weight" in output
