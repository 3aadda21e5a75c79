"""Ordinary research code ends as it does in a reference loop."""

import pytest
from torch import nn

from support import assert_same_run, parity, tiered
from support.research import losses
from support.short_runs import not_verified

# A resume and the doctor don't depend on which loss module it is. So they get one of each kind:
# weights and ignored labels, one value for each element, several outputs, and lengths.
KINDS_OF_LOSS = [
    *("CrossEntropyLoss-mean", "NLLLoss-mean", "MSELoss-mean", "BCELoss-mean"),
    *("KLDivLoss-batchmean", "TripletMarginLoss-mean", "CTCLoss-mean"),
]
OTHER_REDUCTIONS = ["CrossEntropyLoss-sum", "CrossEntropyLoss-none"]
PROGRAMS = [name for name in parity.CASES if name not in losses.WITH_REDUCTIONS]
IN_FULL = [*KINDS_OF_LOSS, *OTHER_REDUCTIONS, *PROGRAMS]
QUICK = [
    "CrossEntropyLoss-mean",
    "function_with_its_own_masked_mean",
    "model_that_returns_a_summed_loss",
    "model_that_takes_a_dict_of_one_key",
    "dropout_and_batch_norm",
    "task_that_reaches_into_the_model",
]
UNCHECKED = {"trainer.checks": False}


def assert_parity(name, folder, settings=None):
    run = parity.fit(name, folder, settings)
    parity.assert_parity(run, name)
    assert not run.summary["warnings"]
    if (settings or {}).get("trainer.checks", True):
        assert not_verified(run) == parity.limits_of(name), run.summary["guarantees"]
    return run


@pytest.mark.parametrize("name", tiered(IN_FULL, QUICK))
def test_on_whole_batches_after_a_resume_and_on_micro_batches(name):
    whole = assert_parity(name, "whole")
    assert parity.fit(name, "resumed", UNCHECKED, stop_at=4).summary["status"] == "interrupted"
    assert_same_run(parity.fit(name, "resumed", UNCHECKED), whole)

    if (case := parity.build(name)).splits:
        assert_parity(name, "uneven", {"trainer.micro_batch_size": 3})
        if case.smallest_micro_batch != 3:  # so small that one may have no label
            smallest = {"trainer.micro_batch_size": case.smallest_micro_batch}
            assert_parity(name, "smallest", smallest | UNCHECKED)


@pytest.mark.parametrize(
    "name",
    tiered(
        [name for name in losses.WITH_REDUCTIONS if name not in IN_FULL],
        quick=["L1Loss-sum", "BCEWithLogitsLoss-none", "GaussianNLLLoss-mean"],
    ),
)
def test_every_other_loss_module_and_reduction_on_uneven_micro_batches(name):
    assert_parity(name, "uneven", {"trainer.micro_batch_size": 3})


@pytest.mark.slow
@pytest.mark.parametrize("name", parity.LIMITED)
def test_an_entry_that_is_not_verified_does_break_that_guarantee(name):
    key = {"any_layout": "micro_batch_size", "exact_metrics": "eval_batch_size"}
    other = {f"trainer.{key[parity.LIMITED[name]]}": 4}
    runs = parity.fit(name, "whole", UNCHECKED), parity.fit(name, "cut", UNCHECKED | other)
    first, second = (run.summary["last"]["val/loss"] for run in runs)
    assert abs(first - second) > 10 * parity.TOLERANCE


def test_the_table_has_every_loss_module():
    in_torch = {name for name in dir(nn) if name.endswith("Loss")}
    with_weights = {"AdaptiveLogSoftmaxWithLoss", "LinearCrossEntropyLoss"}  # parts of a model
    assert in_torch - with_weights == set(losses.MODULES)


@pytest.mark.parametrize("name", tiered([*KINDS_OF_LOSS, *PROGRAMS], QUICK[:2]))
def test_the_doctor_finds_no_fault(cli, name):
    assert "no fault, 0 warnings" in cli("doctor", *parity.overrides_for(name))
