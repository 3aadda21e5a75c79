import gzip
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

from support import assert_same_run, make_npz
from truestep.config.schema import parse_config
from truestep.data import array_files
from truestep.data.image_folders import read_images
from truestep.data.pixels import Augmentation
from truestep.data.splits import SplitPlan
from truestep.errors import UsageError
from truestep.run.components import load_data


def load(name, path, **settings):
    return load_data(parse_config({"data": {"name": name, "path": str(path), **settings}}))


def whole(examples, seed=0):
    return examples.fetch(torch.arange(len(examples)), seed)


def test_splits_are_stratified_disjoint_and_follow_their_own_seed():
    labels = np.repeat([0, 1, 2, 3], [600, 300, 99, 1])
    rows = SplitPlan(0.15, None, 0).cut(1000, targets=labels)
    assert sorted(np.concatenate(list(rows.values()))) == list(range(1000))
    for name in ("val", "test"):
        assert np.abs(np.bincount(labels[rows[name]], minlength=4) - [90, 45, 15, 0]).max() <= 1
    assert 999 in rows["train"], "a class's only example stays in training"
    assert set(rows["val"]) != set(SplitPlan(0.15, None, 1).cut(1000, targets=labels)["val"])
    amounts = np.arange(1000.0)
    assert (
        np.abs(
            np.bincount(SplitPlan(0.15, None, 0).cut(1000, targets=amounts)["val"] // 100) - 15
        ).max()
        <= 1
    )


def test_float_arrays_go_to_the_model_as_they_are():
    _, arrays = make_npz("data.npz", regression=True)
    data = load("npz", "data.npz")
    assert data.spec.task == "regression"
    for split, examples in data.splits.items():
        assert torch.equal(whole(examples).inputs, arrays[f"x_{split}"])
        assert torch.equal(whole(examples).targets[:, 0], arrays[f"y_{split}"])


def test_plain_x_and_y_are_split():
    np.savez("data.npz", X=np.ones((100, 2), ">f8"), y=np.array(["cat", "dog"] * 50))
    data = load("npz", "data.npz")
    assert list(map(len, data.splits.values())) == [70, 15, 15] and data.spec.labels == [
        "cat",
        "dog",
    ]


def poked(name, index, value):
    arrays = {key: tensor.numpy() for key, tensor in make_npz("data.npz")[1].items()}
    arrays[name][index] = value
    return arrays


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        (lambda: poked("x_val", (7, 3), np.inf), "data.npz: x_val, row 7, column 3"),
        (lambda: poked("x_train", (9, 0), np.nan), "x_train, row 9, column 0"),
        (lambda: poked("y_val", 4, 3), "y_val, row 4 (counting from 0) has the label 3"),
        (lambda: poked("y_train", 6, -1), "y_train, row 6 (counting from 0) has the label -1"),
        (lambda: poked("y_train", 6, 99), "y_train, row 6 (counting from 0) has the label 99"),
        (lambda: {"x": np.ones((9, 2)), "y": np.arange(8) % 2}, "has 9 rows"),
        (lambda: {"inputs": np.ones((9, 2))}, "has no array x; it has inputs"),
        (lambda: {"x": np.array([{}, {}]), "y": np.arange(2)}, "Python objects"),
    ],
)
def test_bad_arrays_are_named(arrays, words):
    np.savez("data.npz", **arrays())
    with pytest.raises(UsageError) as refusal:
        load("npz", "data.npz")
    assert words in str(refusal.value)


def test_large_arrays_are_mapped_and_give_the_same_run(train, monkeypatch):
    data = (*make_npz("data.npz")[0], "trainer.checks=false")
    in_memory = train(*data, "trainer.epochs=2")
    monkeypatch.setattr(array_files, "MAP_FROM", 1)
    assert isinstance(load("npz", "data.npz").splits["train"].inputs, np.memmap)
    assert_same_run(train(*data, "trainer.epochs=2"), in_memory)


def write_idx(path, array):
    content = (
        bytes([0, 0, 8, array.ndim])
        + struct.pack(f">{array.ndim}I", *array.shape)
        + array.tobytes()
    )
    Path(path).write_bytes(gzip.compress(content) if path.endswith(".gz") else content)


