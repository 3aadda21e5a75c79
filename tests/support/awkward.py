"""Awkward but ordinary research code, as inputs for a trainer."""

import copy
import math
import random
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import truestep


@dataclass
class Piece:
    model: nn.Module
    data: Any  # 64 items: the first 48 are for training, and the others for validation
    task: Any = None  # a Task or a loss function
    collate: Any = None
    settings: dict = field(default_factory=dict)


PIECES = {}


def piece(make):
    PIECES[make.__name__] = make
    return make


def mlp(inputs=6, outputs=3, width=12):
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, outputs))


def frozen_copy(module):
    return copy.deepcopy(module).requires_grad_(False)


def labelled():
    labels = torch.arange(64) % 3
    points = torch.randn(3, 6)[labels] + torch.randn(64, 6)
    return list(zip(points, labels, strict=False))


def measured():
    points = torch.randn(64, 6)
    return list(
        zip(points, torch.tanh(points @ torch.randn(6, 1)) + 0.1 * torch.randn(64, 1), strict=False)
    )


def sentences(lengths):
    # Token 0 is kept for padding.
    return [(torch.randint(1, 10, (n,)), torch.tensor(i % 3)) for i, n in enumerate(lengths)]


def pad_sentences(items):
    tokens, labels = zip(*items, strict=False)
    return nn.utils.rnn.pad_sequence(tokens, batch_first=True), torch.stack(labels)


def optimizer_settings(kind):
    return {"optimizer": "custom", "optimizer._target_": f"{kind.__module__}.{kind.__name__}"}


class MomentumContrast(nn.Module):
    def __init__(self, jitter):
        super().__init__()
        self.jitter = jitter
        self.query = mlp(6, 4)
        self.key = frozen_copy(self.query)
        self.register_buffer("queue", F.normalize(torch.randn(32, 4), dim=1))
        self.register_buffer("pointer", torch.zeros((), dtype=torch.long))

    def view(self, x):
        return x + self.jitter * torch.randn_like(x) if self.jitter and self.training else x

    def forward(self, x):
        q = F.normalize(self.query(self.view(x)), dim=1)
        with torch.no_grad():
            if self.training:
                for slow, fast in zip(self.key.parameters(), self.query.parameters(), strict=False):
                    slow.data = 0.95 * slow.data + 0.05 * fast.data
            k = F.normalize(self.key(self.view(x)), dim=1)
        logits = torch.cat([(q * k).sum(1, keepdim=True), q @ self.queue.clone().T], 1) / 0.3
        if self.training:
            self.queue[(self.pointer + torch.arange(len(k))) % 32] = k
            self.pointer.copy_((self.pointer + len(k)) % 32)
        return logits


@piece
def momentum_queue(noise=True) -> Piece:
    """Moves a key encoder and fills a ring of negatives in forward, as MoCo repositories do."""
    data = [(x, torch.tensor(0)) for x, _ in labelled()]
    return Piece(MomentumContrast(0.2 if noise else 0.0), data, lambda o, t: F.cross_entropy(o, t))


class RotaryEncoder(nn.Module):
    def __init__(self, stretch):
        super().__init__()
        self.stretch = stretch
        self.embed = nn.Embedding(10, 8)
        self.mix = nn.Linear(8, 8)
        self.head = nn.Linear(8, 3)
        self.cached_length = 0
        self.build_tables(4)

    def build_tables(self, length):
        base = 100.0
        if self.stretch and length > 8:
            base *= (2 * length / 8 - 1) ** (8 / 6)
        angles = [[p / base ** (i / 4) for i in range(4)] * 2 for p in range(length)]
        for name, wave in (("cos", math.cos), ("sin", math.sin)):
            table = torch.tensor([[wave(a) for a in row] for row in angles])
            self.register_buffer(name, table.to(self.embed.weight), persistent=False)
        self.cached_length = length

    def forward(self, tokens):
        length = tokens.shape[1]
        if length > self.cached_length:
            self.build_tables(length)
        x = self.embed(tokens)
        left, right = x.chunk(2, -1)
        x = x * self.cos[:length] + torch.cat([-right, left], -1) * self.sin[:length]
        mask = (tokens != 0).unsqueeze(-1)
        return self.head((torch.tanh(self.mix(x)) * mask).sum(1) / mask.sum(1))


