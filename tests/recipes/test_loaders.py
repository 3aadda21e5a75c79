"""A user's DataLoader as a split, `set_epoch`, and the collate functions."""

import random
from itertools import islice

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils import data
from torch.utils.data import DataLoader, default_collate

import truestep
from support import assert_same_run, largest_difference, tiered
from support import own_recipe as own
from support.recipes import seeded
from support.short_runs import not_verified, points
from truestep import UsageError
from truestep.data import user_loader


class Stream(data.IterableDataset):
    def __len__(self):
        return 48

    def __iter__(self):
        return iter(points())


class Wandering(own.Rows):
    """Its epochs come from a generator of its own, and lie in memory that workers share."""

    def __init__(self):
        super().__init__()
        self.generator, self.shift = random.Random(0), torch.zeros(()).share_memory_()
        self.chosen = []

    def set_epoch(self, epoch):
        self.shift.fill_(self.generator.random())
        self.chosen[:] = range(30 - 9 * epoch, 46 - epoch)

    def __getitem__(self, index):
        return self.x[index] + self.shift, self.y[index]


def chosen_by_the_dataset():
    dataset = Wandering()
    return DataLoader(dataset, 8, sampler=data.SubsetRandomSampler(dataset.chosen, seeded(0)))


LOADERS = {  # whose order a plain loop shares, since it doesn't follow the global generators
    "buckets": lambda: DataLoader(own.Drifting(), batch_sampler=own.Buckets()),
    "by epoch": lambda: DataLoader(own.Rows(), 10, sampler=own.ByEpoch(), drop_last=True),
    "weighted": lambda: DataLoader(
        points(),
        16,
        sampler=data.WeightedRandomSampler(torch.arange(48.0), 40, generator=seeded(0)),
    ),
    "subset": lambda: DataLoader(
        points(), 8, sampler=data.SubsetRandomSampler(range(47, 10, -2), seeded(0))
    ),
    "subset from the end": lambda: DataLoader(
        points(), 2, sampler=data.SubsetRandomSampler([1, 1, -1, 47, -2, 7, 9], seeded(0))
    ),
    "subset by epoch": chosen_by_the_dataset,
    "shared epoch": lambda: DataLoader(Wandering(), 8, num_workers=2),
    "lists": lambda: DataLoader(own.Rows(), batch_sampler=[[5, 1], [-1, 2, 3], [7], [8, 9]]),
    "workers": lambda: DataLoader(
        own.Rows(), 10, True, generator=seeded(0), num_workers=2, persistent_workers=True
    ),
    "stream": lambda: DataLoader(Stream(), 20, drop_last=True),
    "ready batches": lambda: DataLoader(list(DataLoader(points(), 20)), batch_size=None),
}


@pytest.mark.parametrize("name", tiered(LOADERS, quick=["buckets"]))
def test_it_gives_a_plain_loops_batches_on_micro_batches_in_workers_and_after_a_resume(name):
    def fit(**more):
        val = LOADERS[name]() if name == "ready batches" else None
        return own.fit(train=LOADERS[name](), val=val, optimizer=own.two_rates, **more)

    weights, rates = own.by_hand(own.two_rates, loader=LOADERS[name]())
    run = fit()
    assert largest_difference(run.weights, weights) < 1e-6
    assert run.summary["step"] == len(rates) and len(run.logged("val/loss")) == 3
    assert not_verified(run) == {}
    fit(folder="resumed", stop_at=len(rates) - 2)
    assert_same_run(fit(folder="resumed", settings={"data.num_workers": 2}), run)
    parts = fit(folder="parts", settings={"trainer.micro_batch_size": 3})
    assert largest_difference(parts.weights, weights) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("source", ["global", "unseeded"])
def test_the_order_follows_the_seed_and_the_epoch(source):
    class Shuffling(data.Sampler):
        def __init__(self):
            self.generator = np.random.default_rng() if source == "unseeded" else None

        def __iter__(self):
            return iter((self.generator or np.random).permutation(48))

    def orders(folder, seed):
        random.random(), np.random.rand()
        loader = DataLoader(points(), 48, sampler=Shuffling())
        _, seen = own.seen_by(train=loader, folder=folder, settings={"seed": seed})
        assert [epoch for _, epoch, *_ in seen] == [0, 1, 2]
        return [tuple(ids) for _, _, ids, _ in seen]

    first, again, other = orders("a", 1), orders("b", 1), orders("c", 2)
    assert first == again and len({*first, *other}) == 6


