"""Folds, time, several targets, balanced classes and further validation sets."""

import csv
import datetime
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import truestep
from support import Run, assert_same_run, make_npz, streams
from truestep.config.schema import parse_config
from truestep.data.samplers import BalancedSampler
from truestep.data.splits import SplitPlan
from truestep.errors import UsageError
from truestep.run.components import load_data

QUICK = ("model.width=8", "trainer.epochs=2")
RANDOM = np.random.default_rng(0)
X, Z = RANDOM.normal(size=(2, 200))
DAYS = [str(datetime.date(2020, 1, 1) + datetime.timedelta(day)) for day in range(200)]
WALK = RANDOM.normal(size=200).cumsum()


def table(target, file="table.csv", **columns):
    with Path(file).open("w", newline="") as out:
        csv.writer(out).writerows([columns, *zip(*columns.values(), strict=True)])
    return "data=csv", f"data.path={file}", f"data.target={target}", *QUICK


def load(target, keys=None, task="auto", **columns):
    """Write a table and read it as a run would, without training."""
    table(target, **columns)
    data = {"name": "csv", "path": "table.csv", "target": target, **(keys or {})}
    return load_data(parse_config({"data": data, "task": task}))


def read(file):
    with Path(file).open(newline="") as lines:
        rows = list(csv.DictReader(lines))
    return {name: [row[name] for row in rows] for name in rows[0]}


def rows_of(run):
    return dict(np.load(run.path / "split.npz"))


@pytest.mark.slow
def test_a_sweep_runs_all_folds_and_counts_them_as_one_run(sweep, cli, train):
    kinds = np.where(X > 0.8, "rare", "usual")
    data = (*table("kind", x=X, z=Z, kind=kinds), "trainer.checks=false")
    output = sweep(*data, "data.folds=4", "optimizer.lr=1e-3,1e-2")
    runs = [Run(path) for path in sorted(Path("sweep").glob("lr-0.01_*"))]
    splits = [rows_of(run) for run in runs]
    test = load("kind", x=X, z=Z, kind=kinds).rows["test"]
    assert sorted(np.concatenate([test, *(own["val"] for own in splits)])) == list(range(200))
    rare = [(kinds[own["val"]] == "rare").sum() for own in splits]
    assert max(rare) - min(rare) <= 1 and all(np.array_equal(own["test"], test) for own in splits)
    for run, own in zip(runs, splits, strict=True):
        fitted = run.checkpoint()["preprocessing"]["encoding"]["features"][0]
        assert fitted["mean"] == pytest.approx(X[own["train"]].mean())

    mean = np.mean([run.summary["best"]["val/loss"] for run in runs])
    assert f"{mean:.4f}" in output and "mean over 4 folds" in output and "only one seed" in output
    assert sorted(read("sweep/sweep.csv")["data.fold"]) == list("00112233")
    compared = json.loads(cli("compare", "sweep", "--format=json"))
    leader, _ = compared["settings"]
    assert (leader["count"], leader["low"], compared["winner"]) == (1, None, None)
    assert leader["mean"] == pytest.approx(mean) and leader["folds"] == 4

    sweep(*data, "data.folds=4", "optimizer.lr=0.03", "data.fold=2")
    assert "lacks folds" in cli("report", "sweep")
    assert json.loads(cli("compare", "sweep", "--format=json"))["settings"][-1]["mean"] is None


@pytest.mark.slow
def test_halving_gives_the_other_folds_to_its_finalists(sweep):
    rates = "optimizer.lr=1e-5,1e-4,1e-3,1e-2"
    common = ("data.points=200", "trainer.checks=false", *QUICK)
    output = sweep(*common, "data.folds=3", rates, "hydra/sweeper=halving")
    trials = read("sweep/sweep.csv")
    pairs = zip(trials["optimizer.lr"], trials["status"], strict=True)
    finished = Counter(rate for rate, status in pairs if status == "finished")
    assert finished["0.01"] == 3 and not finished["1e-05"] and "mean over 3 folds" in output