@piece
def growing_rotary_cache(noise=True) -> Piece:
    """Rebuilds its rotary tables when a longer text arrives, as GPT-NeoX style models do."""
    lengths = [3 + i % 6 for i in range(48)] + [6 + i % 9 for i in range(16)]
    return Piece(RotaryEncoder(stretch=False), sentences(lengths), collate=pad_sentences)


@piece
def dynamic_rope_scaling(noise=True) -> Piece:
    """Raises the rotary base past the trained context and keeps it, as long-context LLMs do."""
    lengths = [3 + i % 6 for i in range(48)] + [6 + i % 9 for i in range(16)]
    return Piece(RotaryEncoder(stretch=True), sentences(lengths), collate=pad_sentences)


class SelfDistillation(truestep.Task):
    def __init__(self):
        super().__init__()
        self.center = torch.zeros(1, 5)

    def forward(self, model, batch):
        x = batch.inputs
        cropped = torch.cat([x[:, :4], torch.zeros_like(x[:, 4:])], 1)
        return model.student(cropped), model.teacher(x)

    def loss(self, outputs, batch):
        student, teacher = outputs
        wanted = F.softmax((teacher - self.center) / 0.2, -1).detach()
        self.center = 0.9 * self.center + 0.1 * teacher.detach().mean(0, keepdim=True)
        return -(wanted * F.log_softmax(student / 0.5, -1)).sum()

    def after_update(self, model, step):
        for slow, fast in zip(model.teacher.parameters(), model.student.parameters(), strict=False):
            slow.lerp_(fast, 0.05)