@pytest.mark.slow
@pytest.mark.parametrize("stated", [True, False])
def test_an_endless_sampler_goes_on_where_it_stopped(stated, monkeypatch):
    def loader():
        drawing = data.RandomSampler(points(), True, 10**10, generator=seeded(0))
        return DataLoader(points(), 5, sampler=drawing if stated else own.Endless())

    monkeypatch.setattr(user_loader, "BLOCK", 4)
    with pytest.raises(UsageError, match=r"never ends, so the run needs trainer\.max_steps"):
        own.fit(train=loader())
    settings = {"trainer.max_steps": 20}
    run, seen = own.seen_by(train=loader(), settings=settings)
    assert [ids for _, _, ids, _ in seen] == list(islice(loader().batch_sampler, 20))
    own.seen_by(train=loader(), settings=settings, folder="resumed", stop_at=9)
    assert_same_run(own.seen_by(train=loader(), settings=settings, folder="resumed")[0], run)


@pytest.mark.slow
def test_an_example_that_comes_again_is_augmented_anew():
    loader = DataLoader(own.Augmented(), batch_sampler=[[3, 3, 4], [3, 5]])
    _, seen = own.seen_by(train=loader, epochs=1)
    assert [ids for _, _, ids, _ in seen] == [[3, 3, 4], [3, 5]]
    assert len({tuple(row.tolist()) for *_, inputs in seen for row in inputs}) == 5


@pytest.mark.slow
def test_a_samplers_set_epoch_is_called_once_for_each_epoch_and_for_no_other():
    loader = DataLoader(own.Rows(), 10, sampler=own.ByEpoch(), num_workers=1)
    own.fit(train=loader)
    assert loader.sampler.epochs == [0, 1, 2]


@pytest.mark.parametrize("workers", tiered([0, 2], quick=[0]))
def test_a_datasets_set_epoch_is_called_also_through_a_subset(workers):
    settings = {"data.num_workers": workers, "data.shuffle": False, "seed": 1}
    train, val = data.Subset(whole := own.Drifting(), range(32)), data.Subset(whole, range(32, 48))
    run, seen = own.seen_by(train=train, val=val, batch_size=16, settings=settings)
    shifts = [float((inputs - whole.x[ids]).mean()) for _, _, ids, inputs in seen]
    assert shifts == pytest.approx([0.1, 0.1, 0.3, 0.3, 0.6, 0.6])
    (model := own.net()).load_state_dict(run.weights)
    expected = functional.cross_entropy(model(whole.x[32:] + 0.6), whole.y[32:]).item()
    assert run.summary["last"]["val/loss"] == pytest.approx(expected)


@pytest.mark.slow
def test_set_epoch_is_called_behind_any_wrapper():
    class Wrapper(data.Dataset):
        def __init__(self, inner):
            self.parts = {"only": inner}

        def __len__(self):
            return 48

        def __getitem__(self, index):
            return self.parts["only"][index]

    class InTens:
        def __init__(self, base):
            self.base = base

        def __iter__(self):
            return iter(data.BatchSampler(self.base, 10, False))

    run = own.fit(
        train=DataLoader(Wrapper(own.Drifting()), batch_sampler=InTens(own.ByEpoch())),
        optimizer=own.two_rates,
    )
    bare = DataLoader(own.Drifting(), 10, sampler=own.ByEpoch())
    assert largest_difference(run.weights, own.by_hand(own.two_rates, loader=bare)[0]) < 1e-6


@pytest.mark.slow
def test_the_repeats_are_dropped_where_collating_has_sorted_them_in():
    def sorting(items):
        assert len(items) % 4 == 0
        return default_collate(sorted(items, key=lambda item: float(item[0][0])))

    run = own.fit(train=DataLoader(points(45), 16, collate_fn=sorting), optimizer=own.two_rates)
    weights, _ = own.by_hand(own.two_rates, loader=DataLoader(points(45), 16))
    assert largest_difference(run.weights, weights) < 1e-6


@pytest.mark.slow
def test_evaluation_and_a_loaded_run_have_the_epoch_of_the_last_update():
    class ByEpoch(own.Plain):
        def metrics(self, outputs, batch):
            return {"epoch": torch.full([len(batch)], batch.epoch)}

    run = own.fit(task=ByEpoch(), settings={"trainer.monitor": None, "trainer.eval_every": 2})
    assert run.logged("val/epoch") == [0, 1, 1, 2, 2]
    loaded = truestep.load(run.path, own.net(), task=ByEpoch())
    assert loaded.evaluate(DataLoader(points(), 5))["test/epoch"] == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "rows"),
    [
        ({"shuffle": True}, range(48)),
        ({"sampler": data.SubsetRandomSampler(range(40, 48))}, range(40, 48)),
        ({"drop_last": True}, range(45)),
    ],
)
def test_a_held_out_loader_scores_its_own_examples(arguments, rows):
    x, y = (whole := points()).tensors
    run = own.fit(val=DataLoader(whole, 5, **arguments), test=DataLoader(whole, 5, **arguments))
    (model := own.net()).load_state_dict(run.checkpoint("best")["model_state_dict"])
    expected = functional.cross_entropy(model(x[list(rows)]), y[list(rows)]).item()
    assert run.summary["best"]["val/loss"] == pytest.approx(expected)
    assert run.summary["test"]["test/loss"] == pytest.approx(expected)


