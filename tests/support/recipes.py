"""Training scripts in the manner of well-known ones, each with its plain loop and its port.

The constructor is the script's set-up, which both use. `port` is all the glue.
"""

import copy
import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.optim.lr_scheduler import LambdaLR, StepLR
from torch.utils.data import DataLoader, Dataset, RandomSampler, TensorDataset

import truestep

EPOCHS = 3


def seeded(seed):
    return torch.Generator().manual_seed(seed)


class Decoder(nn.Module):
    def __init__(self, vocabulary=11, width=16, context=8):
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.block = nn.TransformerEncoderLayer(width, 2, 32, 0.0, batch_first=True, bias=False)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = nn.init.normal_(self.tokens.weight, std=0.2)

    def forward(self, idx, targets=None):
        length = idx.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        logits = self.head(self.block(self.tokens(idx) + self.places(torch.arange(length)), mask))
        if targets is None:
            return logits, None
        rows = logits.flatten(0, 1)
        return logits, functional.cross_entropy(rows, targets.flatten(), ignore_index=-1)

    def configure_optimizers(self, weight_decay, learning_rate, betas):
        matrices = [weight for weight in self.parameters() if weight.dim() >= 2]
        others = [weight for weight in self.parameters() if weight.dim() < 2]
        groups = [{"params": matrices, "weight_decay": weight_decay}]
        groups += [{"params": others, "weight_decay": 0.0}]
        return torch.optim.AdamW(groups, lr=learning_rate, betas=betas)


class Blocks(Dataset):
    def __init__(self):
        self.text = (torch.arange(300) ** 2 + torch.arange(300) // 7) % 11

    def __len__(self):
        return len(self.text) - 9

    def __getitem__(self, start):
        return self.text[start : start + 8], self.text[start + 1 : start + 9]


class NanoGpt:
    """Decay on matrices alone, a rate set by hand, random blocks, accumulation and clipping."""

    def __init__(self):
        self.model = Decoder()
        self.optimizer = self.model.configure_optimizers(0.1, 1e-2, (0.9, 0.95))
        sampler = RandomSampler(Blocks(), True, num_samples=12 * 12, generator=seeded(1))
        self.loader = DataLoader(Blocks(), 12, sampler=sampler)

    def get_lr(self, it):
        if it < 3:
            return 1e-2 * (it + 1) / 4
        return 1e-3 + 0.5 * (1 + math.cos(math.pi * (it - 3) / 9)) * 9e-3

    def plain(self):
        for it, (x, y) in enumerate(self.loader):
            for group in self.optimizer.param_groups:
                group["lr"] = self.get_lr(it)
            for part in zip(x.chunk(3), y.chunk(3), strict=True):
                (self.model(*part)[1] / 3).backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad(set_to_none=True)

    def port(self):
        settings = {"task": "model_loss", "trainer.clip_norm": 1.0, "trainer.micro_batch_size": 4}
        return {
            "optimizer": self.optimizer,
            "scheduler": lambda step, total_steps: self.get_lr(step) / 1e-2,
            "epochs": 1,
            "settings": settings,
        }


class Flipped(Dataset):
    def __init__(self, count, seed):
        self.images = torch.randn(count, 3, 8, 8, generator=seeded(seed))
        self.targets = self.images.mean((2, 3)).argmax(1).tolist()

    def set_epoch(self, epoch):
        self.flips = torch.rand(len(self), generator=seeded(epoch)) < 0.5

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index]
        return image.flip(2) if self.flips[index] else image, self.targets[index]


class ImageNet:
    """BatchNorm, SGD with decay on everything, StepLR by the epoch, and a shuffled loader."""

    def __init__(self):
        stem = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True)]
        self.model = nn.Sequential(*stem, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))
        self.criterion = nn.CrossEntropyLoss()
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1, 0.9, weight_decay=1e-2)
        self.scheduler = StepLR(self.optimizer, step_size=1, gamma=0.5)
        self.loader = DataLoader(Flipped(30, 0), 8, shuffle=True, generator=seeded(2))
        self.val = DataLoader(Flipped(11, 1), 8)

    def plain(self):
        for epoch in range(EPOCHS):
            self.loader.dataset.set_epoch(epoch)
            for images, target in self.loader:
                loss = self.criterion(self.model(images), target)
                self.optimizer.zero_grad()
                loss.backward()
                self.optimizer.step()
            self.scheduler.step()

    def port(self):
        return {
            "val": self.val,
            "task": self.criterion,
            "optimizer": self.optimizer,
            "scheduler": self.scheduler,
            "settings": {"scheduler.interval": "epoch"},
        }


