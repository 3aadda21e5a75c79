"""Ordinary research code ends as it does in a textbook loop."""

import pytest
from torch import nn

import support.research.losses
from support import assert_same_run, twin


@pytest.mark.parametrize("name", twin.CASES)
def test_on_one_pass_after_a_resume_and_on_micro_batches(name):
    whole = twin.fit(name, "whole")
    twin.assert_twins(whole, name)
    assert not whole.summary["warnings"]

    unchecked = {"trainer.checks": False}
    assert twin.fit(name, "resumed", unchecked, stop_at=4).summary["status"] == "interrupted"
    assert_same_run(twin.fit(name, "resumed", unchecked), whole)

    if (case := twin.build(name)).splits:
        for size in {case.smallest_pass, 3}:  # one may have no label; their sizes may differ
            checks = {"trainer.checks": size == 3}
            split = twin.fit(name, f"split-{size}", {"trainer.micro_batch_size": size} | checks)
            twin.assert_twins(split, name)
            assert not split.summary["warnings"]


def test_the_table_has_every_loss_module():
    in_torch = {name for name in dir(nn) if name.endswith("Loss")}
    with_weights = {"AdaptiveLogSoftmaxWithLoss", "LinearCrossEntropyLoss"}  # parts of a model
    assert in_torch - with_weights == set(support.research.losses.MODULES)


@pytest.mark.parametrize(
    "name", [name for name in twin.CASES if not name.endswith(("sum", "none"))]
)
def test_the_doctor_finds_no_fault(cli, name):
    assert "no fault, 0 warnings" in cli("doctor", *twin.overrides_for(name))
