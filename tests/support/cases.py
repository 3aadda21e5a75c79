"""Users' code that a trainer easily gets wrong, for the command line."""

import dataclasses
import random
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import Dataset, Subset, TensorDataset

from support.research import libraries
from support.research.models import Base, Experts, Penalised, Recomputing, Summed  # noqa: F401

reads = []


class Points(Dataset):
    def __init__(self, size=60):
        self.x = torch.randn(size, 4, generator=torch.Generator().manual_seed(0))
        self.y = (self.x[:, 0] * self.x[:, 1] > 0).long()

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        reads.append(index)
        return self.x[index], self.y[index]


class OwnGenerator(Points):
    generator = random.Random(0)

    def __getitem__(self, index):
        return self.x[index] + 0.3 * self.generator.random(), self.y[index]


class Unseeded(Points):
    def __getitem__(self, index):
        return self.x[index] + float(np.random.default_rng().normal(0, 0.3)), self.y[index]


def counted(size):
    return {"train": Points(size), "val": Points()}


def named_subset():
    inner = Points(2000)
    inner.classes, inner.targets = ["cat", "dog"], inner.y.tolist()
    return Subset(inner, range(0, 2000, 2))


def random_tokens():
    return [{"input_ids": row, "labels": row.clone()} for row in torch.randint(16, (300, 12))]


def next_tokens():
    return [{"input_ids": row[:-1], "labels": row[1:]} for row in torch.randint(16, (60, 12))]


def misnamed_mask(key="padding_mask"):
    rows = torch.randn(80, 5, 2)
    return [{"x": x, key: torch.arange(5) < 3, "label": int(x[:3, 0].sum() > 0)} for x in rows]


def labels_twice():
    return [{"x": x, "hint": y, "label": y} for x, y in zip(Points().x, Points().y, strict=True)]


def segments():
    x = torch.randn(60, 3, 6, 6)
    y = x.argmax(1)
    y[:, 0] = 255
    return TensorDataset(x, y)


def soft_labels():
    x = torch.randn(100, 4)
    return TensorDataset(x, (2 * x[:, :2]).softmax(1))


def two_labels():
    x = torch.randn(100, 4)
    return TensorDataset(x, (x[:, :2] > 0).float())


def doubles():
    x = torch.randn(100, 4, dtype=torch.float64)
    return TensorDataset(x, (x[:, 0] > 0).long())


def shifted_points():
    data = Points()
    data.x += float(Path("shift.txt").read_text())
    return data


def two_datasets():
    return Points(), Points()


@dataclasses.dataclass
class Graph:
    x: torch.Tensor


def as_graph(items):
    return Graph(torch.stack([x for x, _ in items])), torch.stack([y for _, y in items])


class OnGraphs(Base):
    def forward(self, graph):
        return super().forward(graph.x)


class Hinted(Base):
    def forward(self, x, hint):
        return super().forward(x) * hint[:, None]


class Unfreezing(Base):
    def __init__(self):
        super().__init__()
        self.stem.requires_grad_(False)
        self.register_buffer("passes", torch.tensor(0))

    def forward(self, x):
        self.passes += self.training
        self.stem.requires_grad_(bool(self.passes > 5))
        return super().forward(x)


class NumpyState(Base):
    def get_extra_state(self):
        return np.zeros(2)

    def set_extra_state(self, state):
        pass