class Dcgan:
    """Two Adams, and the generator's step on the very fakes that the discriminator has seen."""

    def __init__(self):
        up = [nn.ConvTranspose2d(5, 4, 4, bias=False), nn.BatchNorm2d(4), nn.ReLU(True)]
        self.g = nn.Sequential(*up, nn.ConvTranspose2d(4, 1, 4, 2, 1, bias=False), nn.Tanh())
        down = [nn.Conv2d(1, 4, 4, 2, 1, bias=False), nn.BatchNorm2d(4), nn.LeakyReLU(0.2)]
        self.d = nn.Sequential(*down, nn.Conv2d(4, 1, 4, bias=False), nn.Sigmoid(), nn.Flatten(0))
        self.model = nn.ModuleDict({"g": self.g, "d": self.d})
        self.optimizer_d = torch.optim.Adam(self.d.parameters(), 2e-3, (0.5, 0.999))
        self.optimizer_g = torch.optim.Adam(self.g.parameters(), 1e-3, (0.6, 0.999))
        images = TensorDataset(torch.rand(30, 1, 8, 8, generator=seeded(0)), torch.zeros(30))
        self.loader = DataLoader(images, 8, shuffle=True, generator=seeded(2))

    @staticmethod
    def error(output, label):
        return functional.binary_cross_entropy(output, torch.full_like(output, label))

    def plain(self):
        for real, _ in (batch for _ in range(EPOCHS) for batch in self.loader):
            self.d.zero_grad()
            self.error(self.d(real), 1).backward()
            fake = self.g(torch.randn(len(real), 5, 1, 1))
            self.error(self.d(fake.detach()), 0).backward()
            self.optimizer_d.step()
            self.g.zero_grad()
            self.error(self.d(fake), 1).backward()
            self.optimizer_g.step()

    def port(self):
        class Gan(truestep.Task):
            def phases(self, step):
                return {"d": "d", "g": "g"}

            def forward(self, model, batch):
                if batch.phase == "g":
                    return Dcgan.error(model.d(self.fake), 1)
                self.fake = model.g(torch.randn(len(batch), 5, 1, 1))
                real = Dcgan.error(model.d(batch.inputs), 1)
                return real + Dcgan.error(model.d(self.fake.detach()), 0)

            def loss(self, outputs, batch):
                return outputs * len(batch)

        return {"task": Gan(), "optimizer": {"d": self.optimizer_d, "g": self.optimizer_g}}


def cosine(first, last, steps, warm_up=0):
    wave = last + (first - last) * (1 + np.cos(np.pi * np.arange(steps - warm_up) / steps)) / 2
    return np.concatenate([np.linspace(0, first, warm_up), wave])


class DinoLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("center", torch.zeros(1, 6))
        self.temperatures = np.linspace(0.04, 0.07, EPOCHS)

    def forward(self, student, teacher, epoch):
        sharpened = ((teacher - self.center) / self.temperatures[epoch]).softmax(-1).chunk(2)
        logs = (student / 0.1).log_softmax(-1).chunk(2)
        loss = sum((-sharpened[v] * logs[1 - v]).sum(-1).mean() for v in (0, 1)) / 2
        self.center = 0.9 * self.center + 0.1 * teacher.mean(0, keepdim=True)
        return loss


class Dino:
    """Schedules of rate, decay and momentum, clipping by tensor, and a last layer that waits."""

    def __init__(self):
        layers = {"body": nn.Linear(4, 8), "gelu": nn.GELU(), "last_layer": nn.Linear(8, 6)}
        self.student = nn.Sequential()
        for name, layer in layers.items():
            self.student.add_module(name, layer)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        self.loss = DinoLoss()
        self.model = nn.ModuleList([self.student, self.teacher, self.loss])
        matrices = [weight for weight in self.student.parameters() if weight.ndim > 1]
        others = [weight for weight in self.student.parameters() if weight.ndim == 1]
        groups = [{"params": matrices}, {"params": others, "weight_decay": 0.0}]
        self.optimizer = torch.optim.AdamW(groups)
        points = torch.randn(34, 4, generator=seeded(0))
        crops = [([point, point + 0.3 * point.roll(1)], 0) for point in points]
        self.loader = DataLoader(crops, 8, shuffle=True, drop_last=True, generator=seeded(2))
        steps = EPOCHS * len(self.loader)
        self.rates, self.decays = cosine(1e-2, 1e-4, steps, 3), cosine(0.04, 0.4, steps)
        self.momenta = cosine(0.9, 1, steps)

    def forward(self, crops, epoch):
        return self.loss(self.student(torch.cat(crops)), self.teacher(torch.cat(crops)), epoch)

    def prepare_step(self, it):
        for number, group in enumerate(self.optimizer.param_groups):
            group["lr"] = self.rates[it]
            if number == 0:
                group["weight_decay"] = self.decays[it]
        for name, weight in self.student.named_parameters():
            if (share := 0.3 / (weight.grad.data.norm(2).item() + 1e-6)) < 1:
                weight.grad.data.mul_(share)
            if it < len(self.loader) and "last_layer" in name:
                weight.grad = None

    @torch.no_grad()
    def move_teacher(self, it):
        for new, old in zip(self.student.parameters(), self.teacher.parameters(), strict=True):
            old.data.mul_(self.momenta[it]).add_((1 - self.momenta[it]) * new.detach().data)

    def plain(self):
        for epoch in range(EPOCHS):
            for it, (crops, _) in enumerate(self.loader, start=epoch * len(self.loader)):
                self.optimizer.zero_grad()
                self.forward(crops, epoch).backward()
                self.prepare_step(it)
                self.optimizer.step()
                self.move_teacher(it)

    def port(script):
        class Distil(truestep.Task):
            def forward(self, model, batch):
                return script.forward(batch.inputs, batch.epoch)

            def loss(self, outputs, batch):
                return outputs * len(batch)

            def before_step(self, model, optimizer, step):
                script.prepare_step(step)

            def after_update(self, model, step):
                script.move_teacher(step - 1)

        return {"task": Distil(), "optimizer": script.optimizer}


