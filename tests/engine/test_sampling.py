import itertools

import pytest
import torch

from support import assert_same_run, own, parts
from truestep.data.dataset_examples import DatasetExamples
from truestep.data.samplers import IndexBatchSampler
from truestep.distributed.layout import Layout


def first(stream, count):
    return [draw.ids.tolist() for draw in itertools.islice(stream, count)]


def test_each_epoch_has_every_example_once_in_a_new_order():
    batches = first(IndexBatchSampler(10, 4, seed=0, shuffle=True), 6)
    epochs = [list(itertools.chain(*batches[:3])), list(itertools.chain(*batches[3:]))]
    assert list(map(len, batches)) == [4, 4, 2] * 2
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(10)) and epochs[0] != epochs[1]


def test_drop_last():
    assert first(IndexBatchSampler(5, 2, drop_last=True), 3) == [[0, 1], [2, 3], [0, 1]]


def test_a_position_is_reached_without_replaying():
    assert (
        first(IndexBatchSampler(10, 4, 7, True, position=4), 5)
        == first(IndexBatchSampler(10, 4, 7, True), 9)[4:]
    )
    assert len(first(IndexBatchSampler(10, 4, 7, True, position=3 * 10**15), 1)[0]) == 4


@pytest.mark.parametrize("micro", [None, 1, 3, 100])
def test_ranks_share_a_batch_exactly_in_equally_many_micro_batches(micro):
    for size, ranks in itertools.product((1, 2, 7, 16), (1, 2, 3, 5)):
        layouts = [Layout(rank, ranks, micro) for rank in range(ranks)]
        shares = [[torch.arange(size)[rows] for rows, _ in one.slices(size)] for one in layouts]
        assert sorted(torch.cat([part for share in shares for part in share]).tolist()) == list(
            range(size)
        )
        assert len(set(map(len, shares))) == 1
        assert max(len(part) for share in shares for part in share) <= (micro or size)


def test_augmentation_follows_the_epoch_and_the_example_alone():
    examples = DatasetExamples(parts.Noisy(), None, None, None)
    state = torch.get_rng_state()
    together, alone = examples.fetch(torch.tensor([3, 5]), 1), examples.fetch(torch.tensor([5]), 1)
    assert torch.equal(together.inputs[1], alone.inputs[0])
    assert not torch.equal(alone.inputs, examples.fetch(torch.tensor([5]), 2).inputs)
    assert torch.equal(torch.get_rng_state(), state)
    assert len({draw.seed for draw in itertools.islice(IndexBatchSampler(4, 2), 4)}) == 2


def test_workers_leave_a_run_bit_identical(train):
    common = (
        *own("data", "Noisy"),
        "model.dropout=0.2",
        "trainer.epochs=2",
        "trainer.batch_size=8",
    )
    assert_same_run(train(*common), train(*common, "data.num_workers=2"))
