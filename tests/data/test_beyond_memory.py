"""Shards, mixtures, images on demand, and a dataset too large for an array of its order."""

import json
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats

from support import assert_same_run, streams
from truestep.config.schema import parse_config
from truestep.data.samplers import MixtureSampler, Permutation
from truestep.data.splits import SplitPlan
from truestep.errors import UsageError
from truestep.run.components import load_data
from truestep.run.loaders import training_sampler

GPT = ("model=gpt", "model.depth=1", "model.width=8", "model.heads=2", "data.context=4")
TEXT = ("data=text", *GPT, "trainer.batch_size=8", "trainer.max_steps=6")


def write_tokens(path, low, size):
    Path(path).parent.mkdir(exist_ok=True)
    tokens = np.random.default_rng(low).integers(low, low + 5, size).astype("u2")
    tokens.tofile(path)
    return tokens


def write_images():
    generator = np.random.default_rng(0)
    for number in range(30):
        Path(f"images/{number % 2}").mkdir(parents=True, exist_ok=True)
        pixels = generator.integers(256, size=(8, 6, 3), dtype="u1")
        Image.fromarray(pixels).save(f"images/{number % 2}/{number}é.png")


def load_text(**keys):
    return load_data(parse_config({"data": {"name": "text", "context": 4, **keys}, "model": "gpt"}))


def same_training(a, b):
    assert a.lines == b.lines
    assert all(a.weights[key].equal(b.weights[key]) for key in a.weights)


@pytest.mark.parametrize("suffix", ["bin", "npy", "txt"])
def test_shards_give_the_batches_of_the_file_that_they_make_together(suffix):
    tokens = np.random.default_rng(0).integers(0, 20, 400).astype("u2")
    Path("shards").mkdir()
    names = ["whole", "shards/a", "shards/b", "shards/c"]
    for name, own in zip(names, [tokens, *np.split(tokens, [3, 250])], strict=True):
        if suffix == "txt":
            Path(f"{name}.txt").write_text("".join(chr(97 + token) for token in own))
        else:
            (np.save if suffix == "npy" else lambda f, a: a.tofile(f))(f"{name}.{suffix}", own)
    sharded, whole = (load_text(path=f"{path}.{suffix}") for path in ("shards/*", "whole"))
    assert (sharded.spec.outputs, sharded.spec.has_lazy_order) == (20, whole.spec.has_lazy_order)
    assert sharded.splits.keys() == whole.splits.keys() and "3 shards" in sharded.notes[-1]
    for split, expected in whole.splits.items():
        ours, theirs = (
            one.fetch(torch.arange(len(one)), 3) for one in (sharded.splits[split], expected)
        )
        assert ours.inputs.equal(theirs.inputs) and ours.targets.equal(theirs.targets)


@pytest.mark.slow
def test_a_mixture_resumes_scores_each_source_and_notices_a_changed_shard(
    train, resume, at_step, cli
):
    for path, low, size in (("web/0.bin", 0, 300), ("web/1.bin", 1, 200), ("code.bin", 10, 170)):
        write_tokens(path, low, size)
    common = (*TEXT, "data.path=[web/*.bin,code.bin]", "data.weights=[3,1]")
    common += ("trainer.monitor=val_code/loss", "trainer.eval_every=2")
    whole = train(*common, report=True)
    at_step(3)
    assert_same_run(resume(train(*common, "data.num_workers=1", expect=75)), whole)

    best = whole.summary["best"]
    np.fromfile("code.bin", "u2")[153:].tofile("tail.bin")
    alone = json.loads(cli("evaluate", whole.path, "--data=tail.bin", "--json"))
    assert best["val_code/loss"] == pytest.approx(alone["test/loss"])
    assert best["val/loss"] == pytest.approx(
        (49 * best["val_web/loss"] + 16 * best["val_code/loss"]) / 65
    )
    for split in ("val", "val_web"):
        again = json.loads(cli("evaluate", whole.path, f"--split={split}", "--json"))
        assert again[f"{split}/loss"] == pytest.approx(best[f"{split}/loss"])
    write_tokens("web/2.bin", 0, 10)
    assert "The data has changed" in resume(whole, "trainer.max_steps=9", expect=2).output


def test_a_mixture_draws_in_the_ratio_of_its_weights_whatever_the_sizes():
    write_tokens("a.bin", 0, 500), write_tokens("b.bin", 10, 9000)
    keys = {"name": "text", "path": ["a.bin", "b.bin"], "weights": [3, 1], "context": 4}
    config = parse_config({"data": keys, "model": "gpt", "trainer": {"batch_size": 10}})
    data = load_data(config)
    batches = zip(range(200), training_sampler(config, data), strict=False)
    inputs = torch.cat([data.splits["train"].fetch(b.ids, b.seed).inputs for _, b in batches])
    is_first = inputs < 10
    assert (is_first.all(1) == is_first.any(1)).all()
    assert is_first.float().mean() == pytest.approx(0.75, abs=1e-3)


