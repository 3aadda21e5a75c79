"""Containers, module modes, hooks, types and dataset wrappers."""

import dataclasses
import itertools
import threading
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, rnn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import ConcatDataset, Subset, TensorDataset

import truestep
from support.parity import Case, case
from support.research.losses import SIZE, net


def points(dtype=torch.float32):
    x = torch.randn(SIZE, 4, dtype=dtype)
    return TensorDataset(x, (x[:, 0] * x[:, 1] > 0).long())


def entropy(model, batch):
    return functional.cross_entropy(model(*batch[:-1]), batch[-1])


def accuracy(model, batch):
    return {"accuracy": (model(*batch[:-1]).argmax(1) == batch[-1]).float().mean()}


def classifier(model, data=None, **more):
    return Case(model, data or points(), plain=entropy, metrics=accuracy, **more)


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(4, 8), nn.Linear(8, 2)

    def middle(self, hidden):
        return hidden

    def forward(self, x):
        return self.head(self.middle(self.stem(x).tanh()))


class Summed(truestep.Task):
    def loss(self, outputs, batch):
        return functional.cross_entropy(outputs, batch.targets, reduction="sum")


@case
def dropout_and_batch_norm():
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 2))
    return classifier(model, splits=False)


@case
def frozen_backbone_in_eval():
    model = Base()
    model.stem = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))
    model.stem.requires_grad_(False).eval()
    return classifier(model, to_train=lambda model: None)


@case
def whole_model_arrives_in_eval():
    return classifier(net(2, nn.Dropout(0.3)).eval(), splits=False)


@case
def train_that_keeps_batch_norm_in_eval_and_returns_nothing():
    class Model(Base):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(8)

        def middle(self, hidden):
            return self.norm(hidden)

        def train(self, mode=True):
            super().train(mode)
            self.norm.eval()

    return classifier(Model())


@case
def batch_norm_with_a_second_argument():
    class Conditional(nn.BatchNorm1d):
        def forward(self, x, gain):
            return super().forward(x) * gain

    class Model(Base):
        def __init__(self):
            super().__init__()
            self.norm = Conditional(8)

        def middle(self, hidden):
            return self.norm(hidden, gain=2.0)

    return classifier(Model(), splits=False)


@case
def teacher_kept_out_of_the_model_in_a_list():
    class Student(Base):
        def __init__(self):
            super().__init__()
            self.teachers = [net(2)]

        def forward(self, x):
            with torch.no_grad():
                advice = self.teachers[0](x)
            return super().forward(x) + advice

    return classifier(Student())


@case
def distillation_from_a_teacher_in_the_task():
    class Distil(truestep.Task):
        def __init__(self):
            self.teacher = net(2, nn.Dropout(0.5)).requires_grad_(False).eval()

        def loss(self, outputs, batch):
            wanted = self.teacher(batch.inputs).softmax(1)
            return functional.kl_div(outputs.log_softmax(1), wanted, reduction="sum")

    def plain(model, batch):
        wanted = task.teacher(batch[0]).softmax(1)
        return functional.kl_div(model(batch[0]).log_softmax(1), wanted, reduction="batchmean")

    task = Distil()
    return Case(Base(), points(), task, plain)


@case
def hook_that_closes_over_the_model():
    class Model(Base):
        def __init__(self):
            super().__init__()
            self.features = []
            self.stem.register_forward_hook(lambda _m, _i, output: self.features.append(output))

        def forward(self, x):
            return super().forward(x) + self.features.pop(0)[:, :2]

    return classifier(Model())


@case
def lock_weight_norm_and_counters_for_logging():
    class Model(Base):
        def __init__(self):
            super().__init__()
            self.lock, self.calls, self.ticket = threading.Lock(), 0, itertools.count()
            self.stem = parametrizations.weight_norm(self.stem)

        def middle(self, hidden):
            with self.lock:
                self.calls, self.last = self.calls + 1, (next(self.ticket), hidden)
            return hidden

    return classifier(Model())


@case
def spectral_norm():
    model = Base()
    parametrizations.spectral_norm(model.stem)
    return classifier(model, splits=False)  # it iterates once in each pass


@case
def warm_up_counted_in_extra_state():
    class Model(Base):
        passes = 0

        def middle(self, hidden):
            self.passes += self.training
            return hidden * min(1.0, (self.passes + 1) / 5)

        def get_extra_state(self):
            return {"passes": self.passes}

        def set_extra_state(self, state):
            self.passes = state["passes"]

    return classifier(Model(), splits=False)


@case
def layer_that_is_frozen_on_the_way():
    class Model(Base):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.tensor(0))

        def forward(self, x):
            self.stem.requires_grad_(bool(self.seen < 16))
            self.seen += len(x) if self.training else 0
            return super().forward(x)

    return classifier(Model())


