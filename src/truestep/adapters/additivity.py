"""Comparing a batch with its single examples, to see whether a loss or a metric adds up."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from truestep.adapters.noise import HeldNoise
from truestep.adapters.probe import TYPICAL_SIZE, Probe, guessing
from truestep.data.dataset_examples import DatasetExamples
from truestep.data.examples import unwrapped
from truestep.task import Batch
from truestep.utils import randomness
from truestep.utils.tensors import are_equal, is_dense, tensors_in

ODD_SIZE = 7  # of a batch, so that no other dimension is likely to be taken for it
EVALUATION_ROOM = 4  # without gradients, a forward pass may hold this many micro-batches


@dataclass
class Sample:
    """A batch, and each of its examples as a batch of its own."""

    whole: Batch
    singles: list[Batch]

    def measure(self, value_of: Callable[[Batch], float]) -> tuple[float, list[float]]:
        """Return the batch's value and each example's, from copies that a model may write to."""
        with HeldNoise():
            return value_of(self.whole.clone()), [value_of(one.clone()) for one in self.singles]

    def is_random(self, value_of: Callable[[Batch], float], rounding: float) -> bool:
        """Return whether two calls differ beyond rounding, even without the usual noise."""
        with HeldNoise():
            first, second = value_of(self.whole.clone()), value_of(self.whole.clone())
        return not math.isclose(first, second, rel_tol=rounding)


def fetch_sample(probe: Probe, *, same_padding: bool = False) -> Sample:
    """Fetch a batch, and its examples singly. With `same_padding` they are rows of the batch."""
    sample = _varied_examples(probe, EVALUATION_ROOM * probe.setup.largest_micro_batch)
    as_rows = same_padding or probe.plan.collates_whole
    if sample.whole.has_rows() and (as_rows or _differs_when_refetched(probe, sample.singles[0])):
        sample.singles = _rows_of(sample.whole)
    return sample


def _differs_when_refetched(probe: Probe, single: Batch) -> bool:
    pairs = zip(tensors_in(single.inputs), tensors_in(probe.fetch(single.ids).inputs), strict=True)
    return not all(are_equal(a, b) for a, b in pairs)


def needs_whole_batches(probe: Probe) -> bool:
    """Return whether to collate a global batch before it is cut into micro-batches.

    That is needed if an example's loss depends on what it is collated with, by padding or by
    chance. It is possible if every tensor has a row for each example.
    """
    if not has_own_collate(probe):
        return False
    with guessing(), probe.sandbox(training=False):
        probe.perturb_weights()
        sample = _varied_examples(probe, ODD_SIZE)
        if not sample.whole.has_rows():
            return False
        # The outputs of a compared loss's micro-batches need the same padding.
        if probe.compares_examples or any(one.collate_draws_numbers() for one in _collated(probe)):
            return True
        losses = []
        for batch in [*sample.singles, *_rows_of(sample.whole)]:
            randomness.seed_all(0, probe.device)
            losses.append(probe.summed_loss(batch).item())
        alone, together = torch.tensor(losses).chunk(2)
        return not alone.allclose(together, rtol=1e-5, atol=1e-6, equal_nan=True)
    return False


def _rows_of(batch: Batch) -> list[Batch]:
    return [batch.rows(slice(index, index + 1)) for index in range(len(batch))]


def _varied_examples(probe: Probe, count: int) -> Sample:
    """Choose examples that differ in shape or padding, since kinds of mean differ on those."""
    count = min(count, ODD_SIZE, max(2, probe.setup.most_at_once))
    kinds: dict[str, list[Batch]] = {}
    for ids in probe.spread_ids(TYPICAL_SIZE).split(1):
        try:
            single = probe.fetch(ids)
        except Exception:  # an item that the collate function leaves out
            continue
        dense = filter(is_dense, tensors_in((single.inputs, single.targets)))
        tensors = [tensor for tensor in dense if not tensor.is_complex()]
        kind = [(t.shape, int((t <= 0).sum()), int((t == 255).sum())) for t in tensors[-2:]]
        kinds.setdefault(repr(kind), []).append(single)
    ranked = [(rank, one) for alike in kinds.values() for rank, one in enumerate(alike)]
    singles = [one for _, one in sorted(ranked, key=lambda pair: pair[0])[:count]]
    return Sample(probe.fetch(torch.cat([single.ids for single in singles])), singles)


def has_own_collate(probe: Probe) -> bool:
    return bool(_collated(probe))


def _collated(probe: Probe) -> list[DatasetExamples]:
    """Return the splits that have a collate function of the user's."""
    splits = map(unwrapped, probe.data.splits.values())
    return [one for one in splits if isinstance(one, DatasetExamples) and one.collate]
