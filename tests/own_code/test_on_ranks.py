"""A user's own code on two real ranks."""

from pathlib import Path

import pytest

from support import Run, assert_same_run, call_on_ranks, largest_difference, on_ranks, parity
from support.short_runs import not_verified

pytestmark = pytest.mark.slow

SPLIT = {"trainer.micro_batch_size": 3}
LAYOUTS = [
    ("gpt2_with_uneven_padding", "ddp", SPLIT),
    ("gpt2_with_uneven_padding", "fsdp", SPLIT),
    ("t5_with_uneven_padding", "ddp", SPLIT),
    ("t5_with_uneven_padding", "fsdp", SPLIT),
    ("bert_masked_language_model", "zero", {"trainer.micro_batch_size": 1}),
    ("bert_question_answering", "ddp", SPLIT),
    ("lora", "ddp", {}),
    ("NLLLoss-mean", "ddp", {"trainer.micro_batch_size": 1}),
    ("MSELoss-sum", "zero", SPLIT),
    ("task_that_reaches_into_the_model", "ddp", {}),
    ("task_that_reaches_into_the_model", "fsdp", {}),
    ("function_that_closes_over_the_model", "ddp", SPLIT),
    ("gradient_penalty", "ddp", {}),
    ("experts", "ddp", {"trainer.micro_batch_size": 1}),
    ("frozen_backbone_in_eval", "ddp", {}),
    ("tied_and_repeated_blocks", "fsdp", SPLIT),
    ("float64_throughout", "ddp", {}),
    ("tuple_of_images_for_a_model_with_an_optional_argument", "ddp", {}),
]


def test_parity_with_the_reference_loop():
    plan = [(name, f"{name}-{mode}", {"distributed": mode, **more}) for name, mode, more in LAYOUTS]
    call_on_ranks(2, parity.fit, plan)
    for name, folder, _ in plan:
        run = Run(Path(folder))
        parity.assert_parity(run, name)
        assert run.summary["world_size"] == 2 and not run.summary["warnings"], folder
        assert not_verified(run) == parity.limits_of(name), folder


def test_what_the_ranks_cannot_do_is_named(train):
    def command(model, *more):
        code = [f"model._target_=support.cases.{model}", "data._target_=support.cases.Points"]
        sizes = ["trainer.batch_size=2", "trainer.eval_batch_size=2", "trainer.max_steps=12"]
        return [*code, *sizes, "device=cpu", "optimizer=sgd", *more]

    reentrant = command("Recomputing", "+model.reentrant=true")
    commands = [
        [*reentrant, "hydra.run.dir=reentrant"],
        [*reentrant, "trainer.checks=false"],
        command("Experts", "distributed=fsdp"),
        command("BlockExperts", "distributed=fsdp"),
        command("Pruned", "distributed=fsdp"),
        command("BlockExperts", "distributed=zero", "hydra.run.dir=zero"),
    ]
    statuses, output = on_ranks(2, commands)
    assert [min(pair) > 0 for pair in zip(*statuses, strict=True)] == [True] * 5 + [False], output
    assert output.count("use_reentrant=False") >= 2 and not Path("reentrant").exists()
    assert "some ranks use experts." in output and "some ranks call experts." in output
    assert "would lose its gradient hooks" in output
    alone = train(*command("BlockExperts"))
    assert largest_difference(Run(Path("zero")).weights, alone.weights) < 1e-5


def test_what_a_model_does_with_its_weights_is_kept_or_named(train):
    def command(habit, *more):
        code = ["model._target_=support.cases.Tampering", "data._target_=support.cases.Points"]
        sizes = ["trainer.batch_size=8", "trainer.max_steps=8", "device=cpu", "optimizer=sgd"]
        return [*code, f"+model.habit={habit}", *sizes, *more]

    refusals = {
        "late": "A forward pass changes blocks.0.0.weight in place",
        "from_data": "A forward pass changes head.bias in place",
        "listed": "has replaced head.weight by a sharded parameter",
        "mixed": "first.bias is torch.bfloat16 and head.bias is torch.float32",
    }
    virtual = "trainer.virtual_ranks=2"
    commands = [command(habit, "distributed=fsdp") for habit in refusals]
    commands += [command("none", "distributed=fsdp", "hydra.run.dir=fsdp")]
    commands += [command("from_data", virtual, "hydra.run.dir=virtual")]
    commands += [command("from_data", f"hydra.run.dir={name}") for name in ("whole", "resumed")]
    commands.insert(-1, [*commands[-1], "trainer.max_minutes=1e-9"])
    statuses, output = on_ranks(2, commands)
    assert min(statuses[0][:4] + statuses[1][:4]) > 0, output
    assert statuses[0][4:] == statuses[1][4:] == [0, 0, 0, 75, 0], output
    assert [text for text in refusals.values() if text not in output] == [], output
    assert "view tensor" not in output and "any layout: limited" in output
    for folder, alone in (("fsdp", command("none")), ("virtual", command("from_data", virtual))):
        assert largest_difference(Run(Path(folder)).weights, train(*alone).weights) < 1e-5
    assert_same_run(Run(Path("resumed")), Run(Path("whole")))
