"""Each kind of research step ends as its reference loop does, whatever the layout and the stops."""

import itertools
from pathlib import Path

import pytest

from support import Run, assert_same_run, call_on_ranks, largest_difference, steps, tiered
from support.short_runs import not_verified

DEPEND_ON_THE_CUT = ["clip_with_dropout_and_batch_norm_in_micro_batches"]
UNEVEN, VIRTUAL = {"trainer.micro_batch_size": 5}, {"trainer.virtual_ranks": 4}


@pytest.mark.parametrize("name", steps.WITH_REFERENCE)
def test_it_matches_the_reference_loop(name):
    run = steps.fit(name, "run")
    steps.assert_parity(run, name)
    assert not run.summary["warnings"]
    assert not_verified(run) == ({"any_layout": "limited"} if name in DEPEND_ON_THE_CUT else {})


SET_UPS = {
    "plain": {},
    "fp16": {"precision": "fp16", "trainer.ema_decay": 0.5, "optimizer": "adamw", **UNEVEN},
    "virtual": {**VIRTUAL, "trainer.micro_batch_size": 2},
}
STOPPED = list(itertools.product(steps.WITH_REFERENCE, SET_UPS))


@pytest.mark.parametrize(
    ("name", "set_up"), tiered(STOPPED, quick=[("gan", "fp16"), ("vae", "virtual")])
)
def test_a_stopped_run_resumes_bit_identically(name, set_up):
    settings = SET_UPS[set_up] | {
        "trainer.log_every": 3
    }  # so that the stop falls between two lines
    whole = steps.fit(name, "whole", settings)
    assert whole.summary["status"] == "finished"
    unchecked = settings | {"trainer.checks": False}
    assert steps.fit(name, "stopped", unchecked, stop_at=4).summary["status"] == "interrupted"
    assert_same_run(steps.fit(name, "stopped", unchecked), whole)


@pytest.mark.parametrize("name", ["gan", "clip", "clip_that_reaches_for_its_scale", "teacher"])
@pytest.mark.parametrize("size", tiered([1, 5], quick=[5]))
def test_micro_batches(name, size):
    split = steps.fit(name, "split", {"trainer.micro_batch_size": size})
    steps.assert_parity(split, name)
    assert_alike(split, steps.fit(name, "whole"))
    assert not split.summary["warnings"]


@pytest.mark.parametrize("name", ["gan", "clip"])
def test_fp16_retries_a_phase_or_a_cached_gradient_until_it_fits(name):
    run = steps.fit(name, "half", {"precision": "fp16", **UNEVEN})
    assert largest_difference(run.weights, steps.reference_loop(name)[0]) < 2e-3


def assert_alike(ours, theirs):
    assert ours.summary["status"] == "finished", ours.summary["reason"]
    assert largest_difference(ours.weights, theirs.weights) < 1e-5, ours.path
    for line, other in zip(ours.lines, theirs.lines, strict=True):
        assert line == pytest.approx(other, rel=1e-5, abs=1e-5), ours.path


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


@pytest.mark.slow
@pytest.mark.parametrize("ranks", ON_RANKS)
def test_ranks(ranks):
    plan = [(name, f"run{i}", settings) for i, (name, settings) in enumerate(ON_RANKS[ranks])]
    stopped = [(name, f"moved-{name}", settings, 3) for name, settings in NOISY if ranks == 4]
    refused = [(name, name, {"distributed": "fsdp"}) for name in REFUSED_UNDER_FSDP if ranks == 2]
    drifting = [("codebook_with_restarts", *rest) for rest in RESTARTS if ranks == 2]
    results, _ = call_on_ranks(ranks, steps.fit_or_refusal, refused + plan + stopped + drifting)
    assert not any(any(refusals[len(refused) :]) for refusals in results), results

    alone = {}
    for name, folder, settings in plan:
        run = Run(Path(folder))
        assert run.summary["world_size"] == ranks and not run.summary["warnings"]
        alone[name] = steps.fit(name, f"alone-{folder}", settings | {"distributed": "auto"})
        assert_alike(run, alone[name])
    for name, folder, settings, step in stopped:
        assert Run(Path(folder)).summary["step"] == step
        assert_alike(steps.fit(name, folder, settings), alone[name])
    for index, (name, folder, _) in enumerate(refused):
        assert REFUSED_UNDER_FSDP[name] in results[0][index]
        assert not Path(folder).exists()
    if drifting:
        assert_same_run(Run(Path("broken")), unbroken := Run(Path("unbroken")))
        assert "leaves each rank another net.0.weight" in unbroken.summary["warnings"][0]
