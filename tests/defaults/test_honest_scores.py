"""No split that truestep cuts leaks, and old weights meet no other code or data unasked."""

import datetime
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import metrics
from torch import nn
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

import truestep
from support import TINY, Run, assert_same_run, tables
from support import checkout as user_files
from support.short_runs import fit, linear, points
from truestep.config.schema import parse_config
from truestep.engine import evaluation
from truestep.run.components import load_data
from truestep.tasks.classification import Classification
from truestep.utils.tensors import tensors_in

RANDOM = np.random.default_rng(0)
X, LABELS = RANDOM.normal(size=(60, 4)).round(3).astype("f4"), RANDOM.integers(2, size=60)
ORIGINALS = RANDOM.permutation(np.tile(np.arange(60), 3))
DAYS = [datetime.date(2020, 1, 1) + datetime.timedelta(day) for day in range(240)]
QUIET = {"report": False, "device": "cpu"}


def load(**data):
    return load_data(parse_config({"data": data}))


def load_table(**columns):
    tables.write_columns("table.csv", **columns)
    return load(name="csv", path="table.csv", target="y")


def assert_copies_are_together(rows, originals=ORIGINALS):
    by_split = [set(originals[own]) for own in rows.values()]
    assert len(by_split) == 3 and sum(map(len, by_split)) == len(set(originals))


def test_copied_rows_stay_in_one_split_whatever_their_identifiers():
    columns = dict(zip("abcd", X[ORIGINALS].T, strict=True))
    names = [f"row{number}" for number in range(180)]
    data = load_table(id=range(180), name=names, **columns, y=LABELS[ORIGINALS])
    assert_copies_are_together(data.rows)
    assert "copies of other examples: 120" in "".join(data.notes)


def test_so_do_copied_arrays_in_folds():
    np.savez("data.npz", x=X[ORIGINALS], y=LABELS[ORIGINALS])
    assert_copies_are_together(load(name="npz", path="data.npz", folds=3, fold=1).rows)


