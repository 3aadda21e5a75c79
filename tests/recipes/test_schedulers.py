"""A user's scheduler, stepped when the user says."""

import inspect
from functools import partial

import numpy as np
import pytest
import transformers
from torch.optim import lr_scheduler as torch_schedulers

from support import TINY, assert_same_run, largest_difference, tiered
from support import own_recipe as own
from support.short_runs import not_verified
from truestep import UsageError


def in_turn(optimizer):
    parts = [torch_schedulers.LinearLR(optimizer, total_iters=3)]
    parts += [torch_schedulers.CosineAnnealingLR(optimizer, 6)]
    return torch_schedulers.SequentialLR(optimizer, parts, [3])


def chained(optimizer):
    parts = [torch_schedulers.ConstantLR(optimizer), torch_schedulers.ExponentialLR(optimizer, 0.9)]
    return torch_schedulers.ChainedScheduler(parts)


class Noam:
    """It is no LRScheduler, has no state_dict, and computes with NumPy."""

    def __init__(self, optimizer):
        self.optimizer, self.count = optimizer, 0

    def step(self):
        self.count += 1
        for group in self.optimizer.param_groups:
            group["lr"] = 0.1 * np.minimum(self.count / 3, self.count**-0.5)


class Listed:
    """Its state is an iterator."""

    def __init__(self, optimizer):
        self.optimizer, self.rates = optimizer, iter(np.linspace(0.1, 0.01, 9).tolist())

    def step(self):
        self.optimizer.param_groups[0]["lr"] = next(self.rates)


ARGUMENTS = {
    "LambdaLR": {"lr_lambda": lambda step: 1 / (1 + step)},
    "MultiplicativeLR": {"lr_lambda": lambda step: 0.9},
    "StepLR": {"step_size": 2},
    "MultiStepLR": {"milestones": [2, 6]},
    "ExponentialLR": {"gamma": 0.8},
    "CosineAnnealingLR": {"T_max": 9},
    "CosineAnnealingWarmRestarts": {"T_0": 2, "T_mult": 2},
    "CyclicLR": {"base_lr": 0.01, "max_lr": 0.1, "step_size_up": 2},
    "OneCycleLR": {"max_lr": 0.1, "total_steps": 9},
    "ReduceLROnPlateau": {"patience": 0, "threshold": 0.9},
    **{name: {} for name in ("ConstantLR", "LinearLR", "PolynomialLR")},
}
SCHEDULERS = {n: partial(getattr(torch_schedulers, n), **one) for n, one in ARGUMENTS.items()}
SCHEDULERS |= {"SequentialLR": in_turn, "ChainedScheduler": chained, "Noam": Noam}
SCHEDULERS["transformers"] = partial(
    transformers.get_cosine_schedule_with_warmup, num_warmup_steps=2, num_training_steps=9
)
MEDDLING = {"data": "loaders", "model": "net", "optimizer": "two_rates", "task": "Meddling"}
INTERVALS = {"ReduceLROnPlateau": "evaluation", "ExponentialLR": "epoch"}


def test_the_table_has_all_of_pytorchs():
    classes = {n for n in torch_schedulers.__all__ if inspect.isclass(getattr(torch_schedulers, n))}
    assert classes - {"LRScheduler"} <= SCHEDULERS.keys()


@pytest.mark.parametrize("name", tiered(SCHEDULERS, quick=["SequentialLR"]))
def test_it_gives_a_plain_loops_rates_also_after_a_resume(name):
    make, interval = SCHEDULERS[name], INTERVALS.get(name, "step")
    weights, rates = own.by_hand(own.two_rates, make, interval)
    assert len(set(rates)) > 1

    def ready(model):
        return {"optimizer": (optimizer := own.two_rates(model)), "scheduler": make(optimizer)}

    as_functions = {"optimizer": own.two_rates, "scheduler": make}
    arguments = {"build": ready} if len(name) % 2 else as_functions
    arguments["settings"] = {"scheduler.interval": interval}
    run = own.fit(**arguments)
    assert run.logged("lr") == rates and largest_difference(run.weights, weights) < 1e-6
    assert not_verified(run) == {}
    own.fit(folder="resumed", stop_at=7, **arguments)
    assert_same_run(own.fit(folder="resumed", **arguments), run)


@pytest.mark.slow
def test_each_of_several_optimizers_gets_a_scheduler():
    make = SCHEDULERS["StepLR"]
    settings = {"scheduler.interval": "step"}
    run = own.fit(optimizer=own.adam_and_sgd, scheduler=make, settings=settings)
    assert largest_difference(run.weights, own.by_hand(own.adam_and_sgd, make)[0]) < 1e-6