@pytest.mark.parametrize("task", tiered([None, nn.CrossEntropyLoss()], quick=[None]))
def test_mixup_trains_and_validation_has_its_own_collate_function(task):
    arguments = {"train": points(), "val": points(21, 1), "batch_size": 16, "task": task}
    arguments |= {"collate": own.mixup, "eval_collate": default_collate}
    run = own.fit(**arguments)
    (model := own.net()).load_state_dict(run.weights)
    outputs, labels = model(points(21, 1).tensors[0]), points(21, 1).tensors[1]
    last = run.summary["last"]
    assert last["val/loss"] == pytest.approx(functional.cross_entropy(outputs, labels).item())
    assert last["val/accuracy"] == pytest.approx((outputs.argmax(1) == labels).float().mean())
    assert (
        not_verified(run) == {} and "in validation too" not in (run.path / "rank0.log").read_text()
    )
    parts = own.fit(folder="parts", settings={"trainer.micro_batch_size": 3}, **arguments)
    assert largest_difference(parts.weights, run.weights) < 1e-6


@pytest.mark.slow
def test_without_eval_collate_the_banner_says_that_validation_is_mixed():
    arguments = {"train": points(45), "val": points(21, 1), "batch_size": 16}
    run = own.fit(collate=own.mixup, task=nn.CrossEntropyLoss(), **arguments)
    log = (run.path / "rank0.log").read_text()
    assert "draws random numbers, in validation too" in log and "filled up" in log


@pytest.mark.slow
def test_under_data_custom_the_commands_take_loaders(train, refused, resume, cli, at_step):
    words = ["data._target_=support.own_recipe.loaders", "model._target_=support.own_recipe.net"]
    words += ["trainer.epochs=2", "+data.batch_size=10"]
    run = train(*words, report=True)
    assert "8 updates (2 epochs, batch 10)" in run.output and run.summary["test"] == {}
    at_step(3)
    assert_same_run(resume(train(*words, expect=75)), run)
    assert f"{run.summary['best']['val/loss']:.4g}" in cli("evaluate", run.path, "--split", "val")
    assert train(*words, "debug=overfit", "trainer.max_steps=3").summary["step"] == 3
    for key in ("trainer.batch_size=64", "data.shuffle=true", "data.sampler=balanced"):
        assert "is a DataLoader" in refused(*words, key)
    assert "Nothing is cut from a DataLoader" in refused(*words, "data.test_fraction=0.1")


class Unseeded(data.Sampler):
    def __iter__(self):
        return iter(np.random.default_rng().permutation(48))


def distributed(**more):
    sampler = data.DistributedSampler(points(), 2, 0)
    return DataLoader(points(), batch_sampler=data.BatchSampler(sampler, 4, False), **more)


class Growing(own.Rows):
    def set_epoch(self, epoch):
        self.x = self.x[: 48 - epoch]


MISTAKES = {
    "DistributedSampler.*shuffle=True": lambda: {"train": distributed()},
    "another order each time": lambda: {"train": DataLoader(points(), 4, sampler=Unseeded())},
    "gives no batch": lambda: {"train": DataLoader(points(), 64, drop_last=True)},
    "the item 48 of a dataset of 48": lambda: {"train": DataLoader(points(), sampler=[1, 48])},
    "as batch_sampler": lambda: {"train": DataLoader(points(), None, sampler=[[1, 2]])},
    "trainer.batch_size=64 doesn't apply": lambda: {"batch_size": 64},
    "collate names another": lambda: {
        "train": DataLoader(points(), 4, collate_fn=own.mixup),
        "collate": default_collate,
    },
    "changed the dataset's length": lambda: {"train": Growing()},
}


@pytest.mark.parametrize("words", tiered(MISTAKES, quick=list(MISTAKES)[:3]))
def test_mistakes(words):
    with pytest.raises(UsageError, match=words):
        own.fit(**MISTAKES[words]())


@pytest.mark.slow
def test_a_sampler_that_training_steers_is_refused_and_so_is_another_on_resume():
    def weighted(power):
        sampler = data.WeightedRandomSampler(torch.arange(48.0) ** power, 48)
        return DataLoader(points(), 16, sampler=sampler)

    mining, loader = own.Plain(), weighted(1)
    mining.sampler = loader.sampler
    with pytest.raises(UsageError, match="sampler is tied to the model or the task"):
        own.fit(train=loader, task=mining)
    own.fit(train=weighted(1), stop_at=2)
    with pytest.raises(UsageError, match=r"data has changed.*its order"):
        own.fit(train=weighted(2))
