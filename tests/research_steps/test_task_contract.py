"""What a task's optional parts are given, and how their mistakes are named."""

import base64
import copy
import io
import itertools
import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.distributions import Normal
from torch.nn import functional

import truestep
from support import assert_same_bits, assert_same_run, steps
from truestep.config.schema import parse_config
from truestep.distributed.layout import Layout


class Squared(truestep.Task):
    def loss(self, outputs, batch):
        return (outputs - batch.targets).square().sum()


def line(task, model=None):
    torch.manual_seed(0)
    return steps.Study(model or steps.mlp(3, 1), steps.rows(3), steps.rows(1), task)


def task_with(base=Squared, **members):
    return type("Mine", (base,), members)()


def refusal(study, settings=None):
    with pytest.raises(truestep.UsageError) as caught:
        steps.fit(study, "refused", settings)
    return str(caught.value)


def assert_resumes_exactly(study, stop_at):
    assert steps.fit(study(), "resumed", stop_at=stop_at).summary["status"] == "interrupted"
    assert_same_run(steps.fit(study(), "resumed"), steps.fit(study(), "unbroken"))


def test_every_pass_is_told_the_step_the_progress_and_the_phase():
    seen = []

    def forward(self, model, batch):
        record((model.training, batch.step, batch.progress, batch.phase))
        return model(batch.inputs)

    record = seen.append  # which the checks can't set back
    task = task_with(forward=forward, phases=lambda self, step: {"a": "0", "b": "2"})
    sizes = {"trainer.micro_batch_size": 6, "trainer.eval_batch_size": 20, "trainer.max_steps": 2}
    steps.fit(line(task), "run", sizes)
    training = [(True, step, step / 2, phase) for step in (0, 1) for phase in "aabb"]
    assert seen[-11:] == training + 3 * [(False, 2, 1.0, None)]


def test_the_terms_of_validation_add_up_and_evaluate_repeats_them(train, cli):
    code = [f"{group}._target_=support.steps.{group}_of" for group in ("data", "model", "task")]
    code += [f"+{group}.study=vae" for group in ("data", "model", "task")]
    run = train(*code, "trainer.epochs=4", "trainer.virtual_ranks=2", "trainer.batch_size=8")
    best = run.summary["best"]
    assert best["step"] < run.summary["step"], "or the progress would be 1"
    assert best["val/loss"] == pytest.approx(best["val/error"] + best["val/kl"])
    again = json.loads(cli("evaluate", run.path, "--json", "--device", "cpu"))
    assert again | {"step": best["step"]} == best


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"loss": lambda self, o, b: {"loss": o.sum()}}, "term named 'loss'"),
        ({"loss": lambda self, o, b: {}}, "dict without a tensor"),
        ({"loss": lambda self, o, b: (o.sum(), o.sum())}, "returned a tuple"),
        ({"loss": lambda self, o, b: {"a": o.sum(), "b": None}}, "term b is a NoneType"),
        (
            {"loss": lambda self, o, b: {"a": o.square().sum(), "b": o.abs().mean()}},
            "the term b of the task's loss (Mine)",
        ),
        (
            {"loss": lambda self, o, b: {"a": o.sum()}, "metrics": lambda self, o, b: {"a": o}},
            "name of another metric",
        ),
        ({"phases": lambda self, step: ["0"]}, "must map at least one name"),
        ({"phases": lambda self, step: {"a": "0", "b": "3"}}, "The phase b: the pattern '3'"),
        ({"phases": lambda self, step: {"a": "*" if step < 5 else "x"}}, "pattern 'x'"),
        ({"phases": lambda self, step: {"a": [nn.Linear(1, 1)]}}, "parameters by name"),
        (
            {"collect": lambda self, m, o, b: (o, b.targets), "score": lambda self, items: {}},
            "a tuple of length 2 for 8 examples",
        ),
        (
            {"collect": lambda self, m, o, b: o, "score": lambda self, items: 1.0},
            "Return a dict of numbers",
        ),
        (
            {"collect": lambda self, m, o, b: o, "score": lambda self, items: {"a": items}},
            "score a is not one number",
        ),
    ],
)
def test_a_mistake_is_named_before_training(members, words, tmp_path):
    assert words in refusal(line(task_with(**members)))
    assert not (tmp_path / "refused").exists()


