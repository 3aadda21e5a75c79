"""A batch beside its single examples, to see whether a loss or a metric adds up over them."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from truestep.adapters.probe import TYPICAL_SIZE, Probe
from truestep.data.dataset_examples import DatasetExamples
from truestep.data.examples import unwrapped
from truestep.task import Batch
from truestep.utils import randomness
from truestep.utils.calling import PerExample
from truestep.utils.tensors import are_equal, is_dense, tensors_in

PIECES = 7  # a size that no other dimension is likely to have
EVALUATION_ROOM = 4  # without gradients, a forward pass may hold this many micro-batches


class WithoutNoise(TorchFunctionMode):
    """Makes the usual random draws give a constant, which is the same for any size of batch."""

    FLOATS = (torch.rand, torch.rand_like, torch.randn, torch.randn_like, Tensor.normal_)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in self.FLOATS:
            result.detach().fill_(0.5)
        elif func is torch.randint:
            limits = [value for value in args if isinstance(value, int)]
            result.fill_((kwargs or {}).get("high", limits[-1] if limits else 1) - 1)
        return result


@dataclass
class Pieces:
    """A batch, and each of its examples as a batch of its own."""

    whole: Batch
    parts: list[Batch]

    def measure(self, value_of: Callable[[Batch], float]) -> tuple[float, list[float]]:
        """Return the whole's value and each part's, from copies that a model may write to."""
        with WithoutNoise():
            return value_of(self.whole.clone()), [value_of(part.clone()) for part in self.parts]

    def is_random(self, value_of: Callable[[Batch], float]) -> bool:
        """Return whether the value differs between two calls, even without the usual noise."""
        with WithoutNoise():
            return value_of(self.whole.clone()) != value_of(self.whole.clone())


def cut_pieces(probe: Probe, *, same_padding: bool = False) -> Pieces:
    """Collate each example by itself, as a micro-batch is, unless it is to keep its padding."""
    singles = _unlike_examples(
        probe, min(PIECES, EVALUATION_ROOM * probe.setup.largest_micro_batch)
    )
    whole = probe.fetch(torch.cat([single.ids for single in singles]))
    has_same_padding = same_padding or probe.plan.collates_whole
    if _has_rows(whole) and (has_same_padding or _is_drawn_anew(probe, singles[0])):
        singles = _rows_of(whole)
    return Pieces(whole, singles)


def needs_whole_batches(probe: Probe) -> bool:
    """Return whether to collate a global batch before it is cut into micro-batches.

    That is needed if an example's loss depends on what it is collated with, by padding or by
    chance. It is possible if every tensor has a row for each example.
    """
    if not has_own_collate(probe):
        return False
    with suppress(Exception), probe.sandbox(training=False):
        probe.shake_weights()
        singles = _unlike_examples(probe, PIECES)
        whole = probe.fetch(torch.cat([single.ids for single in singles]))
        if not _has_rows(whole):
            return False
        if (
            probe.task.compares_examples
        ):  # the outputs of its micro-batches must have the same padding
            return True
        losses = []
        for batch in [*singles, *_rows_of(whole)]:
            randomness.seed_all(0, probe.device)
            losses.append(probe.summed_loss(batch).item())
        alone, together = torch.tensor(losses).chunk(2)
        agree = alone.allclose(together, rtol=1e-5, atol=1e-6, equal_nan=True)
        return not agree or collate_draws_numbers(probe)
    return False


def _has_rows(batch: Batch) -> bool:
    """Return whether every tensor in the batch has a row for each example."""
    tensors = list(tensors_in((batch.inputs, batch.targets)))
    is_stacked = bool(tensors) and not isinstance(batch.inputs, PerExample)
    return is_stacked and all(tensor.shape[:1] == (len(batch),) for tensor in tensors)


def _rows_of(batch: Batch) -> list[Batch]:
    return [batch.rows(slice(index, index + 1)) for index in range(len(batch))]


def _unlike_examples(probe: Probe, count: int) -> list[Batch]:
    """Choose examples that differ in shape or padding, since kinds of mean differ on those."""
    kinds: dict[str, list[Batch]] = {}
    for ids in probe.spread_ids(TYPICAL_SIZE).split(1):
        try:
            single = probe.fetch(ids)
        except Exception:  # an item that the collate function leaves out
            continue
        tensors = [t for t in tensors_in((single.inputs, single.targets)) if _is_real(t)]
        kind = [(t.shape, int((t <= 0).sum()), int((t == 255).sum())) for t in tensors[-2:]]
        kinds.setdefault(repr(kind), []).append(single)
    ranked = [(rank, one) for alike in kinds.values() for rank, one in enumerate(alike)]
    return [one for _, one in sorted(ranked, key=lambda pair: pair[0])[:count]]


def _is_real(tensor: Tensor) -> bool:
    return is_dense(tensor) and not tensor.is_complex()


def _is_drawn_anew(probe: Probe, single: Batch) -> bool:
    """Return whether an example comes out differently when it is fetched again."""
    again = probe.fetch(single.ids)
    pairs = zip(tensors_in(single.inputs), tensors_in(again.inputs), strict=True)
    return not all(are_equal(a, b) for a, b in pairs)


def has_own_collate(probe: Probe) -> bool:
    return getattr(unwrapped(probe.data.splits["train"]), "collate", None) is not None


def collate_draws_numbers(probe: Probe) -> bool:
    examples = unwrapped(probe.data.splits["train"])
    return isinstance(examples, DatasetExamples) and examples.collate_draws_numbers()