@pytest.mark.parametrize("most_held", [0, 2**28])
def test_so_do_copied_images(monkeypatch, most_held):
    monkeypatch.setattr("truestep.data.image_folders.MOST_HELD", most_held)
    pixels = RANDOM.integers(256, size=(20, 6, 6), dtype="u1")
    for number in range(40):
        (folder := Path("images", "ab"[number // 20])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[number // 2]).save(folder / f"{number:02}.png")
    assert_copies_are_together(load(name="images", path="images").rows, np.arange(40) // 2)


class Held(Dataset):
    """Holds its examples in attributes, and adds noise from a generator without a seed."""

    def __init__(self, x, y):
        self.rows, self.answers, self.noise = np.array(x), list(map(int, y)), random.Random()

    def __len__(self):
        return len(self.answers)

    def __getitem__(self, index):
        return torch.tensor(self.rows[index]) + self.noise.random() / 99, self.answers[index]


KINDS = {
    "tensors": lambda x, y: TensorDataset(torch.tensor(x), torch.tensor(y)),
    "a list": lambda x, y: [(torch.tensor(a), int(b)) for a, b in zip(x, y, strict=True)],
    "attributes": Held,
    "a subset": lambda x, y: Subset(Held(x, y), range(len(y))),
    "joined": lambda x, y: ConcatDataset([Held(x[:90], y[:90]), Held(x[90:], y[90:])]),
}


def fit_and_cut(data, **more):
    settings = QUIET | {"trainer.checks": False} | more.pop("settings", {})
    return Run(truestep.fit(linear(), data, epochs=1, settings=settings, **more).folder)


@pytest.mark.parametrize("kind", KINDS)
def test_so_do_a_datasets_copies(kind):
    run = fit_and_cut(KINDS[kind](X[ORIGINALS], LABELS[ORIGINALS]))
    assert_copies_are_together(dict(np.load(run.path / "split.npz")))


@pytest.mark.parametrize("kind", KINDS)
def test_one_other_label_in_memory_is_other_data(kind):
    x, y = (tensor.numpy() for tensor in points(400).tensors)
    for _ in range(2):
        fit_and_cut(KINDS[kind](x, y), folder="run")
    y[201] ^= 1
    with pytest.raises(truestep.UsageError, match="data has changed"):
        fit_and_cut(KINDS[kind](x, y), folder="run")


@pytest.mark.parametrize("is_noisy", [False, True])
def test_rows_of_a_few_categories_repeat_by_chance(is_noisy):
    a, b, c = RANDOM.integers(5, size=(3, 600))
    y = (a + b + is_noisy * RANDOM.integers(2, size=600)) % 2
    data = load_table(a=np.array(list("vwxyz"))[a], b=b, c=c, y=y)
    assert "copies" not in "".join(data.notes)
    assert [len(rows) for rows in data.rows.values()] == [420, 90, 90]


def test_a_series_is_refused_until_it_is_ordered_or_allowed(train, refused, sweep, cli):
    walk = RANDOM.normal(size=240).cumsum()
    words = tables.write_columns("table.csv", day=DAYS, x=RANDOM.normal(size=240), y=walk)
    words += ("trainer.max_steps=1",)
    refusal = refused(*words, "trainer.checks=false")
    assert "data.order_by=day" in refusal and "allow=[random_split]" in refusal
    assert "random_split" in sweep(*words, "seed=0,1", expect=2) and not Path("sweep").exists()
    assert not train(*words, "data.order_by=day").summary["warnings"]
    allowed = train(*words, "allow=[random_split]")
    assert allowed.summary["allowed"] == ["random_split"]
    assert "allow=[random_split]" in cli("compare", allowed.path)


@pytest.mark.parametrize("target", ["species", "mass"])
@pytest.mark.parametrize("seasons", [1, 4])
def test_a_table_of_species_that_is_sorted_by_date_is_no_series(target, seasons):
    kinds = np.tile(np.repeat([0, 1, 2], 80 // seasons), seasons)
    bill, flipper, mass = 3 * np.stack([kinds, kinds == 1, kinds]) + RANDOM.normal(size=(3, 240))
    columns = {"species": np.array(list("abc"))[kinds], "mass": mass}
    columns["y"] = columns.pop(target)
    cautions = load_table(date=DAYS, bill=bill, flipper=flipper, **columns).cautions
    assert [caution.name for caution in cautions if caution.name] == []


def test_overlapping_windows_are_not_split_at_random():
    windows = torch.randn(200).cumsum(0).unfold(0, 5, 1)
    data = TensorDataset(windows[:, :4], (windows[:, 4] > 0).long())
    with pytest.raises(truestep.UsageError, match=r"(?s)overlapping windows.*random_split"):
        fit_and_cut(data)
    assert fit(train=data).summary["status"] == "finished"


@pytest.mark.parametrize(
    ("low", "high", "code", "name"),
    [(0, 40, -999, "missing_code"), (18, 90, 999, "missing_code"), (0, 41000, 99999, None)],
)
def test_only_a_clear_code_for_missing_values_is_refused(low, high, code, name):
    values = np.append(RANDOM.integers(low, high, 56), [code] * 4)
    (caution,) = load_table(amount=values, x=X[:, 0], y=LABELS).cautions
    assert caution.name == name and f"data.missing=[{code}]" in caution.fix


def test_a_model_that_looks_ahead_is_refused(refused):
    Path("text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 40)
    words = "data=text data.path=text.txt data.context=12 model._target_=support.patients.Language"
    assert "allow=[target_leak]" in refused(*words.split(), "+model.causal=false")


def test_weights_of_other_classes_are_refused_until_allowed(train, refused):
    def table(names):
        columns = {"a": X[:, 0], "y": np.array(names)[LABELS]}
        return *tables.write_columns("table.csv", **columns), "trainer.max_steps=1"

    source = f"init_from={train(*table(['cat', 'dog'])).path}"
    assert "allow=[other_classes]" in refused(*table(["dog", "fox"]), source)
    train(*table(["dog", "fox"]), source, "allow=[other_classes]")


NET = """import torch
class Net(torch.nn.Linear):
    def forward(self, x):
        return {}super().forward(x)
"""


@pytest.fixture
def edited(checkout, train, at_step):
    """Return a stopped run whose model has been edited since, and one that ran through before."""
    Path("nets.py").write_text(NET.format(""))
    words = ("model._target_=nets.Net", TINY[0], "trainer.epochs=2", "trainer.batch_size=16")
    at_step(8)
    runs = train(*words, expect=75), train(*words)
    Path("nets.py").write_text(NET.format("-"))
    user_files.forget()
    return *runs, words


def test_edited_code_meets_old_weights_only_when_asked(edited, cli, resume):
    stopped, whole, _ = edited
    np.save("x.npy", X[:, :2])
    commands = [["evaluate"], ["predict", "x.npy", "--out=y.npy"]]
    for name, *rest in [*commands, ["export", "--format=pt2", "--out=y.pt2"]]:
        assert "--code saved" in cli(name, whole.path, *rest, expect=2)
    with pytest.raises(truestep.UsageError, match=r'(?s)nets\.py.*code="saved"'):
        truestep.load(whole.path)
    x = torch.tensor(X[:, :2])
    saved, current = (truestep.load(whole.path, code=c).predict(x) for c in ("saved", "current"))
    assert saved.equal(-current)
    assert "code=current" in resume(stopped, expect=2).output
    assert_same_run(resume(stopped, "code=saved"), whole)


def test_a_requeued_job_keeps_its_code(edited, train, monkeypatch):
    stopped, whole, words = edited
    train(*words, folder=stopped.path, expect=2)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    train(*words, "trainer.log_every=5", folder=stopped.path, expect=2)
    assert_same_run(train(*words, folder=stopped.path), whole)


def test_the_doctor_judges_a_tables_own_rows(cli):
    pairs = sorted({(RANDOM.integers(60), f"dish{RANDOM.integers(400)}x") for _ in range(2000)})
    size, dish = zip(*pairs, strict=True)
    words = tables.write_columns("table.csv", size=size, dish=dish, y=RANDOM.random(len(size)))
    assert "also in the training set" not in cli("doctor", *words)
    tables.write_columns("val.csv", size=size[:50], dish=dish[:50], y=RANDOM.random(50))
    assert "50 of 50 validation rows" in cli("doctor", *words, "data.val_path=val.csv", expect=1)


@pytest.mark.parametrize("most", [10**6, 1000])
def test_labels_of_pixels_are_counted_and_auroc_is_left_out_past_its_limit(
    monkeypatch, capsys, most
):
    monkeypatch.setattr(evaluation, "SPARE_VALUES", most)
    images = torch.randn(12, 3, 8, 9)
    data, model = (
        TensorDataset(images, (images + torch.randn_like(images)).argmax(1)),
        nn.Conv2d(3, 3, 1),
    )
    best = fit(lambda: model, {"trainer.eval_batch_size": 5}, train=data, val=data).summary["best"]
    chances = model(images).detach().double().softmax(1).movedim(1, -1).flatten(0, 2)
    labels, guesses = data.tensors[1].flatten(), chances.argmax(1)
    assert best["val/accuracy"] == pytest.approx(metrics.accuracy_score(labels, guesses))
    assert best["val/f1"] == pytest.approx(metrics.f1_score(labels, guesses, average="macro"))
    if most > 1000:
        assert best["val/auroc"] == pytest.approx(
            metrics.roc_auc_score(labels, chances, multi_class="ovr")
        )
    else:
        assert "val/auroc" not in best and capsys.readouterr().out.count("auroc is left out") == 1


def test_what_evaluation_keeps_of_many_classes_does_not_grow_with_the_split():
    task, totals = Classification(), evaluation.Totals()
    for start in range(0, 400, 8):
        batch = truestep.Batch(None, torch.arange(8), torch.arange(start, start + 8))
        totals.add(task, None, torch.randn(8, 3000), batch)
    assert sum(tensor.numel() for tensor in tensors_in(totals)) < 4 * 3000
