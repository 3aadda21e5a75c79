import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from support import TINY, make_npz, own, parts
from support.tables import HEADER, birds, write, write_clean
from truestep.models.gpt import GPT, GPTConfig


@pytest.fixture
def on_birds(train):
    data = ("data=csv", f"data.path={write_clean('birds.csv')}", "data.target=species")
    return train(*data, "model.dropout=0.5", "trainer.ema_decay=0.8", "trainer.epochs=15")


def rows_of(path):
    with Path(path).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_evaluate_reproduces_the_logged_scores_after_a_move(on_birds, cli):
    summary = on_birds.summary
    shutil.move(on_birds.path, "moved")

    def scores(*flags):
        return json.loads(cli("evaluate", "moved", "--json", *flags))

    assert scores().items() <= summary["best"].items() and "val/accuracy" in scores()
    assert scores("--checkpoint", "last").items() <= summary["last"].items()
    assert scores("--split", "test") == summary["test"]
    write("new.csv", [birds()[row] for row in np.load("moved/split.npz")["test"]], delimiter=";")
    write("birds.csv", birds(91))
    assert "has changed" in cli("evaluate", "moved", expect=2)
    Path("birds.csv").unlink()
    assert "--data" in cli("evaluate", "moved", expect=2)
    assert scores("--data", "new.csv") == pytest.approx(summary["test"])


def test_predict_takes_raw_rows_and_repeats(on_birds, cli):
    cli("predict", on_birds.path, "birds.csv", "--out", "first.csv")
    Path("birds.csv").unlink()
    write(
        "raw.csv",
        [["x", *row[:0:-1]] for row in birds()],
        ["Extra", *map(str.upper, HEADER[:0:-1])],
    )
    cli("predict", on_birds.path, "raw.csv", "--out", "second.csv")
    cli("predict", on_birds.path, "raw.csv", "--out", "raw.npy")
    predicted = rows_of("first.csv")
    assert predicted == rows_of("second.csv")
    right = np.array(
        [row["prediction"] == bird[0] for row, bird in zip(predicted, birds(), strict=True)]
    )
    assert (
        right[np.load(on_birds.path / "split.npz")["val"]].mean()
        == on_birds.summary["best"]["val/accuracy"]
    )
    chances = [
        [float(row[f"probability_{label}"]) for label in on_birds.checkpoint()["label_map"]]
        for row in predicted
    ]
    np.testing.assert_allclose(chances, torch.from_numpy(np.load("raw.npy")).softmax(1), atol=1e-6)

    write("one.csv", birds()[4:5])
    cli("predict", on_birds.path, "one.csv", "--out", "one.npy")
    np.testing.assert_allclose(np.load("one.npy"), np.load("raw.npy")[4:5], atol=1e-5)


def test_predicts_mistakes(on_birds, cli):
    write("short.csv", [row[:3] for row in birds()], HEADER[:3])
    assert "no column 'mass'" in cli(
        "predict", on_birds.path, "short.csv", "--out", "a.csv", expect=2
    )
    assert "overwrite" in cli("predict", on_birds.path, "birds.csv", "--out", "birds.csv", expect=2)
    assert ".csv" in cli("predict", on_birds.path, "birds.csv", "--out", "a.xlsx", expect=2)
    assert "hidden.1.0, " in cli(
        "predict", on_birds.path, "birds.csv", "--out", "a.npy", "--layer", "x", expect=2
    )
    assert "not a run folder" in cli("predict", "nowhere", "birds.csv", "--out", "a.csv", expect=2)
    assert not list(Path().glob("a.*"))


def test_a_layers_activations(train, cli):
    data, arrays = make_npz("data.npz")
    run = train(*data, *own("model", "plain"), "trainer.epochs=1")
    np.save("x.npy", arrays["x_train"])
    cli("predict", run.path, "x.npy", "--out", "hidden.npy", "--layer", "2")
    expected = torch.tanh(arrays["x_train"] @ run.weights["0.weight"].T + run.weights["0.bias"])
    np.testing.assert_allclose(np.load("hidden.npy"), expected, atol=1e-6)
    np.save("x.npy", np.zeros((3, 4)))
    assert "has shape (4,)" in cli("predict", run.path, "x.npy", "--out", "a.csv", expect=2)


