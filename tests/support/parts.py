"""Models, datasets and tasks as users write them."""

import os
import random
import signal
import time

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import truestep


def plain(in_features, out_features, width=16, dropout=0.0, batch_norm=False):
    return nn.Sequential(
        nn.Linear(in_features, width, bias=not batch_norm),
        nn.BatchNorm1d(width) if batch_norm else nn.Identity(),
        nn.Tanh(),
        nn.Dropout(dropout),
        nn.Linear(width, out_features),
    )


class Echo(nn.Module):
    """Its logits are its inputs."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return x * self.scale


class Eventful(nn.Module):
    """Does something in its `at`-th forward pass in training, on one rank. It counts in a buffer,
    so a resumed run doesn't meet the event again."""

    def __init__(self, in_features, out_features, event=None, at=0, rank=0, dropout=0.0, pause=0.0):
        super().__init__()
        self.net = plain(in_features, out_features, dropout=dropout)
        self.register_buffer("passes", torch.zeros((), dtype=torch.long))
        self.event, self.at, self.rank, self.pause = event, at, rank, pause

    def forward(self, x):
        outputs = self.net(x)
        if not self.training:
            return outputs
        self.passes += 1
        time.sleep(self.pause)
        now = int(self.passes) == self.at and int(os.environ.get("RANK", 0)) == self.rank
        if self.event == "explode" and self.passes >= self.at:
            return outputs * 1e11
        if self.event == "spike" and self.at <= self.passes < self.at + 5:
            return outputs * 1e4
        if self.event == "poison" and self.passes >= self.at:
            return outputs * float("nan")
        if self.event == "raise" and now:
            raise ValueError("planted failure")
        if self.event == "exit" and now:
            raise SystemExit(5)
        spared = os.environ.get("UNEVENTFUL") or int(
            os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
        )
        if self.event in signal.Signals.__members__ and now and not spared:
            os.kill(os.getpid(), signal.Signals[self.event])
        return outputs


class Noisy(torch.utils.data.Dataset):
    """Augments with all three global generators."""

    def __init__(self, size=61, pause=0.0):
        self.x = torch.randn(size, 4)
        self.pause = pause

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        time.sleep(self.pause)
        noise = torch.randn(4) + random.random() + float(np.random.rand())
        return self.x[index] + 0.1 * noise, int(self.x[index, 0] + self.x[index, 1] > 0)


class Shaky(nn.Module):
    """Draws from all three global generators, in evaluation too."""

    def __init__(self, in_features, out_features, dropout=0.0):
        super().__init__()
        self.net = plain(in_features, out_features, dropout=dropout, batch_norm=True)

    def forward(self, x):
        return self.net(x + 0.01 * (torch.rand_like(x) + random.random() + float(np.random.rand())))


def sequences(size=23):
    lengths = torch.randint(2, 12, (size,)).tolist()
    return [torch.randint(1, 7, (length,)) for length in lengths]


def pad(items):
    tokens = nn.utils.rnn.pad_sequence(items, batch_first=True)
    labels = tokens[:, 1:].masked_fill(tokens[:, 1:] == 0, -100)
    return {"tokens": tokens[:, :-1], "labels": labels, "note": ["unused"] * len(items)}


class Tagger(nn.Module):
    """Takes keyword arguments and returns a dict."""

    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.head = (
            nn.Embedding(7, 6),
            nn.GRU(6, 6, batch_first=True),
            nn.Linear(6, 7),
        )

    def forward(self, tokens):
        hidden = self.rnn(self.embed(tokens))[0]
        return {"hidden": hidden, "logits": self.head(hidden)}


class PerToken(truestep.Task):
    def loss(self, outputs, batch):
        return functional.cross_entropy(
            outputs["logits"].transpose(1, 2), batch.targets, reduction="none"
        )

    def weight(self, batch):
        return (batch.targets != -100).sum()

    def metrics(self, outputs, batch):
        return {"accuracy": (outputs["logits"].argmax(2) == batch.targets)[batch.targets != -100]}


def absolute_error(outputs, targets):
    return (outputs - targets).abs()
