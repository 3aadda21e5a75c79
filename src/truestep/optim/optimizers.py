"""Adam and its relatives."""

from typing import Any, ClassVar

import torch
from torch import nn
from torch.optim import Optimizer

from truestep.distributed.replica import Replica
from truestep.errors import UsageError
from truestep.optim.optimizer_config import Betas, OptimizerConfig
from truestep.utils.options import Applied, Fraction, NonNegative, Positive


class AdamConfig(OptimizerConfig):
    betas: Applied[Betas] = [0.9, 0.999]
    eps: Applied[Positive] = 1e-8

    def optimizer_class(self, model: Replica) -> type[Optimizer]:
        return FastAdam if _suits_fast_step(model) else torch.optim.Adam

    def can_fuse(self, kind: type[Optimizer], model: Replica) -> bool:
        return super().can_fuse(kind, model) and _kernels_work(model.ranks.device)


class AdamWConfig(AdamConfig):
    weight_decay: Applied[NonNegative] = 0.01

    def optimizer_class(self, model: Replica) -> type[Optimizer]:
        return FastAdamW if _suits_fast_step(model) else torch.optim.AdamW


class AdamW8bitConfig(AdamWConfig):
    needs_extra: ClassVar[str | None] = "bitsandbytes"
    needs_whole_matrices: ClassVar[bool] = True

    def optimizer_class(self, model: Replica) -> type[Optimizer]:
        from bitsandbytes.optim import AdamW8bit

        return AdamW8bit

    def is_from_bitsandbytes(self) -> bool:
        return True


class FastAdam(torch.optim.Adam):
    """PyTorch's fused Adam, without sorting the tensors by device and type at every step.

    For a small model that takes three times as long as the kernel. The bits are PyTorch's own.
    """

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                self._step_group(group, weights)

    def _step_group(self, group: dict[str, Any], weights: list[Any]) -> None:
        states = [self.state[weight] or self._first_state(weight) for weight in weights]
        steps = [state["step"] for state in states]
        kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
        with torch.no_grad():
            torch._foreach_add_(steps, [steps[0].new_ones(())] * len(steps))  # faster than a 1
            kernel(
                weights,
                [weight.grad for weight in weights],
                [state["exp_avg"] for state in states],
                [state["exp_avg_sq"] for state in states],
                [],
                steps,
                lr=group["lr"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=False,
                maximize=False,
            )

    def _first_state(self, weight: nn.Parameter) -> dict[str, torch.Tensor]:
        self.state[weight] = {
            "step": weight.new_zeros(()),
            "exp_avg": torch.zeros_like(weight),
            "exp_avg_sq": torch.zeros_like(weight),
        }
        return self.state[weight]


class FastAdamW(FastAdam, torch.optim.AdamW):
    pass


def _suits_fast_step(model: Replica) -> bool:
    device = model.ranks.device
    kinds = {(type(weight), weight.dtype, weight.device) for weight in model.trainable.values()}
    return kinds == {(nn.Parameter, torch.float32, device)} and _kernels_work(device)


def _kernels_work(device: torch.device) -> bool:
    """They are private, so another version of PyTorch may lack them, or call them otherwise."""
    weight = torch.zeros(1, device=device)
    weight.grad = torch.zeros_like(weight)
    try:
        for kind in (FastAdam, FastAdamW):
            optimizer = kind([weight])
            optimizer._step_group(optimizer.param_groups[0], [weight])  # unseen by step hooks
    except (AttributeError, TypeError, RuntimeError):
        return False
    return True


class SGDConfig(OptimizerConfig):
    lr: Applied[NonNegative] = 0.1
    momentum: Applied[Fraction] = 0.9
    nesterov: bool = False

    def check(self, group: str) -> None:
        if self.nesterov and not self.momentum:
            raise UsageError("optimizer.nesterov=true needs an optimizer.momentum above 0.")

    def optimizer_class(self, model: Replica) -> type[Optimizer]:
        return torch.optim.SGD
