"""Muon on the hidden matrices and AdamW on the rest, as one optimizer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer


def muon_marks(model: nn.Module, adamw_lr_scale: float) -> Callable[[nn.Parameter], dict[str, Any]]:
    """Sorts parameters between the two. Embeddings, the input layer and the head aren't hidden."""
    layers = [m for m in model.modules() if any(p.ndim > 1 for p in m.parameters(recurse=False))]
    outer = [m for m in layers if isinstance(m, nn.Embedding)] + layers[:1] + layers[-1:]
    excluded = {parameter for layer in outer for parameter in layer.parameters(recurse=False)}

    def marks(parameter: nn.Parameter) -> dict[str, Any]:
        hidden = parameter.ndim == 2 and parameter not in excluded
        return {"muon": hidden, "lr_scale": 1.0 if hidden else adamw_lr_scale}

    return marks


class MuonWithAdamW(Optimizer):
    """Groups marked `muon` go to `torch.optim.Muon`, and the others to `torch.optim.AdamW`."""

    def __init__(
        self, params: Any, lr: float, momentum: float, betas: tuple[float, float], fused: bool
    ) -> None:
        stand_in = [torch.zeros(1, 1)]
        self._muon = torch.optim.Muon(stand_in, lr=lr, momentum=momentum)
        self._adamw = torch.optim.AdamW(stand_in, lr=lr, betas=betas, fused=fused)
        defaults = {"lr": lr, "momentum": momentum, "betas": betas, "fused": fused}
        super().__init__(params, defaults)

    def step(self, closure: Any = None) -> Any:
        for optimizer, wanted in ((self._muon, True), (self._adamw, False)):
            # Lent anew each time, since loading a state dict replaces the groups and the state.
            optimizer.state = self.state
            optimizer.param_groups = [
                optimizer.defaults | group for group in self.param_groups if group["muon"] == wanted
            ]
            optimizer.step()
