"""Recipes on two real ranks."""

from pathlib import Path

import pytest

from support import Run, assert_same_run, call_on_ranks, largest_difference, on_ranks, recipes

pytestmark = pytest.mark.slow

HERE = "support.own_recipe"
COMMON = [f"data._target_={HERE}.loaders", f"model._target_={HERE}.net", "trainer.epochs=2"]
STEP_LR = ["scheduler._target_=torch.optim.lr_scheduler.StepLR", "+scheduler.step_size=1"]
STEP_LR += ["scheduler.interval=epoch"]
RECIPES = {
    "meddling": [
        *(f"optimizer._target_={HERE}.two_rates", f"task._target_={HERE}.Meddling"),
        *("+data.kind=buckets", "scheduler=constant"),
    ],
    "noisy": [f"optimizer._target_={HERE}.adam_and_sgd", f"task._target_={HERE}.Noisy", *STEP_LR],
    "mixup": ["+data.kind=mixup", "optimizer=sgd", *STEP_LR],
}


@pytest.mark.parametrize("mode", ["ddp", "zero", "fsdp"])
def test_two_ranks_give_the_result_of_one_and_resume_bit_identically(mode, train):
    commands = []
    for name, words in RECIPES.items():
        command = [*COMMON, *words, f"distributed={mode}", "device=cpu"]
        resumed = [*command, f"hydra.run.dir={name}-resumed"]
        commands += [[*command, f"hydra.run.dir={name}"]]
        commands += [*4 * [[*resumed, "trainer.max_minutes=1e-9"]], resumed]
    statuses, output = on_ranks(2, commands)
    assert statuses[0] == len(RECIPES) * [0, 75, 75, 75, 75, 0], output
    for name, words in RECIPES.items():
        assert_same_run(Run(Path(f"{name}-resumed")), run := Run(Path(name)))
        alone = train(*COMMON, *words)
        assert largest_difference(run.weights, alone.weights) < 1e-5, name
        assert run.logged("val/loss") == pytest.approx(alone.logged("val/loss"), abs=1e-5)


def test_ready_optimizers_train_under_ddp_and_are_refused_on_shards():
    calls = [("NanoGpt", "ddp"), ("Muon", "zero"), ("Dcgan", "ddp")]
    calls += [("NanoGpt", "zero"), ("NanoGpt", "fsdp")]
    (outcomes, _), output = call_on_ranks(2, recipes.outcome_under, calls)
    assert outcomes[:3] == 3 * ["finished"], output
    assert all("optimizer=lambda model" in refusal for refusal in outcomes[3:])
    for name, mode in calls[:2]:
        assert largest_difference(Run(Path(f"{name}-{mode}")).weights, recipes.by_hand(name)) < 1e-5


def test_an_optimizer_that_shares_out_its_own_state_is_refused():
    words = [*COMMON, f"optimizer._target_={HERE}.SharingOut", "device=cpu", "hydra.run.dir=run"]
    statuses, output = on_ranks(2, [words])
    assert statuses[0] != [0] and "Use its form for a single device" in output
    assert Run(Path("run")).summary["step"] == 1


@pytest.mark.parametrize(
    ("mode", "word", "refusal"),
    [
        ("zero", f"optimizer._target_={HERE}.clipping_in_a_hook", "sees only a share"),
        ("zero", f"task._target_={HERE}.Forgetting", "only a share of optimizer.state"),
        ("fsdp", f"optimizer._target_={HERE}.muon", "Muon needs whole matrices"),
    ],
)
def test_what_would_differ_on_shards_is_refused_there_and_works_under_ddp(mode, word, refusal):
    words = [*COMMON, word, "device=cpu"]
    commands = [[*words, f"distributed={one}", f"hydra.run.dir={one}"] for one in ("ddp", mode)]
    statuses, output = on_ranks(2, commands)
    assert max(statuses) == [0, 2] and refusal in output
