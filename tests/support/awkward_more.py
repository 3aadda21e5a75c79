"""More awkward but ordinary research code, as inputs for a trainer."""

import copy
import itertools
import math
import random
from collections import deque

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import truestep
from support.awkward import Piece, labelled, measured, mlp, optimizer_settings, piece


class SwitchLayer(nn.Module):
    def __init__(self, noise):
        super().__init__()
        self.noise = noise
        self.router = nn.Linear(6, 3)
        self.experts = nn.ModuleList(mlp(width=6) for _ in range(3))

    def forward(self, x, labels):
        routed = x
        if self.training and self.noise:
            routed = x * torch.empty_like(x).uniform_(0.9, 1.1)
        chances = self.router(routed).softmax(-1)
        gate, choice = chances.max(-1)
        logits = x.new_zeros(len(x), 3)
        for number, expert in enumerate(self.experts):
            rows = choice == number
            if rows.any():
                logits[rows] = gate[rows, None] * expert(x[rows])
        balance = 3 * (F.one_hot(choice, 3).float().mean(0) * chances.mean(0)).sum()
        return {"loss": F.cross_entropy(logits, labels) + 0.01 * balance, "logits": logits}


@piece
def balanced_experts(noise=True) -> Piece:
    """Skips idle experts and adds a small load-balancing loss, as Switch Transformer ports do."""
    data = [{"x": x, "labels": y} for x, y in labelled()]
    return Piece(SwitchLayer(noise), data, settings={"task": "model_loss"})


class SharpnessAware(torch.optim.Optimizer):
    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr, "rho": 0.05})
        self.base = torch.optim.SGD(self.param_groups, lr=lr, momentum=0.9)
        self.param_groups, self.state = self.base.param_groups, self.base.state

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.base.param_groups, self.base.state = self.param_groups, self.state

    @torch.no_grad()
    def step(self, closure):
        closure = torch.enable_grad()(closure)
        loss = closure()
        live = [p for g in self.param_groups for p in g["params"] if p.grad is not None]
        self.norm = torch.stack([p.grad.norm() for p in live]).norm()
        self.backup = [p.clone() for p in live]
        for p in live:
            p.add_(p.grad * self.defaults["rho"] / (self.norm + 1e-12))
        self.zero_grad()
        closure()
        for p, old in zip(live, self.backup, strict=False):
            p.copy_(old)
        self.base.step()
        return loss


@piece
def sharpness_aware_steps(noise=True) -> Piece:
    """Climbs, calls the closure again and steps an inner optimizer, as SAM repositories do."""
    model = nn.Sequential(nn.Dropout(0.1 if noise else 0.0), mlp())
    return Piece(model, labelled(), settings=optimizer_settings(SharpnessAware))


class Variational(nn.Module):
    def __init__(self, noise):
        super().__init__()
        self.noise, self.encoder, self.decoder = noise, mlp(6, 4), mlp(2, 6)

    def forward(self, x):
        mean, log_variance = self.encoder(x).chunk(2, 1)
        draw = torch.randn_like(mean) if self.noise else 0.5
        kl = 0.5 * (mean.square() + log_variance.exp() - 1 - log_variance).sum(1)
        return self.decoder(mean + draw * (0.5 * log_variance).exp()), kl


class Annealed(truestep.Task):
    iterations = 0

    def loss(self, outputs, batch):
        rebuilt, kl = outputs
        Annealed.iterations += 1
        beta = min(1.0, max(0, Annealed.iterations - 14) / 40)
        return (rebuilt - batch.targets).square().mean(1).sum() + beta * kl.sum()


@piece
def annealing_on_the_class(noise=True) -> Piece:
    """Starts the KL term after 14 calls counted on the class, as beta-VAE collections do."""
    Annealed.iterations = 0
    return Piece(Variational(noise), [(x, x.clone()) for x, _ in labelled()], Annealed())


@piece
def focal_loss_normaliser(noise=True) -> Piece:
    """Divides a focal loss by a moving count of positives in a closure, as detectors do."""
    positives = 8.0

    def focal(outputs, targets):
        nonlocal positives
        positives = 0.9 * positives + 0.1 * max(targets.sum().item(), 1.0)
        entropy = F.binary_cross_entropy_with_logits(outputs, targets, reduction="none")
        return ((1 - torch.exp(-entropy)).square() * entropy).sum() / positives

    points = torch.randn(64, 6)
    anchors = (points @ torch.randn(6, 5) > 1.5).float()
    return Piece(mlp(6, 5), list(zip(points, anchors, strict=False)), focal)


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.text = mlp(6, 4), mlp(5, 4)
        self.log_scale = nn.Parameter(torch.tensor(math.log(4.0)))

    def forward(self, images, texts):
        images, texts = F.normalize(self.image(images)), F.normalize(self.text(texts))
        return images, texts, self.log_scale.exp()


