"""What a mean loss is divided by. Knowing that makes it exact over micro-batches and ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from truestep.task import IGNORE_INDEX, Batch
from truestep.utils.tensors import is_plain, tensors_in

Kind = Literal["examples", "elements", "labels", "shifted_labels", "mask", "nothing"]


@dataclass(frozen=True)
class Divisor:
    """What a loss is a mean over."""

    kind: Kind = "examples"
    ignore_index: int = IGNORE_INDEX
    class_weights: Sequence[float] | None = None
    mask: int = 0  # which of the batch's tensors is summed, counting inputs and then targets
    mask_counts: Literal["sum", "zeros", "positive values"] = "sum"

    @property
    def is_shifted(self) -> bool:
        """Return whether each position is scored against the next one's label."""
        return self.kind == "shifted_labels"

    def of(self, batch: Batch) -> float | Tensor:
        """Return the divisor's value for this batch."""
        if self.kind in ("examples", "nothing"):
            return len(batch)
        if self.kind == "mask":
            mask = list(tensors_in((batch.inputs, batch.targets)))[self.mask]
            if self.mask_counts == "sum":
                return mask.sum()
            return (mask == 0 if self.mask_counts == "zeros" else mask > 0).sum()
        if self.kind == "elements":
            return batch.targets.numel()
        labels = batch.targets[..., 1:] if self.is_shifted else batch.targets
        if (
            self.class_weights is None
            and labels.dtype is torch.int64
            and is_plain(labels)
            and labels.is_cpu
        ):
            return int(np.count_nonzero(labels.numpy() != self.ignore_index))  # ten times as fast
        counted = labels != self.ignore_index
        if labels.is_floating_point():
            counted &= ~labels.isnan()
        if self.class_weights is None:
            return counted.sum()
        weights = _tensor(tuple(self.class_weights), torch.float32, labels.device)
        return weights[labels.long().where(counted, 0)].where(counted, 0).sum()

    def weights_like(self, logits: Tensor) -> Tensor | None:
        """Return the class weights in the type and on the device of the logits."""
        if self.class_weights is None:
            return None
        return _tensor(tuple(self.class_weights), logits.dtype, logits.device)

    def with_a_label(self, batch: Batch) -> Batch:
        """Replace the labels if all are ignored, since a mean over none is NaN, even times zero."""
        if self.kind not in ("labels", "shifted_labels"):
            return batch
        weights = self.class_weights or (1.0, 1.0)
        classes = [number for number in range(len(weights)) if number != self.ignore_index]
        heaviest = max(classes, key=weights.__getitem__)
        is_empty = torch.as_tensor(self.of(batch)) == 0
        return replace(batch, targets=batch.targets.masked_fill(is_empty, heaviest))

    def __str__(self) -> str:
        labels = f"other than {self.ignore_index}"
        if self.class_weights is not None:
            labels += ", by their class weights"
        return {
            "examples": "a mean over examples",
            "elements": "a mean over the targets' elements",
            "labels": f"a mean over labels {labels}",
            "shifted_labels": f"a mean over shifted_labels {labels}",
            "mask": f"a mean over the {self.mask_counts} of the batch's tensor {self.mask + 1}",
            "nothing": "a sum over the batch, and in evaluation over the split",
        }[self.kind]


@lru_cache(maxsize=8)
def _tensor(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device)
