"""`truestep.load`, against the commands and against the model itself."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import truestep
from support import TINY, parts
from support.tables import write_clean


def test_a_table_gives_a_table_as_the_commands_do(train, cli):
    table = write_clean(Path("birds.csv"))
    trained = train("data=csv", f"data.path={table}", "data.target=species", *TINY[1:])
    cli("predict", trained.path, table, "--out=out.csv", "--device=cpu")
    scores = json.loads(cli("evaluate", trained.path, f"--data={table}", "--json", "--device=cpu"))

    run, frame, expected = truestep.load(trained.path), pd.read_csv(table), pd.read_csv("out.csv")
    assert run.config["data"]["target"] == "species" and not run.model.training
    pd.testing.assert_frame_equal(run.predict(frame[::-1]), expected[::-1], atol=1e-6)
    pd.testing.assert_frame_equal(run.predict(table).to_pandas().astype(expected.dtypes), expected)
    assert run.predict(frame.to_dict("list"))["prediction"] == expected["prediction"].tolist()
    assert run.evaluate(frame) == run.evaluate(table) == scores
    with pytest.raises(truestep.UsageError, match="The table has no column"):
        run.predict(frame.iloc[:, :2])


def test_bytes_are_standardised_as_the_images_were(train, cli):
    images = np.random.default_rng(0).integers(256, size=(40, 6, 6), dtype="u1")
    np.savez("images.npz", x=images, y=np.arange(40) % 2)
    trained = train("data=npz", "data.path=images.npz", *TINY[1:])
    cli("predict", trained.path, "images.npz", "--out=out.npy", "--device=cpu")
    run = truestep.load(trained.path)
    assert np.array_equal(run.predict(images), np.load("out.npy"))
    assert run.predict(torch.from_numpy(images)).equal(run.predict("images.npz"))


X = torch.randn(30, 3, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(X, X.sum(1, keepdim=True))


def net():
    return nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.5), nn.Linear(4, 1))


def fit(model, data=DATA, **more):
    settings = {"report": False, "device": "cpu", "trainer.ema_decay": 0.5}
    return truestep.fit(model, data, data, data, epochs=2, batch_size=4, settings=settings, **more)


@pytest.mark.parametrize("task", [None, functional.l1_loss, nn.HuberLoss()])
def test_a_run_of_fit_fills_the_model(task):
    result = fit(model := net(), task=task)
    run = truestep.load(result.folder, model=(other := net()))
    assert run.model is other and run.evaluate(DATA) == result.test
    torch.testing.assert_close(run.predict(X), model.eval()(X))
    run.export("model.pt2")
    torch.testing.assert_close(torch.export.load("model.pt2").module()(X), model(X))


def test_what_a_name_cannot_rebuild_is_asked_for():
    result = fit(model := net(), task=nn.HuberLoss(delta=0.1))
    with pytest.raises(truestep.UsageError, match="model=…"):
        truestep.load(result.folder)
    with pytest.raises(truestep.UsageError, match="weights don't fit"):
        truestep.load(result.folder, nn.Linear(3, 1), code="current")
    run = truestep.load(result.folder, net())
    torch.testing.assert_close(run.predict(X), model.eval()(X))
    with pytest.raises(truestep.UsageError, match="task=…"):
        run.evaluate(DATA)
    assert (
        truestep.load(result.folder, net(), task=nn.HuberLoss(delta=0.1)).evaluate(DATA)
        == result.test
    )


def test_a_model_with_other_settings_is_refused_until_it_is_meant():
    folder, other = fit(net()).folder, nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    with pytest.raises(truestep.UsageError, match="other layers or settings"):
        truestep.load(folder, other)
    assert truestep.load(folder, other, code="current").model is other


def test_a_collate_function_and_a_task_are_found_by_their_names():
    items = [torch.randint(1, 7, (n,)) for n in range(3, 12)]
    result = fit(parts.Tagger(), items, task=parts.PerToken(), collate=parts.pad)
    assert truestep.load(result.folder, parts.Tagger()).evaluate(items) == result.test


def test_compare_tells_the_models_of_fit_apart(cli):
    for width in (2, 3):
        fit(nn.Sequential(nn.Linear(3, width), nn.Linear(width, 1)))
    settings = json.loads(cli("compare", "outputs", "--format=json"))["settings"]
    assert {one["name"] for one in settings} == {"model variant=A", "model variant=B"}
