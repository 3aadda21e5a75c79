"""A batch beside its single examples, to see whether a loss or a metric adds up over them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from truestep.contracts import Batch
from truestep.data.dataset_examples import DatasetExamples
from truestep.data.examples import unwrapped
from truestep.diagnose.probe import PROBE_SIZE, TYPICAL_SIZE, Probe
from truestep.tensors import map_tensors, tensors_in

EVALUATION_ROOM = 4  # without gradients, a pass may hold this many training passes


@dataclass
class Pieces:
    whole: Batch
    parts: list[Batch]

    def measure(self, value_of: Callable[[Batch], float]) -> tuple[float, list[float]]:
        """The whole's value and each part's. Copies are used, since a model may write to them."""
        return value_of(copy_of(self.whole)), [value_of(copy_of(part)) for part in self.parts]

    def is_random(self, value_of: Callable[[Batch], float]) -> bool:
        return value_of(copy_of(self.whole)) != value_of(copy_of(self.whole))


def copy_of(batch: Batch) -> Batch:
    inputs, targets = map_tensors((batch.inputs, batch.targets), Tensor.clone)
    return Batch(inputs, targets, batch.ids)


def cut_pieces(probe: Probe, *, same_padding: bool = False) -> Pieces:
    """Each part is collated by itself, as a micro-batch is, unless it is to keep its padding."""
    singles = _unlike_examples(probe, min(PROBE_SIZE, EVALUATION_ROOM * probe.largest_pass))
    whole = probe.fetch(torch.cat([single.ids for single in singles]))
    tensors = list(tensors_in((whole.inputs, whole.targets)))
    has_rows = bool(tensors) and all(tensor.shape[:1] == (len(whole),) for tensor in tensors)
    if has_rows and (same_padding or _is_drawn_anew(probe, singles[0])):
        singles = [_row(whole, index) for index in range(len(whole))]
    return Pieces(whole, singles)


def _unlike_examples(probe: Probe, count: int) -> list[Batch]:
    """Those first that differ in shape or in padding, on which kinds of mean part ways."""
    kinds: dict[str, list[Batch]] = {}
    for ids in probe.spread_ids(TYPICAL_SIZE).split(1):
        single = probe.fetch(ids)
        tensors = [t for t in tensors_in((single.inputs, single.targets)) if _is_dense(t)]
        kind = [(t.shape, int((t <= 0).sum()), int((t == 255).sum())) for t in tensors[-2:]]
        kinds.setdefault(repr(kind), []).append(single)
    ranked = [(rank, one) for alike in kinds.values() for rank, one in enumerate(alike)]
    return [one for _, one in sorted(ranked, key=lambda pair: pair[0])[:count]]


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_complex() or tensor.is_nested)


def _is_drawn_anew(probe: Probe, single: Batch) -> bool:
    again = probe.fetch(single.ids)
    pairs = zip(tensors_in(single.inputs), tensors_in(again.inputs), strict=True)
    return collate_draws_numbers(probe) or not all(a.equal(b) for a, b in pairs if _is_dense(a))


def collate_draws_numbers(probe: Probe) -> bool:
    examples = unwrapped(probe.data.splits["train"])
    return isinstance(examples, DatasetExamples) and examples.collate_draws_numbers()


def _row(batch: Batch, index: int) -> Batch:
    rows = slice(index, index + 1)
    inputs, targets = map_tensors((batch.inputs, batch.targets), lambda tensor: tensor[rows])
    return Batch(inputs, targets, batch.ids[rows])
