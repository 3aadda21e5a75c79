from pathlib import Path

import numpy as np
import pytest

from support import TINY, largest_difference
from support.tables import write_clean

TEXT = "data=text data.path=text.txt data.context=12"


def model(change):
    return f"model._target_=support.patients.model +model.change={change}"


def data(change):
    return f"data._target_=support.patients.data +data.change={change}"


@pytest.fixture
def doctor(cli):
    Path("text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 40)
    np.savez(
        "images.npz",
        x=np.random.default_rng(0).integers(0, 256, (60, 8, 8), "u1"),
        y=np.arange(60) % 3,
    )
    write_clean("birds.csv")

    def run(overrides, expect):
        output = cli("doctor", "device=cpu", *overrides.split(), expect=expect)
        assert not Path("outputs").exists()
        return output

    return run


# What is planted, and how the finding must begin: the place, and then the cause.
FAULTS = [
    (model("softmax"), "last (Softmax): The outputs are probabilities"),
    (model("hand_softmax"), "last (Apply): The outputs are probabilities"),
    (model("sigmoid"), "last (Sigmoid): The outputs lie between 0 and 1"),
    (model("unused"), "spare: It is never called"),
    (model("detached"), "body.0, body.2: It gets no gradient although it runs"),
    (model("rounded"), "body.0, body.2: Its gradient is exactly zero"),
    (model("listed"), "middle.layers: This plain Python list hides 1,056 parameters"),
    (
        model("in_place"),
        "middle (Apply): An in-place operation here overwrites a tensor that body.3",
    ),
    (model("always_dropout"), "middle (Apply): Two evaluations of one batch differ"),
    (model("batch_mean"), "middle (Apply): An example's output depends on the other examples"),
    (model("time_first"), "middle.self_attn (MultiheadAttention): An example's output depends"),
    (model("wrong_width"), "head (Linear): It fails on inputs of shape [8, 32]"),
    (model("double"), "head (Linear): It fails on inputs of shape [8, 32] torch.float32"),
    (model("too_few_logits"), "The label 2 is out of range: the model gives 2 logits"),
    (model("flattened"), "the loss: The model's outputs have shape [24] and the labels [8]"),
    (model("elsewhere"), "middle.offset: This tensor is on the device meta"),
    (model("log_of_zero"), "middle (Apply): The first loss is nan"),
    (model("root_of_zero"), "body.2, body.0: Its gradient is not finite"),
    (model("huge_weights"), "body.2 (Linear): The first loss is"),
    (model("dead"), "body.2 (Linear): 100% of the units between it and head (Linear) are dead"),
    (model("constant"), "body.0, body.2: All its units are identical"),
    (model("vanishing"), "body.0: Its gradient vanishes"),
    (model("blind"), "the model: It can't overfit one batch"),
    (model("unseeded"), "The model's constructor gives another head.bias each time"),
    (
        "model._target_=support.patients.KeepsAGraph",
        "(KeepsAGraph): Under no_grad the outputs still keep a graph",
    ),
    (
        f"{TEXT} model._target_=support.patients.Language +model.causal=false",
        "block.self_attn (MultiheadAttention): Outputs depend on later tokens",
    ),
    (data("gap"), "item 123 of the dataset, column 4: The input is nan"),
    (data("negative_label"), "item 50 of the dataset: The label -1 is out of range"),
    (data("unscaled"), "the inputs, most of all column 2: They reach hidden.0.0"),
    (data("giveaway"), "column 3: It gives the target away"),
    (data("leak"), "item 0 of val: 50 of 100 validation rows are also in the training set"),
    (data("fragile"), "item 77 of the dataset: OSError: can't open 77.png"),
    (data("unseeded"), "the data: Two identical short runs differ"),
    ("task._target_=support.patients.MeanLoss", "the task's loss (MeanLoss): It gives"),
    ("optimizer.lr=10", "optimizer.lr: At a rate of 10, one update changes"),
    ("optimizer.lr=1e-9", "The rate is too low"),
    (
        "model.norm=batch trainer.micro_batch_size=1",
        "hidden.0.1 (BatchNorm1d): Every forward pass holds one example",
    ),
    ("data=csv data.path=birds.csv data.target=specis", "no column 'specis'"),
]


@pytest.mark.parametrize(("overrides", "finding"), FAULTS)
def test_a_planted_fault_is_named_with_its_place(doctor, overrides, finding):
    assert finding in doctor(overrides, expect=1)


@pytest.mark.parametrize(
    "overrides",
    [
        "seed=0",
        "optimizer=sgd precision=fp16 trainer.micro_batch_size=3",
        "model.norm=batch",
        "model.dropout=0.5 model.init=orthogonal",
        "model.depth=0",
        "model.freeze=hidden",
        "model=binary_mlp",
        pytest.param(
            "model=cnn data=npz data.path=images.npz data.flip=true data.crop_padding=1",
            marks=pytest.mark.slow,
        ),
        pytest.param(f"model=gpt {TEXT} model.depth=2 optimizer=muon", marks=pytest.mark.slow),
        pytest.param(
            f"{TEXT} model._target_=support.patients.Language +model.causal=true",
            marks=pytest.mark.slow,
        ),
        model("counting"),
        model("zero_head"),
        f"{model('zero_head')} model.freeze=body",
        model("log_softmax"),
        model("in_place_relu"),
        data("amounts"),
        f"{data('unbalanced')} task.class_weights=balanced",
        "data=csv data.path=birds.csv data.target=species",
        "data=csv data.path=birds.csv data.target=mass task.loss=l1",
        "data._target_=support.parts.Noisy",
    ],
)
def test_a_healthy_set_up_has_no_fault(doctor, overrides):
    assert "Healthy: no fault" in doctor(overrides, expect=0)


def test_it_stops_where_later_checks_would_mean_nothing(doctor):
    output = doctor(model("wrong_width"), expect=1)
    assert "healthy gradient" not in output and "21 checks would mean nothing" in output


@pytest.mark.parametrize("change", ["softmax", "listed", "in_place", "too_few_logits"])
def test_training_refuses_what_would_make_it_pointless(refused, change):
    finding = dict(FAULTS)[model(change)]
    assert finding in refused(*model(change).split())


@pytest.mark.parametrize("change", ["unused", "detached"])
def test_training_names_a_layer_that_will_not_learn(train, change):
    run = train(*model(change).split(), "trainer.max_steps=2")
    assert f"Warning: {dict(FAULTS)[model(change)]}" in run.output and run.summary["warnings"]


def test_the_checks_can_be_skipped_and_change_no_bit(train):
    train(*model("softmax").split(), "trainer.max_steps=1", "trainer.checks=false")
    runs = [
        train(*TINY, "model.norm=batch", "model.dropout=0.3", f"trainer.checks={on}")
        for on in (True, False)
    ]
    assert largest_difference(runs[0].weights, runs[1].weights) == 0
