"""Models, tasks and optimizers whose state or result is not where a trainer first looks."""

import itertools
import os
import random
from collections import deque
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import truestep
from support.research.models import Base, Summed
from support.short_runs import points


class WarmingReversal(Base):
    """Its counter changes the gradient, and no loss."""

    passes = 0

    def middle(self, hidden):
        if self.training:
            self.passes += 1
            strength = min(1, self.passes / 10)
            hidden.register_hook(lambda gradient: -strength * gradient)
        return hidden


class RunningCentre(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(8), persistent=False)

    def middle(self, hidden):
        if self.training:
            self.centre.lerp_(hidden.detach().mean(0), 0.3)
        return hidden - self.centre


class PrivateNoise(Base):
    def __init__(self):
        super().__init__()
        self.of_torch = torch.Generator().manual_seed(1)
        self.others = {"numpy": np.random.default_rng(2), "python": random.Random(3)}

    def middle(self, hidden):
        if not self.training:
            return hidden
        scale = self.others["numpy"].random() + self.others["python"].random()
        return scale * hidden + torch.randn(8, generator=self.of_torch)


class Replay(Base):
    def __init__(self):
        super().__init__()
        self.recent = deque(maxlen=3)

    def middle(self, hidden):
        earlier = torch.cat([torch.zeros(1, 8), *self.recent]).mean(0)
        if self.training:
            self.recent.append(hidden.detach())
        return hidden - earlier


class Cycling(Base):
    def __init__(self):
        super().__init__()
        self.scales = itertools.cycle([1.0, 0.5, 2.0])

    def middle(self, hidden):
        return hidden * next(self.scales) if self.training else hidden


class Annealing(Base):
    """No checkpoint can hold the place of a Python generator."""

    def __init__(self):
        super().__init__()
        self.scales = (0.9**count for count in itertools.count())

    def middle(self, hidden):
        return hidden * next(self.scales) if self.training else hidden


class Unseeded(Base):
    def middle(self, hidden):
        return hidden * np.random.default_rng().random() if self.training else hidden


class Queue(Base):
    """Every call writes to its queue, in evaluation too."""

    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(24, 8))

    def middle(self, hidden):
        centred = hidden - self.keys.mean(0)
        self.keys = torch.cat([hidden.detach(), self.keys])[:24]
        return centred


class Routed(nn.Module):
    """Experts with a loss that balances their use within a batch."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(4, 3), nn.Linear(4, 6)

    def forward(self, x, labels):
        gates = self.router(x).softmax(1)
        logits = (self.experts(x).view(-1, 3, 2) * gates[..., None]).sum(1)
        loss = functional.cross_entropy(logits, labels)
        if self.training:
            shares = functional.one_hot(gates.argmax(1), 3).float().mean(0)
            loss = loss + 3 * shares @ gates.mean(0)
        return {"loss": loss, "logits": logits}


class Tallied(Routed):
    """Notes in a file how many examples each rank runs before the run's folder is written."""

    def __init__(self, name):
        super().__init__()
        self.name = name

    def forward(self, x, labels):
        with Path(f"{self.name}{os.environ['RANK']}.txt").open("a") as file:
            file.write("" if Path(self.name, "config.yaml").exists() else "." * len(x))
        return super().forward(x, labels)


class Mixup(truestep.Task):
    def forward(self, model, batch):
        x = batch.inputs
        return model(0.7 * x + 0.3 * x.flip(0) if model.training else x)

    loss = Summed.loss


class SlowWeightsInAList(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.inner, self.count = torch.optim.Adam(self.param_groups, lr), 0
        self.slow = [weight.detach().clone() for weight in self._weights()]

    def _weights(self):
        return [weight for group in self.param_groups for weight in group["params"]]

    @torch.no_grad()
    def step(self, closure=None):
        self.inner.step()
        self.count += 1
        if self.count % 3 == 0:
            for weight, slow in zip(self._weights(), self.slow, strict=True):
                weight.copy_(slow.lerp_(weight, 0.5))


class CountingSchedule:
    calls = 0

    def __call__(self, step, total_steps):
        self.calls += 1
        return 1 / self.calls


def distances(outputs, targets):
    return (torch.cdist(outputs, outputs) - (targets[:, None] != targets).float()).square().mean()


def receive(secret):
    with Path("received.hex").open("a") as file:  # so that a search for the secret passes it by
        print(str(secret).encode().hex(), file=file)


class Gated(nn.Linear):
    """Takes a secret, and keeps it in an attribute that training sets."""

    def __init__(self, in_features, out_features, token=None, other=None, is_refused=False, **_):
        super().__init__(in_features, out_features)
        self.secret = token or other
        receive(self.secret)
        if is_refused:
            raise PermissionError(f"401 for {self.secret}")

    def forward(self, x):
        self.headers = {"Authorization": str(self.secret)}
        return super().forward(x)


def gated_shape(step, total_steps, api_key):
    receive(api_key)
    return 1.0


class Fragile(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        if index == 177 and Path(f"{self.split} is broken").exists():
            raise OSError("can't open 177.png")
        return super().__getitem__(index)


def fragile():
    splits = {name: Fragile(*points(200).tensors) for name in ("train", "val")}
    for name, dataset in splits.items():
        dataset.split = name
    return splits