def test_folds_keep_groups_together_and_classes_even():
    groups = RANDOM.integers(40, size=600)
    labels = (RANDOM.random(600) < 0.1 + 0.5 * (groups % 4 == 0)).astype(int)
    cuts = [
        SplitPlan(0.15, None, 0, 5, fold).cut(600, targets=labels, groups=groups)
        for fold in range(5)
    ]
    parts = [cuts[0]["test"], *(cut["val"] for cut in cuts)]
    assert sorted(np.concatenate(parts)) == list(range(600))
    assert sum(len(set(groups[part])) for part in parts) == 40
    counts = [np.bincount(labels[cut["val"]]) for cut in cuts]
    assert (np.ptp(counts, axis=0) < 0.35 * np.mean(counts, axis=0)).all()


MIXED = {"x": X, "y": Z, "word": list("ab") * 100, "holes": ["", *range(199)], "two": [0, 1] * 100}


@pytest.mark.parametrize(
    ("target", "keys", "words"),
    [
        ("y", {"folds": 3}, "needs data.fold, from 0 to 2"),
        ("y", {"fold": 1}, "needs data.folds"),
        ("y", {"folds": 3, "fold": 3}, "below 3"),
        ("y", {"folds": 500, "fold": 0}, "only 170 examples"),
        ("y", {"folds": 3, "fold": 0, "val_path": "table.csv"}, "brings its own"),
        ("y", {"order_by": "word"}, "holds neither numbers nor dates"),
        ("y", {"order_by": "holes"}, "row 2, column 'holes' is empty"),
        ("y", {"order_by": "two"}, "2 different values"),
        ("y", {"order_by": "x", "group": "word"}, "Leave one out"),
        ("y", {"sampler": "balanced"}, "one class for each example"),
        (["y", "word"], {}, "would be classes"),
        (["y", "Y"], {}, "names a column twice"),
    ],
)
def test_a_protocol_that_cannot_hold_is_refused(target, keys, words):
    with pytest.raises(UsageError, match=words):
        load(target, keys, **MIXED)


def test_a_task_or_monitor_that_the_table_cannot_serve_is_refused(refused):
    assert "needs yes and no" in refused(*table("[two,y]", **MIXED), "task=multilabel")
    message = refused(*table("y", **MIXED), "trainer.monitor=val_other/loss")
    assert "is not measured in this run" in message


@pytest.mark.slow
def test_under_custom_a_plus_makes_an_argument_and_its_lack_a_key_of_ours(train, resume, sweep):
    Path("mine.py").write_text(
        "import json, pathlib, torch\n"
        "def data(fold=None, **others):\n"
        "    pathlib.Path('arguments.json').write_text(json.dumps([fold, others]))\n"
        "    return torch.utils.data.TensorDataset(torch.randn(40, 2), torch.arange(40) // 30)\n"
    )
    common = ("data._target_=mine.data", "trainer.checks=false", *QUICK)
    theirs = train(*common, "+data.fold=7", "+data.sampler=own", "+data.folds=[1]")
    for run in (theirs, resume(theirs, "trainer.epochs=3")):
        assert json.loads(Path("arguments.json").read_text()) == [
            7,
            {"sampler": "own", "folds": [1]},
        ]
        assert "fold 7" not in run.output
    both = train(*common, "+data.fold=7", "data.sampler=balanced")
    assert "drawn equally often" in resume(both, "trainer.epochs=3").output
    assert json.loads(Path("arguments.json").read_text()) == [7, {}]
    assert "mean over 2 folds" in sweep(*common, "data.folds=2")
    assert json.loads(Path("arguments.json").read_text()) == [None, {}]


@pytest.mark.parametrize(
    "times",
    [
        DAYS,
        np.arange(200) // 7,
        [f"{2000 + n // 12}-{n % 12 + 1}" for n in range(200)],
        [f"{2000 + n // 12}.{n % 12 + 1}" for n in range(200)],
        [f"{n % 12 + 1:02}.{2000 + n // 12}" for n in range(200)],
        [f"{datetime.date(2000 + n // 12, n % 12 + 1, 1):%b %Y}" for n in range(200)],
        2000 + np.arange(200) / 4,
        [f"2021-01-01T00:00:00.{n:03}" for n in range(200)],
    ],
    ids=["dates", "ties", "2000-1", "2000.10", "01.2000", "Jan 2000", "2000.75", "milliseconds"],
)
def test_validation_comes_after_training_and_test_after_that(times):
    order = RANDOM.permutation(200)
    data = load("y", {"order_by": "when"}, when=np.array(times)[order], x=X, y=WALK[order])
    train, val, test = (order[data.rows[split]] for split in ("train", "val", "test"))
    assert max(train) < min(val) and max(val) < min(test) and 25 <= len(val) <= 35
    assert times[max(train)] != times[min(val)] and not data.cautions