class StudentAndTeacher(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = mlp(6, 5)
        self.teacher = frozen_copy(self.student)

    def forward(self, x):
        return self.student(x)


@piece
def teacher_centering(noise=True) -> Piece:
    """Centres a teacher's outputs by a running mean kept by the loss, as DINO ports do."""
    return Piece(StudentAndTeacher(), labelled(), SelfDistillation())


class Quantiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(6, 3), mlp(3, 6)
        self.register_buffer("codes", torch.randn(12, 3))
        self.register_buffer("usage", torch.ones(12))
        self.register_buffer("sums", self.codes.clone())
        self.calls = 0

    @torch.no_grad()
    def move_codes(self, z, nearest):
        chosen = F.one_hot(nearest, 12).to(z.dtype)
        self.usage.lerp_(chosen.sum(0), 0.1)
        self.sums.lerp_(chosen.T @ z, 0.1)
        self.codes.copy_(self.sums / (self.usage[:, None] + 1e-5))
        self.calls += 1
        if self.calls % 16 == 0:
            dead = (self.usage < 0.3).nonzero()[:, 0]
            self.codes[dead] = self.sums[dead] = z[dead % len(z)]
            self.usage[dead] = 1.0

    def forward(self, x):
        z = self.encoder(x)
        nearest = (z[:, None] - self.codes).square().sum(-1).argmin(1)
        code = self.codes[nearest]
        if self.training:
            self.move_codes(z, nearest)
        return self.decoder(z + (code - z).detach()), (z - code).square().mean(1)


class Reconstruction(truestep.Task):
    def loss(self, outputs, batch):
        rebuilt, commitment = outputs
        error = (rebuilt - batch.targets).square().mean(1)
        return {"error": error.sum(), "commitment": 0.25 * commitment.sum()}


@piece
def codebook_restarts(noise=True) -> Piece:
    """Averages a codebook and revives dead codes on every 16th call, as VQ-VAE repositories do."""
    return Piece(Quantiser(), [(x, x.clone()) for x, _ in labelled()], Reconstruction())


class TappedPair(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = mlp(width=8)
        self.teacher = mlp(width=12).requires_grad_(False).eval()
        self.adapter = nn.Linear(8, 12)
        self.features = {}
        self.student[1].register_forward_hook(self.tap("student"))
        self.teacher[1].register_forward_hook(self.tap("teacher"))

    def tap(self, name):
        def hook(module, inputs, output):
            self.features[name] = output

        return hook

    def forward(self, x):
        self.teacher(x)
        return self.student(x)


class HintLoss(truestep.Task):
    def forward(self, model, batch):
        logits = model(batch.inputs)
        return logits, model.adapter(model.features["student"]), model.features["teacher"]

    def loss(self, outputs, batch):
        logits, guess, hint = outputs
        return {
            "labels": F.cross_entropy(logits, batch.targets, reduction="sum"),
            "hint": F.mse_loss(guess, hint) * len(batch),
        }


@piece
def hooked_feature_distillation(noise=True) -> Piece:
    """Catches activations in a dict by forward hooks, as FitNets distillation code does."""
    return Piece(TappedPair(), labelled(), HintLoss())


class DroppedBranch(nn.Module):
    def __init__(self, noise):
        super().__init__()
        self.branch = mlp(6, 6, 8)
        self.noise = noise
        self.rate = 0.0

    def forward(self, x):
        change = self.branch(x)
        if self.training and self.noise and self.rate > 0:
            change = change * x.new_empty(len(x), 1).bernoulli_(1 - self.rate) / (1 - self.rate)
        return x + change


class LateRegularisation(truestep.Task):
    def loss(self, outputs, batch):
        return F.cross_entropy(outputs, batch.targets, reduction="sum", label_smoothing=0.1)

    def after_update(self, model, step):
        if step == 11:
            blocks = [m for m in model.modules() if isinstance(m, DroppedBranch)]
            for depth, block in enumerate(blocks, 1):
                block.rate = 0.15 * depth


@piece
def late_stochastic_depth(noise=True) -> Piece:
    """Switches drop path on after 11 updates, as vision code with late dropout does."""
    model = nn.Sequential(DroppedBranch(noise), DroppedBranch(noise), nn.Linear(6, 3))
    return Piece(model, labelled(), LateRegularisation())


@piece
def mixup_in_collate(noise=True) -> Piece:
    """Blends each batch with its mirror image while collating, as timm style loaders do."""

    def collate(items):
        x = torch.stack([item[0] for item in items])
        y = F.one_hot(torch.stack([item[1] for item in items]), 3).float()
        share = float(np.random.beta(0.8, 0.8)) if noise else 0.7
        return share * x + (1 - share) * x.flip(0), share * y + (1 - share) * y.flip(0)

    def soft_cross_entropy(outputs, targets):
        return -(targets * F.log_softmax(outputs, -1)).sum(-1).mean()

    return Piece(mlp(), labelled(), soft_cross_entropy, collate)


class FakePool:
    def __init__(self, size, noise):
        self.size, self.noise, self.kept = size, noise, []

    def exchange(self, fakes):
        given = []
        for i, fake in enumerate(fakes.detach()):
            if len(self.kept) < self.size:
                self.kept.append(fake)
            elif not self.noise or random.random() < 0.5:
                slot = random.randrange(self.size) if self.noise else i % self.size
                fake, self.kept[slot] = self.kept[slot], fake
            given.append(fake)
        return torch.stack(given)


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator, self.critic = mlp(6, 6), mlp(6, 1)

    def forward(self, x):
        return self.generator(x)


class PooledAdversary(truestep.Task):
    def __init__(self, noise):
        super().__init__()
        self.pool = FakePool(100, noise)

    def phases(self, step):
        return {"generator": ["generator"], "critic": ["critic"]}

    def forward(self, model, batch):
        fakes = model(batch.inputs)
        if batch.phase == "critic":
            fakes = self.pool.exchange(fakes)
        return model.critic(batch.targets), model.critic(fakes)

    def loss(self, outputs, batch):
        real, fake = outputs
        if batch.phase == "critic":
            return 0.5 * ((real - 1).square() + fake.square()).sum()
        return 0.5 * (fake - 1).square().sum()


@piece
def history_of_fakes(noise=True) -> Piece:
    """Shows the critic old fakes once a pool of 100 is full, as CycleGAN repositories do."""
    data = list(zip(torch.randn(64, 6), 0.5 * torch.randn(64, 6) + 0.5, strict=False))
    return Piece(Translator(), data, PooledAdversary(noise))


class TinyLanguageModel(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.dropout = dropout
        self.embed, self.place = nn.Embedding(10, 8), nn.Embedding(6, 8)
        self.norm, self.qkv = nn.LayerNorm(8), nn.Linear(8, 24)
        self.head = nn.Linear(8, 10, bias=False)
        self.embed.weight = self.head.weight

    def forward(self, input_ids, labels=None):
        x = self.embed(input_ids) + self.place.weight[: input_ids.shape[1]]
        q, k, v = self.qkv(self.norm(x))[:, None].chunk(3, -1)
        rate = self.dropout if self.training else 0.0
        x = x + F.scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=True)[:, 0]
        logits = self.head(x)
        if labels is None:
            return {"logits": logits}
        loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        return {"loss": loss, "logits": logits}


@piece
def tied_gpt_with_masked_prompts(noise=True) -> Piece:
    """Ties embeddings and averages its own loss over answer tokens, as GPT fine-tunes do."""
    data = []
    for i, tokens in enumerate(torch.randint(10, (64, 6))):
        labels = tokens.clone()
        labels[: 1 + i % 5] = -100
        data.append({"input_ids": tokens, "labels": labels})
    return Piece(TinyLanguageModel(0.1 if noise else 0.0), data, settings={"task": "model_loss"})


class Lookahead(torch.optim.Optimizer):
    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr})
        self.inner = torch.optim.SGD(self.param_groups, lr=lr, momentum=0.9)
        self.param_groups = self.inner.param_groups
        self.slow = [[p.detach().clone() for p in g["params"]] for g in self.param_groups]
        self.count = 0

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)
        self.param_groups = self.inner.param_groups

    @torch.no_grad()
    def step(self, closure=None):
        loss = self.inner.step(closure)
        self.count += 1
        if self.count % 10 == 0:
            for group, anchors in zip(self.param_groups, self.slow, strict=False):
                for fast, slow in zip(group["params"], anchors, strict=False):
                    fast.copy_(slow.lerp_(fast, 0.5))
        return loss