def test_on_resume_it_follows_another_length_and_rate(train, resume):
    target = "scheduler._target_=transformers.get_linear_schedule_with_warmup"
    words = [target, "+scheduler.num_warmup_steps=0", "scheduler.interval=step"]
    run = train(*TINY, *words, "optimizer.lr=0.01", "trainer.max_steps=4", "trainer.log_every=1")
    assert run.logged("lr") == pytest.approx([0.01, 0.0075, 0.005, 0.0025])
    run = resume(run, "trainer.max_steps=8", "optimizer.lr=0.02")
    assert run.logged("lr")[4:] == pytest.approx([0.01, 0.0075, 0.005, 0.0025])
    assert "another experiment" in resume(run, "scheduler.interval=epoch", expect=2).output


@pytest.mark.slow
def test_a_class_in_the_config_gets_the_runs_length(train):
    words = ["scheduler._target_=torch.optim.lr_scheduler.OneCycleLR", "+scheduler.max_lr=0.1"]
    run = train(*TINY, *words, "scheduler.interval=step", "trainer.log_every=1")
    assert run.logged("lr")[-1] == pytest.approx(0.1 / 25 / 1e4)
    named = ["scheduler._target_=transformers.get_scheduler", "+scheduler.name=linear"]
    named += ["+scheduler.num_warmup_steps=3", "scheduler.interval=step", "trainer.log_every=1"]
    assert train(*TINY, *named).logged("lr")[:4] == pytest.approx([0, 1e-3, 2e-3, 3e-3])


def shape(step, total_steps, interval):
    return 0.5 ** (step // interval)


@pytest.mark.slow
def test_a_shape_may_still_take_an_interval():
    run = own.fit(scheduler=shape, lr=0.1, settings={"scheduler.interval": 4})
    assert run.logged("lr") == pytest.approx(4 * [0.1] + 4 * [0.05] + [0.025])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheduler", "settings", "words"),
    [
        (SCHEDULERS["StepLR"], {}, "scheduler.interval must say"),
        (SCHEDULERS["StepLR"], {"scheduler.interval": "batch"}, "scheduler.interval must say"),
        (SCHEDULERS["ReduceLROnPlateau"], {"scheduler.interval": "epoch"}, "goes by a score"),
        (
            SCHEDULERS["ReduceLROnPlateau"],
            {"scheduler.interval": "evaluation", "trainer.monitor": "val/accuracy"},
            "is best at its max",
        ),
        (
            SCHEDULERS["ReduceLROnPlateau"],
            {"scheduler.interval": "evaluation", "trainer.monitor": None},
            "trainer.monitor is null",
        ),
        (lambda optimizer: 3, {"scheduler.interval": "step"}, "no scheduler"),
        (in_turn(own.two_rates(own.net())), {"scheduler.interval": "step"}, "another optimizer"),
        (SCHEDULERS["StepLR"], {"scheduler": "cosine"}, "given both"),
    ],
)
def test_mistakes(scheduler, settings, words):
    with pytest.raises(UsageError, match=words):
        own.fit(optimizer=own.two_rates, scheduler=scheduler, settings=settings)


@pytest.mark.slow
def test_the_checks_use_up_nothing_of_a_ready_scheduler():
    def ready(model):
        return {"optimizer": (optimizer := own.two_rates(model)), "scheduler": Listed(optimizer)}

    run = own.fit(build=ready, settings={"scheduler.interval": "step"})
    assert run.logged("lr") == own.by_hand(own.two_rates, Listed)[1]


class ByEpochLoss:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def step(self, epoch_loss):
        self.optimizer.param_groups[0]["lr"] = epoch_loss / 10


class AsInTimm(ByEpochLoss):
    def step(self, epoch, metric=None):
        assert isinstance(epoch, int)
        super().step(metric)


class PassingOn(torch_schedulers.ReduceLROnPlateau):
    def step(self, *args, **kwargs):
        ByEpochLoss.step(self, *args, **kwargs)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [ByEpochLoss, AsInTimm, PassingOn])
def test_a_step_gets_the_score_however_it_asks_for_it(kind):
    settings = {"scheduler.interval": "evaluation"}
    run = own.fit(optimizer=own.two_rates, scheduler=kind, settings=settings)
    assert run.logged("lr")[3::3] == [loss / 10 for loss in run.logged("val/loss")[:2]]


@pytest.mark.slow
def test_a_longer_run_keeps_a_rate_that_before_step_has_changed(train, resume):
    words = ["scheduler._target_=torch.optim.lr_scheduler.StepLR", "+scheduler.step_size=2"]
    words += [f"{group}._target_=support.own_recipe.{name}" for group, name in MEDDLING.items()]
    words += ["scheduler.interval=step", "trainer.log_every=1"]
    longer = resume(train(*words, "trainer.max_steps=5"), "trainer.max_steps=9")
    assert longer.logged("lr") == train(*words, "trainer.max_steps=9").logged("lr")
