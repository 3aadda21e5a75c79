import copy

import pytest
import torch
from torch import nn

from truestep.models import adapt, onednn

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.mark.parametrize("shape", [(128, 256), (8, 20, 256)])
@pytest.mark.parametrize("bias", [True, False])
def test_it_is_a_linear_layer_down_to_second_derivatives(shape, bias):
    plain = nn.Sequential(
        nn.Linear(256, 200, bias), nn.ReLU(inplace=True), nn.Linear(200, 300, bias), nn.Tanh()
    )
    onednn.speed_up_linear_layers(fast := copy.deepcopy(plain))
    x, results = torch.randn(shape, requires_grad=True), []
    for model in (plain, fast):
        with torch.profiler.profile(acc_events=True) as profile:
            outputs = model(x)
            first = torch.autograd.grad(
                outputs.square().mean(), [x, *model.parameters()], retain_graph=True
            )
        (slope,) = torch.autograd.grad(outputs.sum(), x, create_graph=True)
        results.append(
            [outputs, *first, torch.autograd.grad(slope.square().mean(), model[0].weight)]
        )
        assert any("_linear_pointwise" in event.name for event in profile.events()) == (
            model is fast
        )
    torch.testing.assert_close(*results)
    assert torch.equal(fast.eval()(x), plain(x))
    adapt.undo(fast)
    assert "forward" not in vars(fast[0])
