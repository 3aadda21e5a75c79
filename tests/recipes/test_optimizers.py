"""A user's optimizer as a class, a function or a ready object, and `before_step`."""

import json
from functools import partial
from pathlib import Path

import pytest
import schedulefree
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import truestep
from support import Run, assert_same_run, largest_difference, optimizers, tiered
from support import own_recipe as own
from support.short_runs import not_verified, points
from truestep import UsageError

OWN = ["data._target_=support.own_recipe.loaders", "model._target_=support.own_recipe.net"]
OWN += ["trainer.epochs=2", "trainer.log_every=1"]
FUNCTION = "optimizer._target_=support.own_recipe.two_rates"
FORMS = {
    "function": (own.two_rates, lambda model: own.two_rates),
    "ready": (own.two_rates, own.two_rates),
    "list": (own.adam_and_sgd, own.adam_and_sgd),
    "of parameters": (own.without_a_rate, lambda model: partial(torch.optim.Adam, lr=0.01)),
    "wrapper": 2 * [lambda model: optimizers.Lookahead(model.parameters(), 0.01)],
}


@pytest.mark.parametrize("form", tiered(FORMS, quick=["list"]))
def test_it_is_kept_as_written_also_after_a_resume(form):
    plain, given = FORMS[form]
    arguments = {"build": lambda model: {"optimizer": given(model)}}
    run, (weights, rates) = own.fit(**arguments), own.by_hand(plain)
    assert largest_difference(run.weights, weights) < 1e-6
    assert run.logged("lr") == rates and not any(run.logged("clip_fraction"))
    assert not_verified(run) == {}
    own.fit(folder="resumed", stop_at=4, **arguments)
    assert_same_run(own.fit(folder="resumed", **arguments), run)


@pytest.mark.slow
def test_a_ready_optimizer_may_need_a_closure_have_modes_or_hold_frozen_weights():
    def sam(model):
        return optimizers.SAM(model.parameters(), lr=0.1)

    def without_schedule(model):
        model[0].requires_grad_(False)
        return schedulefree.AdamWScheduleFree(model.parameters(), 0.01)

    for make, words in ((sam, "with a closure"), (without_schedule, "with train() and eval()")):
        arguments = {"build": lambda model, make=make: {"optimizer": make(model)}}
        run = own.fit(folder=make.__name__, **arguments)
        assert words in (run.path / "rank0.log").read_text()
        own.fit(folder=f"{make.__name__}-resumed", stop_at=4, **arguments)
        assert_same_run(own.fit(folder=f"{make.__name__}-resumed", **arguments), run)


@pytest.mark.parametrize("name", tiered(["AdamW", "Adadelta", "ASGD"], quick=["AdamW"]))
def test_a_class_keeps_its_own_defaults(name):
    settings = {"optimizer._target_": f"torch.optim.{name}", "scheduler": "constant"}
    run = own.fit(settings=settings | {"trainer.clip_norm": None})
    kind = getattr(torch.optim, name)
    weights, rates = own.by_hand(lambda model: kind(model.parameters()))
    assert largest_difference(run.weights, weights) < 1e-6 and run.logged("lr") == rates
    decay = kind([torch.zeros(1)]).defaults["weight_decay"]
    groups = run.checkpoint()["optimizer_state_dict"]["param_groups"]
    assert {group["weight_decay"] for group in groups} == {decay}


def test_lbfgs_is_not_clipped():
    x = torch.randn(300, 4, generator=torch.Generator().manual_seed(0))
    rows = TensorDataset(x, x @ torch.tensor([[30.0], [-20], [1], [5]]))
    fit = partial(truestep.fit, nn.Linear(4, 1), rows, rows, task=nn.MSELoss(), batch_size=300)
    settings = {"report": False, "optimizer._target_": "torch.optim.LBFGS", "trainer.epochs": 3}
    with pytest.raises(UsageError, match=r"trainer.clip_norm=1.0 doesn't apply"):
        fit(settings=settings | {"trainer.clip_norm": 1.0})
    assert fit(settings=settings).best["val/loss"] < 1e-6


