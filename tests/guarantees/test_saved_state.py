"""State outside `state_dict()` is saved with the run, or the run says that it can't be."""

import datasets
import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset

import truestep
from support import assert_same_bits, assert_same_run, stateful, tiered
from support.research.models import Base, Summed
from support.short_runs import fit, linear, not_verified, points, reason, resumed, statuses

KEEPERS = ["WarmingReversal", "PrivateNoise", "RunningCentre", "Replay", "Cycling"]


@pytest.mark.parametrize("name", tiered(KEEPERS, quick=KEEPERS[:2]))
def test_a_models_attributes_resume_bit_identically(name):
    make = getattr(stateful, name)
    run = resumed(make)
    assert_same_run(run, fit(make))
    assert statuses(run)["resumable"] == "verified" and not run.summary["warnings"]


@pytest.mark.slow
def test_they_do_so_without_the_checks():
    unchecked = resumed(stateful.Replay, {"trainer.checks": False})
    assert_same_bits(unchecked.weights, fit(stateful.Replay).weights)
    assert set(statuses(unchecked).values()) == {"unverified"}


def test_an_optimizers_list_resumes_bit_identically():
    settings = {"optimizer": "custom", "optimizer._target_": "support.stateful.SlowWeightsInAList"}
    run = resumed(linear, settings)
    assert_same_run(run, fit(linear, settings))
    assert not not_verified(run)


def test_a_loaded_run_has_the_attributes_of_its_best_checkpoint():
    run, val = fit(stateful.RunningCentre), points(20, seed=1)
    truestep.load(run.path, model := stateful.RunningCentre())
    loss = nn.functional.cross_entropy(model.eval()(val.tensors[0]), val.tensors[1])
    assert model.centre.any() and loss.item() == pytest.approx(run.summary["best"]["val/loss"])


def test_a_resume_that_cannot_be_exact_is_refused_until_allowed():
    stopped = fit(stateful.Annealing, stop_at=5)
    assert statuses(stopped)["resumable"] == "limited"
    assert "model.scales" in reason(stopped, "resumable") in stopped.summary["warnings"][0]
    assert "model.scales" in reason(stopped, "any_layout")
    for unchecked in ({}, {"trainer.checks": False}):
        with pytest.raises(truestep.UsageError, match=r"(?s)model\.scales.*\[inexact_resume\]"):
            fit(stateful.Annealing, unchecked, folder=stopped.path)
    assert stopped.summary["step"] == 5 and stopped.summary["allowed"] == []
    run = fit(stateful.Annealing, {"allow": ["inexact_resume"]}, folder=stopped.path)
    assert (run.summary["step"], run.summary["allowed"]) == (12, ["inexact_resume"])


def test_code_that_does_not_repeat_still_trains():
    run = fit(stateful.Unseeded)
    assert run.summary["status"] == "finished"
    assert statuses(run)["repeatable"] == statuses(run)["resumable"] == "limited"


def test_a_schedule_that_keeps_state_is_refused():
    settings = {"scheduler": "custom", "scheduler._target_": "support.stateful.CountingSchedule"}
    with pytest.raises(truestep.UsageError, match="arguments alone"):
        fit(linear, settings)


def test_validation_leaves_nothing_in_a_queue():
    often, never = (fit(stateful.Queue, {"trainer.eval_every": every}) for every in (1, 1000))
    assert_same_bits(often.weights, never.weights)
    assert statuses(often)["exact_metrics"] == "verified"


@pytest.mark.slow
def test_no_batch_of_validation_sees_what_an_earlier_one_has_queued():
    run, model = fit(stateful.Queue, {"trainer.eval_batch_size": 3}), stateful.Queue()
    model.load_state_dict(run.weights)
    x, y = points(20, seed=1).tensors
    whole = nn.functional.cross_entropy(model.eval()(x), y).item()
    assert run.summary["last"]["val/loss"] == pytest.approx(whole)


@pytest.mark.slow
def test_samples_leave_nothing_in_a_queue():
    class Sampling(Summed):
        def samples(self, model):
            return {"guess": str(model(torch.ones(5, 4)).argmax(1))}

    with_samples = fit(stateful.Queue, {"report": True, "trainer.sample_every": 2}, task=Sampling)
    assert_same_bits(with_samples.weights, fit(stateful.Queue, task=Summed).weights)


class PassingOn(IterableDataset):
    """It passes on the state of a `datasets` stream, whose every later epoch would start there."""

    def __init__(self):
        x, y = points(160).tensors
        table = datasets.Dataset.from_dict({"x": x.tolist(), "y": y.tolist()})
        self.rows = table.to_iterable_dataset()

    def __iter__(self):
        return ((torch.tensor(row["x"]), row["y"]) for row in self.rows)

    def state_dict(self):
        return self.rows.state_dict()

    def load_state_dict(self, state):
        self.rows.load_state_dict(state)


@pytest.mark.slow
def test_a_resumed_stream_begins_its_next_epoch_at_its_start():
    longer = {"trainer.max_steps": 26}
    run = resumed(Base, longer, train=PassingOn(), at=7)
    assert_same_bits(run.weights, fit(Base, longer, train=PassingOn()).weights)
