"""A result doesn't depend on how a batch is cut, or else the cut is part of the experiment."""

import json
import math
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import truestep
from support import TINY, Run, assert_same_run, largest_difference, stateful, tiered
from support.research.models import Base
from support.short_runs import fit, linear, not_verified, points, reason, resumed

IN_ORDER = {"data.shuffle": False}
OWN_LOSS = {"task": "model_loss"}
FOURS = {"trainer.micro_batch_size": 4}


def plain_loop(make, loss_of, micro_batch_size):
    torch.manual_seed(0)
    model, (x, y) = make(), points().tensors
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    for rows in 4 * torch.arange(48).split(16):
        optimizer.zero_grad()
        for part in rows.split(micro_batch_size):
            (loss_of(model, x[part], y[part]) * len(part) / 16).backward()
        optimizer.step()
    return model.state_dict()


def test_a_loss_that_compares_examples_gets_the_whole_batch_by_itself():
    run = fit(linear, IN_ORDER | {"trainer.micro_batch_size": 5}, task=stateful.distances)
    whole = plain_loop(linear, lambda model, x, y: stateful.distances(model(x), y), 16)
    assert largest_difference(run.weights, whole) < 1e-5
    assert not not_verified(run) and not run.summary["warnings"] and run.summary["cut"] is None


@pytest.mark.slow
def test_so_does_a_task_that_does_not_say_so():
    class Distances(truestep.Task):
        def loss(self, outputs, batch):
            return stateful.distances(outputs, batch.targets) * len(batch)

    run = resumed(linear, IN_ORDER | FOURS, task=Distances)
    whole = plain_loop(linear, lambda model, x, y: stateful.distances(model(x), y), 16)
    assert largest_difference(run.weights, whole) < 1e-5


def entropy(model, x, y):
    return functional.cross_entropy(model(x), y)


CUT_MATTERS = {
    "balancing": (stateful.Routed, OWN_LOSS, None, lambda model, x, y: model(x, y)["loss"]),
    "mixup": (Base, {}, stateful.Mixup, lambda m, x, y: entropy(m, 0.7 * x + 0.3 * x.flip(0), y)),
    "queue": (stateful.Queue, {}, None, entropy),
    "counter": (stateful.WarmingReversal, {}, None, entropy),
}


@pytest.mark.parametrize("name", tiered(list(CUT_MATTERS), quick=["balancing"]))
def test_a_cut_that_matters_gives_what_plain_pytorch_gives_with_it(name):
    make, settings, task, loss_of = CUT_MATTERS[name]
    run = fit(make, settings | IN_ORDER | FOURS, task=task)
    cut, whole = (plain_loop(make, loss_of, size) for size in (4, 16))
    assert largest_difference(run.weights, cut) < 1e-5 < 1e-3 < largest_difference(cut, whole)
    assert not_verified(run) == {"any_layout": "limited"}
    assert run.summary["cut"] == "micro-batches of 4"


def test_a_resume_keeps_the_cut_or_is_refused_until_allowed(train, resume, at_step):
    words = (*TINY, "model.norm=batch", "trainer.micro_batch_size=4")
    at_step(3)
    stopped = train(*words, expect=75)
    assert "the cut is part of the experiment: micro-batches of 4" in stopped.output
    refusal = resume(stopped, "trainer.micro_batch_size=null", expect=2).output
    assert "BatchNorm" in refusal and "whole batches" in refusal and "allow=[other_cut]" in refusal
    at_step(6)
    resume(stopped, "trainer.eval_batch_size=7", expect=75)
    summary = resume(stopped, "trainer.micro_batch_size=8", "allow=[other_cut]").summary
    assert summary["cut"] == "micro-batches of 4, then from step 6 micro-batches of 8"
    assert summary["allowed"] == ["other_cut"]


@pytest.mark.slow
def test_dropout_makes_no_cut_part_of_the_experiment(train, resume, at_step):
    at_step(3)
    stopped = train(*TINY, "model.dropout=0.3", "trainer.micro_batch_size=4", expect=75)
    assert resume(stopped, "trainer.micro_batch_size=null").summary["cut"] is None


@pytest.mark.parametrize(("norm", "count"), tiered([("batch", 2), ("layer", 1)], [("batch", 2)]))
def test_compare_keeps_runs_apart_whose_cuts_matter(train, cli, norm, count):
    runs = [
        train(*TINY, f"model.norm={norm}", f"trainer.micro_batch_size={size}", f"seed={seed}")
        for seed, size in enumerate(("2", "null"))
    ]
    compared = json.loads(cli("compare", *(run.path for run in runs), "--format", "json"))
    assert len(compared["settings"]) == count


def with_little_memory(most, from_pass=0):
    class Crowded(stateful.Routed):
        def forward(self, x, labels):
            if self.training:
                self.passes += 1
                if len(x) > most and self.passes > from_pass:
                    raise torch.OutOfMemoryError("out of memory")
            return super().forward(x, labels)

        def __init__(self):
            super().__init__()
            self.register_buffer("passes", torch.tensor(0))

    return Crowded


@pytest.mark.slow
def test_running_out_of_memory_chooses_the_cut_only_before_the_first_update():
    auto = OWN_LOSS | {"trainer.micro_batch_size": "auto"}
    run = resumed(with_little_memory(8), auto)
    assert run.summary["cut"] == "micro-batches of 8"
    assert_same_run(run, fit(with_little_memory(8), auto))
    with pytest.raises(truestep.UsageError, match="Out of memory"):
        fit(with_little_memory(8, from_pass=8), auto, folder="late")
    summary = Run(Path("late")).summary
    assert summary["cut"] == "whole batches" and "can't shrink" in summary["warnings"][0]


@pytest.mark.slow
def test_virtual_ranks_hold_the_cut_of_batch_norm(train):
    run = train(*TINY, "model.norm=batch", "trainer.virtual_ranks=4")
    assert not not_verified(run) and "trainer.virtual_ranks" in reason(run, "any_layout")


def test_a_queue_gets_no_advice_of_virtual_ranks_and_is_told_what_they_keep(train):
    words = ("model._target_=support.stateful.Queue", "data._target_=support.short_runs.points")
    words += ("trainer.batch_size=16", "trainer.max_steps=2")
    assert "virtual" not in train(*words, "trainer.micro_batch_size=4").output
    output = train(*words, "trainer.virtual_ranks=4").output
    assert "keeps only what the first virtual rank makes of keys" in output


def test_a_phase_that_keeps_its_batch_is_refused_only_with_micro_batches():
    class Keeping(truestep.Task):
        keeps_fakes = False

        def phases(self, step):
            return {"critic": ["critic"], "generator": ["generator"]}

        def forward(self, model, batch):
            if batch.phase == "generator":
                return model.critic(self.kept if self.keeps_fakes else model.generator(self.kept))
            noise = torch.randn(len(batch), 4)
            fakes = model.generator(noise)
            self.kept = fakes if self.keeps_fakes else noise
            return model.critic(fakes.detach()) - model.critic(batch.inputs)

        def loss(self, outputs, batch):
            return functional.softplus(outputs).sum()

    def pair():
        layers = {"generator": torch.nn.Linear(4, 4), "critic": torch.nn.Linear(4, 1)}
        return torch.nn.ModuleDict(layers)

    for task in (Keeping, type("KeepingFakes", (Keeping,), {"keeps_fakes": True})):
        with pytest.raises(truestep.UsageError, match=r"earlier phase has kept in task\.kept"):
            fit(pair, FOURS, task=task)
    assert math.isfinite(fit(pair, task=task).summary["last"]["train/loss"])
