"""With virtual ranks, runs on any number of real ones are bit-identical."""

import hashlib
import random
from pathlib import Path

import numpy as np
import pytest
import torch

from support import Run, assert_same_bits, call_on_ranks, on_ranks, steps
from support.scaling_up import some_text
from truestep.distributed.fixed_order import SMALL_BYTES, PairwiseSum
from truestep.distributed.layout import Layout, block_size

CPU = ("device=cpu", "trainer.threads=1", "report=false", "trainer.checks=false")


def tree_sum(values):
    """The reference: the largest power of two on the left, and the rest on the right."""
    if len(values) == 1:
        return values[0]
    left = 1 << (len(values) - 1).bit_length() - 1
    return tree_sum(values[:left]) + tree_sum(values[left:])


def pairwise(values):
    total = PairwiseSum()
    for value in values:
        total.add([value.clone()])
    return total.take()[0]


@pytest.mark.parametrize("parts", range(1, 25))
def test_blocks_add_up_to_the_same_tree_on_any_ranks(parts):
    torch.manual_seed(parts)
    values = list(torch.randn(parts, 50) * 10 ** torch.randn(parts, 50))
    for ranks in (n for n in range(1, parts + 1) if parts % n == 0):
        size = block_size(parts, ranks)
        blocks = [pairwise(values[first : first + size]) for first in range(0, parts, size)]
        assert pairwise(blocks).equal(tree_sum(values))


def test_the_ranks_share_out_the_same_slices():
    draw = random.Random(0).randint
    for _ in range(200):
        ranks, size, most = draw(1, 6), draw(1, 60), draw(1, 9)
        parts = ranks * draw(1, 6)
        each = [Layout(rank, ranks, most, parts).slices(size) for rank in range(ranks)]
        real = [one for slices in each for one in slices if one.part is not None]
        assert len(set(map(len, each))) == 1
        assert sorted(real, key=lambda one: one.rows.start) == Layout(0, 1, most, parts).slices(
            size
        )


def sha256(run):
    return hashlib.sha256(b"".join(w.numpy().tobytes() for w in run.weights.values())).hexdigest()


def assert_same_training(run, alone):
    assert run.summary["status"] == "finished", run.summary["reason"]
    assert sha256(run) == sha256(alone), run.path
    assert run.lines == alone.lines, run.path
    assert [run.summary[k] for k in ("best", "test")] == [
        alone.summary[k] for k in ("best", "test")
    ]
    for key in ("optimizer_state_dict", "ema_state_dict", "precision_state_dict"):
        assert_same_bits(run.checkpoint().get(key), alone.checkpoint().get(key), key)


def models(parts):
    """A GPT with dropout and a CNN with BatchNorm. Their epochs end on a short batch.

    The GPT's gradient is small enough to be gathered whole. The CNN's goes in chunks.
    """
    images = np.random.default_rng(0).integers(256, size=(67, 6, 6), dtype="u1")
    np.savez("images.npz", x=images, y=np.arange(67) % 3)
    gpt = (*some_text(), "model=gpt", "model.width=16", "model.depth=1", "model.heads=2")
    cnn = ("data=npz", "data.path=images.npz", "model=cnn", "model.channels=[4]")
    cnn += ("model.width=2048",)
    common = (*CPU, f"trainer.virtual_ranks={parts}", "trainer.batch_size=12", "model.dropout=0.1")
    common += ("trainer.max_steps=200", "trainer.eval_every=50", "trainer.clip_norm=auto")
    return {"gpt": (*gpt, *common), "cnn": (*cnn, *common, "trainer.ema_decay=0.9")}


@pytest.mark.slow
@pytest.mark.parametrize(("parts", "many", "few"), [(4, 4, 2), (6, 3, 2)])
def test_200_updates_give_one_hash_on_any_ranks_and_when_moved(
    train, cli, at_step, parts, many, few
):
    plans = models(parts)

    def commands(name, *more):
        return [(*plan, *more, f"hydra.run.dir={key}-{name}") for key, plan in plans.items()]

    keeping = commands("many", "distributed=zero", "checkpoint.keep_every=70")
    statuses, output = on_ranks(many, keeping)
    assert statuses == [[0] * 2] * many, output
    for key in plans:
        at_step(130)
        fork = f"fork={key}-many/checkpoints/step-70.pt"
        cli("train", fork, "distributed=auto", f"hydra.run.dir={key}-moved", expect=75)
    statuses, output = on_ranks(few, commands("few") + [[f"resume={key}-moved"] for key in plans])
    assert statuses == [[0] * 4] * few and "Float rounding" not in output, output
    for key, plan in plans.items():
        alone = train(*plan)
        size = sum(weight.nbytes for weight in alone.weights.values())
        assert many * size < SMALL_BYTES if key == "gpt" else few * size > SMALL_BYTES
        for name in ("many", "few", "moved"):
            assert_same_training(Run(Path(f"{key}-{name}")), alone)


SET_UPS = {
    "ddp": {"optimizer": "adamw"},
    "zero": {"optimizer": "adamw", "distributed": "zero", "trainer.micro_batch_size": 2},
    "fp16": {"precision": "fp16", "trainer.ema_decay": 0.5},
}
STUDIES = [*steps.WITH_REFERENCE, "codebook", "corpus_score"]


@pytest.mark.slow
@pytest.mark.parametrize(("parts", "ranks"), [(4, 2), (6, 3)])
def test_phases_contrastive_losses_fp16_and_own_scores(parts, ranks):
    plan = [
        (name, f"{name}-{set_up}", settings | {"trainer.virtual_ranks": parts})
        for name in STUDIES
        for set_up, settings in SET_UPS.items()
    ]
    results, output = call_on_ranks(ranks, steps.fit_or_refusal, plan)
    assert not any(map(any, results)), output
    for name, folder, settings in plan:
        alone = steps.fit(name, f"alone-{folder}", settings | {"distributed": "auto"})
        assert_same_training(Run(Path(folder)), alone)
