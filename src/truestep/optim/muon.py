"""Muon on the hidden matrices and AdamW on the rest, as one optimizer."""

import logging
import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from truestep.distributed.replica import Replica
from truestep.engine.precision import has_bf16
from truestep.optim.optimizer_config import Betas, OptimizerConfig
from truestep.utils.options import Applied, Fraction, NonNegative, Positive

log = logging.getLogger(__name__)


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
    """Embeddings, the input layer and the head aren't hidden."""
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
        stand_in = [torch.zeros(1, 1)]
        self._muon = torch.optim.Muon(stand_in, lr=lr, momentum=momentum)
        self._adamw = torch.optim.AdamW(stand_in, lr=lr, betas=betas, fused=fused)
        defaults = {"lr": lr, "momentum": momentum, "betas": betas, "fused": fused}
        super().__init__(params, defaults | {"weight_decay": weight_decay})

    def step(self, closure: Any = None) -> Any:
        for optimizer, wanted in ((self._muon, True), (self._adamw, False)):
            # Lent anew each time, since loading a state dict replaces the groups and the state.
            optimizer.state = self.state
            optimizer.param_groups = [
                optimizer.defaults | group for group in self.param_groups if group["muon"] == wanted
            ]
            # Under zero, a rank's share of a group may be empty.
            devices = {
                weight.device for group in optimizer.param_groups for weight in group["params"]
            }
            if wanted and not all(map(has_bf16, devices)):
                _step_in_fp32(optimizer)
            else:
                optimizer.step()


@torch.no_grad()
def _step_in_fp32(muon: Optimizer) -> None:
    """What `torch.optim.Muon.step` does, with its state. That one always works in bf16."""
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
    """By Newton-Schulz iteration, on the side with the smaller Gram matrix."""
    is_tall = matrix.size(0) > matrix.size(1)
    a, b, c = group["ns_coefficients"]
    x = (matrix.T if is_tall else matrix) / matrix.norm().clamp(min=group["eps"])
    for _ in range(group["ns_steps"]):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if is_tall else x