@case
def table_cached_in_the_first_pass():
    class Model(Base):
        size, table = 0, None

        def middle(self, hidden):
            if len(hidden) > self.size:
                self.size, self.table = len(hidden), torch.arange(8.0).cos().expand(len(hidden), 8)
            return hidden + self.table[: len(hidden)]

    return classifier(Model())


@case
def tied_and_repeated_blocks():
    class Model(Base):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3))
            self.blocks[1][0].weight = self.blocks[0][0].weight

        def middle(self, hidden):
            for block in [*self.blocks, self.blocks[2]]:
                hidden = block(hidden)
            return hidden

    return classifier(Model())


class Experts(Base):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])

    def forward(self, x):
        hidden = self.stem(x).relu()
        mixed = hidden.clone()
        for expert, rows in zip(self.experts, (x[:, 0] > 0, x[:, 0] <= 0), strict=True):
            if rows.any():
                mixed[rows] = expert(hidden[rows])
        return self.head(mixed)


@case
def experts():
    return classifier(Experts())


class Recomputing(Base):
    def __init__(self, reentrant):
        super().__init__()
        self.block, self.reentrant = nn.Linear(8, 8), reentrant

    def middle(self, hidden):
        if not hidden.requires_grad:
            return self.block(hidden)
        return checkpoint(self.block, hidden, use_reentrant=self.reentrant)


@case
def own_activation_checkpointing():
    return classifier(Recomputing(reentrant=True))


@case
def scripted_model():
    return classifier(torch.jit.script(net(2)))


@case
def inputs_changed_in_place():
    class Model(Base):
        def forward(self, x):
            return super().forward(x.mul_(2))

    return Case(Model(), points(), plain=entropy)


@case
def float64_throughout():
    return classifier(Base().double(), points(torch.float64))


@case
def float64_that_the_model_narrows_itself():
    class Model(Base):
        def forward(self, times):
            return super().forward((times - 1e9).float())

    x, y = points(torch.float64).tensors
    return classifier(Model(), TensorDataset(x + 1e9, y))


@case
def numpy_items_and_python_floats():
    def plain(model, batch):
        return functional.mse_loss(model(batch[0].float())[:, 0], batch[1].float())

    items = [(row, float(row.sum())) for row in np.random.default_rng(0).normal(size=(SIZE, 4))]
    return Case(net(1), items, plain=plain)


@case
def missing_values_that_the_model_fills():
    class Model(Base):
        def forward(self, x):
            return super().forward(x.nan_to_num())

    data = points()
    data.tensors[0][::2, 3] = torch.nan
    return classifier(Model(), data)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTM(2, 6, batch_first=True), nn.Linear(6, 2)

    def forward(self, packed):
        return self.head(self.cell(packed)[1][0][-1])


def sequences():
    return [(torch.randn(2 + i % 4, 2), i % 2) for i in range(SIZE)]


@case
def packed_sequence_from_collate():
    def collate(items):
        rows, labels = zip(*items, strict=True)
        return rnn.pack_sequence(rows, enforce_sorted=False), torch.tensor(labels)

    return classifier(Recurrent(), sequences(), collate=collate)


@case
def sequences_packed_in_the_model():
    class Model(Recurrent):
        def forward(self, x, lengths):
            packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
            return super().forward(packed)

    def collate(items):
        rows, labels = zip(*items, strict=True)
        lengths = [len(row) for row in rows]
        return rnn.pad_sequence(rows, batch_first=True), lengths, torch.tensor(labels)

    return classifier(Model(), sequences(), collate=collate)


@case
def tuple_of_images_for_a_model_with_an_optional_argument():
    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(3, 4)

        def forward(self, images, targets=None):
            return self.head(torch.stack([image.mean((1, 2)) for image in images]))

    def loss(outputs, targets):
        pairs = zip(outputs, targets, strict=True)
        return torch.stack([(target["boxes"] - output).abs().sum() for output, target in pairs])

    items = [(torch.randn(3, 4 + i % 3, 5), {"boxes": torch.rand(i % 4, 4)}) for i in range(SIZE)]
    return Case(Detector(), items, loss, collate=lambda items: tuple(zip(*items, strict=True)))


@case
def pair_from_collate_that_forward_takes_apart():
    class Model(Base):
        def forward(self, left, right):
            return super().forward(left - right)

    def collate(items):
        x = torch.stack([x for x, _ in items])
        return (x, x.flip(1)), torch.stack([y for _, y in items])

    def plain(model, batch):
        return functional.cross_entropy(model(*batch[0]), batch[1])

    return Case(Model(), points(), plain=plain, collate=collate)


Pair = namedtuple("Pair", "left right")