@pytest.mark.slow
def test_a_schedule_scales_each_groups_own_rate_and_the_rate_can_be_swept(sweep, train, resume):
    sweep(
        *OWN, FUNCTION, "optimizer.lr=0.2,0.4", "scheduler.min_lr=0.02", "+optimizer.momentum=0.5"
    )
    for folder in Path("sweep").glob("lr-*"):
        groups = (run := Run(folder)).checkpoint()["optimizer_state_dict"]["param_groups"]
        assert max(run.logged("lr")) == run.checkpoint()["config"]["optimizer"]["lr"]
        assert [group["lr"] for group in groups] == pytest.approx([0.02, 0.002])
        assert [(g["momentum"], g["weight_decay"]) for g in groups] == [(0.5, 0), (0.5, 0.3)]
    assert len(list(Path("sweep").glob("lr-*"))) == 2
    run = train(*OWN, FUNCTION, "scheduler=constant")
    run = resume(run, "trainer.epochs=3", "optimizer.lr=0.3", "+optimizer.momentum=0.1")
    assert run.logged("lr") == 6 * [0.05] + 3 * [0.3]
    assert run.checkpoint()["optimizer_state_dict"]["param_groups"][1]["momentum"] == 0.1


@pytest.mark.slow
def test_the_doctor_and_the_range_test_take_a_recipe(cli):
    scheduler = ["scheduler._target_=torch.optim.lr_scheduler.ExponentialLR"]
    scheduler += ["+scheduler.gamma=0.9", "scheduler.interval=epoch"]
    assert "Healthy" in cli("doctor", *OWN, FUNCTION, *scheduler)
    assert "optimizer.lr=" in cli("lr-find", *OWN, FUNCTION)


class Phased(own.Plain):
    def phases(self, step):
        return {"body": ["0", "2"]} | ({"head": "4"} if step == 8 else {})


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


MISTAKES = {
    "can't be applied to a ready optimizer": lambda m: {"optimizer": sgd(m), "lr": 0.1},
    "takes no argument lr": lambda m: {"optimizer": own.without_a_rate, "lr": 0.1},
    "needs the argument lr. Set optimizer.lr": lambda m: {"optimizer": lambda model, lr: None},
    "no parameters of the model": lambda m: {"optimizer": sgd(own.net())},
    "gives a NoneType where": lambda m: {"optimizer": lambda model: None},
    "A scheduler goes in": lambda m: {
        "optimizer": [o := sgd(m), torch.optim.lr_scheduler.StepLR(o, 1)]
    },
    "the task has no phases": lambda m: {"optimizer": {"a": sgd(m[0]), "b": sgd(m[2:])}},
    "none for the phase head": lambda m: {"optimizer": {"body": sgd(m)}, "task": Phased()},
    "must be the only one": lambda m: {
        "optimizer": [sgd(m[0]), torch.optim.LBFGS(m[2:].parameters())]
    },
}


@pytest.mark.parametrize("words", tiered(MISTAKES, quick=list(MISTAKES)[:2]))
def test_mistakes_are_refused_before_training(words):
    with pytest.raises(UsageError, match=words):
        own.fit(build=MISTAKES[words])
    assert not Path("run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["optimizer._target_=math.cos"], "whose first argument is `model`"),
        ([FUNCTION, "optimizer.weight_decay=0.1"], "takes no argument weight_decay"),
        ([FUNCTION, "optimizer.groups=[{pattern:'4',lr_scale:2}]"], "groups of its own"),
        ([FUNCTION, "+optimizer.momentun=0.1"], "Did you mean momentum"),
    ],
)
def test_keys_that_a_function_would_ignore_are_refused(refused, overrides, words):
    assert words in refused(*OWN, *overrides)


@pytest.mark.slow
def test_weights_that_no_optimizer_holds_are_named_and_stay():
    run = own.fit(optimizer=lambda model: sgd(model[4]), settings={"precision": "fp16"})
    weights, _ = own.by_hand(lambda model: sgd(model[4]))
    assert largest_difference(run.weights, weights) < 1e-3
    assert "doesn't hold 0.weight" in run.summary["warnings"][0]
    assert max(run.logged("grad_norm")) < 10


@pytest.mark.slow
def test_a_folder_refuses_another_optimizer_and_compare_tells_them_apart(cli):
    def with_rate(rate):
        return {"optimizer": lambda model: torch.optim.SGD(model.parameters(), rate)}

    def ready(rate):
        return {"build": lambda model: {"optimizer": own.two_rates(model, rate)}}

    for form in (with_rate, ready):
        own.fit(folder=f"{form.__name__}/a", **form(0.1))
        with pytest.raises(UsageError, match="holds a run of another optimizer"):
            own.fit(folder=f"{form.__name__}/a", **form(0.2))
        own.fit(folder=f"{form.__name__}/b", **form(0.2))
        assert len(json.loads(cli("compare", form.__name__, "--format", "json"))["settings"]) == 2


