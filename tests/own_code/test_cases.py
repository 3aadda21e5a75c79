"""What truestep refuses, names or shows when it meets a user's own code."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import truestep
from support import assert_same_run, cases, largest_difference, parity, tiered
from support.research import habits
from support.research.models import Features, points

GROUPS = {"D": "data", "M": "model", "T": "task"}


def overrides(words):
    """`D=x`, `M=x` and `T=x` name the data, model and task in support/cases.py."""
    chosen, rest = {"D": "Points", "M": "Base"}, []
    for word in words.split():
        key, _, value = word.partition("=")
        if key in GROUPS:
            chosen[key] = value
        else:
            rest.append(word)
    targets = [f"{GROUPS[key]}._target_=support.cases.{name}" for key, name in chosen.items()]
    return [*targets, "trainer.epochs=2", "trainer.batch_size=16", *rest]


@pytest.fixture
def run(train):
    return lambda words, **more: train(*overrides(words), **more)


@pytest.fixture
def doctor(cli):
    return lambda words, expect: cli("doctor", "device=cpu", *overrides(words), expect=expect)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("D=random_tokens M=gpt2 task=language_model", "targets are the inputs.*task=model_loss"),
        ("D=random_tokens M=gpt2", "targets are the inputs.*task=model_loss"),
        ("D=random_tokens M=Reader task=language_model trainer.checks=false", "are the inputs"),
        ("D=next_tokens M=gpt2 task=model_loss", "shifts its labels again"),
        ("task=model_loss", "no argument for them"),
        ("M=NumpyState trainer.checks=false", "_extra_state is a numpy.ndarray"),
        ("M=Stateful +model.kind=late", "late.weight.*made in forward"),
        ("D=misnamed_mask M=Masked", "(?s)padding_mask: The model never gets it.*unused_input"),
        ("D=labels_twice M=Hinted", "(?s)hint: It equals the targets.*target_leak"),
        ("D=random_tokens M=Reader", "(?s)causal model can copy.*target_leak"),
        ("T=NoisyMean", "it is a mean"),
        ("T=BatchF1", "val/f1 depends on which examples share"),
        ("T=focal +task.gama=1", "Did you mean gamma"),
        ("D=two_datasets", "sequence of datasets"),
        ("task._target_=torch.nn.TripletMarginLoss", "takes anchor, positive, negative"),
    ],
)
def test_refused_before_training(refused, words, message):
    assert re.search(message, refused(*overrides(words)))


@pytest.mark.slow
def test_a_model_that_shifts_its_labels_stays_at_chance_on_random_tokens(run, doctor):
    trained = run("D=random_tokens M=gpt2 task=model_loss")
    assert trained.summary["test"]["test/loss"] == pytest.approx(math.log(16), abs=0.05)
    assert "a mean over shifted_labels" in trained.output and not trained.summary["warnings"]
    assert "task=model_loss" in doctor("D=random_tokens M=gpt2 task=language_model", 1)
    stated = run("D=random_tokens M=gpt2 task=model_loss task.mean_over=examples")
    assert "a mean over examples" in stated.output


def test_a_model_with_its_own_loss_is_evaluated_and_predicts(run, cli):
    trained = run("D=random_tokens M=gpt2 task=model_loss trainer.max_steps=3")
    scores = json.loads(cli("evaluate", trained.path, "--json"))
    assert scores == {key: trained.summary["best"][key] for key in scores} and len(scores) == 3
    np.save("ids.npy", ids := np.arange(24).reshape(2, 12) % 16)
    cli("predict", trained.path, "ids.npy", "--out", "logits.npy")
    model = cases.gpt2().eval()
    model.load_state_dict(trained.weights)
    torch.testing.assert_close(torch.tensor(np.load("logits.npy")), model(torch.tensor(ids)).logits)


WARNINGS = [
    ("D=OwnGenerator", r"through \S*OwnGenerator.generator. .*inexact_resume"),
    ("D=Unseeded", "through an unseeded generator.*inexact_resume"),
    ("M=Stateful +model.kind=unseeded", "through an unseeded generator.*inexact_resume"),
]


@pytest.mark.parametrize(("words", "warning"), tiered(WARNINGS, quick=WARNINGS[:1]))
def test_named_once_by_a_run_and_by_the_doctor(run, doctor, words, warning):
    trained = run(f"{words} trainer.max_steps=2")
    assert len(trained.summary["warnings"]) == 1 and len(re.findall(warning, trained.output)) == 1
    assert re.search(warning.removesuffix(".*inexact_resume"), doctor(words, 1))


SAVED = [f"M=Stateful +model.kind={kind}" for kind in ("carried", "generator", "growing")]
SAVED += ["T=Annealed", "T=dice"]


@pytest.mark.parametrize("words", tiered(SAVED, quick=SAVED[2:3]))
def test_state_in_attributes_resumes_without_a_warning(run, resume, at_step, words):
    at_step(3)
    resumed = resume(run(words, expect=75))
    assert_same_run(resumed, run(words))
    assert not resumed.summary["warnings"]


@pytest.mark.parametrize(
    "words", tiered(["T=Noisy", "T=Penalised", "T=SavedAnnealed", "T=focal"], quick=["T=Noisy"])
)
def test_healthy_code_gets_no_warning(run, doctor, words):
    assert not run(f"{words} trainer.micro_batch_size=5").summary["warnings"]
    assert "no fault, 0 warnings" in doctor(words, 0)


@pytest.mark.slow
def test_a_validation_loss_that_is_too_good_fails_the_run(run, resume, doctor):
    words = "D=random_tokens M=Reader T=Unshifted optimizer.lr=0.03"
    failed = run(words, expect=2)
    assert failed.summary["status"] == "failed" and "too good" in failed.summary["reason"]
    assert "too good for the data" in resume(failed, "allow=[target_leak]").summary["warnings"][0]
    assert "too good for the data" in doctor(words, 1)


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        ("D=soft_labels", "regression, since the targets are floats (task= sets this)"),
        ("D=doubles", "inputs' floats are cast to float32"),
        ("M=in_doubles", "inputs' floats are cast to float64"),
        ("D=misnamed_mask M=Masked +data.key=note", "neither the model nor the loss: note"),
        ("task._target_=torch.nn.CrossEntropyLoss +task.reduction=sum", "a sum over the batch"),
    ],
)
def test_a_guess_shows_in_the_banner(run, words, shown):
    trained = run(words)
    assert trained.output.count(shown) == 1 and not trained.summary["warnings"]


@pytest.mark.slow
def test_an_unseeded_dataset_resumes_without_a_claim_that_it_changed(run, resume, at_step):
    at_step(2)
    resumed = resume(run("D=Unseeded", expect=75), "allow=[inexact_resume]")
    assert resumed.summary["status"] == "finished"


def test_a_setting_of_a_loss_function_is_bound(run):
    first = "scheduler=constant optimizer.lr=0 trainer.batch_size=60 data.val_fraction=0"
    trained = run(f"T=focal +task.gamma=1 {first}")
    model, data = cases.Base(), cases.Points()
    model.load_state_dict(trained.weights)
    expected = cases.focal(model(data.x), data.y, gamma=1).mean().item()
    assert trained.logged("train/loss") == [pytest.approx(expected)]


@pytest.mark.parametrize("task", ["task._target_=torch.nn.BCEWithLogitsLoss", "T=on_logits"])
def test_logits_get_no_regression_metrics(run, task):
    assert set(run(f"D=two_labels {task}").summary["test"]) == {"test/loss"}


def test_soft_labels_in_an_npz_file(train):
    x, y = cases.soft_labels().tensors
    np.savez("soft.npz", x_train=x, y_train=y, x_val=x, y_val=y)
    words = "data=npz data.path=soft.npz task=classification model.depth=0 trainer.epochs=1"
    trained = train(*words.split())
    logits = functional.linear(x, *trained.weights.values())
    assert trained.logged("val/loss") == [pytest.approx(functional.cross_entropy(logits, y).item())]


@pytest.mark.parametrize(
    "task",
    ["task.ignore_index=255", "task._target_=torch.nn.CrossEntropyLoss +task.ignore_index=255"],
)
def test_an_ignored_label_is_no_class(run, task):
    trained = run(f"D=segments M=segmenter {task}")
    assert (
        trained.checkpoint()["label_map"] == ["0", "1", "2"] and len(trained.weights["bias"]) == 3
    )
    assert "test/accuracy" in trained.summary["test"]


@pytest.mark.parametrize("ema", ["null", "0.9"])
def test_a_part_that_is_unfrozen_later_stops_the_run_by_name(run, ema):
    stopped = run(f"M=Unfreezing trainer.ema_decay={ema}", expect=2)
    assert "stem.weight, stem.bias: frozen when the run began" in stopped.output


def test_model_freeze_and_the_modes_do_not_outlive_fit():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)).eval()
    settings = {"model.freeze": ["0", "1"], "report": False}
    truestep.fit(model, cases.Points(), epochs=1, settings=settings)
    assert all(weight.requires_grad for weight in model.parameters())
    assert model[1].num_batches_tracked == 0 and not any(m.training for m in model.modules())
    model.train()(torch.randn(3, 4))
    assert model[1].num_batches_tracked == 1


@pytest.mark.slow
def test_a_task_that_takes_gradients_is_evaluated_predicts_and_exports(run, cli):
    trained = run("T=Penalised")
    scores = json.loads(cli("evaluate", trained.path, "--json"))
    assert scores["val/loss"] == trained.summary["best"]["val/loss"]
    np.save("x.npy", x := cases.Points().x[:3])
    cli("predict", trained.path, "x.npy", "--out", "y.npy")
    cli("export", trained.path, "--format", "pt2", "--out", "model.pt2")
    exported = torch.export.load("model.pt2").module()(x)
    torch.testing.assert_close(torch.tensor(np.load("y.npy")), exported)


@pytest.mark.slow
def test_float64_stays_so_to_the_last_digit(run, cli, resume, at_step):
    at_step(3)
    trained = resume(run("D=doubles M=in_doubles", expect=75))
    assert_same_run(trained, unbroken := run("D=doubles M=in_doubles"))
    assert "cast" not in unbroken.output
    np.save("x.npy", x := torch.randn(3, 4, dtype=torch.float64))
    cli("predict", trained.path, "x.npy", "--out", "y.npy")
    model = cases.in_doubles()
    model.load_state_dict(trained.checkpoint("best")["model_state_dict"])
    assert torch.equal(torch.tensor(np.load("y.npy")), model(x))

    weights, _, _ = parity.reference_loop("float64_throughout")
    assert largest_difference(parity.fit("float64_throughout", "parity").weights, weights) < 1e-14


def test_objects_in_a_batch_are_moved():
    class Mover:
        def to(self, device):
            return f"on {device}"

    batch = truestep.Batch([Features(torch.ones(1)), Mover()], None, torch.arange(1))
    features, mover = batch.to(torch.device("meta")).inputs
    assert features.x.is_meta and mover == "on meta" and batch.inputs[0].x.is_cpu


@pytest.mark.slow
def test_changed_data_inside_an_object_is_noticed(run, resume, at_step):
    Path("shift.txt").write_text("0")
    at_step(2)
    stopped = run("D=shifted_points data.collate=support.cases.as_graph M=OnGraphs", expect=75)
    Path("shift.txt").write_text("1")
    assert "data has changed" in resume(stopped, expect=2).output


def test_a_wrapped_dataset_keeps_its_names_and_its_targets(run):
    cases.reads.clear()
    trained = run("D=named_subset trainer.max_steps=1 data.val_fraction=0.01 trainer.checks=false")
    assert trained.checkpoint()["label_map"] == ["cat", "dog"] and len(set(cases.reads)) < 200


@pytest.mark.slow
def test_start_up_does_not_grow_with_the_dataset(run):
    counts = []
    for size in (1000, 20_000):
        cases.reads.clear()
        run(f"D=counted +data.size={size} data.classes=2 trainer.max_steps=3")
        counts.append(len(cases.reads))
    assert counts[0] == counts[1] < 1000


def test_nan_is_never_the_best(run):
    trained = run("T=NeverANumber trainer.monitor=val/precision trainer.monitor_mode=max")
    assert "val/precision is NaN" in trained.output and "never a number" in trained.output
    assert trained.summary["best"] == {"step": trained.summary["step"]}


def test_the_test_split_gets_the_tasks_state_of_the_best_checkpoint(run):
    summary = run("T=SavedAnnealed").summary
    assert summary["test"]["test/updates"] == summary["best"]["step"] < summary["step"]


def test_a_missing_bf16_kernel_is_not_out_of_memory(cli):
    with torch.autocast("cpu", torch.bfloat16):
        try:
            cases.Recurrent()(torch.ones(2, 4))
        except RuntimeError:
            pass
        else:
            pytest.skip("this processor has the kernel")
    output = cli("train", *overrides("M=Recurrent precision=bf16 device=cpu"), expect=2)
    assert "no bf16 kernel" in output and "memory" not in output


def fit(model, data, **more):
    settings = {"report": False, "device": "cpu"} | more.pop("settings", {})
    return truestep.fit(model, data, data, epochs=1, batch_size=8, settings=settings, **more)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_in_16_bits_take_the_plain_step(dtype):
    model, x, y = nn.Linear(16, 8).to(dtype), torch.randn(8, 16).to(dtype), torch.arange(8)
    functional.cross_entropy(model(x).float(), y).backward()
    expected = model.weight.detach().add(model.weight.grad, alpha=-0.5)
    settings = {"optimizer": "sgd", "scheduler": "constant", "trainer.clip_norm": None}
    fit(model, TensorDataset(x, y), lr=0.5, settings=settings)
    torch.testing.assert_close(model.weight.detach(), expected, atol=1e-3, rtol=1e-2)


def test_a_block_that_cannot_run_twice_is_not_recomputed():
    class Counting(nn.Sequential):
        passes = 0

        def forward(self, x):
            self.passes += 1
            return super().forward(x * self.passes)

    model = nn.Sequential(Counting(nn.Linear(4, 8), nn.Tanh()), nn.Linear(8, 2))
    with pytest.raises(truestep.UsageError, match="activation_checkpointing doesn't work"):
        fit(model, points(), settings={"trainer.activation_checkpointing": True})


def test_a_derivative_that_validation_cannot_take_is_named_before_training():
    def forward(self, x):
        energy = habits.run(self, x.requires_grad_()).sum()
        return torch.autograd.grad(energy, x, create_graph=True)[0]

    x = torch.randn(16, 4)
    with pytest.raises(truestep.UsageError, match="enable_grad"):
        fit(habits.calling(forward), TensorDataset(x, -x))


def test_a_model_that_fails_is_shown_how_it_was_called():
    items = [(x, y, index) for index, (x, y) in enumerate(points())]
    with pytest.raises(TypeError) as failure:
        fit(nn.Linear(4, 2), items, task=functional.cross_entropy)
    assert "truestep called model(tuple)" in failure.value.__notes__[-1]
    assert "with_format" not in failure.value.__notes__[-1]


def test_a_model_that_fails_on_collated_lists_is_told_why_they_are_lists():
    items = [{"input": x.tolist(), "label": int(y)} for x, y in points()]
    with pytest.raises(TypeError) as failure:
        fit(nn.Linear(4, 2), items, task=functional.cross_entropy)
    assert "with_format('torch')" in failure.value.__notes__[-1]


def test_a_loss_of_two_means_gets_whole_batches():
    def loss(outputs, targets):
        return outputs[targets > 0].square().mean() + (outputs - targets).square().mean() / 50

    x = torch.rand(16, 4)
    x[::2, 1:] *= -1
    whole, cut = nn.Linear(4, 4), nn.Linear(4, 4)
    cut.load_state_dict(whole.state_dict())
    fit(whole, TensorDataset(x, x), task=loss)
    fit(cut, TensorDataset(x, x), task=loss, settings={"trainer.micro_batch_size": 3})
    assert largest_difference(whole.state_dict(), cut.state_dict()) < 1e-5


@pytest.mark.slow
def test_a_model_that_takes_a_dict_predicts_and_exports(train, cli):
    name = "model_that_takes_a_dict_of_one_key"
    trained = train(*parity.overrides_for(name), "trainer.epochs=1")
    assert "as one argument" in trained.output
    np.save("x.npy", x := torch.randn(3, 4).numpy())
    cli("predict", trained.path, "x.npy", "--out", "y.csv")
    cli("export", trained.path, "--format", "pt2", "--out", "model.pt2")
    model = parity.build(name).model
    model.load_state_dict(trained.weights)
    exported = torch.export.load("model.pt2").module()
    torch.testing.assert_close(exported(torch.tensor(x)), model({"image": torch.tensor(x)}))
