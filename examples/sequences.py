"""Your own dataset and loss, on sequences of different lengths. From this folder:

truestep train experiment=sequences

conf/experiment/sequences.yaml names the parts in this file.
"""

import torch
from torch import nn
from torch.nn import functional

import truestep

PADDING = -100


class RunningMaximum(torch.utils.data.Dataset):
    """Digits, each labelled with the largest one so far."""

    def __init__(self, size=1000):
        self.rows = [torch.randint(0, 10, (int(n),)) for n in torch.randint(3, 20, (size,))]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        digits = self.rows[index]
        return {"digits": digits, "labels": digits.cummax(0).values}


def pad(items):
    def padded(key, value):
        rows = [item[key] for item in items]
        return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value)

    return {"digits": padded("digits", 0), "labels": padded("labels", PADDING)}


class Tagger(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.embed = nn.Embedding(10, width)
        self.rnn = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, 10)

    def forward(self, digits):
        return self.head(self.rnn(self.embed(digits))[0])


class FocalLoss(truestep.Task):
    """The loss is a sum, and `weight` says over how much. That is all that truestep needs to
    make the update the same with any micro-batches and any number of ranks."""

    def __init__(self, gamma=2.0):
        self.gamma = gamma

    def loss(self, outputs, batch):
        real = batch.targets != PADDING
        surprise = functional.cross_entropy(outputs[real], batch.targets[real], reduction="none")
        return ((1 - torch.exp(-surprise)) ** self.gamma * surprise).sum()

    def weight(self, batch):
        return (batch.targets != PADDING).sum()

    def metrics(self, outputs, batch):
        real = batch.targets != PADDING
        return {"accuracy": outputs[real].argmax(1) == batch.targets[real]}