class Stateful(Base):
    """Keeps something outside its state dict."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.passes, self.carried = kind, 0, torch.zeros(8)
        self.generator = torch.Generator().manual_seed(0)
        self.register_buffer("queue", torch.zeros(0, 8))

    def middle(self, hidden):
        if not self.training:
            return hidden
        if self.kind == "counter":
            self.passes += 1
            return hidden if self.passes < 1000 else 2 * hidden
        if self.kind == "carried":
            hidden = hidden + self.carried
            self.carried = hidden.detach().mean(0)
        if self.kind == "generator":
            hidden = hidden + torch.randn(hidden.shape, generator=self.generator)
        if self.kind == "unseeded":
            hidden = hidden * np.random.default_rng().random()
        if self.kind == "growing":
            self.queue = torch.cat([self.queue, hidden.detach()])
        if self.kind == "late" and not hasattr(self, "late"):
            self.late = nn.Linear(8, 8)
        return hidden


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTM(1, 8, batch_first=True), nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.cell(x[..., None])[0][:, -1])


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(2, 2)

    def forward(self, x, mask=None):
        return self.head((x if mask is None else x * mask[..., None]).sum(1))


class Reader(nn.Module):
    """A causal model of tokens."""

    def __init__(self):
        super().__init__()
        self.embed, self.cell = nn.Embedding(16, 16), nn.GRU(16, 16, batch_first=True)
        self.head = nn.Linear(16, 16)

    def forward(self, input_ids):
        return self.head(self.cell(self.embed(input_ids))[0])


class BlockExperts(Experts):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Sequential(expert, nn.Tanh()) for expert in self.experts)


def in_doubles():
    return Base().double()


def segmenter(out_features):
    return nn.Conv2d(3, out_features, 1)


def gpt2():
    return libraries.gpt2()


def focal(outputs, targets, gamma=2.0):
    surprise = functional.cross_entropy(outputs, targets, reduction="none")
    return (1 - (-surprise).exp()) ** gamma * surprise


def on_logits(outputs, targets):
    return functional.binary_cross_entropy_with_logits(outputs, targets)


def dice(outputs, targets):
    chances = outputs.softmax(1)[:, 1]
    return 1 - 2 * (chances * targets).sum() / (chances.sum() + targets.sum())


class Unshifted(Summed):
    def loss(self, outputs, batch):
        return super().loss(outputs.transpose(1, 2), batch)

    def weight(self, batch):
        return batch.targets.numel()


class Noisy(Summed):
    def forward(self, model, batch):
        return model(batch.inputs + torch.randn_like(batch.inputs))


class NoisyMean(Noisy):
    def loss(self, outputs, batch):
        return super().loss(outputs, batch) / len(batch)


class NeverANumber(Summed):
    def metrics(self, outputs, batch):
        return {"precision": torch.full((len(batch),), torch.nan)}


class BatchF1(Summed):
    def metrics(self, outputs, batch):
        guessed, true = outputs.argmax(1), batch.targets
        return {"f1": 2 * (guessed * true).sum() / (guessed.sum() + true.sum() + 1e-9)}


class Annealed(Summed):
    """Its loss grows with the updates, so the first evaluation is the best."""

    updates = 0

    def forward(self, model, batch):
        self.updates += model.training
        return model(batch.inputs)

    def loss(self, outputs, batch):
        return super().loss(outputs, batch) + self.updates * len(batch)

    def metrics(self, outputs, batch):
        return {"updates": torch.full((len(batch),), self.updates)}


class SavedAnnealed(Annealed):
    def state_dict(self):
        return {"updates": self.updates}

    def load_state_dict(self, state):
        self.updates = state["updates"]


class Pruned(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.weight.register_hook(lambda gradient: gradient * torch.tensor([1, 0, 1, 0]))


class Tampering(nn.Module):
    """Does to its weights, or with them, what FSDP's copies would not reflect."""

    def __init__(self, habit):
        super().__init__()
        self.habit, self.first, self.head = habit, nn.Linear(2, 6), nn.Linear(6, 2)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(6, 6)) for _ in range(2))
        self.register_buffer("passes", torch.zeros(()))
        self.listed = [self.head.weight]
        self.blocks[0][0].weight.gain = self.head.weight.gain = 3.0
        self.blocks[0].register_forward_hook(self.after_first_block)
        if habit == "mixed":
            self.first.bfloat16()

    def after_first_block(self, block, _inputs, outputs):
        weight = block[0].weight
        if self.habit == "late" and self.passes == 5:
            weight.data.mul_(0.5)
        return outputs * getattr(weight, "gain", 1.0)

    def forward(self, x):
        x = self.first(x.view(-1, 2, 2).to(self.first.weight.dtype)).to(self.listed[0].dtype)
        if self.habit == "from_data" and self.training and self.passes == 0:
            self.head.bias.data.copy_(x.detach().mean((0, 1))[:2])
        if self.training:
            self.passes += 1
        for block in self.blocks:
            x = block(x).relu_()
        x = x.mean(1)
        if self.habit == "listed":
            return functional.linear(x, self.listed[0])
        return self.head(x) * getattr(self.head.weight, "gain", 1.0)