@piece
def lookahead_slow_weights(noise=True) -> Piece:
    """Pulls weights back to slow copies held in lists, as Lookahead and Ranger gists do."""
    return Piece(mlp(), labelled(), settings=optimizer_settings(Lookahead))


ITERATION = 0


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        global ITERATION
        ITERATION += 1
        return -math.tanh(ITERATION / 15) * gradient


class DomainAdversary(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.classes, self.domain = mlp(6, 8), nn.Linear(8, 3), nn.Linear(8, 2)

    def forward(self, x):
        features = self.body(x)
        return self.classes(features), self.domain(Reverse.apply(features))


class ClassAndDomain(truestep.Task):
    def loss(self, outputs, batch):
        return {
            "class": F.cross_entropy(outputs[0], batch.targets[:, 0], reduction="sum"),
            "domain": F.cross_entropy(outputs[1], batch.targets[:, 1], reduction="sum"),
        }


@piece
def ramped_gradient_reversal(noise=True) -> Piece:
    """Ramps a reversed gradient by a global count of backward calls, as DANN code does."""
    global ITERATION
    ITERATION = 0
    data = [(x + i % 2, torch.tensor([int(y), i % 2])) for i, (x, y) in enumerate(labelled())]
    return Piece(DomainAdversary(), data, ClassAndDomain())


class Sign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        ctx.save_for_backward(weight)
        return torch.where(weight >= 0, 1.0, -1.0).to(weight)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (ctx.saved_tensors[0].abs() <= 1)


class BinaryLinear(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.4, 0.4)
        self.scale = self.weight.detach().abs().mean(1, keepdim=True)
        return F.linear(x, Sign.apply(self.weight) * self.scale, self.bias)


class ClippedAfterUpdate(truestep.Task):
    def loss(self, outputs, batch):
        return F.cross_entropy(outputs, batch.targets, reduction="sum")

    def after_update(self, model, step):
        for layer in model.modules():
            if isinstance(layer, BinaryLinear):
                layer.weight.clamp_(-0.4, 0.4)


@piece
def binary_weights(noise=True) -> Piece:
    """Clips latent weights in place and passes gradients through a sign, as XNOR-Net code does."""
    model = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), BinaryLinear(12, 3))
    return Piece(model, labelled(), ClippedAfterUpdate())


