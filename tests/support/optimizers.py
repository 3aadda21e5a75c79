"""Optimizers in the styles in which research code has them."""

import torch


class SAM(torch.optim.Optimizer):
    """It expects a gradient, wraps another optimizer, and saves nothing of that."""

    def __init__(self, params, rho=0.05, **kwargs):
        super().__init__(params, {"rho": rho, **kwargs})
        self.base = torch.optim.SGD(self.param_groups, **kwargs)
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def step(self, closure=None):
        assert closure is not None, "SAM needs a closure"
        weights = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in weights])
        before = [weight.clone() for weight in weights]
        for weight in weights:
            weight.add_(weight.grad * self.defaults["rho"] / norm)
        with torch.enable_grad():
            closure()
        for weight, value in zip(weights, before, strict=True):
            weight.data = value
        self.base.step()


class Lookahead(torch.optim.Optimizer):
    """It counts its steps in an attribute."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.fast, self.steps = torch.optim.Adam(self.param_groups, lr), 0

    @torch.no_grad()
    def step(self, closure=None):
        weights = [weight for group in self.param_groups for weight in group["params"]]
        for weight in weights:
            self.state[weight].setdefault("slow", weight.clone())
        self.fast.step()
        self.steps += 1
        if self.steps % 3 == 0:
            for weight in weights:
                weight.copy_(self.state[weight]["slow"].lerp_(weight, 0.5))


class Polyak(torch.optim.Optimizer):
    """It needs the loss, and keeps state that belongs to no weight."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self, closure=None):
        loss = float(closure().detach())
        self.state["mean_loss"] = (self.state.get("mean_loss", loss) + loss) / 2
        for group in self.param_groups:
            for weight in group["params"]:
                weight.data -= group["lr"] * self.state["mean_loss"] * weight.grad
