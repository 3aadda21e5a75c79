"""PyTorch's fused Adam and AdamW, without sorting their tensors again at every step.

For a small model that bookkeeping takes three times as long as the kernel. The kernel, its
arguments and so the bits are PyTorch's own.
"""

from typing import Any

import torch
from torch import nn

STATE = ("exp_avg", "exp_avg_sq", "step")


class Adam(torch.optim.Adam):
    _states: list[list[list[torch.Tensor]]] | None = None  # per group and name in STATE

    def step(self, closure: Any = None) -> Any:
        gradients = [[p.grad for p in group["params"]] for group in self.param_groups]
        is_complete = all(gradient is not None for own in gradients for gradient in own)
        if self._states is None or not is_complete:
            super().step()
            if is_complete and all(map(self._is_plain, self.param_groups)):
                self._states = [
                    [[self.state[p][name] for p in group["params"]] for name in STATE]
                    for group in self.param_groups
                ]
                self._steps = [step for state in self._states for step in state[-1]]
                self._ones = [torch.ones_like(step) for step in self._steps]  # faster than a scalar
            return
        with torch.no_grad():
            torch._foreach_add_(self._steps, self._ones)
            for group, own, state in zip(self.param_groups, gradients, self._states, strict=True):
                means, squares, steps = state
                kernel = (
                    torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
                )
                kernel(
                    group["params"],
                    own,
                    means,
                    squares,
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

    step.hooked = True  # type: ignore[attr-defined]  # or Optimizer would wrap it for the profiler

    @staticmethod
    def _is_plain(group: dict[str, Any]) -> bool:
        kinds = {(type(p), p.dtype) for p in group["params"]}
        return bool(group["fused"]) and kinds == {(nn.Parameter, torch.float32)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._states = None


class AdamW(Adam, torch.optim.AdamW):
    pass
