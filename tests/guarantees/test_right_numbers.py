"""A run that would train on the wrong thing, or log a wrong number, is made right or refused."""

import secrets

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import truestep
from support import cases, largest_difference
from support.research.models import Summed
from support.short_runs import fit, linear, not_verified, points


def test_data_that_holds_the_model_sees_its_weights_or_is_refused():
    class Stream(IterableDataset):
        def __iter__(self):
            return ((x, int(self.model(x).argmax())) for x in points().tensors[0])

    class Indexed(Dataset):
        def __len__(self):
            return 48

        def __getitem__(self, index):
            return points()[index][0], int(self.model(points()[index][0]).argmax())

    for data, workers in ((Stream(), 0), (Indexed(), 1)):
        data.model = linear()
        with pytest.raises(truestep.UsageError, match="holds the model"):
            fit(lambda data=data: data.model, {"data.num_workers": workers}, train=data)


def test_ready_batches_are_all_evaluated():
    def batches(scales):
        return [(torch.randn(8, 4), scale * torch.randn(8, 1)) for scale in scales]

    model, val = nn.Linear(4, 1), batches([1, 6, 6] * 3)
    ready = {"train": batches([1] * 6), "val": val, "collate": lambda items: items[0]}
    run = fit(lambda: model, batch_size=1, **ready)
    true = sum(functional.mse_loss(model(x), y).item() for x, y in val) / len(val)
    assert run.summary["best"]["val/loss"] == pytest.approx(true)
    with pytest.raises(truestep.UsageError, match=r"data\.collate"):
        fit(lambda: model, batch_size=2, **ready)


class MeanOverTime(nn.Linear):
    def forward(self, x):
        return super().forward(x.mean(1))


@pytest.mark.parametrize("form", ["list", "loaders", "train loader"])
@pytest.mark.parametrize("lengths", [[3] * 20 + [2] + [3] * 19, range(1, 41)], ids=["one", "all"])
def test_items_of_any_shape_train_in_batches_of_one(form, lengths):
    items = [(torch.randn(length, 4), number % 2) for number, length in enumerate(lengths)]
    torch.manual_seed(0)
    model, held_out = MeanOverTime(4, 2), items[::-1]

    def loss(x, y):
        return functional.cross_entropy(model(x[None]), torch.tensor([y]))

    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    for item in items:
        optimizer.zero_grad()
        loss(*item).backward()
        optimizer.step()
    given = {"train": items, "val": DataLoader(held_out) if form == "loaders" else held_out}
    settings = {"trainer.max_steps": 40, "data.shuffle": False}
    if form != "list":
        given["train"] = DataLoader(items)
        del settings["data.shuffle"]
    run = fit(lambda: MeanOverTime(4, 2), settings, batch_size=1, **given)
    assert largest_difference(run.weights, model.state_dict()) < 1e-6 and not not_verified(run)
    true = sum(loss(*item).item() for item in items) / len(items)
    assert run.summary["best"]["val/loss"] == pytest.approx(true, rel=1e-5)
    with pytest.raises(truestep.UsageError, match="can't be stacked"):
        fit(lambda: MeanOverTime(4, 2), train=items, val=items, batch_size=2)


def test_the_classes_are_counted_in_every_ready_batch():
    batches = [(torch.randn(8, 4), torch.full((8,), label)) for label in (0, 1, 4, 1)]
    loader = DataLoader(batches, batch_size=None)
    run = fit(lambda: nn.Linear(4, 5), train=loader, val=loader, batch_size=1)
    assert run.checkpoint()["label_map"] == list("01234")


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_stop_iteration_in_an_item_fails_the_run_and_names_the_item(workers):
    class WithAMissingFile(TensorDataset):
        def __getitem__(self, index):
            return next(iter([] if index == 301 else [super().__getitem__(index)]))

    val = WithAMissingFile(*points(1000).tensors)
    with pytest.raises(RuntimeError, match="StopIteration was raised in item 301"):
        fit(linear, {"data.num_workers": workers, "data.classes": 2}, val=val)


def test_a_metric_of_a_batch_is_refused_until_allowed():
    with pytest.raises(truestep.UsageError, match=r"(?s)val/f1.*collect and score.*batch_metric"):
        fit(task=cases.BatchF1)
    run = fit(linear, {"allow": ["batch_metric"]}, task=cases.BatchF1)
    assert not_verified(run)["exact_metrics"] == "limited"