class RunningMoments:
    def __init__(self, size):
        self.count, self.total, self.squares = 1.0, np.zeros(size), np.ones(size)

    def __call__(self, x):
        self.count += len(x)
        self.total += x.sum(0)
        self.squares += np.square(x).sum(0)
        mean = self.total / self.count
        return np.clip((x - mean) / np.sqrt(self.squares / self.count - mean**2 + 1e-8), -5, 5)


class NormalisedCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.moments, self.value = RunningMoments(6), mlp(6, 1)

    def forward(self, observations):
        scaled = self.moments(observations.detach().cpu().numpy())
        return self.value(torch.as_tensor(scaled).to(observations))


@piece
def observation_normaliser(noise=True) -> Piece:
    """Whitens observations by NumPy moments that every call updates, as PPO repositories do."""
    return Piece(NormalisedCritic(), [(3 * x + 2, y) for x, y in measured()])


@piece
def hardest_triplets(noise=True) -> Piece:
    """Mines the hardest positive and negative in the batch, as re-identification code does."""

    def batch_hard(outputs, targets):
        z = F.normalize(outputs, dim=1)
        distance = (z[:, None] - z[None]).square().sum(-1).clamp(min=1e-8).sqrt()
        same = targets[:, None] == targets[None]
        farthest = distance.masked_fill(~same, 0.0).amax(1)
        nearest = distance.masked_fill(same, 2.0).amin(1)
        return F.softplus(farthest - nearest).mean()

    return Piece(mlp(6, 4), labelled(), batch_hard)


class Meter:
    def __init__(self):
        self.recent, self.total, self.count = deque(maxlen=10), 0.0, 0

    def add(self, value, count):
        self.recent.append(value)
        self.total += value * count
        self.count += count


class MeteredLoss(truestep.Task):
    def __init__(self):
        super().__init__()
        self.meters, self.lines, self.lowest = defaultdict(Meter), [], math.inf

    def loss(self, outputs, batch):
        loss = F.cross_entropy(outputs, batch.targets)
        self.meters["loss"].add(loss.item(), len(batch))
        self.meters["largest"].add(outputs.abs().max().item(), len(batch))
        self.lowest = min(self.lowest, loss.item())
        return loss * len(batch)

    def metrics(self, outputs, batch):
        return {"accuracy": (outputs.argmax(1) == batch.targets).float()}

    def after_update(self, model, step):
        if step % 10 == 0:
            for name, meter in self.meters.items():
                self.lines.append(f"{step} {name} {np.median(meter.recent):.3f}")


@piece
def smoothed_meters(noise=True) -> Piece:
    """Keeps windows of recent losses for its progress lines, as DeiT and DETR scripts do."""
    model = nn.Sequential(nn.AlphaDropout(0.1 if noise else 0.0), mlp())
    return Piece(model, labelled(), MeteredLoss())


