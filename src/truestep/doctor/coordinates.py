"""The coordinate check: how each layer's output, and its change in training, grow with width."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from truestep.adapters.trace import tracing
from truestep.engine.loop import Trainer
from truestep.task import Batch
from truestep.utils.modules import has_parameters

UPDATES, SEEDS, MOST_EXAMPLES = 4, 3, 32
# Of a slope on logarithmic axes. A wrong scaling gives a half or more, and a finite width less.
TOLERANCE = 0.33


class Sizes(NamedTuple):
    """Root mean squares of one layer's output."""

    output: float  # after the updates
    change: float  # that they made


def measure_layers(trainer: Trainer) -> dict[str, Sizes]:
    """Train a few updates, and measure the layers on the first batch. This raises Diverged."""
    batch = trainer.loader.take().micro_batches[0].clone()
    batch = batch.rows(slice(MOST_EXAMPLES)) if batch.has_rows() else batch
    before = _outputs(trainer, batch)
    for _ in range(min(UPDATES, trainer.total_steps)):
        trainer.update()
    return {
        layer: Sizes(_root_mean_square(after), _root_mean_square(after - before[layer]))
        for layer, after in _outputs(trainer, batch).items()
        if layer in before and before[layer].shape == after.shape  # an expert's may differ
    }


def _outputs(trainer: Trainer, batch: Batch) -> dict[str, Tensor]:
    """Return the values that each module with weights of its own gives, in their order."""
    module, found = trainer.model.module, defaultdict[str, list[Tensor]](list)
    with trainer.model.evaluating(), tracing(module, lambda t: t.to("cpu", copy=True)) as trace:
        trainer.task.forward(module, batch.clone())
    for call in (call for call in trace.calls if has_parameters(call.module, recurse=False)):
        floats = [one.flatten().double() for one in call.outputs if one.is_floating_point()]
        found[call.place] += floats[:1]
    return {layer: torch.cat(parts) for layer, parts in found.items() if parts}


def _root_mean_square(values: Tensor) -> float:
    return float(values.square().mean().sqrt())


@dataclass
class Layer:
    """A layer's sizes at each width, as geometric means over the seeds."""

    name: str
    widths: Sequence[float]
    outputs: list[float]
    changes: list[float]

    def slope(self, sizes: list[float]) -> float:
        """Return the power of the width that the sizes follow, or NaN if one of them is zero."""
        if not all(0 < size < math.inf for size in sizes):
            return math.nan
        return float(np.polyfit(np.log(self.widths), np.log(sizes), 1)[0])

    @property
    def fault(self) -> str | None:
        """Say what is wrong. An output may shrink, as an untrained readout's does under muP."""
        if abs(slope := self.slope(self.changes)) > TOLERANCE:
            return f"its change {'grows' if slope > 0 else 'shrinks'} as width^{slope:.2f}"
        if (slope := self.slope(self.outputs)) > TOLERANCE:
            return f"its output grows as width^{slope:.2f}"
        return None


def layers_by_width(measured: Mapping[float, Sequence[dict[str, Sizes]]]) -> Iterator[Layer]:
    """Yield the layers that all runs have, given each width's runs."""
    first, *others = (run for runs in measured.values() for run in runs)
    for name in (name for name in first if all(name in run for run in others)):
        sizes = np.array([[run[name] for run in runs] for runs in measured.values()])
        outputs, changes = (sizes.prod(axis=1) ** (1 / sizes.shape[1])).T.tolist()
        yield Layer(name, list(measured), outputs, changes)