def test_a_parameter_in_no_phase_is_named():
    run = steps.fit(line(task_with(phases=lambda self, step: {"first": "0"})), "run")
    assert "2: None of the task's phases names it" in run.summary["warnings"][0]


def test_a_head_that_joins_the_loss_late_is_no_fault():
    def forward(self, model, batch):
        return model[0](batch.inputs) + (model[1](batch.inputs) if batch.progress > 0.5 else 0)

    model = nn.ModuleList([nn.Linear(3, 1), nn.Linear(3, 1)])
    assert not steps.fit(line(task_with(forward=forward), model), "run").summary["warnings"]


class WithModule(Squared, nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.MSELoss(reduction="sum")


class WithAttribute(Squared):
    def __init__(self):
        self.samples = 8


class Mixin:
    def after_update(self, model, step):
        pass


@pytest.mark.parametrize(
    ("task", "words"),
    [
        (WithModule(), "WithModule.score is not a method"),
        (WithAttribute(), "WithAttribute.samples is not a method"),
        (task_with(samples=8), "Mine.samples is not a method"),
        (task_with(phases=property(lambda self: 2)), "Mine.phases is not a method"),
        (task_with(after_update=lambda self, model: None), "after_update takes other arguments"),
        (task_with(collect=lambda self, outputs: outputs), "collect takes other arguments"),
        (task_with(score=lambda self, items: {}), "score needs collect(model, outputs, batch)"),
        (task_with(phases=lambda self, signal: signal.cos()), "Mine.phases fails as a hook"),
        (task_with(phases=lambda self, angle: 2 * angle), "Mine.phases returns int"),
        (task_with(samples=lambda self, n: torch.randn(n)), "Mine.samples fails as a hook"),
        (task_with(after_update=lambda self, a, b: a + b), "Mine.after_update fails as a hook"),
        (type("Mine", (Squared, Mixin), {})(), "after_update is hidden by Task's own"),
    ],
)
def test_a_hooks_name_on_something_else_is_refused(task, words, tmp_path):
    assert words in refusal(line(task), {"trainer.checks": False})
    assert not (tmp_path / "refused").exists()


def test_a_hook_may_rename_its_arguments_and_call_the_default():
    def after_update(self, net, done):
        Squared.after_update(self, net, done)
        net[0].bias.fill_(done)

    task = task_with(phases=staticmethod(lambda i: {"all": "*"}), after_update=after_update)
    run = steps.fit(line(task), "run")
    assert run.logged("train/all") == run.logged("train/loss") and not run.summary["warnings"]
    assert run.weights["0.bias"].unique().tolist() == [run.summary["step"]]


def test_a_task_can_collect_tensors_and_derive_a_metric_as_the_built_in_ones_do():
    task = task_with(
        collect=lambda self, model, outputs, batch: {"ids": batch.ids},
        score=lambda self, items: {"rises": items["ids"].diff().eq(1).sum()},
        derived_metrics=lambda self, means: {"root": means["loss"] ** 0.5},
    )
    study = line(task)
    run = steps.fit(study, "run", {"trainer.eval_batch_size": 3, "trainer.virtual_ranks": 2})
    last = run.summary["last"]
    assert last["val/root"] == last["val/loss"] ** 0.5
    assert (
        last["val/rises"]
        == json.loads(Path("run/run.json").read_text())["data"]["sizes"]["val"] - 1
    )


def test_after_update_runs_once_without_gradients_and_before_the_ema():
    def after_update(self, model, step):
        assert not torch.is_grad_enabled()
        model[2].bias.fill_(step)

    settings = {
        "trainer.ema_decay": 0.5,
        "trainer.micro_batch_size": 5,
        "trainer.diverge_factor": None,
    }
    checkpoint = steps.fit(line(task_with(after_update=after_update)), "run", settings).checkpoint()
    average = 1
    for step in range(2, 7):
        average = (average + step) / 2
    assert checkpoint["model_state_dict"]["2.bias"] == 6
    assert checkpoint["ema_state_dict"]["2.bias"] == average


def test_a_teacher_in_the_task_is_saved():
    class Teaching(truestep.Task):
        def __init__(self, model):
            self.teacher = copy.deepcopy(model).requires_grad_(False)

        def loss(self, outputs, batch):
            return (outputs - self.teacher(batch.inputs) - batch.targets).square().sum()

        def after_update(self, model, step):
            torch._foreach_lerp_(list(self.teacher.parameters()), list(model.parameters()), 0.01)

    def study():
        torch.manual_seed(0)
        return line(Teaching(model := steps.mlp(3, 1)), model)

    assert_resumes_exactly(study, stop_at=3)


def test_a_phase_that_is_not_finite_is_replayed_and_leaves_no_half_update():
    class Poisoned(steps.Adversarial):
        def forward(self, model, batch):
            if batch.step == 3 and batch.phase == "generator":
                batch.targets[batch.ids == 7] = math.nan
            return super().forward(model, batch)

        def loss(self, outputs, batch):
            loss = super().loss(outputs, batch)
            return {"fooling": loss} if batch.phase == "generator" else loss

    settings = {"checkpoint.every_steps": 1, "trainer.micro_batch_size": 5}
    run = steps.fit(replace(steps.build("gan"), task=Poisoned()), "run", settings)
    reason = run.summary["reason"]
    assert "At step 4, in the phase generator, the loss is not finite" in reason
    assert "its term fooling" in reason and "generator.0 (Linear), for item 7 " in reason
    sound = steps.fit("gan", "sound", settings, stop_at=3).checkpoint()
    for key in ("step", "model_state_dict", "optimizer_state_dict"):
        assert_same_bits(run.checkpoint()[key], sound[key])


def compared(forward=None, loss=None):
    def spread(self, outputs, batch):
        return len(batch) * (outputs - outputs.mean(0) - batch.targets).square().mean()

    members = {"forward": forward or truestep.Task.forward, "loss": loss or spread}
    return line(task_with(compares_examples=True, **members))


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (lambda self, m, b: m(torch.cat([b.inputs, b.inputs])), "[10, 1] for 5 examples"),
        (lambda self, m, b: (m(b.inputs), m(b.inputs).mean()), "differs between micro-batches"),
        (lambda self, m, b: (m(b.inputs), m[0].weight.T), "[3, 8] for"),
        (lambda self, m, b: (m(b.inputs), m[2].weight), "[1, 8] for"),
        (lambda self, m, b: (m(b.inputs), b.ids.tolist()), "hold more than tensors"),
        (lambda self, m, b: (m(b.inputs), Normal(m(b.inputs), 1)), "hold more than tensors"),
    ],
    ids=["two views in one tensor", "a mean", "a matrix", "one row", "a list", "a distribution"],
)
def test_outputs_that_cannot_be_joined_are_refused(forward, words, tmp_path):
    study = compared(forward, lambda self, outputs, batch: outputs[0].sum() * len(batch))
    assert words in refusal(study, {"trainer.micro_batch_size": 3})
    unchecked = {"trainer.micro_batch_size": 3, "trainer.checks": False}
    assert "a row for each example" in refusal(study, unchecked)
    assert not (tmp_path / "refused").exists()
    assert steps.fit(study, "in one pass", {"trainer.max_steps": 1}).summary["status"] == "finished"


