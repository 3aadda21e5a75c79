"""What the rehearsal says, what it leaves behind, and when it is skipped."""

import copy
import functools

import pytest
import torch

import truestep
from support import (
    TINY,
    assert_same_bits,
    awkward_more,  # noqa: F401 (which adds its pieces)
    brute_force,
    cases,
    stateful,
    tiered,
)
from support.awkward import PIECES
from support.research.models import Base
from support.short_runs import fit, not_verified, reason, statuses
from truestep.adapters import probe
from truestep.verify import rehearsal

OWN = ("data._target_=support.short_runs.points", "trainer.batch_size=16", "trainer.max_steps=2")


@pytest.mark.slow
@pytest.mark.parametrize("name", PIECES)
def test_the_verdict_is_what_whole_runs_show(name):
    run, held = brute_force.measure(PIECES[name])
    assert {key: status == "verified" for key, status in statuses(run).items()} == held


@pytest.mark.parametrize("name", tiered(["PrivateNoise", "Queue", "Annealing"], ["PrivateNoise"]))
def test_it_changes_no_bit_of_the_run(name):
    checked, unchecked = (
        fit(getattr(stateful, name), {"trainer.checks": on}) for on in (True, False)
    )
    assert_same_bits(checked.weights, unchecked.weights)
    assert checked.lines == unchecked.lines


def test_it_leaves_no_trace_in_the_objects_of_a_refused_run():
    class Everything(stateful.Replay, stateful.PrivateNoise):
        def middle(self, hidden):
            return stateful.PrivateNoise.middle(self, super().middle(hidden))

    model = Everything()
    twin = copy.deepcopy(model)
    with pytest.raises(truestep.UsageError, match="batch_metric"):
        fit(lambda: model, task=cases.BatchF1)
    assert_same_bits(model.state_dict(), twin.state_dict())
    assert all(weight.grad is None for weight in model.parameters())
    assert torch.equal(model(x := torch.ones(2, 4)), twin(x))


def test_a_counter_with_a_distant_threshold_limits_the_layout(train):
    run = train(*OWN, "model._target_=support.cases.Stateful", "+model.kind=counter")
    assert not_verified(run) == {"any_layout": "limited"}
    assert "model.passes" in reason(run, "any_layout")


def test_a_counter_that_nothing_reads_limits_nothing():
    class Counting(Base):
        examples = passes = 0

        def middle(self, hidden):
            self.examples, self.passes = self.examples + len(hidden), self.passes + 1
            return hidden

    assert not not_verified(fit(Counting))


def test_the_banner_and_the_report_say_it_in_one_line(train):
    run = train(*OWN, "model._target_=support.stateful.Queue", report=True)
    line = "repeatable, resumable, exact metrics: verified; any layout: limited (Each forward pass"
    assert run.output.count(line) == (run.path / "report.html").read_text().count(line) == 1


def test_built_in_parts_are_known_to_keep_the_guarantees(train):
    run = train(*TINY, "trainer.checks=false")
    assert not not_verified(run) and "built in" in reason(run, "resumable")


@pytest.mark.parametrize(
    ("limit", "skipped"),
    [
        ("MOST_WORK", {"repeatable", "resumable", "any_layout", "exact_metrics"}),
        ("MOST_TRAINED_BYTES", {"repeatable", "resumable"}),
    ],
)
def test_past_the_budget_a_part_is_unverified_but_the_doctor_runs_it(
    train, cli, monkeypatch, limit, skipped
):
    monkeypatch.setattr(rehearsal, limit, 10)
    words = (*OWN, "model._target_=support.research.models.Base")
    run = train(*words)
    assert not_verified(run) == dict.fromkeys(skipped, "unverified")
    assert "budget" in reason(run, "resumable")
    doctor = cli("doctor", *OWN, "model._target_=support.stateful.Annealing", expect=1)
    assert "Training advances model.scales" in doctor


def test_a_sweep_rehearses_once_for_trials_that_share_their_objects(sweep, monkeypatch):
    verdicts, verdict = [], rehearsal.Rehearsal.verdict

    @functools.wraps(verdict)
    def counted(self):
        verdicts.append(verdict(self))
        return verdicts[-1]

    monkeypatch.setattr(rehearsal.Rehearsal, "verdict", counted)
    models = "model._target_=support.research.models.Base,support.stateful.Queue"
    sweep(*OWN, models, "optimizer.lr=0.1,0.01", "seed=0,1")
    assert [one.any_layout.status for one in verdicts] == ["verified", "limited"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Base", "PrivateNoise", "Queue", "WarmingReversal", "Cycling"])
@pytest.mark.parametrize("heavy_work", [10, 10**10])
def test_the_short_rehearsal_of_a_costly_model_finds_the_same(monkeypatch, name, heavy_work):
    monkeypatch.setattr(probe, "CHEAP_WORK", 10)
    monkeypatch.setattr(probe, "HEAVY_WORK", heavy_work)
    short = statuses(fit(getattr(stateful, name)))
    monkeypatch.setattr(probe, "CHEAP_WORK", 10**6)
    monkeypatch.setattr(probe, "HEAVY_WORK", 10**10)
    assert short == statuses(fit(getattr(stateful, name)))