@case
def named_tuple_that_arrives_whole():
    class Model(Base):
        def forward(self, pair):
            return super().forward(pair.left - pair.right)

    return classifier(Model(), [(Pair(x, x.flip(0)), y) for x, y in points()])


@case
def dict_that_arrives_whole():
    class Model(Base):
        def forward(self, batch):
            return super().forward(batch["x"] * batch["scale"])

    def plain(model, batch):
        return functional.cross_entropy(model(batch), batch["label"])

    items = [{"x": x, "scale": torch.ones(1), "name": "a", "label": y} for x, y in points()]
    return Case(Model(), items, plain=plain)


@dataclasses.dataclass(frozen=True)
class Features:
    x: torch.Tensor


@case
def dataclass_of_doubles_and_object_as_output():
    class Model(Base):
        def forward(self, features):
            return SimpleNamespace(logits=super().forward(features.x), extra=None)

    def collate(items):
        return Features(torch.stack([x for x, _ in items])), torch.stack([y for _, y in items])

    def plain(model, batch):
        return functional.cross_entropy(model(Features(batch[0].x.float())).logits, batch[1])

    return Case(Model(), points(torch.float64), plain=plain, collate=collate)


@case
def subsets_joined():
    data = points()
    joined = ConcatDataset([Subset(data, range(10, SIZE)), Subset(data, range(10))])
    return classifier(Base(), joined)


@case
def auxiliary_head_in_training_only():
    class Model(Base):
        def __init__(self):
            super().__init__()
            self.auxiliary = nn.Linear(4, 2)

        def forward(self, x):
            return (super().forward(x), self.auxiliary(x)) if self.training else super().forward(x)

    def loss(outputs, targets):
        heads = outputs if isinstance(outputs, tuple) else [outputs]
        return sum(functional.cross_entropy(head, targets) for head in heads)

    return Case(Model(), points(), loss, metrics=accuracy)


@case
def task_that_reaches_into_the_model():
    class ReachesIn(Summed):
        def forward(self, model, batch):
            return model.head(model.stem(batch.inputs).tanh())

    return Case(Base(), points(), ReachesIn(), entropy)


class Penalised(Summed):
    def forward(self, model, batch):
        x = batch.inputs.detach().requires_grad_(model.training)
        logits = model(x)
        if not model.training:
            return logits, 0 * x
        return logits, torch.autograd.grad(logits.sum(), x, create_graph=True)[0]

    def loss(self, outputs, batch):
        return super().loss(outputs[0], batch) + outputs[1].square().sum()


@case
def gradient_penalty():
    def plain(model, batch):
        x = batch[0].requires_grad_(model.training)
        loss = functional.cross_entropy(logits := model(x), batch[1])
        if model.training:
            (slope,) = torch.autograd.grad(logits.sum(), x, create_graph=True)
            loss = loss + slope.square().sum(1).mean()
        return loss

    return Case(Base(), points(), Penalised(), plain)


@case
def variational_autoencoder():
    class VAE(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = net(4), nn.Linear(2, 4)

        def forward(self, x):
            mean, log_variance = self.encoder(x).chunk(2, 1)
            code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
            divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(1).mean() / 2
            return {"loss": functional.mse_loss(self.decoder(code), x) + divergence}

    def plain(model, batch):
        return model(batch)["loss"]

    items = list(torch.randn(SIZE, 4))
    return Case(VAE(), items, plain=plain, settings={"task": "model_loss"}, splits=False)


@case
def autoencoder_of_tokens():
    model = nn.Sequential(
        nn.Embedding(5, 3),
        nn.Flatten(),
        nn.Linear(18, 4),
        nn.Linear(4, 30),
        nn.Unflatten(1, (6, 5)),
    )

    def plain(model, batch):
        return functional.cross_entropy(model(batch[0]).transpose(1, 2), batch[1])

    return Case(model, [(row, row) for row in torch.randint(5, (SIZE, 6))], plain=plain)


@case
def language_model_that_returns_logits_and_loss():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.cell = nn.Embedding(7, 6), nn.GRU(6, 6, batch_first=True)
            self.head = nn.Linear(6, 7)

        def forward(self, idx, targets=None):
            logits = self.head(self.cell(self.embed(idx))[0])
            if targets is None:
                return logits, None
            flat = logits.flatten(0, 1), targets.flatten()
            return logits, functional.cross_entropy(*flat, ignore_index=-1)

    def metrics(model, batch):
        return {"perplexity": model(*batch)[1].exp()}

    rows = torch.randint(7, (SIZE, 7))
    labels = rows[:, 1:].masked_fill(torch.arange(6) >= torch.arange(SIZE)[:, None] % 7, -1)
    return Case(
        Model(),
        TensorDataset(rows[:, :-1], labels),
        plain=lambda model, batch: model(*batch)[1],
        metrics=metrics,
        settings={"task": "model_loss"},
    )
