"""Users' code that a device or a cluster used to trip over."""

import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import truestep
from support.parts import plain

WIDTH = 384


class Transposed(nn.Module):
    """Its buffers aren't contiguous, and one follows each rank's own examples."""

    def __init__(self, in_features, out_features):
        super().__init__()
        self.net = plain(in_features, out_features)
        self.register_buffer("mixing", torch.randn(3, in_features).t())
        self.register_buffer("ones", torch.ones(1).expand(3), persistent=False)

    def forward(self, x):
        if self.training:
            self.mixing[:, 0].lerp_(x.mean(0), 0.1)
        return self.net(x + (self.mixing @ self.ones) / 10)


class Drifting(nn.Module):
    """Once `Late` says so, it writes to a weight. No check before training gets so far."""

    def __init__(self, in_features, out_features):
        super().__init__()
        self.net = plain(in_features, out_features)

    def forward(self, x):
        if self.training and Path("late").exists():
            self.net[0].bias.data[0] += x[0, 0]
        return self.net(x)


class Late(truestep.Task):
    def loss(self, outputs, batch):
        if batch.step == 20:
            Path("late").touch()
        return nn.functional.cross_entropy(outputs, batch.targets, reduction="sum")


class Nested(nn.Sequential):
    """Its blocks lie in a Sequential of their own. It records what a rank holds."""

    def __init__(self, in_features, out_features):
        kinds = nn.Tanh, nn.ReLU, nn.GELU, nn.ELU
        blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), kind()) for kind in kinds]
        ends = nn.Linear(in_features, WIDTH), nn.Linear(WIDTH, out_features)
        super().__init__(ends[0], nn.Sequential(*blocks), ends[1])
        blocks[1][1].register_forward_pre_hook(self._record)

    def _record(self, *_):
        weights = dict(self[1].named_parameters())
        if self.training and any(isinstance(one, DTensor) for one in weights.values()):
            whole = [name for name, one in weights.items() if not isinstance(one, DTensor)]
            gradients = [one.grad for one in weights.values() if isinstance(one, DTensor)]
            reduced = all(isinstance(one, DTensor) for one in gradients)
            with Path(f"held{dist.get_rank()}.jsonl").open("a") as file:
                print(json.dumps([whole, reduced]), file=file)


def half_backbone(in_features, out_features):
    backbone = nn.Linear(in_features, 8).bfloat16().requires_grad_(False)
    return nn.Sequential(backbone, nn.Tanh(), nn.Linear(8, out_features))


class Ruining(nn.Linear):
    """With `ruins`, no model runs in this process afterwards, as after a device-side assert."""

    def __init__(self, in_features, out_features, ruins):
        super().__init__(in_features, out_features)
        self.ruins = ruins

    def forward(self, x):
        mark = Path(f"ruined-{os.getpid()}")
        if self.ruins:
            mark.touch()
        if mark.exists():
            raise RuntimeError("CUDA error: device-side assert triggered")
        return super().forward(x)


class CountingCompiled(nn.Module):
    """Counts the passes of training that ran compiled, and those that didn't."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, 6), nn.Linear(6, 7)
        self.register_buffer("passes", torch.zeros(2))

    def forward(self, tokens):
        if self.training:
            self.passes[int(torch.compiler.is_compiling())] += 1
        return {"logits": self.head(self.embed(tokens).tanh())}


def long_sequences():
    return [torch.randint(1, 7, (length,)) for length in range(3, 63)]
