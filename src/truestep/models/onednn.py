"""Large fp32 linear layers through oneDNN, on processors where PyTorch's default is slow.

PyTorch gives fp32 products to MKL, which leaves half of an AMD processor's AVX-512 unused. oneDNN,
which PyTorch also ships, runs them about twice as fast there. Only float rounding differs.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from truestep.models.adapt import replace_forward

FEWEST_WEIGHTS, LEAST_WORK = 2**15, 2**22  # below these, the call costs more than it saves


def suits_this_processor() -> bool:
    known: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return bool(has_onednn and known.get("avx512_f") and "AMD" in known.get("cpu_name", ""))


def speed_up_linear_layers(model: nn.Module) -> None:
    for layer in model.modules():
        is_plain = type(layer) is nn.Linear and "forward" not in vars(layer)
        if is_plain and layer.weight.numel() >= FEWEST_WEIGHTS:  # type: ignore[operator]
            replace_forward(layer, _forward, layer)


def _forward(layer: nn.Linear, input: Tensor) -> Tensor:
    applies = (
        layer.training  # evaluation stays as plain PyTorch gives it
        and type(input) is Tensor
        and input.dtype == layer.weight.dtype == torch.float32
        and not input.is_nested
        and input.layout == torch.strided
        and input.shape[-1:] == (layer.in_features,)
        and input.numel() * layer.out_features >= LEAST_WORK
        and not torch.is_autocast_enabled("cpu")
        and not torch._C._are_functorch_transforms_active()
    )
    if not applies:
        return functional.linear(input, layer.weight, layer.bias)
    rows = _Linear.apply(input.reshape(-1, layer.in_features), layer.weight, layer.bias)
    return rows.view(*input.shape[:-1], -1)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if torch.is_grad_enabled():  # a gradient of the gradient, for which oneDNN has no formula
        return functional.linear(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), (x, weight), wanted = gradients, ctx.saved_tensors, ctx.needs_input_grad
        return (
            _linear(gradient, weight.T) if wanted[0] else None,
            _linear(gradient.T, x.T) if wanted[1] else None,
            gradient.sum(0) if wanted[2] else None,
        )
