"""Models, data and tasks for the doctor: first the faulty ones, then the healthy."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import truestep


class Base(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(in_features, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU()
        )
        self.middle = nn.Identity()
        self.head = nn.Linear(32, out_features)
        self.last = nn.Identity()

    def forward(self, x):
        return self.last(self.head(self.middle(self.body(x))))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen += x.detach().mean()
        return x


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = [nn.Linear(32, 32)]

    def forward(self, x):
        return self.layers[0](x)


class Elsewhere(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = torch.zeros(32, device="meta")

    def forward(self, x):
        return x + self.offset


class KeepsAGraph(Base):
    def forward(self, x):
        with torch.enable_grad():
            return super().forward(x)


def filled(parameters, value):
    for parameter in parameters:
        parameter.data.fill_(value)


CHANGES = {
    "softmax": lambda m: setattr(m, "last", nn.Softmax(1)),
    "hand_softmax": lambda m: setattr(m, "last", Apply(lambda x: (x - x.logsumexp(1, True)).exp())),
    "sigmoid": lambda m: setattr(m, "last", nn.Sigmoid()),
    "unused": lambda m: setattr(m, "spare", nn.Linear(3, 3)),
    "detached": lambda m: setattr(m, "middle", Apply(torch.Tensor.detach)),
    "rounded": lambda m: setattr(m, "middle", Apply(torch.ceil)),
    "listed": lambda m: setattr(m, "middle", Listed()),
    "in_place": lambda m: setattr(m, "middle", Apply(lambda x: x.mul_(2))),
    "always_dropout": lambda m: setattr(m, "middle", Apply(functional.dropout)),
    "counting": lambda m: setattr(m, "middle", Counting()),
    "batch_mean": lambda m: setattr(m, "middle", Apply(lambda x: x - x.mean(0))),
    "time_first": lambda m: setattr(m, "middle", nn.TransformerEncoderLayer(32, 2, 8)),
    "wrong_width": lambda m: setattr(m, "head", nn.Linear(31, 3)),
    "double": lambda m: m.head.double(),
    "too_few_logits": lambda m: setattr(m, "head", nn.Linear(32, 2)),
    "flattened": lambda m: setattr(m, "last", nn.Flatten(0)),
    "elsewhere": lambda m: setattr(m, "middle", Elsewhere()),
    "log_of_zero": lambda m: setattr(m, "middle", Apply(torch.log)),
    "root_of_zero": lambda m: setattr(m, "middle", Apply(lambda x: x + (x - x.detach()).sqrt())),
    "huge_weights": lambda m: m.body[2].weight.data.mul_(1e4),
    "dead": lambda m: filled([m.body[2].bias], -50),
    "constant": lambda m: filled(m.parameters(), 0.05),
    "vanishing": lambda m: m.body.extend(
        x for _ in range(12) for x in (nn.Linear(32, 32), nn.Sigmoid())
    ),
    "blind": lambda m: m.body.insert(0, Apply(torch.ones_like)),
    "unseeded": lambda m: filled([m.head.bias], np.random.default_rng().random()),
    # Healthy:
    "zero_head": lambda m: filled(m.head.parameters(), 0),
    "log_softmax": lambda m: setattr(m, "last", nn.LogSoftmax(1)),
    "in_place_relu": lambda m: m.body.__setitem__(1, nn.ReLU(inplace=True)),
    "none": lambda m: None,
}


def model(in_features, out_features, change):
    CHANGES[change](made := Base(in_features, out_features))
    return made


class Language(nn.Module):
    def __init__(self, vocab_size, causal):
        super().__init__()
        self.embed = nn.Embedding(vocab_size, 16)
        self.block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.head = nn.Linear(16, vocab_size)
        self.head.weight = self.embed.weight
        self.causal = causal

    def forward(self, ids):
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1]) if self.causal else None
        return self.head(self.block(self.embed(ids), mask))


class Fragile(TensorDataset):
    def __getitem__(self, index):
        if index == 77:
            raise OSError("can't open 77.png")
        return super().__getitem__(index)


def data(change):
    x = torch.randn(400, 6)
    y = (x[:, 0] + x[:, 1] > (2.3 if change == "unbalanced" else 0)).long()
    if change == "gap":
        x[123, 4] = float("nan")
    if change == "negative_label":
        y[50] = -1
    if change == "unscaled":
        x[:, 2] *= 5000
    if change == "giveaway":
        x[:, 3] = 2 * y + 0.01 * x[:, 3]
    if change == "unseeded":
        x += torch.from_numpy(np.random.default_rng().random(x.shape)).float()
    if change == "amounts":
        y = x[:, :3].sum(1)
    held_out = slice(250, 350) if change == "leak" else slice(300, 400)
    kind = Fragile if change == "fragile" else TensorDataset
    return {"train": kind(x[:300], y[:300]), "val": TensorDataset(x[held_out], y[held_out])}


class MeanLoss(truestep.Task):
    def loss(self, outputs, batch):
        return functional.cross_entropy(outputs, batch.targets)