class MuonWithAuxAdam(torch.optim.Optimizer):
    """Its groups say which rule they follow, and must have exactly that rule's keys."""

    def __init__(self, groups):
        for group in groups:
            own = {"momentum"} if group["use_muon"] else {"betas"}
            assert group.keys() == {"params", "lr", "use_muon", *own}
        super().__init__(groups, {})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                rule = self._muon if group["use_muon"] else self._adam
                weight.sub_(rule(weight.grad, self.state[weight], group), alpha=group["lr"])

    def _muon(self, gradient, state, group):
        average = state.setdefault("momentum", torch.zeros_like(gradient))
        x = gradient.lerp(average.lerp_(gradient, 1 - group["momentum"]), group["momentum"])
        x = x / (x.norm() + 1e-7)
        for _ in range(3):
            x = 1.5 * x - 0.5 * x @ x.mT @ x
        return x

    def _adam(self, gradient, state, group):
        state["step"] = step = state.get("step", 0) + 1
        moments = state.setdefault("moments", [torch.zeros_like(gradient) for _ in range(2)])
        first, second = (
            moment.lerp_(value, 1 - beta) / (1 - beta**step)
            for moment, value, beta in zip(
                moments, (gradient, gradient.square()), group["betas"], strict=True
            )
        )
        return first / (second.sqrt() + 1e-6)


def muon_with_adam(model, lr=0.02):
    hidden = [weight for weight in model.block.parameters() if weight.ndim == 2]
    others = [weight for weight in model.parameters() if all(weight is not h for h in hidden)]
    return MuonWithAuxAdam(
        [
            {"params": hidden, "use_muon": True, "lr": lr, "momentum": 0.85},
            {"params": others, "use_muon": False, "lr": lr / 4, "betas": (0.9, 0.95)},
        ]
    )


class Muon:
    """One optimizer with two rules, a cool-down by LambdaLR, and a warm-up of the momentum."""

    def __init__(self):
        self.model = Decoder()
        self.loader = DataLoader(torch.utils.data.Subset(Blocks(), range(0, 240, 8)), 8)

    @staticmethod
    def cool_down(optimizer, total_steps):
        return LambdaLR(optimizer, lambda step: min(1.0, (total_steps - step) / (total_steps / 2)))

    @staticmethod
    def warm_up(optimizer, step):
        optimizer.param_groups[0]["momentum"] = 0.85 + 0.1 * min(1, step / 6)

    def plain(self):
        optimizer = muon_with_adam(self.model)
        scheduler = self.cool_down(optimizer, EPOCHS * len(self.loader))
        for step, (x, y) in enumerate(batch for _ in range(EPOCHS) for batch in self.loader):
            self.model(x, y)[1].backward()
            self.warm_up(optimizer, step)
            optimizer.step()
            scheduler.step()
            self.model.zero_grad()

    def port(self):
        class NextToken(truestep.Task):
            def forward(self, model, batch):
                return model(batch.inputs, batch.targets)[1]

            def loss(self, outputs, batch):
                return outputs * len(batch)

            def before_step(self, model, optimizer, step):
                Muon.warm_up(optimizer, step)

        recipe = {"optimizer": muon_with_adam, "scheduler": self.cool_down}
        return recipe | {"task": NextToken(), "settings": {"scheduler.interval": "step"}}


RECIPES = {kind.__name__: kind for kind in (NanoGpt, ImageNet, Dcgan, Dino, Muon)}


def build(name):
    torch.manual_seed(1)
    return RECIPES[name]()


def by_hand(name):
    script = build(name)
    torch.manual_seed(0)
    script.plain()
    return script.model.state_dict()


def ported(script, folder, settings=None, observers=()):
    glue = {"epochs": EPOCHS} | script.port()
    glue["settings"] = glue.get("settings", {}) | {"report": False, "device": "cpu"}
    glue["settings"] |= settings or {}
    return truestep.fit(script.model, script.loader, folder=folder, observers=observers, **glue)


def outcome_under(name, mode):
    try:
        return ported(build(name), f"{name}-{mode}", {"distributed": mode}).status
    except truestep.UsageError as refusal:
        return str(refusal)
