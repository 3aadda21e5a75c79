"""The built-in options of `optimizer`: SGD, Adam and its relatives, and Muon."""

import math
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from truestep.distributed.replica import Replica
from truestep.engine.precision import has_bf16
from truestep.errors import UsageError
from truestep.optim.optimizer_config import Betas, OptimizerConfig
from truestep.utils.console import log
from truestep.utils.options import Applied, Fraction, NonNegative, Positive


class SGDConfig(OptimizerConfig):
    lr: Applied[NonNegative] = 0.1
    momentum: Applied[Fraction] = 0.9
    nesterov: bool = False

    def check(self, group: str) -> None:
        if self.nesterov and not self.momentum:
            raise UsageError("optimizer.nesterov=true needs an optimizer.momentum above 0.")

    def optimizer_class(self, model: Replica) -> type[Optimizer]:
        return torch.optim.SGD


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


class FastAdam(torch.optim.Adam):
    """PyTorch's fused Adam, without sorting the tensors by device and type at every step.

    For a small model, sorting takes three times as long as the kernel. The result is bit-identical.
    """

    def step(self, closure: Any = None) -> Any:
        has_hooks = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        if has_hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks:
            Optimizer.profile_hook_step(FastAdam._step)(self)
        else:
            self._step()

    step.hooked = True  # type: ignore[attr-defined] # PyTorch's wrapper takes as long as the kernel

    def _step(self) -> None:
        calls, steps = [], []
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                states = [self.state[weight] or self._first_state(weight) for weight in weights]
                calls.append((group, weights, states))
                steps += [state["step"] for state in states]
        with torch.no_grad():
            if steps:
                torch._foreach_add_(steps, [_one(steps[0].device)] * len(steps))  # faster than a 1
            for call in calls:
                self._call_kernel(*call)

    @staticmethod
    def _call_kernel(group: dict[str, Any], weights: list[Any], states: list[Any]) -> None:
        kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
        kernel(
            weights,
            [weight.grad for weight in weights],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=False,
        )

    def _first_state(self, weight: nn.Parameter) -> dict[str, Tensor]:
        self.state[weight] = {
            "step": weight.new_zeros(()),
            "exp_avg": torch.zeros_like(weight),
            "exp_avg_sq": torch.zeros_like(weight),
        }
        return self.state[weight]


@cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), dtype=torch.float32, device=device)


class FastAdamW(FastAdam, torch.optim.AdamW):
    pass


def _suits_fast_step(model: Replica) -> bool:
    device = model.ranks.device
    kinds = {(type(weight), weight.dtype, weight.device) for weight in model.trainable.values()}
    return kinds == {(nn.Parameter, torch.float32, device)} and _kernels_work(device)


def _kernels_work(device: torch.device) -> bool:
    """Try the fused kernels, which are private and may differ in another version of PyTorch."""
    weight = torch.zeros(1, device=device)
    weight.grad = torch.zeros_like(weight)
    try:
        for kind in (FastAdam, FastAdamW):
            kind([weight])._step()  # unseen by step hooks
    except (AttributeError, TypeError, RuntimeError):
        return False
    return True


class MuonConfig(OptimizerConfig):
    needs_whole_matrices: ClassVar[bool] = True

    lr: Applied[NonNegative] = 0.02
    weight_decay: Applied[NonNegative] = 0.1
    momentum: Applied[Fraction] = 0.95
    adamw_lr_scale: Positive = 0.25
    betas: Applied[Betas] = [0.9, 0.999]

    def optimizer_class(self, model: Replica) -> type[Optimizer]:
        return MuonWithAdamW

    def constructor_arguments(self) -> dict[str, Any]:
        return {"momentum": self.momentum, "betas": self.betas}

    def group_marks(self, model: nn.Module) -> dict[nn.Parameter, dict[str, Any]]:
        hidden = _hidden_matrices(model)
        if not hidden:
            log.warning("optimizer=muon: the model has no hidden matrix, so AdamW trains it all.")
        for_muon = {"muon": True, "lr_scale": 1.0}
        for_adamw = {"muon": False, "lr_scale": self.adamw_lr_scale}
        return {p: for_muon if p in hidden else for_adamw for p in model.parameters()}


def _hidden_matrices(model: nn.Module) -> set[nn.Parameter]:
    """Return the trainable matrices outside the embeddings, the input layer and the head."""
    layers = [m for m in model.modules() if any(p.ndim > 1 for p in m.parameters(recurse=False))]
    outer = [m for m in layers if isinstance(m, nn.Embedding)] + layers[:1] + layers[-1:]
    excluded = {parameter for layer in outer for parameter in layer.parameters(recurse=False)}
    return {p for p in model.parameters() if p.ndim == 2 and p.requires_grad} - excluded


class MuonWithAdamW(Optimizer):
    """Groups marked `muon` go to `torch.optim.Muon`, and the others to `torch.optim.AdamW`."""

    def __init__(
        self,
        params: Any,
        lr: float,
        momentum: float,
        betas: tuple[float, float],
        weight_decay: float = 0.0,
        fused: bool = False,
    ) -> None:
        dummy = [torch.zeros(1, 1)]
        self._muon = torch.optim.Muon(dummy, lr=lr, momentum=momentum)
        self._adamw = torch.optim.AdamW(dummy, lr=lr, betas=betas, fused=fused)
        defaults = {"lr": lr, "momentum": momentum, "betas": betas, "fused": fused}
        super().__init__(params, defaults | {"weight_decay": weight_decay})

    def step(self, closure: Any = None) -> Any:
        for optimizer, is_muon in ((self._muon, True), (self._adamw, False)):
            # Shared anew each time, since loading a state dict replaces the groups and the state.
            optimizer.state = self.state
            optimizer.param_groups = [
                optimizer.defaults | one for one in self.param_groups if one["muon"] == is_muon
            ]
            # Under zero, a rank's share of a group may be empty.
            devices = {p.device for group in optimizer.param_groups for p in group["params"]}
            if is_muon and not all(map(has_bf16, devices)):
                _step_in_fp32(optimizer)
            else:
                optimizer.step()


@torch.no_grad()
def _step_in_fp32(muon: Optimizer) -> None:
    """Do what `torch.optim.Muon.step` does, with its state, but in fp32 instead of bf16."""
    for group in muon.param_groups:
        lr, momentum = group["lr"], group["momentum"]
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            state = muon.state[weight]
            if "momentum_buffer" not in state:
                state["momentum_buffer"] = torch.zeros_like(weight.grad)
            average = state["momentum_buffer"].lerp_(weight.grad, 1 - momentum)
            update = _orthogonalised(weight.grad.lerp(average, momentum).float(), group)
            weight.mul_(1 - lr * group["weight_decay"])
            weight.add_(update, alpha=-lr * math.sqrt(max(1, weight.size(0) / weight.size(1))))


def _orthogonalised(matrix: Tensor, group: dict[str, Any]) -> Tensor:
    """Orthogonalise by Newton-Schulz iteration, on the side with the smaller Gram matrix."""
    is_tall = matrix.size(0) > matrix.size(1)
    a, b, c = group["ns_coefficients"]
    x = (matrix.T if is_tall else matrix) / matrix.norm().clamp(min=group["eps"])
    for _ in range(group["ns_steps"]):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if is_tall else x
