"""Reading items quickly gives what seeding every generator for every item gives."""

import random

import datasets
import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, Subset, default_collate

from support import assert_same_bits
from truestep.data.given_splits import GivenSplits
from truestep.data.spec import DataRequest
from truestep.utils import randomness
from truestep.utils.global_generators import GLOBAL_GENERATORS

SIZE = 200
DRAWS = {
    "nothing": lambda: 0.0,
    "python": random.random,
    "a gaussian of python": lambda: random.gauss(0, 1),
    "a gaussian of numpy": np.random.randn,
    "torch": lambda: torch.rand(()).item(),
    "all": lambda: random.random() + (np.random.rand() if torch.rand(()) < 0.5 else 0),
}


class Drawing(Dataset):
    def __init__(self, draw, rows=range(SIZE)):
        self.draw, self.rows = draw, rows

    def __len__(self):
        return SIZE

    def __getitem__(self, row):
        return torch.tensor([row + (self.draw() if row in self.rows else 0.0)]), row


class Centred(Drawing):
    def __getitems__(self, rows):
        return [(torch.tensor([row - np.mean(rows)]), row) for row in rows]


def noisy_collate(items):
    x, y = default_collate(items)
    return x + random.random() + np.random.rand() + torch.rand(()), y


def one_by_one(dataset, rows, seed, collate):
    items = []
    for row in rows:
        own = randomness.derive_seed("example", seed, row)
        random.seed(own), np.random.seed(own), torch.manual_seed(own)
        has_getitems = hasattr(dataset, "__getitems__")
        items.append(dataset.__getitems__([row])[0] if has_getitems else dataset[row])
    return (collate or default_collate)(items)


def assert_read_as_one_by_one(dataset, collate=None):
    examples = GivenSplits({"train": dataset}, DataRequest(), collate).examples("train")
    for seed, ids in enumerate(torch.randperm(SIZE, generator=torch.Generator()).split(25)):
        random.gauss(0, 1), np.random.randn()  # which put a number aside at every other call
        before = randomness.capture()
        batch = examples.fetch(ids, seed)
        assert_same_bits(randomness.capture(), before)
        expected = one_by_one(dataset, ids.tolist(), seed, collate)
        if isinstance(expected, dict):
            assert_same_bits(batch.inputs | {"labels": batch.targets}, expected)
        else:
            assert_same_bits([batch.inputs, batch.targets], list(expected))
    return examples.reader


@pytest.mark.parametrize("rows", [range(SIZE), (101, 150)], ids=["all draw", "few draw"])
@pytest.mark.parametrize("draw", DRAWS)
def test_only_what_is_drawn_from_is_seeded(draw, rows):
    reader = assert_read_as_one_by_one(Drawing(DRAWS[draw], rows))
    if draw != "all":
        assert reader.seeded == {name for name in GLOBAL_GENERATORS if name in draw}
    assert_read_as_one_by_one(Subset(Drawing(DRAWS[draw], rows), range(SIZE)), noisy_collate)


def test_items_that_depend_on_the_seed_without_drawing_or_on_their_batch():
    assert_read_as_one_by_one(Drawing(lambda: torch.initial_seed() % 97))
    assert not assert_read_as_one_by_one(Centred(None)).reads_batches


def peeking():
    with torch.random.fork_rng(devices=[]):
        return torch.rand(()).item()


def test_rare_items_that_leave_no_trace_in_a_generator():
    assert_read_as_one_by_one(Drawing(peeking, (101, 150)))


def test_draws_that_the_dataset_caches():
    def cached():
        dataset, known = Drawing(random.random), {}
        read = dataset.__getitem__

        class Caching(Drawing):
            def __getitem__(self, row):
                return known[row] if row in known else known.setdefault(row, read(row))

        return Caching(None)

    examples = GivenSplits({"train": cached()}, DataRequest()).examples("train")
    expected, _ = one_by_one(cached(), [101, 102], 5, None)
    assert_same_bits(examples.fetch(torch.tensor([101, 102]), 5).inputs, expected)


def test_a_hugging_face_table_is_read_in_one_call_until_an_item_draws():
    columns = {"x": np.random.rand(SIZE, 3), "name": list(map(str, range(SIZE)))}
    table = datasets.Dataset.from_dict(columns | {"labels": np.arange(SIZE)})
    assert assert_read_as_one_by_one(table.with_format("torch")).reads_batches

    def rarely_noisy(rows):
        noise = [random.random() if label == 101 else 0.0 for label in rows["labels"]]
        return {"x": torch.tensor(noise), "labels": rows["labels"]}

    assert assert_read_as_one_by_one(table.with_transform(rarely_noisy)).seeded == {"python"}


def test_a_marker_is_quick_here_and_notices_every_kind_of_use():
    for name, draw in (("python", DRAWS["a gaussian of python"]), ("numpy", np.random.randn)):
        marker = GLOBAL_GENERATORS[name].marker
        assert marker() == marker()
        markers = [(draw(), marker())[1] for _ in range(700)]  # past a refill of the state
        assert len(set(markers)) == len(markers)


def test_a_transform_that_rarely_depends_on_its_batch_gets_one_row_at_a_time():
    def counting(rows):
        counts = [len(rows["labels"]) if label == 101 else 0 for label in rows["labels"]]
        return {"x": torch.tensor(counts), "labels": rows["labels"]}

    table = datasets.Dataset.from_dict({"labels": range(SIZE)}).with_transform(counting)
    assert_read_as_one_by_one(Subset(table, range(SIZE)))
