"""Research steps beyond supervised learning, each as a Task and as a reference loop's update."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import truestep
from support import Run, largest_difference
from support.parity import StopAt
from truestep.errors import AnotherRankFailed, UsageError
from truestep.models.gpt import GPT, GPTConfig

TRAIN, VAL, BATCH, EPOCHS, LR = 26, 13, 12, 2, 0.05  # an epoch ends on a batch of two
STEPS = 6
CLIP = 0.5
WITH_REFERENCE = [
    "vae",
    "gan",
    "clip",
    "clip_that_reaches_for_its_scale",
    "clip_with_dropout_and_batch_norm_in_micro_batches",
    "teacher",
    "cnn_in_four_parts",
]


@dataclass
class Study:
    model: nn.Module
    inputs: torch.Tensor
    targets: torch.Tensor
    task: Any = None
    update: Callable | None = None  # (model, optimize, x, y, step) -> what is logged
    settings: dict = field(default_factory=dict)


def rows(*shape):
    return torch.randn(TRAIN + VAL, *shape)


def mlp(inputs, outputs, *middle):
    return nn.Sequential(nn.Linear(inputs, 8), *middle, nn.Tanh(), nn.Linear(8, outputs))


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(5, 4, nn.Dropout(0.3)), mlp(2, 5)

    def forward(self, x):
        mean, log_variance = self.encoder(x).chunk(2, 1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        kl = (mean**2 + log_variance.exp() - 1 - log_variance).sum(1) / 2
        return (self.decoder(code) - x).square().sum(1), kl


class Elbo(truestep.Task):
    def loss(self, outputs, batch):
        return {"error": outputs[0], "kl": batch.progress * outputs[1].sum()}


def vae():
    def update(model, optimize, x, y, step):
        error, kl = (values.mean() for values in model(x))
        kl = step / STEPS * kl
        return {"loss": optimize(model, error + kl), "error": error, "kl": kl}

    return Study(VAE(), rows(5), rows(1), Elbo(), update)


class Adversarial(truestep.Task):
    """The noise comes with the data, as its targets. The generator skips every third update."""

    def phases(self, step):
        both = {"critic": "critic", "generator": ["generator.*"]}
        return {"critic": "critic"} if step % 3 == 1 else both

    def forward(self, model, batch):
        return model["critic"](batch.inputs), model["critic"](model["generator"](batch.targets))

    def loss(self, outputs, batch):
        real, fake = outputs
        if batch.phase == "generator":
            return functional.softplus(-fake).sum()
        return {"real": functional.softplus(-real), "fake": functional.softplus(fake)}


def gan():
    def update(model, optimize, x, noise, step):
        generator, critic = model["generator"], model["critic"]
        real = functional.softplus(-critic(x)).mean()
        fake = functional.softplus(critic(generator(noise).detach())).mean()
        logged = {"critic": optimize(critic, real + fake), "real": real, "fake": fake}
        if step % 3 != 1:
            fooling = functional.softplus(-critic(generator(noise))).mean()
            logged["generator"] = optimize(generator, fooling)
        return logged | {"loss": logged["critic"] + logged.get("generator", 0)}

    model = nn.ModuleDict({"generator": mlp(2, 5), "critic": mlp(5, 1)})
    return Study(model, 2 + rows(5), rows(2), Adversarial(), update, {"trainer.monitor": None})


class TwoTowers(nn.Module):
    def __init__(self, *middle):
        super().__init__()
        self.left, self.right = mlp(3, 4, *middle), mlp(3, 4)
        self.log_scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        towers = self.left(x[:, :3]), self.right(x[:, 3:])
        return {"towers": tuple(map(functional.normalize, towers)), "log_scale": self.log_scale}


def contrastive(towers, log_scale, reduction):
    logits = log_scale.exp() * towers[0] @ towers[1].T
    labels = torch.arange(len(logits), device=logits.device)
    both = (functional.cross_entropy(z, labels, reduction=reduction) for z in (logits, logits.T))
    return sum(both) / 2


class Contrastive(truestep.Task):
    compares_examples = True

    def loss(self, outputs, batch):
        assert outputs["log_scale"].ndim == 0 and len(outputs["towers"][0]) == len(batch.inputs)
        return (
            contrastive(**outputs, reduction="sum") + (batch.targets * outputs["towers"][0]).sum()
        )

    def metrics(self, outputs, batch):
        left, right = outputs["towers"]
        return {"found": (left @ right.T).argmax(1).cpu() == torch.arange(len(batch))}

    def after_update(self, model, step):
        model.log_scale.clamp_(min=0.97)


class ContrastiveWithTheModelsScale(Contrastive):
    def forward(self, model, batch):
        self.scales = [model.log_scale]
        return model(batch.inputs)["towers"]

    def loss(self, outputs, batch):
        return super().loss({"towers": outputs, "log_scale": self.scales[0]}, batch)

    def metrics(self, outputs, batch):
        return {}


def clip(*middle, task=Contrastive, micro_batch_size=None):
    def update(model, optimize, x, y, step):
        outputs = [
            model(part) for part in x.tensor_split(-(-len(x) // (micro_batch_size or BATCH)))
        ]
        towers = [
            torch.cat(parts) for parts in zip(*(one["towers"] for one in outputs), strict=True)
        ]
        loss = contrastive(towers, model.log_scale, "mean") + (y * towers[0]).sum(1).mean()
        optimize(model, loss)
        model.log_scale.data.clamp_(min=0.97)
        return {"loss": loss}

    settings = {"trainer.micro_batch_size": micro_batch_size}
    return Study(TwoTowers(*middle), rows(6), rows(4) / 4, task(), update, settings)


def clip_that_reaches_for_its_scale():
    return clip(task=ContrastiveWithTheModelsScale)


def clip_with_dropout_and_batch_norm_in_micro_batches():
    return clip(nn.Dropout(0.3), nn.BatchNorm1d(8), micro_batch_size=5)


class StudentAndTeacher(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.predictor = mlp(3, 4), mlp(4, 4)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def forward(self, x):
        return (self.predictor(self.student(x[:, :3])) - self.teacher(x[:, 3:])).square().sum(1)

    def follow(self, step):
        for ours, theirs in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            ours.lerp_(theirs, 1 / (step + 1))


class Following(truestep.Task):
    def loss(self, outputs, batch):
        return outputs

    def after_update(self, model, step):
        model.follow(step)


def teacher():
    def update(model, optimize, x, y, step):
        loss = optimize(model, model(x).mean())
        with torch.no_grad():
            model.follow(step + 1)
        return {"loss": loss}

    return Study(StudentAndTeacher(), rows(6), rows(1), Following(), update)


def cnn_in_four_parts():
    def update(model, optimize, x, y, step):
        before, losses, statistics = copy.deepcopy(model[1].state_dict()), [], []
        for part, labels in zip(x.tensor_split(4), y.tensor_split(4), strict=True):
            if len(part):
                buffers = {k: before[k].clone() for k, _ in model[1].named_buffers()}
                own = {f"1.{name}": value for name, value in buffers.items()}
                logits = torch.func.functional_call(model, own, part)
                losses.append(functional.cross_entropy(logits, labels, reduction="sum"))
                statistics.append(buffers)
        loss = optimize(model, sum(losses) / len(x))
        model[1].load_state_dict(statistics[0], strict=False)
        return {"loss": loss}

    layers = nn.Conv2d(1, 3, 3, bias=False), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten()
    labels = torch.randint(3, (TRAIN + VAL,))
    model = nn.Sequential(*layers, nn.Linear(27, 3))
    return Study(model, rows(1, 5, 5), labels, None, update, {"trainer.virtual_ranks": 4})


class Codebook(nn.Module):
    """Its frozen entries follow the examples, as if they were a buffer."""

    def __init__(self):
        super().__init__()
        self.net, self.entries = mlp(3, 1), nn.Parameter(torch.zeros(3), requires_grad=False)

    def forward(self, x):
        self.last = x.mean(0)
        centred = x - self.entries
        if self.training:
            self.entries.data.lerp_(self.last, 0.5)
        return self.net(centred)


def codebook():
    return Study(Codebook(), rows(3), rows(1))


class Restarting(truestep.Task):
    def loss(self, outputs, batch):
        return (outputs - batch.targets).square().sum()

    def after_update(self, model, step):
        model.net[0].weight[0] = model.last


def codebook_with_restarts():
    return Study(Codebook(), rows(3), rows(1), Restarting())


def gpt():
    tokens = torch.randint(11, (TRAIN + VAL, 7))
    config = GPTConfig(name="gpt", width=8, depth=1, heads=2, dropout=0.3)
    settings = {"task": "language_model"}
    return Study(GPT(config, 6, 11), tokens[:, :-1], tokens[:, 1:], settings=settings)


class Ranked(truestep.Task):
    """A score that depends on the order of all examples."""

    def loss(self, outputs, batch):
        return (outputs - batch.targets).square().sum()

    def collect(self, model, outputs, batch):
        doubled = model(2 * batch.inputs)
        return [
            {"id": int(number), "pair": (first, second)}
            for number, first, second in zip(batch.ids, outputs, doubled, strict=True)
        ]

    def score(self, items):
        assert [item["id"] for item in items] == list(range(len(items)))
        return {"rise": rise(*map(torch.cat, zip(*(item["pair"] for item in items), strict=True)))}


def rise(first, second):
    return (first.diff().relu().sum() / second.std()).item()


def corpus_score():
    return Study(mlp(3, 1), rows(3), rows(1), Ranked())


def build(name):
    torch.manual_seed(1)
    return globals()[name]()


def reference_loop(name, device="cpu"):
    """Train a study by hand, with an optimizer for each part that is stepped by itself."""
    study, optimizers = build(name), {}
    model = study.model.to(device)

    def optimize(part, loss):
        weights = [weight for weight in part.parameters() if weight.requires_grad]
        optimizer = optimizers.setdefault(part, torch.optim.SGD(weights, LR, momentum=0.9))
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(weights, CLIP)
        optimizer.step()
        return loss

    torch.manual_seed(0)
    parts = (data[:TRAIN].to(device).split(BATCH) for data in (study.inputs, study.targets))
    batches = EPOCHS * list(zip(*parts, strict=True))
    logs = [study.update(model, optimize, x, y, step) for step, (x, y) in enumerate(batches)]
    lines = [{f"train/{key}": value.item() for key, value in log.items()} for log in logs]
    return model.cpu().state_dict(), lines


def assert_parity(run, name, device="cpu"):
    weights, lines = reference_loop(name, device)
    assert run.summary["status"] == "finished", run.summary["reason"]
    assert largest_difference(run.weights, weights) < 1e-5
    for ours, theirs in zip(run.lines, lines, strict=True):
        logged = {key: value for key, value in ours.items() if key.startswith("train/")}
        assert logged == pytest.approx(theirs, rel=1e-5, abs=1e-5)


def fit(study, folder, settings=None, stop_at=None):
    study = build(study) if isinstance(study, str) else study
    common = {"optimizer": "sgd", "scheduler": "constant", "trainer.clip_norm": CLIP}
    common |= {"data.shuffle": False, "trainer.log_every": 1, "trainer.threads": 1}
    common |= {"data.test_fraction": 0.0, "report": False, "device": "cpu"}
    data = (study.inputs, study.targets)
    result = truestep.fit(
        study.model,
        TensorDataset(*(tensor[:TRAIN] for tensor in data)),
        TensorDataset(*(tensor[TRAIN:] for tensor in data)),
        task=study.task,
        epochs=EPOCHS,
        batch_size=BATCH,
        lr=LR,
        folder=folder,
        settings=common | study.settings | (settings or {}),
        observers=[StopAt(stop_at)],
    )
    return Run(result.folder)


def fit_or_refusal(*arguments):
    """Return the message if the run is refused."""
    try:
        fit(*arguments)
    except (UsageError, AnotherRankFailed) as refusal:
        return str(refusal)


def data_of(study):
    """Return a study's data for the command line, as the next two do its model and task."""
    own = build(study)
    parts = {"train": slice(TRAIN), "val": slice(TRAIN, None)}
    return {name: TensorDataset(own.inputs[ids], own.targets[ids]) for name, ids in parts.items()}


def model_of(study):
    return build(study).model


def task_of(study):
    return build(study).task
