"""The branching sweeper, against the plain grid."""

import signal

import pytest

from support import Killed, assert_same_run, own, tiered
from support.checkout import MINE, edit
from support.scaling_up import named
from support.sweeps import SMALL, rows, table, trial
from truestep.engine.loop import Trainer

BRANCHING = "hydra/sweeper=branching"
COMMON = (*SMALL, "model.dropout=0.2", "trainer.log_every=3")
WSD = ("scheduler=wsd", "scheduler.warmup_steps=2")
LENGTHS = "trainer.max_steps=10,20,40"  # whose cooldowns part after 9 and 17 updates


@pytest.fixture
def updates(monkeypatch):
    """Count the updates that are really computed."""
    steps, update = [], Trainer.update

    def counting(trainer, *observers):
        steps.extend([trainer.history.step] * bool(observers))
        update(trainer, *observers)

    monkeypatch.setattr(Trainer, "update", counting)
    return steps


def assert_equals_the_grid(sweep, *overrides):
    sweep(*overrides, folder="grid")
    assert table() == table("grid")
    for row in rows():
        branch, alone = trial(row), trial(row, "grid")
        assert_same_run(branch, alone)
        assert branch.checkpoint("best")["config"] == alone.checkpoint("best")["config"]


OWN_SCHEDULER = (*named("scheduler", "linear_cooldown"), "scheduler.interval=step")
# Each with the updates that it needs, worked out by hand.
STUDIES = {
    "lengths": ((*WSD, LENGTHS), 40 + 3 + 1),
    "cooldowns": ((*WSD, "trainer.max_steps=20", "scheduler.decay_share=0.2,0.5,0.8"), 20 + 9 + 15),
    "a tree": ((*WSD, "trainer.max_steps=10,20", "scheduler.warmup_steps=2,4", "seed=0,1"), 4 * 21),
    "epochs": (("scheduler=constant", "trainer.epochs=1,3", "trainer.ema_decay=0.9"), 18 + 1),
    "a cosine's warm-up": (("scheduler.warmup_steps=5", "trainer.max_steps=10,20"), 20 + 4),
    "an own scheduler": ((*OWN_SCHEDULER, LENGTHS), 40 + 4 + 4),
    "one plateau": (("scheduler=plateau", "scheduler.patience=0", LENGTHS), 40 + 1 + 1),
    "two plateaus": (("scheduler=plateau", "scheduler.patience=0,1", "optimizer.lr=1"), 2 * 18),
    "a best in the trunk": ((*WSD, LENGTHS, "optimizer.lr=3", "trainer.eval_every=1"), 44),
}


@pytest.mark.parametrize("name", tiered(list(STUDIES), ["lengths", "an own scheduler"]))
def test_shared_updates_are_computed_once_and_change_no_bit(sweep, updates, name):
    overrides, needed = STUDIES[name]
    common = (*COMMON, "trainer.diverge_factor=null")
    output = sweep(*common, *overrides, BRANCHING)
    assert len(updates) == needed
    assert name == "two plateaus" or f"took {needed} updates instead of" in output
    assert_equals_the_grid(sweep, *common, *overrides)


APART = {
    "reads batch.progress": (*WSD, *named("task", "Annealed"), "trainer.max_steps=10,20"),
    "warmup_steps=auto follows the length": ("scheduler=wsd", "trainer.max_steps=10,20"),
    "differ from the first update on": ("scheduler.warmup_steps=2,4", "trainer.max_steps=15"),
}


@pytest.mark.parametrize("reason", tiered(list(APART), ["reads batch.progress"]))
def test_where_nothing_can_be_shared_the_sweep_says_why(sweep, updates, reason):
    overrides = (*COMMON, *APART[reason])
    assert reason in sweep(*overrides, BRANCHING) and len(updates) == 30
    assert_equals_the_grid(sweep, *overrides)


def test_trials_that_differ_otherwise_share_nothing(sweep):
    assert "differ in more than" in sweep(*COMMON, *WSD, "seed=0,1", BRANCHING)


@pytest.mark.slow
def test_progress_that_is_read_late_is_remembered_over_a_resume(sweep, updates, at_step):
    overrides = (*COMMON, *WSD, LENGTHS, *named("task", "Annealed", since=12))
    at_step(15)
    sweep(*overrides, BRANCHING, expect=75)
    assert "1 trial couldn't share updates: the task reads" in sweep(*overrides, BRANCHING)
    assert len(updates) == 40 + 1 + 11
    assert_equals_the_grid(sweep, *overrides)


@pytest.mark.slow
def test_a_run_that_would_not_resume_exactly_shares_nothing(sweep):
    model = own("model", "plain")
    task = ("task._target_=support.scaling_up.Counting",)
    overrides = ("data.points=120", *model, *task, *WSD, "trainer.max_steps=10,20")
    assert "a resume wouldn't be exact" in sweep(*overrides, BRANCHING)


@pytest.mark.parametrize("step", tiered([12, 19, 35], [12]))
def test_it_goes_on_after_a_kill(sweep, at_step, step):
    at_step(step, signal.SIGKILL)
    with pytest.raises(Killed):
        sweep(*COMMON, *WSD, LENGTHS, BRANCHING)
    assert "took 44 updates" in sweep(*COMMON, *WSD, LENGTHS, BRANCHING)
    assert_equals_the_grid(sweep, *COMMON, *WSD, LENGTHS)


@pytest.mark.slow
def test_a_later_length_uses_what_was_kept(sweep, updates):
    sweep(*COMMON, *WSD, LENGTHS, BRANCHING)
    updates.clear()
    sweep(*COMMON, *WSD, f"{LENGTHS},80", BRANCHING)
    assert len(updates) == 80 - 17
    assert_equals_the_grid(sweep, *COMMON, *WSD, f"{LENGTHS},80")


@pytest.mark.slow
def test_a_trunk_of_other_code_is_not_shared(sweep, checkout):
    sweep(*MINE, *WSD, "trainer.max_steps=10,20", BRANCHING)
    edit()
    output = sweep(*MINE, *WSD, "trainer.max_steps=10,15,20", BRANCHING, "code=current")
    assert "the trunk ran other code" in output


@pytest.mark.slow
def test_side_by_side(sweep):
    overrides = (*COMMON, *WSD, LENGTHS, "trainer.threads=1")
    assert "took 44 updates" in sweep(*overrides, BRANCHING, "hydra/launcher=parallel")
    assert_equals_the_grid(sweep, *overrides)