def load_exported(path):
    if path.endswith("onnx"):
        session = onnxruntime.InferenceSession(path)
        return lambda x: torch.from_numpy(
            session.run(None, {session.get_inputs()[0].name: x.numpy()})[0]
        )
    return torch.export.load(path).module() if path.endswith("pt2") else torch.jit.load(path)


FORMATS = ["pt2", "torchscript", "onnx"]


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    "model",
    [
        "model=mlp model.norm=batch model.dropout=0.5",
        pytest.param("model=binary_mlp", marks=pytest.mark.slow),
        pytest.param("model=cnn", marks=pytest.mark.slow),
    ],
)
def test_an_exported_model_gives_predicts_outputs(train, cli, kind, model):
    x = np.random.default_rng(0).normal(size=(40, 1, 6, 6)).astype("f4")
    np.savez("data.npz", x=x, y=np.arange(40) % 3)
    run = train(
        "data=npz",
        "data.path=data.npz",
        *model.split(),
        "trainer.epochs=3",
        "trainer.ema_decay=0.5",
    )
    cli("predict", run.path, "data.npz", "--out", "outputs.npy")
    Path("data.npz").unlink()
    output = cli("export", run.path, "--format", kind, "--out", f"model.{kind}")
    assert len(output.splitlines()) == 2
    exported = load_exported(f"model.{kind}")(torch.from_numpy(x)).detach()
    np.testing.assert_allclose(exported, np.load("outputs.npy"), atol=1e-5)
    assert json.loads(Path(f"model.{kind}.json").read_text())["label_map"] == ["0", "1", "2"]


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.slow
def test_an_exported_transformer_takes_any_batch_and_length(train, cli, kind):
    Path("text.txt").write_text("abcde" * 100)
    sizes = (
        "model.depth=1",
        "model.width=16",
        "data.context=8",
        "trainer.batch_size=1",
        "trainer.max_steps=3",
    )
    run = train("data=text", "data.path=text.txt", "model=gpt", *sizes)
    cli("export", run.path, "--format", kind, "--out", f"model.{kind}")
    eager = GPT(GPTConfig(name="gpt", depth=1, width=16), 8, 5).eval()
    eager.load_state_dict(run.checkpoint("best")["model_state_dict"])
    for shape in ((1, 8), (3, 8), (3, 5)):
        ids = torch.randint(0, 5, shape)
        torch.testing.assert_close(
            load_exported(f"model.{kind}")(ids), eager(ids), atol=1e-5, rtol=1e-4
        )


def test_keyword_models_export_and_predict(train, cli):
    data = (*own("data", "sequences"), "data.collate=support.parts.pad")
    run = train(*data, *own("model", "Tagger"), "trainer.epochs=1")
    eager, tokens = parts.Tagger(), torch.randint(1, 7, (3, 4))
    eager.load_state_dict(run.weights)
    cli("export", run.path, "--format", "torchscript", "--out", "model.pt")
    torch.testing.assert_close(torch.jit.load("model.pt")(tokens), eager(tokens)["logits"])
    np.save("tokens.npy", tokens)
    cli("predict", run.path, "tokens.npy", "--out", "logits.npy")
    np.testing.assert_allclose(np.load("logits.npy"), eager(tokens)["logits"].detach(), atol=1e-6)


@pytest.mark.slow
def test_exported_files_run_without_truestep(train, cli):
    run = train(*TINY, "model=binary_mlp")
    for kind in FORMATS[:2]:
        cli("export", run.path, "--format", kind, "--out", f"model.{kind}")
    program = (
        "import sys, torch; sys.modules['truestep'] = None; x = torch.randn(5, 2); "
        "print(torch.allclose(torch.export.load('model.pt2').module()(x), "
        "torch.jit.load('model.torchscript')(x)))"
    )
    assert (
        subprocess.check_output([sys.executable, "-W", "ignore", "-c", program], text=True)
        == "True\n"
    )


class KnowsItsBatchSize(nn.Linear):
    def forward(self, x):
        return super().forward(x) * float(np.sqrt(len(x)))


@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_that_differs_is_not_written(train, cli, monkeypatch, kind):
    monkeypatch.setattr(parts, "Sized", KnowsItsBatchSize, raising=False)
    run = train(*own("model", "Sized"), "trainer.max_steps=1")
    assert "batch size" in cli("export", run.path, "--format", kind, "--out", "model.out", expect=2)
    assert not list(Path().glob("model*"))