def test_an_order_that_may_not_be_that_of_time_is_named():
    def caution(when, **keys):
        (only,) = load("y", {"order_by": "when", **keys}, when=when, x=X, y=WALK).cautions
        return f"{only.place}: {only.evidence}"

    days = [datetime.date(2020, 12, 1) + datetime.timedelta(n) for n in range(200)]
    with pytest.raises(UsageError, match="end in their year"):
        caution([f"{day:%d%m%Y}" for day in days])
    night = [f"{(22 + n // 60) % 24}:{n % 60:02}" for n in range(200)]
    assert "row 122, column 'when': The times of day begin again" in caution(night)
    table("y", "later.csv", when=np.arange(200) + 190, x=X, y=WALK)
    overlap = caution(np.arange(200) + 30, val_fraction=0.0, test_path="later.csv")
    assert "39 of its rows come before the end of training" in overlap


def test_a_group_is_one_however_it_is_spelled_and_rows_without_one_are_counted():
    sites = [f"{'Ss'[n % 2]}ite {n // 10}" if n < 190 else "" for n in range(200)]
    data = load("y", {"group": "site"}, site=sites, x=X, y=WALK)
    found = [set(rows[rows < 190] // 10) for rows in data.rows.values()]
    assert sum(map(len, found)) == 19 and "Rows without a group: 10." in data.cautions[0].evidence


def test_minus_one_is_no_answer_where_training_had_zero(train, cli):
    run = train(*table("[a,b]", x=X, a=np.arange(200) % 2, b=np.arange(200) // 100))
    table("[a,b]", "new.csv", x=[1, 2], a=[1, -1], b=[0, 1])
    assert "row 3, column 'a' holds '-1'" in cli("evaluate", run.path, "--data=new.csv", expect=2)


@pytest.mark.parametrize(("width", "label"), [(4, 0), (5, 7)])
def test_a_held_out_set_that_the_model_cannot_take_is_named_before_training(width, label):
    good = TensorDataset(torch.randn(30, 5), torch.arange(30) % 3)
    bad = TensorDataset(torch.randn(9, width), torch.full((9,), label))
    with pytest.raises(UsageError, match=r"the val_far split.*can't be evaluated"):
        truestep.fit(nn.Linear(5, 3), good, {"val": good, "val_far": bad})


def test_folds_in_time_train_on_all_that_came_before():
    cuts = [SplitPlan(0.2, None, 0, 3, fold).cut_by_time(np.arange(100)) for fold in range(3)]
    spans = [[(rows[0], rows[-1]) for rows in cut.values()] for cut in cuts]
    assert spans == [[(0, end - 1), (end, end + 19), (80, 99)] for end in (20, 40, 60)]


def test_each_split_gets_a_moment_while_there_are_enough():
    cut = SplitPlan(0.15, None, 0).cut_by_time(np.repeat([7, 8, 9], 10))
    assert [rows.tolist() for rows in cut.values()] == np.arange(30).reshape(3, 10).tolist()


SHUFFLED = RANDOM.permutation(200)
SERIES = {
    "dates": {"day": DAYS, "x": X, "y": WALK},
    "shuffled dates": {"day": np.array(DAYS)[SHUFFLED], "x": X, "y": WALK[SHUFFLED]},
    "a counter": {"t": range(200), "x": X, "y": WALK},
    "classes": {"day": DAYS, "x": X, "y": np.where(np.median(WALK) < WALK, "up", "down")},
    "no column of time": {"x": X, "z": Z, "y": WALK},
}
NO_SERIES = {
    "dates that say nothing": {"day": DAYS, "x": X, "y": X + Z},
    "sorted by the target": {"x": X, "z": Z, "y": np.sort(WALK)},
    "sorted by class": {"x": X, "z": Z, "y": np.repeat(list("ab"), 100)},
    "sorted by a category": {
        "kind": np.repeat(list("abcd"), 50),
        "y": np.repeat([0, 9, 3, 20], 50) + Z,
    },
    "a curve": {"x": np.linspace(0, 9, 200), "y": np.sin(np.linspace(0, 9, 200))},
    "a duration": {"trip_time": 9 + X, "z": Z, "y": X + Z / 9},
}


@pytest.mark.parametrize("name", [*SERIES, *NO_SERIES])
def test_a_series_that_is_split_at_random_is_named(name):
    cautions = load("y", **(SERIES | NO_SERIES)[name]).cautions
    assert [one.name for one in cautions] == ["random_split"] * (name in SERIES)


def test_the_doctor_shows_what_the_reader_finds(cli):
    data = table("y", **SERIES["dates"])
    assert "--allow random_split" in cli("doctor", *data, expect=1)
    assert "a series in time" in cli("doctor", *data, "--allow", "random_split")


@pytest.mark.slow
def test_several_targets_are_each_standardised_and_scored(train, cli):
    targets = {"big": 1e4 * X + 5e4, "error": Z / 100}
    run = train(
        *table("[big,error]", x=X, z=Z, **targets), "trainer.monitor=val/r2_error", report=True
    )
    cli("predict", run.path, "table.csv", "--out=out.csv")
    rows, scores = rows_of(run), run.summary["test"]
    stored = run.checkpoint()["preprocessing"]
    for index, (name, values) in enumerate(targets.items()):
        assert stored["target_std"][index] == pytest.approx(values[rows["train"]].std())
        pair = values[rows["test"]], np.float64(read("out.csv")[f"prediction_{name}"])[rows["test"]]
        references = {
            "rmse": metrics.root_mean_squared_error,
            "mae": metrics.mean_absolute_error,
            "r2": metrics.r2_score,
        }
        for key, reference in references.items():
            assert scores[f"test/{key}_{name}"] == pytest.approx(reference(*pair), rel=1e-4)
    assert run.summary["monitor_mode"] == "max"
    assert (run.path / "predicted_against_actual_2.png").exists()
    again = json.loads(cli("evaluate", run.path, "--data=table.csv", "--json"))
    assert again.keys() == scores.keys()


@pytest.mark.parametrize(
    "source", [pytest.param("table", marks=pytest.mark.slow), "arrays", "dataset"]
)
def test_multilabel_scores_are_scikit_learns(train, cli, source):
    inputs, answers = np.stack([X, Z], 1).astype("f4"), np.stack([X > 0, Z > 1, X + Z > 0.5], 1)
    names, settings = ["0", "1", "2"], ("task=multilabel", "trainer.eval_batch_size=7", *QUICK)
    if source == "table":
        words = {
            "a": np.where(answers[:, 0], "Yes", "No"),
            "b": answers[:, 1] * 1,
            "c": answers[:, 2],
        }
        run, names = train(*table("[a,b,c]", x=X, z=Z, **words), report=True), list(words)
        cli("predict", run.path, "table.csv", "--out=out.csv")
        assert set(read("out.csv")["prediction_a"]) == {"Yes", "No"}
    elif source == "arrays":
        np.savez("data.npz", x=inputs, y=answers * 1)
        run = train("data=npz", "data.path=data.npz", *settings)
        cli("predict", run.path, "data.npz", "--out=out.csv")
    if source == "dataset":
        model, data = nn.Linear(2, 3), TensorDataset(torch.tensor(inputs), torch.tensor(answers))
        settings = {"task": "multilabel", "report": False}
        run = Run(truestep.fit(model, data, epochs=2, settings=settings).folder)
        chances = model(torch.tensor(inputs)).sigmoid().detach().numpy()
    else:
        chances = np.float64([read("out.csv")[f"probability_{name}"] for name in names]).T
    actual, chances = (values[rows_of(run)["test"]] for values in (answers, chances))
    assert run.summary["test"] == pytest.approx(
        {
            "test/loss": metrics.log_loss(actual.ravel(), chances.ravel()),
            "test/accuracy": 1 - metrics.hamming_loss(actual, chances > 0.5),
            "test/f1": metrics.f1_score(actual, chances > 0.5, average="macro", zero_division=0),
            "test/auroc": metrics.roc_auc_score(actual, chances),
        },
        rel=1e-4,
    )


@pytest.mark.parametrize("stray", ["2", "-9", "maybe"])
def test_a_stray_among_yes_and_no_is_named_and_does_not_change_the_task(stray):
    columns = {"x": X, "a": (X > 0) * 1, "b": [*(Z[:150] > 0) * 1, stray, *(Z[151:] > 0) * 1]}
    with pytest.raises(UsageError, match=f"row 152.*{stray!r}"):
        load(["a", "b"], **columns)
    assert load(["a", "b"], {"missing": [stray]}, **columns).spec.task == "multilabel"
    if stray != "maybe":
        assert load(["a", "b"], task="regression", **columns).spec.task == "regression"


def test_counts_beside_yes_and_no_are_amounts():
    data = load(["a", "b"], x=X, a=(X > 0) * 1, b=np.abs(Z).round().astype(int))
    assert data.spec.task == "regression"


def test_the_balanced_sampler_draws_each_class_equally_often_and_resumes(train, resume, at_step):
    labels = np.repeat([0, 1, 2], [90, 24, 6])
    np.savez("data.npz", x=np.stack([np.arange(120), labels], 1).astype("f4"), y=labels)
    common = ("data=npz", "data.path=data.npz", "data.sampler=balanced", "data.val_fraction=0")
    common += ("trainer.batch_size=12", "trainer.checks=false", *QUICK)
    train(*common, "task._target_=support.streams.Noting", "+task.file=seen")
    drawn = np.concatenate(streams.noted("seen"))
    assert np.bincount(labels[drawn]).tolist() == [80, 80, 80]
    assert set(Counter(drawn[:120][drawn[:120] >= 114]).values()) == {6, 7}
    at_step(13)
    assert_same_run(resume(train(*common, expect=75)), train(*common))
    order = BalancedSampler(120, 0, [torch.arange(90), torch.arange(90, 120)])
    assert not order.ids(0, 0, 120).equal(order.ids(1, 0, 120))


@pytest.mark.slow
def test_the_report_scores_each_class_and_names_the_rare_ones(train, cli):
    kinds = np.where(X > 1.2, "稀", "usual")
    data = table("kind", x=X + Z, z=Z / 9 + X**2, kind=kinds)
    run = train(*data, "data.test_fraction=0.4", report=True)
    cli("predict", run.path, "table.csv", "--out=out.csv")
    predicted, test = read("out.csv"), rows_of(run)["test"]
    entries = json.loads((run.path / "details/final.json").read_text())["classes"]
    page = (run.path / "report.html").read_text()
    for entry, name in zip(entries, ["usual", "稀"], strict=True):
        is_own, chances = kinds[test] == name, np.float64(predicted[f"probability_{name}"])[test]
        assert entry["average_precision"] == pytest.approx(
            metrics.average_precision_score(is_own, chances)
        )
        recall = metrics.recall_score(is_own, np.array(predicted["prediction"])[test] == name)
        assert (entry["actual"], entry["right"]) == (is_own.sum(), round(recall * is_own.sum()))
    assert f"too few for its scores to mean much: 稀 ({entries[1]['actual']})." in page
    assert page.count("Key: [1] 稀.") >= 2 and (run.path / "precision_recall.png").exists()


@pytest.mark.slow
def test_further_validation_sets_are_scored_and_can_be_monitored():
    _, arrays = make_npz("data.npz")
    sets = {
        name: TensorDataset(arrays[f"x_{name}"], arrays[f"y_{name}"])
        for name in ("train", "val", "test")
    }
    x, wrong = arrays["x_test"], (arrays["y_test"] + 1) % 3
    val = {"val": sets["val"], "val_wrong": TensorDataset(x, wrong)}
    results = {}
    for monitor in ("val/loss", "val_wrong/loss"):
        torch.manual_seed(0)
        model, settings = nn.Linear(5, 3), {"trainer.monitor": monitor, "scheduler": "constant"}
        settings["report"] = monitor != "val/loss"
        results[monitor] = result = truestep.fit(
            model, sets["train"], val, lr=0.1, settings=settings
        )
        assert result.best["val_wrong/loss"] == pytest.approx(
            functional.cross_entropy(model(x), wrong).item()
        )
        assert result.best[monitor] == min(line[monitor] for line in result.history)
    assert results["val_wrong/loss"].best["step"] < results["val/loss"].best["step"]
    assert "val_wrong, at that step" in (result.folder / "report.html").read_text()
