import copy
import math
from contextlib import ExitStack

import pytest
import torch
from torch import nn

from support import TINY, assert_same_run, largest_difference, parts
from support.hydra_cache import cached_hydra  # noqa: F401
from truestep.config.registry import option_class
from truestep.models.initial_weights import initialise
from truestep.models.mlp import SignWithStraightThrough
from truestep.models.recompute import checkpoint_activations


def built(name, input_shape, outputs, **keys):
    return option_class("model", name)(name=name, **keys).create(input_shape, outputs)


@pytest.mark.parametrize("shape", [(28, 28), (1, 1, 9), (3, 64, 40), (20, 20, 3)])
def test_the_cnn_takes_any_image(shape):
    assert built("cnn", shape, 7, channels=[4, 4])(torch.randn(2, *shape)).shape == (2, 7)


@pytest.mark.parametrize(
    ("activation", "gain"), [("relu", math.sqrt(2)), ("tanh", 5 / 3), ("sigmoid", 1)]
)
@pytest.mark.parametrize(
    ("scheme", "fan"), [("kaiming", 400), ("xavier", 300), ("orthogonal", 400)]
)
def test_the_gain_suits_the_activation(activation, gain, scheme, fan):
    model = built("mlp", [400], 200, depth=1, width=200, activation=activation, norm="layer")
    initialise(model, scheme)
    first = model.hidden[0][0]
    assert first.weight.std().item() == pytest.approx(gain / math.sqrt(fan), rel=0.02)
    assert model.head.weight.std().item() == pytest.approx(1 / math.sqrt(200), rel=0.02)
    assert not first.bias.any()
    if scheme == "orthogonal":
        torch.testing.assert_close(
            first.weight @ first.weight.T, gain**2 * torch.eye(200), atol=1e-4, rtol=0
        )


def test_the_sign_lets_the_gradient_through_near_zero():
    x = torch.tensor([-2.0, -0.5, 0.0, 0.9, 1.5], requires_grad=True)
    y = SignWithStraightThrough.apply(x)
    y.backward(torch.arange(1.0, 6.0))
    assert y.tolist() == [-1, -1, 1, 1, 1] and x.grad.tolist() == [0, 2, 3, 4, 0]


@pytest.mark.slow
def test_the_binary_mlp_trains_and_resumes(train, resume, at_step):
    at_step(100)
    run = resume(train("model=binary_mlp", expect=75))
    assert run.summary["best"]["val/accuracy"] > 0.9
    assert_same_run(run, train("model=binary_mlp"))


def flat_sequence():
    return nn.Sequential(
        *(x for _ in range(9) for x in (nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU(True)))
    )


@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        (
            lambda: built("mlp", [16], 2, depth=6, dropout=0.3, norm="batch"),
            lambda: torch.randn(256, 16),
        ),
        (lambda: built("cnn", [1, 16, 16], 2, channels=[8, 8]), lambda: torch.randn(32, 1, 16, 16)),
        (
            lambda: built("gpt", [16], 9, width=16, dropout=0.1),
            lambda: torch.randint(0, 9, (16, 16)),
        ),
        (flat_sequence, lambda: torch.randn(256, 16)),
        (lambda: nn.Sequential(flat_sequence(), nn.Linear(16, 2)), lambda: torch.randn(256, 16)),
    ],
)
def test_checkpointing_gives_equal_gradients_and_keeps_less(make, inputs):
    plain, x = make(), inputs()
    checkpoint_activations(frugal := copy.deepcopy(plain), ExitStack())
    kept = []
    for model in (plain, frugal):
        torch.manual_seed(0)
        saved = {}
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t, s=saved: s.setdefault(id(t), t), lambda t: t
        ):
            loss = model(x).square().mean()
        loss.backward()
        kept.append(sum({t.data_ptr(): t.nbytes for t in saved.values()}.values()))
    assert kept[1] < kept[0] / 2
    assert largest_difference(plain.state_dict(), frugal.state_dict()) == 0, "BatchNorm counts once"
    assert all(
        torch.equal(a.grad, b.grad)
        for a, b in zip(plain.parameters(), frugal.parameters(), strict=True)
    )


def test_checkpointing_leaves_a_run_bit_identical(train):
    common = (*TINY, "model.dropout=0.2", "model.norm=batch")
    assert_same_run(train(*common), train(*common, "trainer.activation_checkpointing=true"))


@pytest.mark.slow
def test_a_compiled_run_resumes_loads_plain_and_exports(train, resume, at_step, cli):
    common = (
        "data.points=120",
        "trainer.batch_size=21",
        "trainer.epochs=3",
        "trainer.compile=true",
    )
    common += ("model._target_=support.parts.plain", "+model.dropout=0.2")
    at_step(5)
    run = resume(train(*common, expect=75))
    assert_same_run(run, train(*common))
    parts.plain(2, 3).load_state_dict(run.weights, strict=True)
    cli("export", run.path, "--format", "pt2", "--out", "model.pt2")