def test_what_forward_keeps_for_the_loss_is_refused_only_where_it_is_incomplete():
    def forward(self, model, batch):
        self.hidden = model[0](batch.inputs)
        return model[1:](self.hidden)

    def loss(self, outputs, batch):
        return outputs.square().sum() + len(batch) * self.hidden.std()

    assert "only its last call's" in refusal(
        compared(forward, loss), {"trainer.micro_batch_size": 3}
    )
    assert not steps.fit(compared(forward, loss), "run").summary["warnings"]


def test_a_phase_may_reuse_what_an_earlier_one_made_if_there_is_one_pass():
    class Reusing(steps.Adversarial):
        def phases(self, iteration):
            return super().phases(iteration)

        def forward(self, model, batch):
            if batch.phase == "generator":
                return None, model["critic"](self.fakes)
            self.fakes = model["generator"](batch.targets)
            assert batch.phase in (None, *self.phases(batch.step))
            return model["critic"](batch.inputs), model["critic"](self.fakes.detach())

    run = steps.fit(replace(steps.build("gan"), task=Reusing()), "run")
    steps.assert_parity(run, "gan")
    assert not run.summary["warnings"]
    study = replace(steps.build("gan"), task=Reusing())
    assert "what an earlier phase has kept" in refusal(study, {"trainer.micro_batch_size": 5})