@pytest.mark.parametrize(
    "settings", tiered([{"trainer.micro_batch_size": 5}, {"precision": "fp16"}], quick=[])
)
def test_before_step_gets_the_global_unscaled_gradient_and_its_changes_are_saved(settings):
    arguments = {"optimizer": own.two_rates, "settings": settings}
    run = own.fit(task=own.Meddling(), **arguments)
    weights, rates = own.by_hand(own.two_rates, before_step=own.Meddling().before_step)
    assert largest_difference(run.weights, weights) < (1e-3 if "precision" in settings else 1e-6)
    assert run.logged("lr") == rates == 3 * [0.05] + 6 * [0.025]
    own.fit(task=own.Meddling(), folder="resumed", stop_at=5, **arguments)
    assert_same_run(own.fit(task=own.Meddling(), folder="resumed", **arguments), run)


def test_before_step_precedes_clipping_and_may_mend_a_gradient():
    class Replacing(own.Plain):
        def loss(self, outputs, batch):
            return super().loss(outputs, batch) + (0 * outputs).sqrt().sum()  # its gradient is NaN

        def before_step(self, model, optimizer, step):
            for weight in model.parameters():
                weight.grad = torch.ones_like(weight)

    model = nn.Linear(4, 2)
    before = model.bias.detach().clone()
    settings = {"trainer.clip_norm": 1.0, "trainer.max_steps": 1, "trainer.checks": False}
    run = own.fit(model=model, task=Replacing(), optimizer=sgd, settings=settings)
    assert run.logged("grad_norm") == pytest.approx([10**0.5])
    torch.testing.assert_close(run.weights["bias"], before - 0.1 / 10**0.5)


def test_a_module_of_another_trainer_needs_a_task():
    class Lightning(nn.Linear):
        def training_step(self, batch, index):
            raise AssertionError

    with pytest.raises(UsageError, match=r"training_step.*truestep\.Task.*optimizer="):
        own.fit(model=Lightning(4, 2))
    run = own.fit(model=Lightning(4, 2), train=DataLoader(points(), 48), task=own.Plain())
    assert run.summary["status"] == "finished"


@pytest.mark.slow
def test_before_step_can_reach_each_of_several_optimizers_and_can_add_no_group():
    class Adding(own.Plain):
        def before_step(self, model, optimizer, step):
            assert [type(one).__name__ for one in optimizer] == ["Adagrad", "SGD"]
            if step == 4:
                optimizer[1].add_param_group({"params": [nn.Parameter(torch.ones(1))]})

    with pytest.raises(UsageError, match="added or removed a parameter group"):
        own.fit(optimizer=own.adam_and_sgd, task=Adding())


@pytest.mark.slow
def test_a_built_in_schedule_leaves_nothing_in_a_ready_optimizer():
    optimizer = own.two_rates(model := own.net())
    arguments = {"model": model, "optimizer": optimizer, "settings": {"scheduler": "cosine"}}
    first = own.fit(folder="first", **arguments).logged("lr")
    optimizer.param_groups[0]["lr"] /= 10
    assert own.fit(**arguments).logged("lr") == pytest.approx([rate / 10 for rate in first])


@pytest.mark.slow
def test_further_trials_of_an_earlier_releases_sweep_get_its_defaults_and_reading_rules(cli):
    words = ["train", "-m", *OWN, "optimizer._target_=torch.optim.Adadelta", "report=false"]
    words += ["hydra.sweep.dir=sweep"]
    cli(*words, "seed=0,1", "optimizer.lr=0.001", "optimizer.weight_decay=0")
    for file in Path("sweep").glob("*/run.json"):
        record = json.loads(file.read_text())
        del record["limits"]
        record["data"]["reading_version"] = 3
        file.write_text(json.dumps(record))
    cli(*words, "seed=2,3")
    runs = [Run(file.parent) for file in Path("sweep").glob("*/run.json")]
    assert len(runs) == 4 and len({tuple(run.logged("lr")) for run in runs}) == 1
    assert all('"reading_version": 3' in (run.path / "run.json").read_text() for run in runs)
