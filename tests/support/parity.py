"""Parity tests: the same objects are trained by a reference loop and by truestep, and compared.

Importing support.research fills CASES.
"""

import functools
import signal
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pytest
import torch
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader, Subset

import truestep
from support import Run, largest_difference

TRAIN, VAL, BATCH, EPOCHS = 20, 9, 8, 2  # the last batch of an epoch is smaller
TOLERANCE = 1e-5


@dataclass
class Case:
    model: torch.nn.Module
    data: Any  # TRAIN + VAL items
    task: Any = None  # for truestep
    plain: Callable | None = None  # (model, batch) -> the loss, as its user would write it
    collate: Callable | None = None
    metrics: Callable | None = None  # (model, batch) -> what else truestep must report
    settings: dict = field(default_factory=dict)
    lr: float = 0.05
    to_train: Callable = lambda model: model.train()
    splits: bool = True  # False if it has dropout or BatchNorm, which depend on the layout
    smallest_micro_batch: int = 1

    def loss(self, model, batch):
        if self.plain:
            return self.plain(model, batch)
        return self.task(model(batch[0]), batch[1]).mean()

    def parts(self):
        return Subset(self.data, range(TRAIN)), Subset(self.data, range(TRAIN, TRAIN + VAL))


CASES = {}
# The entries that can't keep a guarantee. The loss of the last two depends on their padding.
LIMITED = {
    "dropout_and_batch_norm": "any_layout",
    "batch_norm_with_a_second_argument": "any_layout",
    "warm_up_counted_in_extra_state": "any_layout",
    "recomputed_blocks_with_running_statistics": "any_layout",
    "audio_keywords_from_a_spectrogram": "exact_metrics",
    "bert_question_answering": "exact_metrics",
}


def limits_of(name):
    return {LIMITED[name]: "limited"} if name in LIMITED else {}


def case(make):
    CASES[make.__name__] = make
    return make


def build(name):
    import support.research  # noqa: F401

    torch.manual_seed(1)
    return CASES[name]()


def move(batch, device):
    def one(value):
        return value.to(device) if hasattr(value, "to") else value

    return batch if device == "cpu" else tree_map(one, batch, lambda part: hasattr(part, "to"))


@functools.cache
def reference_loop(name, device="cpu"):
    """Train a case by hand. Return its weights, training losses and validation scores."""
    case = build(name)
    model, (train, val) = case.model.to(device), case.parts()
    if isinstance(case.task, torch.nn.Module):
        case.task.to(device)
    torch.manual_seed(0)
    optimizer = torch.optim.SGD(model.parameters(), case.lr, momentum=0.9)
    loader = DataLoader(train, BATCH, collate_fn=case.collate, generator=torch.Generator())
    case.to_train(model)
    losses = []
    for batch in [batch for _ in range(EPOCHS) for batch in loader]:
        optimizer.zero_grad()
        loss = case.loss(model, move(batch, device))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    # A copy, since an embedding with a largest norm writes to its weight in evaluation too.
    weights = {k: v.cpu().clone() for k, v in model.state_dict().items() if torch.is_tensor(v)}
    model.eval()
    whole = move(next(iter(DataLoader(val, VAL, collate_fn=case.collate))), device)
    with torch.no_grad():
        torch.manual_seed(0)
        scores = {"loss": case.loss(model, whole)}
        scores |= case.metrics(model, whole) if case.metrics else {}
    return weights, losses, {f"val/{name}": float(value) for name, value in scores.items()}


class StopAt(truestep.Observer):
    def __init__(self, step):
        self.step = step

    def on_update(self, step):
        if step == self.step:
            signal.raise_signal(signal.SIGTERM)


def fit(name, folder, settings=None, stop_at=None):
    case = build(name)
    common = {"optimizer": "sgd", "scheduler": "constant", "trainer.clip_norm": None}
    common |= {"data.shuffle": False, "trainer.log_every": 1, "trainer.threads": 1}
    result = truestep.fit(
        case.model,
        *case.parts(),
        task=case.task,
        collate=case.collate,
        epochs=EPOCHS,
        batch_size=BATCH,
        lr=case.lr,
        folder=folder,
        settings=common | {"report": False, "device": "cpu"} | case.settings | (settings or {}),
        observers=[StopAt(stop_at)],
    )
    return Run(result.folder)


def assert_parity(run, name, device="cpu"):
    weights, losses, scores = reference_loop(name, device)
    assert run.summary["status"] == "finished", run.summary["reason"]
    ours = {key: value for key, value in run.weights.items() if torch.is_tensor(value)}
    assert (difference := largest_difference(ours, weights)) < TOLERANCE, difference
    assert run.logged("train/loss") == pytest.approx(losses, rel=TOLERANCE, abs=TOLERANCE)
    logged = {key: run.summary["last"][key] for key in scores}
    assert logged == pytest.approx(scores, rel=TOLERANCE, abs=TOLERANCE)
    assert len(set(losses)) > 1 and losses[0] != losses[len(losses) // 2], "it has trained"


def overrides_for(name):
    """Return the overrides that choose a case. Each command builds it anew, as a user's would."""
    global current
    current, case = name, build(name)
    words = [
        "data._target_=support.parity.current_data",
        "model._target_=support.parity.current_model",
    ]
    words += ["task._target_=support.parity.current_task"] if case.task else []
    words += ["data.collate=support.parity.current_collate"] if case.collate else []
    words += [f"{key}={value}" for key, value in case.settings.items()]
    return [*words, f"trainer.batch_size={BATCH}", "device=cpu"]


def current_data():
    global built
    built = build(current)
    return dict(zip(("train", "val"), built.parts(), strict=True))


def current_model():
    global built
    built = build(current)
    return built.model


def current_task():
    return built.task


def current_collate(items):
    return built.collate(items)