def test_what_after_update_freezes_stays_frozen_after_a_stop():
    task = task_with(after_update=lambda self, model, step: model[0].requires_grad_(step < 2))
    steps.fit(line(task), "stopped", stop_at=4)
    assert_same_run(steps.fit(line(task), "stopped"), steps.fit(line(task), "whole"))


def test_an_attribute_that_after_update_sets_is_saved():
    def after_update(self, model, step):
        if step == 3:
            model[1].p = 0.0

    def study():
        torch.manual_seed(0)
        return line(task_with(after_update=after_update), steps.mlp(3, 1, nn.Dropout(0.5)))

    assert_resumes_exactly(study, stop_at=4)


def test_a_pass_that_cannot_be_repeated_stops_the_run():
    generator = np.random.default_rng(0)
    study = compared(lambda self, m, b: m(b.inputs * generator.uniform(-2, 2)))
    assert "second time gave other outputs" in refusal(study, {"trainer.micro_batch_size": 3})


def test_a_compared_loss_that_is_a_mean_is_refused():
    def loss(self, outputs, batch):
        return functional.cross_entropy(outputs @ outputs.T, torch.arange(len(batch)))

    assert "a mean already" in refusal(compared(loss=loss))


def test_compared_examples_are_evaluated_in_batches_of_the_training_size():
    run = steps.fit("clip", "run", {"trainer.eval_batch_size": 5, "trainer.micro_batch_size": 2})
    study = steps.build("clip")
    study.model.load_state_dict(run.weights)
    held_out = (data[steps.TRAIN :].split(steps.BATCH) for data in (study.inputs, study.targets))
    total = sum(
        study.task.loss(study.model(x), truestep.Batch(x, y, torch.arange(len(x))))
        for x, y in zip(*held_out, strict=True)
    )
    assert run.summary["last"]["val/loss"] == pytest.approx(total.item() / steps.VAL)


@pytest.mark.parametrize("size", [1, 4, 100])
def test_a_corpus_score_is_that_of_the_whole_split(size):
    settings = {"trainer.eval_batch_size": size, "trainer.micro_batch_size": 3}
    settings |= {"trainer.monitor": "val/rise", "trainer.monitor_mode": "max"}
    run, study = steps.fit("corpus_score", "run", settings), steps.build("corpus_score")
    study.model.load_state_dict(run.checkpoint("best")["model_state_dict"])
    x = study.inputs[steps.TRAIN :]
    expected = steps.rise(study.model(x).flatten(), study.model(2 * x).flatten())
    assert run.summary["best"]["val/rise"] == pytest.approx(expected, rel=1e-5)
    assert run.summary["best"]["val/rise"] == max(run.logged("val/rise"))


def test_a_monitored_score_may_need_the_whole_split():
    def score(self, items):
        return {f"error_of_{len(items)}": 1.0}

    task = task_with(collect=lambda self, m, outputs, b: outputs, score=score)
    assert steps.fit(line(task), "run", {"trainer.monitor": "val/error_of_13"}).summary["best"]
    assert "Did you mean val/error_of_13" in refusal(
        line(task), {"trainer.monitor": "val/error_of"}
    )


@pytest.mark.parametrize("micro", [None, 1, 2])
def test_virtual_ranks_have_the_same_passes_on_any_real_ones(micro):
    for size, ranks in itertools.product((1, 3, 7, 25), (2, 3, 6)):
        shares = [Layout(rank, ranks, micro, 6).slices(size) for rank in range(ranks)]
        real = [one for share in shares for one in share if one.rows.stop > one.rows.start]
        assert sorted(real, key=lambda one: one.rows.start) == Layout(0, 1, micro, 6).slices(size)
        assert len(set(map(len, shares))) == 1
        for number, part in enumerate(torch.arange(size).tensor_split(6)):
            own = [i for rows, n in real if n == number for i in range(rows.start, rows.stop)]
            assert own == part.tolist()