@pytest.mark.parametrize(
    ("name", "method", "hook"),
    [
        ("after_updates", lambda self, model, step: None, "after_update"),
        ("on_after_update", lambda self, model, step: None, "after_update"),
        ("metric", lambda self, outputs, batch: {}, "metrics"),
        ("valid_loss", lambda self, outputs, batch: 0, "validation_loss"),
    ],
)
def test_a_misspelt_hook_is_refused(name, method, hook):
    with pytest.raises(truestep.UsageError, match=rf"(?s){name} is never.*{hook}\(.*misspelt_hook"):
        fit(task=type("Misspelt", (Summed,), {name: method}))


def test_a_helper_with_nearly_a_hooks_name_trains_if_it_is_called_or_allowed():
    class Helped(Summed):
        def losses(self, outputs, batch):
            return functional.cross_entropy(outputs, batch.targets, reduction="none")

        def metric(self, outputs, batch):
            return outputs.argmax(1) == batch.targets

        def metrics(self, outputs, batch):
            return {"right": self.metric(outputs, batch)}

    assert fit(task=Helped).summary["status"] == "finished"
    misspelt = type("Misspelt", (Summed,), {"sample": lambda self, model: {}})
    assert fit(linear, {"allow": ["misspelt_hook"]}, task=misspelt).summary["status"] == "finished"


def test_steps_that_round_away_are_refused_until_allowed():
    def narrow():
        return nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 2)).bfloat16()

    adam = {"optimizer": "adamw"}
    with pytest.raises(truestep.UsageError, match=r"(?s)bfloat16.*model\.float\(\).*rounded_steps"):
        fit(narrow, adam, lr=2e-5)
    torch.manual_seed(0)
    first, run = narrow().state_dict(), fit(narrow, adam | {"allow": ["rounded_steps"]}, lr=2e-5)
    assert (run.weights["0.weight"] == first["0.weight"]).float().mean() > 0.9
    assert fit(narrow, adam, lr=1e-2).summary["allowed"] == []


def test_an_unknown_finding_cannot_be_allowed(refused):
    assert "inexact_resume" in refused("allow=[inexact_resum]")


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("nll_loss2d_forward does not have a deterministic implementation"),
        RuntimeError("CUDA error: unspecified launch failure"),
        torch.OutOfMemoryError("CUDA out of memory"),
    ],
    ids=["determinism", "device", "memory"],
)
def test_an_error_of_the_machine_is_no_answer_to_a_guess(error):
    """The outputs are as wide as they have classes, so the last axis would fit as well."""

    def loss(outputs, targets):
        if outputs.ndim == 4:
            raise error
        return functional.cross_entropy(outputs, targets)

    images = torch.randn(48, 3, 3, 3)
    data = TensorDataset(images, images.argmax(1))
    with pytest.raises((type(error), truestep.UsageError), match=r"determin|launch|memory"):
        fit(lambda: nn.Conv2d(3, 3, 1), train=data, val=data, task=loss)


def test_a_forward_pass_that_varies_in_its_last_bit_gets_the_right_divisor():
    class Wavering(nn.Linear):
        def forward(self, x):
            # As atomic additions do on a GPU. No seed holds the operating system's entropy.
            return super().forward(x) * (1 + secrets.choice((-1, 0, 1)) * 2**-22)

    def masked_mean(outputs, targets):
        known = targets != 0
        return ((outputs - targets).square() * known).sum() / known.sum()

    x = points().tensors[0]
    sparse = TensorDataset(x, x * (torch.arange(4) <= torch.arange(48)[:, None] % 4))
    same = {"train": sparse, "val": sparse, "task": masked_mean}
    run = fit(lambda: Wavering(4, 4), {"trainer.micro_batch_size": 3}, **same)
    steady = fit(lambda: nn.Linear(4, 4), **same)
    assert largest_difference(run.weights, steady.weights) < 1e-5
    usage, expected = (r.checkpoint()["preprocessing"] for r in (run, steady))
    assert usage["loss_usage"] == expected["loss_usage"] and not usage["compares_examples"]
    assert not_verified(run) == {"repeatable": "limited"} and not run.summary["warnings"]