def test_each_source_gives_all_that_it_has_before_it_repeats_and_any_step_is_at_hand():
    order = MixtureSampler([7, 50, 9, 20], [0.5, 0.001, 0, 0.2], True, 0)
    ids = torch.cat([order.ids(epoch, 0, 86) for epoch in range(100)])
    shares = np.histogram(ids, [0, 7, 57, 66, 86])[0] / len(ids)
    np.testing.assert_allclose(shares, np.array([0.5, 0.001, 0, 0.2]) / 0.701, atol=3e-4)
    laps = ids[ids < 7][:70].view(10, 7)
    assert (laps.sort().values == torch.arange(7)).all() and len(laps.unique(dim=0)) > 5
    assert order.ids(99, 80, 86).equal(ids[-6:]) and len(order.ids(10**9, 0, 8)) == 8


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"path": "nothing/*.bin"}, "no file matches"),
        ({"path": "*.bin", "val_path": "a.bin"}, "a.bin is held out (data.val_path), but would be"),
        ({"path": ["a.bin", "b.txt"]}, "both token ids (a.bin) and text (b.txt)"),
        ({"path": ["a.bin", "a.bin"], "weights": [1]}, "a weight for each of the 2"),
        ({"path": "a.bin", "folds": 2, "fold": 0}, "doesn't apply to text"),
    ],
)
def test_a_mistaken_corpus_is_refused(keys, words):
    write_tokens("a.bin", 0, 99)
    Path("b.txt").write_text("abc" * 30)
    with pytest.raises(UsageError, match=re.escape(words)):
        load_text(**keys)


@pytest.mark.parametrize("size", [1, 2, 5, 64, 1000, 4097])
def test_a_lazy_permutation_is_one(size):
    assert sorted(Permutation(size, 1)[np.arange(size)]) == list(range(size))


def test_and_it_looks_random():
    values = Permutation(10**9, 0)[np.arange(20_000)]
    assert stats.kstest(values / 1e9, "uniform").pvalue > 0.01
    assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 0.03
    assert min(Counter(values % 3).values()) > 6400


def test_lazy_splits_and_folds_share_out_every_row_once():
    plans = [SplitPlan(0.2, 0.1, 0, 3, fold) for fold in range(3)]
    cuts = [
        {n: rows[np.arange(len(rows))] for n, rows in plan.cut_lazily(103).items()}
        for plan in plans
    ]
    for cut in cuts:
        assert sorted(np.concatenate(list(cut.values()))) == list(range(103))
    assert sorted(np.concatenate([cuts[0]["test"], *(cut["val"] for cut in cuts)])) == list(
        range(103)
    )


def test_images_on_demand_are_those_in_memory(monkeypatch):
    write_images()
    config = parse_config({"data": {"name": "images", "path": "images"}})
    in_memory = load_data(config).splits["train"]
    monkeypatch.setattr("truestep.data.image_folders.MOST_HELD", 100)
    on_demand, ids = load_data(config).splits["train"], torch.arange(len(in_memory))
    assert in_memory.in_memory and not on_demand.in_memory
    assert on_demand.fetch(ids, 0).inputs.equal(in_memory.fetch(ids, 0).inputs)


@pytest.mark.slow
def test_a_billion_items_need_no_array(train, resume, at_step, monkeypatch):
    monkeypatch.setattr("truestep.data.dataset_splits.MOST_HELD_OUT", 50)
    monkeypatch.setattr("truestep.data.labels.SAMPLED", 100)
    common = ("data._target_=support.streams.Billion", "model.width=4", "trainer.max_steps=6")
    streams.READS.clear()
    whole = train(*common, report=True)
    assert "999,999,900 train, 50 val, 50 test" in whole.output and len(streams.READS) < 5000
    assert not (whole.path / "split.npz").exists()
    at_step(3)
    assert_same_run(resume(train(*common, expect=75)), whole)


@pytest.mark.slow
def test_images_on_demand_train_as_those_in_memory(train, resume, at_step, cli, monkeypatch):
    write_images()
    common = ("data=images", "data.path=images", "data.flip=true", "model=cnn", "model.width=4")
    common += ("trainer.checks=false",)
    common += ("model.channels=[2]", "trainer.batch_size=8", "trainer.epochs=3")
    held = train(*common)
    cli("predict", held.path, "images", "--out=held.csv")
    at_step(4)
    began_in_memory = train(*common, expect=75)

    monkeypatch.setattr("truestep.data.image_folders.MOST_HELD", 100)
    assert_same_run(resume(began_in_memory), held)
    at_step(4)
    on_demand = resume(train(*common, expect=75))
    assert "decoded batch by batch, in" in on_demand.output
    same_training(on_demand, held)
    cli("predict", on_demand.path, "images", "--out=on_demand.csv")
    assert Path("on_demand.csv").read_text() == Path("held.csv").read_text()
    Image.new("RGB", (6, 8)).save("images/0/0é.png")
    assert "The data has changed" in resume(on_demand, "trainer.epochs=4", expect=2).output
    Path("images/0/0é.png").write_bytes(b"no image")
    assert "0é.png" in train(*common, expect=2).output