def test_masks_differ_between_parts_micro_batches_phases_steps_and_seeds():
    masks = []
    record = masks.append

    def forward(self, model, batch):
        if model.training:
            record(tuple(functional.dropout(torch.ones(64)).tolist()))
        return model(batch.inputs)

    task = task_with(forward=forward, phases=lambda self, step: {"a": "0", "b": "2"})
    settings = {"trainer.virtual_ranks": 4, "trainer.micro_batch_size": 2, "trainer.max_steps": 2}
    drawn = set()
    for seed in (0, 1):
        steps.fit(line(task), f"run{seed}", settings | {"seed": seed})
        drawn |= set(masks[-32:])
    assert len(drawn) == 64


def test_what_virtual_ranks_cannot_do_is_refused():
    model = steps.mlp(3, 1, nn.SyncBatchNorm(8))
    assert "SyncBatchNorm" in refusal(line(Squared(), model), {"trainer.virtual_ranks": 2})
    with pytest.raises(truestep.UsageError, match="divides 4"):
        parse_config({"trainer": {"virtual_ranks": 4}}).check_launch(3)


def test_samples_change_no_bit_and_reach_the_report():
    def samples(self, model):
        model.train()(torch.randn(9, 3))
        return {"<i>": torch.linspace(0, 1, 10).view(10, 1, 1, 1).expand(-1, 3, 4, 5), "t": "<b>&"}

    def study(task):
        torch.manual_seed(0)
        return line(task, steps.mlp(3, 1, nn.BatchNorm1d(8), nn.Dropout(0.5)))

    run = steps.fit(study(task_with(samples=samples)), "run", {"report": True})
    assert_same_run(run, steps.fit(study(Squared()), "without"))
    assert not run.summary["warnings"]
    kept = json.loads((run.path / "details/final.json").read_text())["samples"]
    grid = np.asarray(Image.open(io.BytesIO(base64.b64decode(kept["<i>"]["png"]))))
    assert grid.shape == (2 * 4 + 2, 8 * 5 + 7 * 2, 3)
    assert [grid[0, 0, 0], grid[0, 7, 0], grid[6, 0, 0]] == [0, round(255 / 9), round(255 * 8 / 9)]
    page = (run.path / "report.html").read_text()
    assert page.count(kept["<i>"]["png"]) == page.count("<pre>&lt;b&gt;&amp;</pre>") == 4
    assert "<i>" not in page


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (torch.zeros(4, 5, 5), "has the shape [4, 5, 5]"),
        (torch.full((1, 1, 2, 2), 255.0), "outside 0 to 1"),
        (torch.zeros(65, 1, 2, 2), "only the first 64"),
    ],
)
def test_samples_that_cannot_be_shown_cost_a_warning_and_not_the_run(value, words):
    task = task_with(samples=lambda self, model: {"x": value})
    run = steps.fit(line(task), "run", {"logger": "tensorboard"})
    (warning,) = run.summary["warnings"]
    assert words in warning and run.summary["status"] == "finished"


@pytest.mark.parametrize("name", [*steps.WITH_REFERENCE, "corpus_score"])
def test_the_doctor_finds_no_fault(cli, name):
    groups = ["data", "model"] + ["task"] * bool(steps.build(name).task)
    code = [f"{group}._target_=support.steps.{group}_of" for group in groups]
    code += [f"+{group}.study={name}" for group in groups]
    settings = [f"{key}={json.dumps(value)}" for key, value in steps.build(name).settings.items()]
    assert "no fault, 0 warnings" in cli("doctor", *code, *settings, "device=cpu")


def test_the_layers_of_all_phases_are_watched():
    run = steps.fit("gan", "run", {"debug": "layers", "trainer.clip_norm": 1e-3})
    unclipped = steps.fit("gan", "unclipped", {"debug": "layers", "trainer.clip_norm": None})
    ours, theirs = (
        json.loads((one.path / "details/layers/1.json").read_text()) for one in (run, unclipped)
    )
    name = "critic.0 (Linear)"
    assert ours[name]["gradient_norm"] == pytest.approx(theirs[name]["gradient_norm"], rel=1e-4)
    assert ours["generator.0 (Linear)"]["gradient_norm"] > 0