class SymmetricContrast(truestep.Task):
    compares_examples = True

    def __init__(self):
        super().__init__()
        self.diagonals = {}

    def loss(self, outputs, batch):
        images, texts, scale = outputs
        if len(images) not in self.diagonals:
            self.diagonals[len(images)] = torch.arange(len(images), device=images.device)
        logits, labels = scale * images @ texts.T, self.diagonals[len(images)]
        both = F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)
        return both / 2 * len(batch)

    def after_update(self, model, step):
        model.log_scale.clamp_(0, math.log(5.0))


@piece
def contrast_with_cached_labels(noise=True) -> Piece:
    """Caches its labels by batch size and clamps a learnt temperature, as CLIP trainers do."""
    data = [(x, x[:5].flip(0) + 0.3 * torch.randn(5), y) for x, y in labelled()]
    return Piece(TwoTowers(), data, SymmetricContrast())


class PseudoLabels(truestep.Task):
    def __init__(self, unlabelled):
        super().__init__()
        self.unlabelled = itertools.cycle(unlabelled)

    def forward(self, model, batch):
        extra = None
        if model.training and batch.step >= 12:
            extra = model(torch.stack([next(self.unlabelled) for _ in range(len(batch))]))
        return model(batch.inputs), extra

    def loss(self, outputs, batch):
        logits, extra = outputs
        terms = {"labelled": F.cross_entropy(logits, batch.targets, reduction="sum")}
        if extra is not None:
            confidence, guess = extra.detach().softmax(1).max(1)
            each = F.cross_entropy(extra, guess, reduction="none")
            terms["unlabelled"] = (each * (confidence > 0.6)).sum()
        return terms


@piece
def endless_unlabelled_iterator(noise=True) -> Piece:
    """Pulls unlabelled rows from a cycle after a burn-in, as FixMatch style code does."""
    data = labelled()
    unlabelled = [x + 0.5 * torch.randn(6) for x, _ in data[:37]]
    return Piece(mlp(), data, PseudoLabels(unlabelled))


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(1, 6, batch_first=True), nn.Linear(6, 1)
        self.hidden = None

    def forward(self, x):
        if self.hidden is not None and self.hidden[0].shape[1] != len(x):
            self.hidden = None
        states, hidden = self.rnn(x, self.hidden)
        self.hidden = tuple(part.detach() for part in hidden)
        return self.head(states[:, -1])


@piece
def carried_hidden_state(noise=True) -> Piece:
    """Carries an LSTM's detached state between batches, as forecasting notebooks do."""
    series = (torch.sin(0.4 * torch.arange(68.0)) + 0.1 * torch.randn(68))[:, None]
    return Piece(Forecaster(), [(series[i : i + 4], series[i + 4]) for i in range(64)])


class NoisyLinear(nn.Linear):
    def __init__(self, inputs, outputs, noise):
        super().__init__(inputs, outputs)
        self.noise = noise
        self.sigma = nn.Parameter(torch.full((outputs, inputs), 0.1))
        self.register_buffer("epsilon", torch.full((outputs, inputs), 0.5))
        self.resample()

    def resample(self):
        if self.noise:
            draws = [torch.randn(n) for n in self.epsilon.shape]
            self.epsilon.copy_(torch.outer(*(d.sign() * d.abs().sqrt() for d in draws)))

    def forward(self, x):
        weight = self.weight + self.sigma * self.epsilon if self.training else self.weight
        return F.linear(x, weight, self.bias)


class Resampling(truestep.Task):
    def loss(self, outputs, batch):
        return F.smooth_l1_loss(outputs, batch.targets, reduction="sum")

    def after_update(self, model, step):
        for layer in model.modules():
            if isinstance(layer, NoisyLinear):
                layer.resample()


@piece
def noisy_layers(noise=True) -> Piece:
    """Redraws factorised weight noise into buffers after each update, as Rainbow agents do."""
    model = nn.Sequential(NoisyLinear(6, 12, noise), nn.Tanh(), NoisyLinear(12, 1, noise))
    return Piece(model, measured(), Resampling())


