"""Optimizers, schedulers, samplers and datasets as users write them, with a plain loop for them."""

import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import (
    DataLoader,
    Dataset,
    Sampler,
    WeightedRandomSampler,
    default_collate,
)

import truestep
from support import Run
from support.parity import StopAt
from support.short_runs import points


def net():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))


def two_rates(model, lr=0.05, momentum=0.9):
    head = {"params": list(model[4].parameters()), "lr": lr / 10, "weight_decay": 0.3}
    return torch.optim.SGD([{"params": list(model[:4].parameters())}, head], lr, momentum)


def without_a_rate(model):
    return torch.optim.Adam(model.parameters(), 0.01)


def adam_and_sgd(model):
    first = torch.optim.Adagrad(model[0].parameters(), 0.05, initial_accumulator_value=0.1)
    return [first, torch.optim.SGD(model[1:].parameters(), 0.1, 0.9)]


def fit(*, train=None, val=None, settings=None, stop_at=None, folder="run", build=None, **more):
    """Train `net` on 3 epochs of 3 batches in order. `build` makes arguments from the model."""
    torch.manual_seed(0)
    model = more.pop("model", None) or net()
    train = DataLoader(points(), 16) if train is None else train
    result = truestep.fit(
        model,
        train,
        points(20, seed=1) if val is None else val,
        folder=folder,
        settings={"report": False, "device": "cpu", "trainer.log_every": 1} | (settings or {}),
        observers=[StopAt(stop_at)],
        **{"epochs": 3} | more | (build(model) if build else {}),
    )
    return Run(result.folder)


def by_hand(make_optimizer, make_scheduler=None, interval="step", loader=None, before_step=None):
    """Return the weights after 3 epochs, and the first group's rate in each update."""
    torch.manual_seed(0)
    model, loader, rates = net(), DataLoader(points(), 16) if loader is None else loader, []
    made = make_optimizer(model)
    optimizers = made if isinstance(made, list) else [made]
    schedulers = [make_scheduler(one) for one in optimizers if make_scheduler]
    held_out = points(20, seed=1).tensors
    for epoch in range(3):
        for part in (loader.dataset, loader.sampler, loader.batch_sampler):
            getattr(part, "set_epoch", int)(epoch)
        for x, y in loader:
            model.zero_grad()
            functional.cross_entropy(model(x), y).backward()
            if before_step:
                with torch.no_grad():
                    before_step(model, optimizers[0], len(rates))
            rates.append(optimizers[0].param_groups[0]["lr"])
            for one in (*optimizers, *(schedulers if interval == "step" else ())):
                one.step()
        score = functional.cross_entropy(model(held_out[0]), held_out[1]).item()
        for scheduler in schedulers if interval != "step" else ():
            scheduler.step(*([score] if interval == "evaluation" else []))
    return model.state_dict(), rates


class Plain(truestep.Task):
    def loss(self, outputs, batch):
        return functional.cross_entropy(outputs, batch.targets, reduction="sum")


class Seeing(Plain):
    """Logs each update's epoch, ids and inputs in a list of the module, which nothing puts back."""

    def loss(self, outputs, batch):
        if torch.is_grad_enabled():
            SEEN.append((batch.step, batch.epoch, batch.ids.tolist(), batch.inputs))
        return super().loss(outputs, batch)


SEEN = []


def seen_by(**arguments):
    """Return the run, and what each of its updates saw."""
    SEEN.clear()
    run = fit(task=Seeing(), **arguments)
    return run, SEEN[-run.summary["step"] :]


class Meddling(Plain):
    """It clips by tensor, cancels a gradient, writes by index, and changes settings once."""

    def before_step(self, model, optimizer, step):
        for weight in model.parameters():
            if (share := 0.1 / (weight.grad.norm().item() + 1e-6)) < 1:
                weight.grad.mul_(share * min(1.0, float(weight.abs().max())))
        model[2].weight.grad[-1] = 0
        model[2].weight.grad.mul_(torch.ones(8, 8).tril())
        if step < 2:
            model[4].weight.grad = None
        if step == 3:
            optimizer.param_groups[0]["lr"] *= 0.5
            optimizer.param_groups[1].update(weight_decay=np.float64(0.1), momentum=0.5)


class Noisy(Plain):
    def before_step(self, model, optimizer, step):
        for weight in model.parameters():
            weight.grad.add_(torch.randn(weight.shape), alpha=0.1)


class Buckets(Sampler):
    """Batches of varying size and number. It shuffles in place, with a generator of its own."""

    def __init__(self, size=48):
        self.order, self.generator = list(range(size)), random.Random(3)

    def __len__(self):
        return 3  # an estimate

    def __iter__(self):
        self.generator.shuffle(self.order)
        start = 0
        while start < len(self.order):
            yield self.order[start : (start := start + self.generator.randint(5, 22))]


class ByEpoch(Sampler):
    def __init__(self):
        self.epochs = []

    def set_epoch(self, epoch):
        self.epochs.append(epoch)

    def __iter__(self):
        return iter(
            np.random.default_rng(self.epochs[-1]).permutation(48)[: 20 + 9 * self.epochs[-1]]
        )


class Rows(Dataset):
    def __init__(self, count=48, seed=0):
        self.x, self.y = points(count, seed).tensors

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


class Augmented(Rows):
    def __getitem__(self, index):
        return self.x[index] + 0.1 * torch.randn(4), self.y[index]


class Drifting(Rows):
    """Each epoch builds on the one before."""

    def set_epoch(self, epoch):
        self.shift = getattr(self, "shift", 0) + 0.1 * (epoch + 1)

    def __getitem__(self, index):
        return self.x[index] + self.shift, self.y[index]


def mixup(items):
    x, y = default_collate(items)
    assert len(x) % 2 == 0, "the batch must be even"
    share, y = torch.rand(()), functional.one_hot(y, 2).float()
    return share * x + (1 - share) * x.flip(0), share * y + (1 - share) * y.flip(0)


def loaders(kind="weighted", batch_size=16):
    """For data=custom."""
    data = Augmented()
    train = {
        "weighted": DataLoader(data, batch_size, sampler=WeightedRandomSampler(1.0 + data.y, 40)),
        "buckets": DataLoader(Drifting(), batch_sampler=Buckets()),
        "mixup": DataLoader(data, batch_size, shuffle=True, collate_fn=mixup),
    }
    return {"train": train[kind], "val": DataLoader(Rows(21, 1), 8)}


class Endless(Sampler):
    def __iter__(self):
        generator = np.random.default_rng(0)
        while True:
            yield from generator.permutation(48).tolist()


class SharingOut(torch.optim.SGD):
    """Each rank keeps a count for every other weight, as distributed Muon keeps its momentum."""

    def step(self):
        for weight in self.param_groups[0]["params"][torch.distributed.get_rank() :: 2]:
            self.state[weight]["count"] = self.state[weight].get("count", 0) + 1
        super().step()


def clipping_in_a_hook(model):
    def clip(optimizer, *_):
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.05)

    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.register_step_pre_hook(clip)
    return optimizer


def muon(model):
    return torch.optim.Muon([weight for weight in model.parameters() if weight.ndim == 2])


class Forgetting(Plain):
    def before_step(self, model, optimizer, step):
        if step == 2:
            optimizer.state.clear()