class Interactions(torch.utils.data.Dataset):
    def __init__(self, noise):
        self.pairs = torch.randint(12, (64, 2)).tolist()
        self.sampler = np.random.RandomState(2020) if noise else None

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, index):
        user, liked = self.pairs[index]
        offset = 5 if self.sampler is None else self.sampler.randint(1, 12)
        return torch.tensor([user, liked, (liked + offset) % 12]), torch.tensor(1.0)


class Factorisation(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(12, 6), nn.Embedding(12, 6)

    def forward(self, triples):
        user, liked, other = triples.unbind(1)
        return (self.users(user) * (self.items(liked) - self.items(other))).sum(1)


@piece
def private_negative_sampler(noise=True) -> Piece:
    """Draws negative items from the dataset's own RandomState, as BPR recommenders do."""
    return Piece(Factorisation(), Interactions(noise), nn.BCEWithLogitsLoss())


class PackedReader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 4, padding_idx=0)
        self.rnn, self.head = nn.GRU(4, 6, batch_first=True), nn.Linear(6, 3)

    def forward(self, tokens, lengths):
        self.rnn.flatten_parameters()
        packed = nn.utils.rnn.pack_padded_sequence(self.embed(tokens), lengths.cpu(), True)
        return self.head(self.rnn(packed)[1][-1])


@piece
def sorting_collate(noise=True) -> Piece:
    """Sorts each batch by length in place to pack it for a GRU, as captioning code does."""

    def collate(items):
        items.sort(key=lambda item: len(item[0]), reverse=True)
        tokens, labels = pad_sentences(items)
        return tokens, torch.tensor([len(item[0]) for item in items]), labels

    return Piece(PackedReader(), sentences([2 + i * 5 % 7 for i in range(64)]), collate=collate)


class Preconditioned(torch.optim.Optimizer):
    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr, "every": 6, "start": 12})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is None:
                    continue
                state, g = self.state[p], p.grad.reshape(len(p), -1)
                state["step"] = state.get("step", 0) + 1
                if "gram" not in state:
                    state["gram"] = 0.1 * torch.eye(len(p)).to(p)
                state["gram"] += g @ g.T
                if state["step"] >= group["start"] and state["step"] % group["every"] == 0:
                    values, vectors = torch.linalg.eigh(state["gram"])
                    state["root"] = vectors * values.pow(-0.25) @ vectors.T
                direction = state["root"] @ g if "root" in state else g
                p.sub_(direction.view_as(p), alpha=group["lr"])
        return loss


@piece
def delayed_preconditioner(noise=True) -> Piece:
    """Adds matrix roots to its state from the 12th update on, as Shampoo optimizers do."""
    return Piece(mlp(), labelled(), settings=optimizer_settings(Preconditioned))


class Segmentation(truestep.Task):
    def loss(self, outputs, batch):
        return F.binary_cross_entropy_with_logits(outputs, batch.targets) * len(batch)

    def metrics(self, outputs, batch):
        guess, truth = outputs > 0, batch.targets > 0.5
        overlap = ((guess & truth).sum() + 1) / ((guess | truth).sum() + 1)
        return {"iou": overlap.expand(len(batch))}


@piece
def overlap_of_the_batch(noise=True) -> Piece:
    """Reports an IoU pooled over each batch and weighted by its size, as U-Net scripts do."""
    images = torch.randn(64, 1, 5, 5) + torch.randn(64, 1, 1, 1)
    masks = (F.avg_pool2d(images, 3, 1, 1) > 0.2).float()
    model = nn.Sequential(
        nn.Conv2d(1, 6, 3, padding=1),
        nn.GroupNorm(2, 6),
        nn.SiLU(),
        nn.Dropout2d(0.2 if noise else 0.0),
        nn.Conv2d(6, 1, 3, padding=1),
    )
    return Piece(model, list(zip(images, masks, strict=False)), Segmentation())