@pytest.mark.parametrize("ending", ["", ".gz"])
def test_idx_files(ending):
    images, labels = (
        np.random.default_rng(0).integers(0, 256, (40, 5, 6), "u1"),
        np.arange(40, dtype="u1") % 4,
    )
    for split, count in (("train", 40), ("t10k", 8)):
        write_idx(f"{split}-images-idx3-ubyte{ending}", images[:count])
        write_idx(f"{split}-labels-idx1-ubyte{ending}", labels[:count])
    data = load("idx", ".")
    assert list(map(len, data.splits.values())) == [36, 4, 8] and data.spec.input_shape == [1, 5, 6]
    trained_on = images[data.rows["train"]]
    expected = (images[:8, None] - trained_on.mean()) / trained_on.std()
    np.testing.assert_allclose(whole(data.splits["test"]).inputs, expected, atol=1e-5)
    damaged = Path(f"t10k-images-idx3-ubyte{ending}")
    damaged.write_bytes(damaged.read_bytes()[:-9])
    with pytest.raises(UsageError, match=r"t10k-images.* is damaged"):
        load("idx", ".")


@pytest.mark.parametrize("channels_last", [False, True])
def test_augmentation_is_a_crop_and_a_flip_of_each_example_alone(channels_last):
    images = torch.rand(30, 3, 6, 5)
    given = images.permute(0, 2, 3, 1) if channels_last else images
    augmentation, ids = Augmentation(crop_padding=1, flip=True), torch.arange(30)
    changed = augmentation.apply(given, ids, 1, 30)
    assert torch.equal(changed[7:9], Augmentation(1, True).apply(given[7:9], ids[7:9], 1, 30))
    assert not torch.equal(changed, augmentation.apply(given, ids, 2, 30))
    ways = set()
    for padded, result in zip(functional.pad(images, [1] * 4), changed, strict=True):
        result = result.permute(2, 0, 1) if channels_last else result
        crops = [padded[:, y : y + 6, x : x + 5] for y in range(3) for x in range(3)]
        ways.add([torch.equal(result, c) for c in crops + [c.flip(2) for c in crops]].index(True))
    assert len(ways) > 10


def write_classes(root, count=12):
    for name, colour in (("red", (200, 30, 30)), ("train", (30, 30, 200))):
        Path(root, name).mkdir(parents=True)
        for index in range(count):
            image = Image.new(
                "RGB", (12, 12) if index % 3 else (30, 17), tuple(c + index for c in colour)
            )
            image = image.convert(["RGB", "RGBA", "P"][index % 3])
            image.save(Path(root, name, f"{index}.{'PNG' if index % 3 else 'JPG'}"))
        Path(root, name, "Thumbs.db").write_text("stray")
        Path(root, name, "._0.png").write_text("stray")


@pytest.mark.parametrize("with_splits", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_folder_per_class_trains_and_predicts(train, cli, with_splits):
    for root in ("images/train", "images/val") if with_splits else ("images",):
        write_classes(root)
    run = train(
        "data=images",
        "data.path=images",
        "model=cnn",
        "data.flip=true",
        "trainer.batch_size=8",
        "trainer.epochs=8",
    )
    assert run.summary["best"]["val/accuracy"] == 1 and run.checkpoint()["label_map"] == [
        "red",
        "train",
    ]
    assert run.checkpoint()["preprocessing"]["input_shape"] == [3, 12, 12]
    write_classes("new", 2)
    cli("predict", run.path, "new", "--out", "out.csv")
    rows = [line.split(",")[:2] for line in Path("out.csv").read_text().splitlines()[1:]]
    assert len(rows) == 4 and all(Path(file).parent.name == label for file, label in rows)
    assert '"test/accuracy": 1.0' in cli("evaluate", run.path, "--data", "new", "--json")


def test_images_come_upright_and_alike_in_any_mode():
    pixels = np.arange(24, dtype="u1").reshape(4, 6) * 10
    upright, exif = Image.fromarray(pixels), Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    upright.transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=exif)
    upright.convert("RGBA").save("alpha.png")
    Image.fromarray(pixels.astype("u2") * 257).save("deep.png")
    Image.new("RGBA", (6, 4), (0, 0, 0, 0)).save("clear.png")
    *alike, clear = read_images(
        [Path(f"{n}.png") for n in ("turned", "alpha", "deep", "clear")], (3, 4, 6)
    )
    assert all((image == pixels).all() for image in alike) and (clear == 255).all()


def test_an_unreadable_image_is_named_before_training(refused):
    write_classes("images")
    Path("images/red/3.JPG").write_bytes(Path("images/red/3.JPG").read_bytes()[:-40])
    assert "red/3.JPG" in refused("data=images", "data.path=images")
