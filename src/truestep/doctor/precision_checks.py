"""Finding weights in 16 bits whose steps are too small to change them."""

from collections.abc import Collection
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from truestep.adapters.optimizer_usage import toy_optimizer
from truestep.adapters.probe import Probe, guessing
from truestep.errors import refuse_unless_allowed
from truestep.optim.optimizer_config import OptimizerConfig

CORNER = 32  # rows and columns of each matrix that stand for it
MOST_MATRICES = 16
STEPS = 100  # so that an optimizer that carries its rounding errors over can show it


def refuse_steps_that_round_away(
    probe: Probe, optimizer: OptimizerConfig, allow: Collection[str]
) -> None:
    """Raise if the 16-bit weights would move less than half as far as the same in float32."""
    trainable = [weight for weight in probe.model.parameters() if weight.requires_grad]
    narrow = [w for w in trainable if w.dtype in (torch.bfloat16, torch.float16) and w.ndim > 1]
    if 2 * sum(map(Tensor.numel, narrow)) <= sum(map(Tensor.numel, trainable)):
        return
    lost = 0.0
    with guessing():
        corners = _corners(probe, narrow[:: len(narrow) // MOST_MATRICES + 1])
        moved = [_distance(probe, optimizer, corners, dtype) for dtype in (None, torch.float32)]
        lost = 1 - moved[0] / moved[1]
    if lost > 0.5:
        name = str(narrow[0].dtype).removeprefix("torch.")
        rate = "its rate" if optimizer.rate() is None else f"a rate of {optimizer.rate():g}"
        problem = (
            f"The model's weights are {name}, and at {rate}, {lost:.0%} of the "
            "optimizer's steps would round away. Keep the weights in float32, with model.float() "
            "or from_pretrained(…, dtype=torch.float32), and compute in 16 bits with precision=amp."
        )
        refuse_unless_allowed("rounded_steps", allow, problem)


def _corners(probe: Probe, weights: list[nn.Parameter]) -> list[tuple[Tensor, Tensor]]:
    """Return a corner of each weight and of its gradient. All gradients would be too large."""
    corners = {}

    def take(weight: Tensor) -> None:
        assert weight.grad is not None
        corners[weight] = _corner_of(weight), _corner_of(weight.grad)
        weight.grad = None

    with probe.sandbox(training=True), ExitStack() as hooks:
        for weight in weights:
            hooks.enter_context(weight.register_post_accumulate_grad_hook(take))
        for in_phase in probe.each_phase():
            in_phase.mean_loss(probe.batch(2)).backward(inputs=weights)
    return list(corners.values())


def _corner_of(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten(1)[:CORNER, :CORNER].clone()


def _distance(
    probe: Probe,
    config: OptimizerConfig,
    corners: list[tuple[Tensor, Tensor]],
    dtype: torch.dtype | None,
) -> float:
    """Return how far the weights go under a constant gradient, in their own type or `dtype`."""
    weights = [nn.Parameter(weight.to(dtype or weight.dtype, copy=True)) for weight, _ in corners]
    with toy_optimizer(probe, config, weights) as optimizer:
        for _ in range(STEPS):
            for weight, (_, gradient) in zip(weights, corners, strict=True):
                weight.grad = gradient.to(weight.dtype, copy=True)
            optimizer.step()
    pairs = zip(weights, corners, strict=True)
    return sum(float((now.detach().float() - was.float()).abs().sum()) for now, (was, _) in pairs)
