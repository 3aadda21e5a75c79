"""The guarantees on two real ranks."""

from pathlib import Path

import pytest

from support import Run, assert_same_run, largest_difference, on_ranks
from support.short_runs import not_verified

pytestmark = pytest.mark.slow

COMMON = ["data._target_=support.short_runs.points", "trainer.batch_size=8", "device=cpu"]
COMMON += ["trainer.max_steps=9", "report=false", "model._target_=support.short_runs.linear"]


def command(folder, *words):
    return [*COMMON, *words, f"hydra.run.dir={folder}"]


def unbroken_and_resumed(name, *words):
    """Return three commands, of which the second stops after its first update."""
    stopped = command(f"{name}-resumed", *words)
    return [command(name, *words), [*stopped, "trainer.max_minutes=1e-9"], stopped]


def test_each_rank_gets_its_own_attributes_back_and_keeps_the_cut(train, resume):
    replay = "model._target_=support.stateful.Replay"
    pairwise = "task._target_=support.stateful.distances"
    commands = [
        *unbroken_and_resumed("ddp", replay),
        *unbroken_and_resumed("fsdp", replay, "distributed=fsdp"),
        command("moved", replay, "trainer.max_minutes=1e-9"),
        command("pairwise", pairwise, "optimizer=sgd"),
    ]
    statuses, output = on_ranks(2, commands)
    assert statuses[0] == statuses[1] == [0, 75, 0, 0, 75, 0, 75, 0], output
    for name in ("ddp", "fsdp"):
        assert_same_run(Run(Path(f"{name}-resumed")), run := Run(Path(name)))
        assert len(run.checkpoint()["attributes_state_dict"]["ranks"]) == 2
        assert not_verified(run) == {"any_layout": "limited"} and run.summary["cut"] == "2 ranks"
    assert "allow=[other_cut]" in resume(Run(Path("moved")), expect=2).output
    alone = train(
        *[w for w in COMMON if w[:6] not in ("device", "report")], pairwise, "optimizer=sgd"
    )
    assert largest_difference(Run(Path("pairwise")).weights, alone.weights) < 1e-5


def test_an_optimizer_that_wraps_another_resumes_bit_identically_or_is_refused():
    wrappers = {"state": "optimizers.Lookahead", "list": "stateful.SlowWeightsInAList"}
    plan = {
        f"{kind}-{mode}": (f"optimizer._target_=support.{target}", f"distributed={mode}")
        for kind, target in wrappers.items()
        for mode in ("ddp", "zero", "fsdp")
    }
    commands = [one for name, words in plan.items() for one in unbroken_and_resumed(name, *words)]
    _, output = on_ranks(2, commands)
    trained = [name for name in plan if Path(name).exists()]
    assert trained == ["state-ddp", "state-fsdp", "list-ddp"], output
    assert "which no checkpoint gathers" in output
    for name in trained:
        assert_same_run(Run(Path(f"{name}-resumed")), Run(Path(name)))


def test_without_checks_only_rank_0_tries_a_model_for_fsdp_and_only_for_its_guesses():
    words = ["model._target_=support.stateful.Tallied", "task=model_loss", "distributed=fsdp"]
    words += ["trainer.checks=false"]
    ways = {"guessed": "auto", "stated": "examples"}
    commands = [command(n, *words, f"+model.name={n}", f"task.mean_over={ways[n]}") for n in ways]
    statuses, output = on_ranks(2, commands)
    assert statuses[0] == [0, 0], output
    counts = {file.stem: len(file.read_text()) for file in Path().glob("*.txt")}
    assert counts["guessed1"] == counts["stated1"] == 0
    assert counts["stated0"] <= 3 < counts["guessed0"] <= 48
