"""Users' code for forks, branches, spikes and muP."""

import math

import torch
from torch import nn
from torch.nn import functional

import truestep


def named(group, name, **arguments):
    added = [f"+{group}.{key}={value}" for key, value in arguments.items()]
    return (f"{group}._target_=support.scaling_up.{name}", *added)


class Plain(truestep.Task):
    def loss(self, outputs, batch):
        return functional.cross_entropy(outputs, batch.targets, reduction="sum")


class Noting(Plain):
    """Keeps each update's ids in its state, and so in the checkpoint."""

    def __init__(self):
        self.ids = {}

    def loss(self, outputs, batch):
        if outputs.requires_grad:
            self.ids[batch.step] = batch.ids.tolist()
        return super().loss(outputs, batch)

    def state_dict(self):
        return {"ids": dict(self.ids)}

    def load_state_dict(self, state):
        self.ids = dict(state["ids"])


class Annealed(Plain):
    """Reads the run's progress, from some step on."""

    def __init__(self, since=0):
        self.since = since

    def loss(self, outputs, batch):
        weight = 1 + batch.progress if batch.step >= self.since else 1
        return weight * super().loss(outputs, batch)


class Poisoned(Plain):
    """Blows up one example of the updates in `steps`, which count from 1."""

    def __init__(self, steps=(), factor=1e3):
        self.steps, self.factor = steps, float(factor)

    def forward(self, model, batch):
        if batch.step + 1 in self.steps and torch.is_grad_enabled():
            return model(batch.inputs * self.factor) * 30
        return model(batch.inputs)


class PoisonedPhase(Poisoned):
    def phases(self, step):
        return {"first": "hidden", "second": "head"}

    def forward(self, model, batch):
        return super().forward(model, batch) if batch.phase == "second" else model(batch.inputs)


def linear_cooldown(optimizer, total_steps, cooldown=5):
    def factor(step):
        return min(1.0, (total_steps - step) / cooldown)

    return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)


def mlp(in_features, out_features, width=8):
    layers = [nn.Linear(in_features, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(width, out_features))


class Raw(nn.Module):
    """Holds its matrices transposed, in no layer."""

    def __init__(self, in_features, out_features, width=8):
        super().__init__()
        self.first = nn.Parameter(0.3 * torch.randn(in_features, width))
        self.middle = nn.Parameter(0.3 * torch.randn(width, 2 * width))
        self.last = nn.Parameter(0.3 * torch.randn(2 * width, out_features))

    def forward(self, x):
        hidden = torch.einsum("bi,ij->bj", (x @ self.first).tanh(), self.middle)
        return hidden.tanh() @ self.last


class Language(nn.Module):
    """A tied language model, with one of the things that muP must see."""

    def __init__(self, vocab_size, width=8, kind="plain"):
        super().__init__()
        self.kind, self.embed = kind, nn.Embedding(vocab_size, width)
        self.mix, self.head = nn.Linear(width, width), nn.Linear(width, vocab_size, bias=False)
        self.head.weight = self.embed.weight
        if kind == "lstm":
            self.mix = nn.LSTM(width, width, batch_first=True)
        elif kind == "weight_norm":
            self.mix = nn.utils.parametrizations.weight_norm(self.mix)
        elif kind == "unused_scale":
            self.scale = width**-0.5
        elif kind == "rms":
            self.root = math.sqrt(width)

    def forward(self, tokens):
        x = self.embed(tokens)
        if self.kind == "root":
            x = x * math.sqrt(x.shape[-1])
        if self.kind == "rms":
            x = functional.normalize(x, dim=-1) * self.root
        if self.kind in ("attention", "unused_scale", "mup_attention"):
            scale = 1 / x.shape[-1] if self.kind == "mup_attention" else None
            x = functional.scaled_dot_product_attention(x, x, x, is_causal=True, scale=scale)
        x = self.mix(x)[0] if self.kind == "lstm" else self.mix(x).tanh()
        return x @ self.embed.weight.T if self.kind == "functional" else self.head(x)


def gpt2(vocab_size, width=16, heads=None):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": width, "n_layer": 1, "n_head": heads or width // 8, "n_positions": 16}
    config = GPT2Config(vocab_size=vocab_size, **sizes, bos_token_id=0, eos_token_id=0)
    return GPT2LMHeadModel(config)


def some_text(path="text.txt"):
    words = ["to", "be", "or", "not", "that", "is", "the", "question\n"]
    draws = torch.randint(len(words), (600,), generator=torch.Generator().manual_seed(0))
    with open(path, "w") as file:  # noqa: PTH123
        file.write(" ".join(words[draw] for draw in draws))
    return ("data=text", f"data.path={path}", "data.context=16", "trainer.batch_size=8")


class Counting(Plain):
    """Advances a generator object, whose place no checkpoint can hold."""

    def __init__(self):
        self.weights = (1 + number % 3 for number in range(10**9))

    def loss(self, outputs, batch):
        return (next(self.weights) if outputs.requires_grad else 1) * super().loss(outputs, batch)
