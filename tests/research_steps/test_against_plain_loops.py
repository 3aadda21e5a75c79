"""Each kind of research step ends as its plain loop does, whatever the layout and the stops."""

import json
from pathlib import Path

import pytest

from support import ROOT, Run, assert_same_run, finish, largest_difference, start, steps

UNEVEN, VIRTUAL = {"trainer.micro_batch_size": 5}, {"trainer.virtual_ranks": 4}


@pytest.mark.parametrize("name", steps.TWINS)
def test_it_matches_the_plain_loop(name):
    run = steps.fit(name, "run")
    steps.assert_as_plain_loop(run, name)
    assert not run.summary["warnings"]


@pytest.mark.parametrize("name", steps.TWINS)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"precision": "fp16", "trainer.ema_decay": 0.5, "optimizer": "adamw", **UNEVEN},
        {**VIRTUAL, "trainer.micro_batch_size": 2},
    ],
    ids=["plain", "fp16", "virtual"],
)
def test_a_stop_changes_no_bit(name, settings):
    settings = settings | {"trainer.log_every": 3}  # so that the stop falls between two lines
    whole = steps.fit(name, "whole", settings)
    assert whole.summary["status"] == "finished"
    unchecked = settings | {"trainer.checks": False}
    assert steps.fit(name, "stopped", unchecked, stop_at=4).summary["status"] == "interrupted"
    assert_same_run(steps.fit(name, "stopped", unchecked), whole)


@pytest.mark.parametrize("name", ["gan", "clip", "clip_that_reaches_for_its_scale", "teacher"])
@pytest.mark.parametrize("size", [1, 5])
def test_micro_batches(name, size):
    split = steps.fit(name, "split", {"trainer.micro_batch_size": size})
    steps.assert_as_plain_loop(split, name)
    assert_alike(split, steps.fit(name, "whole"))
    assert not split.summary["warnings"]


@pytest.mark.parametrize("name", ["gan", "clip"])
def test_fp16_retries_a_phase_or_a_cached_gradient_until_it_fits(name):
    run = steps.fit(name, "half", {"precision": "fp16", **UNEVEN})
    assert largest_difference(run.weights, steps.plain_loop(name)[0]) < 2e-3


def assert_alike(ours, theirs):
    assert ours.summary["status"] == "finished", ours.summary["reason"]
    assert largest_difference(ours.weights, theirs.weights) < 1e-5, ours.path
    for line, other in zip(ours.lines, theirs.lines, strict=True):
        assert line == pytest.approx(other, rel=1e-5, abs=1e-5), ours.path


def on_ranks(ranks, plan):
    Path("plan.json").write_text(json.dumps(plan))
    result = finish(start("plan.json", ranks=ranks, script=ROOT / "tests/support/many_steps.py"))
    assert result.status == 0, result.output


NOISY = [("gpt", VIRTUAL), ("cnn_in_four_parts", {}), ("vae", VIRTUAL)]
ON_RANKS = {
    2: [
        *NOISY,
        ("gan", {}),
        ("codebook", VIRTUAL),
        ("gan", {"distributed": "fsdp", **UNEVEN}),
        ("clip", {"distributed": "zero"}),
        ("clip_that_reaches_for_its_scale", {}),
        ("clip_with_dropout_and_batch_norm_in_micro_batches", VIRTUAL),
        ("teacher", {"distributed": "fsdp"}),
        ("vae", {"distributed": "fsdp", "trainer.micro_batch_size": 2, **VIRTUAL}),
    ],
    3: [  # one rank is idle in an epoch's last batch
        ("gan", {"distributed": "zero", "trainer.micro_batch_size": 3}),
        ("clip", {}),
        ("clip", {"trainer.micro_batch_size": 3}),
        ("clip_that_reaches_for_its_scale", {"trainer.micro_batch_size": 3}),
        ("corpus_score", {"trainer.eval_batch_size": 4}),
    ],
    4: NOISY,
}
RESTARTS = [("unbroken",), ("broken", {}, 4), ("broken",)]
REFUSED_UNDER_FSDP = {"clip": "compares_examples", "corpus_score": "collect calls it"}


@pytest.mark.parametrize("ranks", ON_RANKS)
def test_ranks(ranks):
    plan = [(name, f"run{i}", settings) for i, (name, settings) in enumerate(ON_RANKS[ranks])]
    stopped = [(name, f"moved-{name}", settings, 3) for name, settings in NOISY if ranks == 4]
    refused = [(name, name, {"distributed": "fsdp"}) for name in REFUSED_UNDER_FSDP if ranks == 2]
    drifting = [("codebook_with_restarts", *rest) for rest in RESTARTS if ranks == 2]
    on_ranks(ranks, plan + stopped + refused + drifting)

    alone = {}
    for name, folder, settings in plan:
        run = Run(Path(folder))
        assert run.summary["world_size"] == ranks and not run.summary["warnings"]
        alone[name] = steps.fit(name, f"alone-{folder}", settings | {"distributed": "auto"})
        assert_alike(run, alone[name])
    for name, folder, settings, step in stopped:
        assert Run(Path(folder)).summary["step"] == step
        assert_alike(steps.fit(name, folder, settings), alone[name])
    for name, folder, _ in refused:
        assert REFUSED_UNDER_FSDP[name] in Path(f"{folder}.refused").read_text()
        assert not Path(folder).exists()
    if drifting:
        assert_same_run(Run(Path("broken")), unbroken := Run(Path("unbroken")))
        assert "leaves each rank another net.0.weight" in unbroken.summary["warnings"][0]