class FramePredictor(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.rate, self.prenet = rate, nn.Linear(4, 10)
        self.rnn, self.head = nn.RNN(10, 8, batch_first=True), nn.Linear(8, 4)

    def forward(self, frames):
        # The decoder needs this dropout at inference too.
        x = F.dropout(F.relu(self.prenet(frames)), self.rate, training=True)
        return self.head(self.rnn(x)[0])


@piece
def prenet_on_padded_frames(noise=True) -> Piece:
    """Keeps dropout on in evaluation and averages over padded frames, as Tacotron code does."""

    def collate(items):
        # The decoder's reduction factor needs an even number of frames.
        length = 2 * math.ceil(max(len(x) for x, _ in items) / 2)
        return tuple(
            torch.stack([F.pad(x, (0, 0, 0, length - len(x))) for x in part])
            for part in zip(*items, strict=False)
        )

    clips = [0.4 * torch.randn(3 + i * 3 % 8, 4).cumsum(0) for i in range(64)]
    data = [(clip[:-1], clip[1:]) for clip in clips]
    return Piece(FramePredictor(0.5 if noise else 0.0), data, nn.MSELoss(), collate)


class Pruning(truestep.Task):
    def __init__(self):
        super().__init__()
        self.masks = {}

    def loss(self, outputs, batch):
        return F.cross_entropy(outputs, batch.targets, reduction="sum")

    def after_update(self, model, step):
        for name, p in model.named_parameters():
            if p.ndim > 1 and step in (10, 20):
                self.masks[name] = p.abs() > p.abs().quantile(step / 40)
            if name in self.masks:
                p.mul_(self.masks[name])


@piece
def gradual_pruning(noise=True) -> Piece:
    """Prunes at updates 10 and 20 and keeps the masks in a dict, as sparse training code does."""
    return Piece(mlp(), labelled(), Pruning())


class QNetworks(nn.Module):
    def __init__(self):
        super().__init__()
        self.online = mlp()
        self.target = copy.deepcopy(self.online).requires_grad_(False)

    def forward(self, states):
        now, later = states.unbind(1)
        with torch.no_grad():
            best = self.online(later).argmax(1, keepdim=True)
            future = self.target(later).gather(1, best)[:, 0]
        return self.online(now), future


class DoubleQ(truestep.Task):
    def __init__(self):
        super().__init__()
        self.discounts = np.linspace(0.5, 0.95, 20)

    def loss(self, outputs, batch):
        values, future = outputs
        action, reward = batch.targets.unbind(1)
        discount = float(self.discounts[min(batch.step, 19)])
        taken = values.gather(1, action.long()[:, None])[:, 0]
        return F.huber_loss(taken, reward + discount * future, reduction="sum")

    def after_update(self, model, step):
        if step % 15 == 0:
            model.target.load_state_dict(model.online.state_dict())


@piece
def periodic_target_network(noise=True) -> Piece:
    """Copies its weights to a target network every 15 updates, as offline DQN code does."""
    states = torch.randn(64, 2, 6)
    data = [(s, torch.tensor([i % 3, s[0, i % 3].item()])) for i, s in enumerate(states)]
    return Piece(QNetworks(), data, DoubleQ())


class PercentileClipping(torch.optim.SGD):
    def __init__(self, params, lr=0.05):
        super().__init__(params, lr=lr, momentum=0.9)
        self.norms = deque(maxlen=50)

    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure() if closure else None
        live = [p for g in self.param_groups for p in g["params"] if p.grad is not None]
        self.norms.append(math.sqrt(sum(p.grad.square().sum().item() for p in live)))
        # A percentile of a few norms means little.
        if len(self.norms) > 15:
            nn.utils.clip_grad_norm_(live, float(np.percentile(self.norms, 10)))
        super().step()
        return loss


@piece
def clipping_by_history(noise=True) -> Piece:
    """Clips to a percentile of a deque of past norms, as AutoClip in audio repositories does."""
    return Piece(mlp(), labelled(), settings=optimizer_settings(PercentileClipping))


@piece
def clamping_gradient_hooks(noise=True) -> Piece:
    """Clamps each parameter's gradient in a tensor hook, as handwriting RNN code does."""
    model = nn.Sequential(nn.Linear(6, 12), nn.RReLU() if noise else nn.LeakyReLU(0.23))
    model.append(nn.Linear(12, 1))
    for p in model.parameters():
        p.register_hook(lambda gradient: gradient.clamp(-0.25, 0.25))
    return Piece(model, measured())


class Graphs:
    def __init__(self, items):
        nodes, edges, labels = zip(*items, strict=False)
        sizes = torch.tensor([len(x) for x in nodes])
        starts = sizes.cumsum(0) - sizes
        self.x, self.y = torch.cat(nodes), torch.stack(labels)
        self.edges = torch.cat([e + start for e, start in zip(edges, starts, strict=False)], 1)
        self.owner = torch.repeat_interleave(sizes)

    def __len__(self):
        return len(self.y)

    def to(self, *args, **kwargs):
        for name, value in vars(self).items():
            setattr(self, name, value.to(*args, **kwargs))
        return self


class MessagePassing(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.rate, self.update, self.head = rate, mlp(4, 8), nn.Linear(8, 3)

    def forward(self, graphs):
        edges = graphs.edges
        if self.training and self.rate:
            edges = edges[:, torch.rand(edges.shape[1]) > self.rate]
        nodes = self.update(graphs.x.index_add(0, edges[1], graphs.x[edges[0]]))
        pooled = nodes.new_zeros(len(graphs), 8).index_add(0, graphs.owner, nodes)
        return self.head(pooled / graphs.owner.bincount()[:, None])


@piece
def graphs_joined_in_collate(noise=True) -> Piece:
    """Joins a batch into one graph object and drops edges at random, as GNN repositories do."""
    data = []
    for i in range(64):
        size = 3 + i % 4
        nodes = torch.randn(size, 4) + 0.5 * (i % 3 - 1)
        data.append((nodes, torch.randint(size, (2, 2 * size)), torch.tensor(i % 3)))
    return Piece(MessagePassing(0.2 if noise else 0.0), data, collate=Graphs)


class ActNorm(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(size))
        self.log_scale = nn.Parameter(torch.zeros(size))
        self.initialised = False

    def forward(self, x):
        if self.training and not self.initialised:
            self.shift.data.copy_(-x.detach().mean(0))
            self.log_scale.data.copy_(-0.5 * (x.detach().var(0, correction=0) + 0.25).log())
            self.initialised = True
        return (x + self.shift) * self.log_scale.exp()


class Flow(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.coupling = ActNorm(6), mlp(3, 3)

    def forward(self, x):
        kept, moved = self.norm(x).chunk(2, 1)
        z = torch.cat([kept, moved + self.coupling(kept)], 1)
        return 0.5 * z.square().mean(1) - self.norm.log_scale.mean()


class Likelihood(truestep.Task):
    def loss(self, outputs, batch):
        return outputs.sum()


@piece
def first_batch_initialisation(noise=True) -> Piece:
    """Sets scales from the first batch and notes that in a flag, as Glow repositories do."""
    return Piece(Flow(), labelled(), Likelihood())


class MultiScale:
    def __init__(self, noise):
        self.noise, self.batches, self.size = noise, 0, 6

    def __call__(self, items):
        self.batches += 1
        if self.batches % 10 == 0:
            self.size = random.choice([4, 5, 7, 8]) if self.noise else 8
        images, labels = (torch.stack(part) for part in zip(*items, strict=False))
        return F.interpolate(images, size=self.size, mode="bilinear"), labels


@piece
def multi_scale_collate(noise=True) -> Piece:
    """Picks another image size on every tenth batch that it collates, as YOLO loaders do."""
    data = [(torch.randn(1, 6, 6) * (1 + i % 3) / 2, torch.tensor(i % 3)) for i in range(64)]
    model = nn.Sequential(
        nn.Conv2d(1, 10, 3), nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(10, 3)
    )
    return Piece(model, data, collate=MultiScale(noise))


class LevelSampler:
    def __init__(self, levels=4, memory=24):
        self.losses, self.seen = np.zeros((levels, memory)), np.zeros(levels, dtype=int)

    def chances(self):
        if self.seen.min() < self.losses.shape[1]:
            return np.full(len(self.seen), 1 / len(self.seen))
        size = np.sqrt(np.square(self.losses).mean(1))
        return size / size.sum()

    def record(self, levels, losses):
        for level, loss in zip(levels, losses, strict=False):
            self.losses[level, self.seen[level] % self.losses.shape[1]] = loss
            self.seen[level] += 1


class Denoising(truestep.Task):
    def __init__(self, noise):
        super().__init__()
        self.noise, self.sampler = noise, LevelSampler()

    def forward(self, model, batch):
        x, chances = batch.targets, self.sampler.chances()
        if self.noise:
            levels, draw = np.random.choice(4, len(x), p=chances), torch.randn_like(x)
        else:
            # Each example then has a level and a perturbation of its own that never change.
            levels, draw = (x[:, 0].abs() * 100).long().numpy() % 4, torch.sin(7 * x)
        share = torch.as_tensor((levels + 1) / 5).to(x)[:, None]
        noisy = (1 - share).sqrt() * x + share.sqrt() * draw
        errors = (model(torch.cat([noisy, share], 1)) - draw).square().mean(1)
        if model.training:
            self.sampler.record(levels, errors.tolist())
        return errors / torch.as_tensor(4 * chances[levels]).to(x)

    def loss(self, outputs, batch):
        return outputs.sum()


@piece
def loss_aware_timesteps(noise=True) -> Piece:
    """Weights noise levels by past losses once it has enough, as improved-diffusion forks do."""
    return Piece(mlp(7, 6), [(x, x.clone()) for x, _ in labelled()], Denoising(noise))


class Translation(nn.Module):
    def __init__(self):
        super().__init__()
        self.entities = nn.Embedding(30, 6, max_norm=1.0)
        self.relations = nn.Embedding(3, 6)

    def forward(self, facts):
        head, tail = self.entities(facts[:, :2]).unbind(1)
        return 2.0 - (head + self.relations(facts[:, 2]) - tail).norm(dim=1)


@piece
def renormalised_embeddings(noise=True) -> Piece:
    """Shrinks each embedding that it looks up by max_norm, as TransE knowledge graphs do."""
    facts = torch.cat([torch.randint(30, (64, 2)), torch.randint(3, (64, 1))], 1)
    data = list(zip(facts, (facts[:, 0] < facts[:, 1]).float(), strict=False))
    return Piece(Translation(), data, nn.BCEWithLogitsLoss())


class Decay(truestep.Task):
    def __init__(self, noise):
        super().__init__()
        self.points = torch.quasirandom.SobolEngine(1, scramble=True, seed=1) if noise else None

    def forward(self, model, batch):
        if self.points is None:
            t = 1 - batch.inputs
        else:
            t = self.points.draw(len(batch)).to(batch.inputs)
        with torch.enable_grad():
            t = t.detach().requires_grad_()
            u = model(t)
            (slope,) = torch.autograd.grad(u.sum(), t, create_graph=True)
        return model(batch.inputs), slope + u

    def loss(self, outputs, batch):
        fitted, residual = outputs
        return {
            "data": 0.5 * (fitted - batch.targets).square().sum(),
            "physics": 0.1 * residual.square().sum(),
        }


@piece
def sobol_collocation(noise=True) -> Piece:
    """Differentiates at collocation points from a Sobol engine, as PINN repositories do."""
    times = torch.rand(64, 1)
    return Piece(mlp(1, 1, 16), list(zip(times, torch.exp(-times), strict=False)), Decay(noise))


class Adversaries(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator, self.critic = mlp(3, 6), mlp(6, 1)

    def forward(self, x):
        return self.critic(x)


class LazyPenalty(truestep.Task):
    def __init__(self, noise):
        super().__init__()
        self.noise = noise

    def phases(self, step):
        if step % 2:
            return {"critic": ["critic"], "generator": ["generator"]}
        return {"critic": ["critic"]}

    def forward(self, model, batch):
        real, penalty = batch.inputs, None
        z = torch.randn(len(batch), 3) if self.noise else torch.full((len(batch), 3), 0.5)
        if batch.phase == "critic" and batch.step % 16 == 15:
            with torch.enable_grad():
                probe = real.detach().requires_grad_()
                (slope,) = torch.autograd.grad(model(probe).sum(), probe, create_graph=True)
            penalty = slope.square().sum(1)
        return model(real), model(model.generator(z.to(real))), penalty

    def loss(self, outputs, batch):
        real, fake, penalty = outputs
        if batch.phase == "generator":
            return {"fooling": F.softplus(-fake).sum()}
        terms = {"telling": (F.softplus(-real) + F.softplus(fake)).sum()}
        if penalty is not None:
            terms["r1"] = 16 * 0.05 * penalty.sum()
        return terms


@piece
def lazy_gradient_penalty(noise=True) -> Piece:
    """Adds a second-order R1 penalty on every 16th update only, as StyleGAN2 trainers do."""
    return Piece(Adversaries(), labelled(), LazyPenalty(noise))
